import asyncio
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from berth_core.errors import InputError, UnavailableError
from berth_core.model import Phase, RunStatus
from berth_ledger.db import schema
from berth_ledger.db.database import LedgerFullError
from berth_ledger.db.postgres import PostgresLedger, migrate
from berth_ledger.db.postgres_connection import Link, Server
from berth_ledger.jobs import runs
from tests.support.books import Books
from tests.support.mesh import wait_until
from tests.support.postgres import Postgres

only_postgres = pytest.mark.parametrize("books", ["postgres"], indirect=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def open_books():
    opened = []
    with asyncio.Runner() as runner:

        def open_one(url):
            opened.append(Books(runner, lambda: PostgresLedger(url)))
            return opened[-1]

        yield open_one
        for books in opened:
            runner.run(books.ledger.close())


def take(transaction):
    return transaction.take_numbers("job", 1)[0]


def test_values_come_back_as_they_were_given(books):
    texts = ["", "NULL", "it's", 'a"b', "\\", "\\'; --", "{x,y}", "a\nb\t\x01", "?", "%s %b", " é\U0001f600 "]
    rows = [(text, "r", text.encode() + b"\0\xff", -(2**62) + i, i, 1e9 + i / 7) for i, text in enumerate(texts)]
    columns = ("owner", "request_id", "digest", "first_id", "id_count", "received_at")

    def store_and_find(transaction, some):
        transaction.execute("DELETE FROM requests")
        transaction.insert("requests", columns, some)
        owners, where = [row[0] for row in some], "owner IN ? AND owner NOT IN ?"
        return transaction.query(
            f"SELECT {', '.join(columns)} FROM requests WHERE {where} ORDER BY id_count", owners, []
        )

    for some in (rows, rows[:3], *([row] for row in rows)):
        assert books.write(store_and_find, some) == some


def test_writes_of_several_processes_run_one_at_a_time_in_the_order_of_their_times(server, open_books):
    url = server.new_database()

    def add_one(ledger):
        with ledger.transaction(writing=True) as transaction:
            value = transaction.value("SELECT value FROM counters WHERE name = 'job'") + 1
            transaction.execute("UPDATE counters SET value = ? WHERE name = 'job'", value)
        return transaction.now, value

    with ThreadPoolExecutor(4) as threads:
        results = sorted(threads.map(add_one, [open_books(url).ledger, open_books(url).ledger] * 30))
    assert [value for _, value in results] == list(range(1, 61))


@only_postgres
@pytest.mark.parametrize("stalled", ["between statements", "while sending", "while receiving"])
def test_a_stalled_writer_holds_up_the_others_for_seconds_and_then_commits_nothing(books, stalled):
    with pytest.raises(UnavailableError), books.ledger.transaction(writing=True) as transaction:  # noqa: PT012
        take(transaction)
        wire = transaction.link._wire
        if stalled == "while sending":
            postgres_socket = open(wire.socket, "wb", buffering=0, closefd=False)  # noqa: SIM115
            postgres_socket.write(b"Q" + struct.pack("!i", 1000) + b"SELECT")
        elif stalled == "while receiving":
            wire.send_query(b"SET tcp_user_timeout = 0; SELECT repeat('x', 100000) FROM generate_series(1, 1000)")
        began = time.monotonic()
        assert books.write(take) == 1
        assert time.monotonic() - began < 15
    assert books.write(take) == 2


def test_after_a_crash_of_the_server_writes_and_announcements_go_on(server, open_books):
    books = open_books(server.new_database())
    (job_id,) = books.submit()
    assert books.job(job_id)

    async def hear():
        rung = asyncio.Event()
        with books.ledger.listen("orders", rung.set):
            async with asyncio.timeout(60):
                await rung.wait()
                rung.clear()
                await asyncio.to_thread(server.restart)
                await rung.wait()
                rung.clear()
                await books.ledger.write(lambda transaction: transaction.announce("orders"))
                await rung.wait()

    books.run(hear())
    assert books.job(job_id)
    assert books.submit() == [job_id + 1]


@only_postgres
def test_a_write_whose_commit_goes_unanswered_is_not_run_again(books):
    tries = []

    def commit_and_lose_the_connection(transaction):
        tries.append(take(transaction))
        transaction.execute("COMMIT; SELECT pg_terminate_backend(pg_backend_pid())")

    with pytest.raises(UnavailableError):
        books.write(commit_and_lose_the_connection)
    assert (tries, books.write(take)) == ([1], 2)


@only_postgres
def test_the_servers_word_for_a_full_disk_is_understood(books):
    with pytest.raises(LedgerFullError, match="is full"):
        books.write(lambda transaction: transaction.execute("DO $$ BEGIN RAISE disk_full; END $$"))
    assert books.submit() == [1]


def test_only_migrate_makes_or_upgrades_a_ledger(server, open_books, monkeypatch):
    url = server.new_database(migrated=False)
    with pytest.raises(InputError, match=r"is empty.*berth migrate"):
        PostgresLedger(url)
    assert [migrate(url)[1], migrate(url)[1]] == [0, schema.VERSION]
    (job_id,) = open_books(url).submit()
    with monkeypatch.context() as later:
        later.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "ALTER TABLE jobs ADD COLUMN extra TEXT"])
        later.setattr(schema, "VERSION", schema.VERSION + 1)
        with pytest.raises(InputError, match=r"has format.*berth migrate"):
            PostgresLedger(url)
        assert migrate(url)[1] == schema.VERSION - 1
        assert open_books(url).job(job_id).row.name == "job"
    for use in (PostgresLedger, migrate):
        with pytest.raises(InputError, match="upgrade Berth"):
            use(url)


