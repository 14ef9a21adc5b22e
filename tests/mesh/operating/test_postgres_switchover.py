"""A real primary and its standby change places, and the ledger's address follows late."""

import asyncio
from contextlib import closing

import pytest

from berth_core.errors import UnavailableError
from berth_ledger.db.checks import check_ledger
from berth_ledger.db.postgres import PostgresLedger
from berth_runtime.config.schema import Config
from tests.support.mesh import wait_until
from tests.support.postgres import Address, Postgres

CONNECTIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'berth'"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("one")) as one, Postgres(tmp_path_factory.mktemp("two"), one) as two:
        yield one, two


@pytest.fixture
def servers(both):
    """The primary, and then the standby."""
    return sorted(both, key=lambda server: server.value("SELECT pg_is_in_recovery()"))


def counter(transaction):
    return transaction.value("SELECT value FROM counters WHERE name = 'job'")


def take(transaction):
    transaction.announce("orders")
    return transaction.take_numbers("job", 1)[0]


@pytest.mark.parametrize("attributes", ["", "?target_session_attrs=any"])
def test_writers_readers_and_listeners_leave_a_standby_for_the_primary(servers, attributes):
    old, new = servers

    async def scenario(address):
        ledger, rung = PostgresLedger(address.url(old.new_database()) + attributes), asyncio.Event()
        with ledger.listen("orders", rung.set):
            await rung.wait()
            assert (await ledger.write(take), await ledger.read(counter)) == (1, 1)
            await asyncio.to_thread(old.switch_over, new)
            for call in (ledger.write, ledger.read):
                with pytest.raises(UnavailableError, match="read-only"):
                    await call(counter)
            rung.clear()
            address.server = new
            await rung.wait()
            rung.clear()
            assert (await ledger.write(take), await ledger.read(counter)) == (2, 2)
            await rung.wait()
            await asyncio.to_thread(wait_until, lambda: old.value(CONNECTIONS) == 0)
        await ledger.close()

    with closing(Address(old)) as address:
        asyncio.run(asyncio.wait_for(scenario(address), 90))


def test_open_connections_leave_a_server_that_is_closed_to_writes(servers):
    primary, _ = servers
    url = primary.new_database()

    def set_read_only(value):
        primary.value(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        primary.value("SELECT pg_reload_conf()")
        wait_until(lambda: primary.value("SHOW default_transaction_read_only") == value)

    async def scenario():
        ledger, rung = PostgresLedger(url), asyncio.Event()
        with ledger.listen("orders", rung.set):
            await rung.wait()
            assert await ledger.write(take) == 1
            set_read_only("on")
            try:
                with pytest.raises(UnavailableError, match="read-only"):
                    await ledger.write(take)
                wait_until(lambda: primary.value(f"{CONNECTIONS} AND datname = '{url.rpartition('/')[2]}'") == 0)
            finally:
                set_read_only("off")
            assert await ledger.write(take) == 2
        await ledger.close()

    asyncio.run(scenario())


def test_a_url_with_both_servers_leads_to_the_primary(servers):
    primary, standby = servers
    url = primary.new_database().replace("@", f"@127.0.0.1:{standby.port},")

    async def scenario():
        ledger = PostgresLedger(url)
        assert await ledger.write(take) == 1
        await ledger.close()
        return await check_ledger(Config(ledger=url))

    (check,) = asyncio.run(scenario())
    assert "syncs its writes" in str(check)


def test_a_job_outlasts_a_switchover_and_doctor_tells_of_the_late_address(servers, make_mesh, tmp_path):
    old, new = servers
    with closing(Address(old)) as address:
        mesh = make_mesh({"ledger": address.url(old.new_database())})
        script = f"until [ -e {tmp_path}/go ]; do sleep 0.1; done"
        job_id = mesh.cli("run", "--detach", "--", "sh", "-c", script).stdout.strip()
        wait_until(lambda: mesh.client().get(job_id).state == "running")
        old.switch_over(new)
        (tmp_path / "go").touch()
        report = mesh.cli("doctor", check=False)
        assert (report.returncode, "read-only" in report.stdout) == (1, True), report
        address.server = new
        mesh.cli("wait", job_id)
        assert mesh.cli("run", "--", "echo", "again").stdout == "again\n"
        wait_until(lambda: "read-only" not in mesh.cli("doctor", check=False).stdout, interval=0.5)
        wait_until(lambda: old.value(CONNECTIONS) == 0)
        mesh.down()