def test_a_cautious_migration_changes_no_format_under_a_service(server, monkeypatch):
    url = server.new_database(migrated=False)
    assert migrate(url, if_unused=True)[1] == 0
    with closing(Link(Server(url))):  # As a service holds one.
        assert migrate(url, if_unused=True)[1] == schema.VERSION
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE later (id INTEGER)"])
        monkeypatch.setattr(schema, "VERSION", schema.VERSION + 1)
        with pytest.raises(InputError, match="Stop them"):
            migrate(url, if_unused=True)
    with psycopg.connect(url, autocommit=True) as other_program:
        services = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'berth'"
        wait_until(lambda: not other_program.execute(services).fetchall())
        assert migrate(url, if_unused=True)[1] == schema.VERSION - 1


def test_a_database_with_other_tables_is_left_alone(server):
    url = server.new_database(migrated=False)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE notes (text TEXT)")
        with pytest.raises(InputError, match="not a Berth ledger's"):
            migrate(url)
        assert connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'").fetchall() == [
            ("notes",)
        ]


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://berth:hunter2@127.0.0.1:{port}/postgres",
        "postgresql://berth@127.0.0.1:{port}/postgres?password=hunter2",
        "postgresql://berth:hunter2%zz@127.0.0.1:{port}/postgres",
        "postgresql://berth:a@hunter2@127.0.0.1:{port}/postgres",
        "postgresql://berth:hunter2/a@127.0.0.1:{port}/postgres",
        "mysql://berth:hunter2@127.0.0.1:{port}/postgres",
    ],
)
def test_no_error_shows_the_password(server, form):
    with pytest.raises(InputError, match="URL") as refusal:
        PostgresLedger(form.format(port=server.port))
    assert "hunter2" not in str(refusal.value)


@only_postgres
def test_a_batch_reads_only_its_own_rows_when_the_statistics_say_that_nothing_runs(books):
    def place(transaction, ids):
        uids = list(map(str, ids))
        runs.record(transaction, runs.Reserved("main", 1, "east", 10, ids, ["n"] * len(ids), uids))
        for phase in (Phase.RUNNING, Phase.ENDED)[: 1 + (ids[0] == 1)]:
            runs.apply_reports(transaction, "east", [(RunStatus(phase), ids, uids)])

    def rows_read(transaction, ids):
        count = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
        before = transaction.value(count)
        place(transaction, ids)
        return transaction.value(count) - before

    books.write(place, books.submit(500))
    books.write(lambda transaction: transaction.execute("ANALYZE"))
    books.write(place, books.submit(5000))
    assert books.write(rows_read, books.submit(100)) < 1000
