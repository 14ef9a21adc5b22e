"""`berth doctor` against each kind of fault, in real files, databases and processes."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import closing
from datetime import timedelta

import apsw
import psycopg
import pytest

from berth import _cert_set
from berth_ledger.db import schema
from berth_ledger.db.sqlite import SqliteTransaction
from tests.support.copies import Copies
from tests.support.doctor import Report
from tests.support.mesh import BERTH, Mesh, wait_until
from tests.support.ports import free_addresses
from tests.support.postgres import Postgres
from tests.support.simulated import simulated
from tests.support.users import make_token

NODES = [("a", {"cpu": 4})]
LATE_CLOCK = "import time\nreal = time.time\ntime.time = lambda: real() - 600\n"


@pytest.fixture(autouse=True)
def no_other_mesh(monkeypatch):
    for name in [name for name in os.environ if name.startswith("BERTH_")]:
        monkeypatch.delenv(name)


def tls_in(folder, **changes):
    _cert_set.make_set(folder, [])
    names = {"ca": "ca.crt", "cert": "service.crt", "key": "service.key"}
    names |= {"publicCert": "public.crt", "publicKey": "public.key"}
    return {key: folder / name for key, name in (names | changes).items()}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_sound_file_passes_with_no_mesh_and_nothing_is_made(tmp_path):
    config = {"clusters": [simulated(tmp_path, "lab", NODES)], "tls": tls_in(tmp_path / "certs")}
    (tmp_path / "berth.yaml").write_text(json.dumps(config, default=str))
    before = contents(tmp_path)
    report = Report.of_command(Mesh(tmp_path), "--config", "berth.yaml")
    assert not report.all("fault")
    assert len(report.all("ok", "certificate")) == 3
    assert "no scheduler is running" in report.one("warning", "contact")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("config", "topic", "words"),
    [
        ({"cluster": []}, "configuration", 'did you mean "clusters"'),
        ({"plugins": {"filter": ["Nope"]}}, "configuration", "Nope"),
        ({"clusters": [{"name": "a", "connector": "simulated", "nodes": "no.csv"}]}, "configuration", "no.csv"),
        ({"ledger": "postgresql://me:hunter2/@db/x"}, "ledger", "cannot be read"),
        ({"pools": "postgresql://me:hunter2@db/x"}, "configuration", "expected a list"),
    ],
)
def test_mistakes_in_the_file(tmp_path, config, topic, words):
    report = Report.of_file(tmp_path, config)
    assert words in report.one("fault", topic)
    assert "hunter2" not in str(report.rows)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key": "agent.key"}, "is not the key of"),
        ({"ca": "../other/ca.crt"}, "was not issued by"),
        ({"cert": "public.crt", "key": "public.key"}, "lacks the name"),
        ({"cert": "agent.crt", "key": "agent.key"}, "can only serve"),
        ({"publicKey": "gone.key"}, "cannot read"),
    ],
)
def test_a_wrong_certificate_is_a_fault_that_says_what_is_wrong(tmp_path, changes, words):
    tls_in(tmp_path / "other")
    assert words in Report.of_file(tmp_path, {"tls": tls_in(tmp_path / "certs", **changes)}).one("fault", "certificate")


@pytest.mark.parametrize(("days", "verdict", "words"), [(0, "fault", "expired on"), (9, "warning", "expires on")])
def test_an_agents_old_certificate(tmp_path, monkeypatch, days, verdict, words):
    monkeypatch.setattr(_cert_set, "_LIFE", timedelta(days=days))
    tls = tls_in(tmp_path / "certs", cert="agent.crt", key="agent.key")
    report = Report.of_file(tmp_path, {"tls": tls, "clusters": [simulated(tmp_path, "lab", NODES)]}, agent=True)
    assert words in report.one(verdict, "certificate")


@pytest.mark.parametrize(
    ("statement", "verdict", "words"),
    [
        ("SELECT 1", "ok", f"has format {schema.VERSION}"),
        ("PRAGMA journal_mode = DELETE", "warning", "no write-ahead log"),
        ("UPDATE counters SET value = 99 WHERE name = 'format'", "fault", "upgrade Berth"),
        (None, "fault", "Restore it"),
    ],
)
def test_a_sqlite_ledger_is_judged_and_left_as_it_is(tmp_path, statement, verdict, words):
    ledger = tmp_path / "state" / "ledger.db"
    ledger.parent.mkdir()
    if statement:
        with closing(apsw.Connection(str(ledger))) as connection:
            connection.execute("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL").fetchall()
            schema.migrate(SqliteTransaction(connection), 0, schema.SQLITE_TYPES)
            connection.execute(statement).fetchall()
    else:
        ledger.write_text("not a database" * 100)
    before = contents(ledger.parent)
    assert words in Report.of_file(tmp_path, {}).one(verdict, "ledger")
    assert contents(ledger.parent) == before


def test_faults_of_a_postgres_ledger_are_named_without_its_password(tmp_path):
    def faults(url):
        report = Report.of_file(tmp_path, {"ledger": url})
        assert server.password not in str(report.rows)
        return " ".join(report.all("fault", "ledger"))

    with Postgres(tmp_path) as server:
        url = server.new_database()
        assert not faults(url)
        assert "berth migrate" in faults(server.url())
        assert "password authentication failed" in faults(url.replace(server.password, f"{server.password}x"))
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE USER reader PASSWORD 'x'; GRANT SELECT ON counters TO reader")
            assert "may not be written" in faults(url.replace(f"berth:{server.password}", "reader:x"))
            connection.execute("ALTER SYSTEM SET full_page_writes = off")
            connection.execute("ALTER SYSTEM SET default_transaction_read_only = on")
            connection.execute("SELECT pg_reload_conf()")
        assert "full_page_writes off" in wait_until(lambda: "read-only" in (found := faults(url)) and found)
        server.stop("immediate")
        assert "refused" in faults(url)


def test_a_full_disk_is_reported(tmp_path):
    if os.geteuid() or not shutil.which("unshare") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mounting a small file system needs root and a mount namespace")
    (tmp_path / "small").mkdir()
    (tmp_path / "berth.yaml").write_text("stateDir: small/state")
    command = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs small && exec "$@"', "sh", *BERTH]
    result = subprocess.run(
        [*command, "doctor", "--config", "berth.yaml"], cwd=tmp_path, capture_output=True, text=True
    )
    *_, disk, store, total = result.stdout.splitlines()
    assert (disk.split()[:3], store.split()[:3]) == (["fault", "here", "disk"], ["fault", "here", "store"])
    assert (result.returncode, total) == (1, "faults: 2, warnings: 1")
    assert "only 8 MiB free" in disk


def test_a_local_mesh_with_tls(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_cert_set, "_LIFE", timedelta(days=9))
        tls = tls_in(tmp_path / "certs")
    with Mesh(tmp_path, {"clusters": [simulated(tmp_path, "lab", NODES)], "tls": tls}) as mesh:
        report = Report.of_command(mesh)
        assert not report.all("fault")
        assert len(report.all("ok", "contact")) == 6
        assert report.one("ok", "acceptance", "agent lab")
        assert "tls.cert expires on" in report.one("warning", "certificate", "sampler")
        assert mesh.token not in str(report.rows)

        stranger = {"tls": tls_in(tmp_path / "other"), "remoteClusters": {"lab": {"address": agent_of(mesh)}}}
        assert "certificate is not accepted" in Report.of_file(tmp_path / "other", stranger).one("fault", "contact")
        remote = {"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": mesh.token, "BERTH_CA_FILE": "other/ca.crt"}
        assert "not trusted here" in Report.of_command(mesh, env=remote).one("fault", "contact")


def agent_of(mesh):
    return json.loads((mesh.state_dir / "mesh.yaml").read_text())["services"]["agents"]["lab"]


def test_a_remote_mesh_with_every_kind_of_bad_peer(tmp_path):
    odd = tmp_path / "odd"
    (odd / "berth_scheduler-0.0.1.dist-info").mkdir(parents=True)
    (odd / "berth_scheduler-0.0.1.dist-info" / "METADATA").write_text("Name: berth-scheduler\nVersion: 0.0.1\n")
    (odd / "sitecustomize.py").write_text(LATE_CLOCK)
    mesh = Copies(tmp_path, {"clusters": [simulated(tmp_path, name, NODES) for name in ("lab", "locked")]})
    (dead,) = free_addresses(1)
    with closing(mesh), socket.create_server(("127.0.0.1", 0)) as silent:
        remote = {"dead": dead, "silent": f"127.0.0.1:{silent.getsockname()[1]}", "alias": mesh.addresses["agent-lab"]}
        mesh.configure(remoteClusters={name: {"address": address} for name, address in remote.items()})
        own = {"agent-lab": {"PYTHONPATH": str(odd)}, "agent-locked": {"BERTH_SERVICE_TOKEN": "another-token-entirely"}}
        usual = mesh.env
        started = ("submit-0", "sampler-0", *own)  # With no Commit, no agent is accepted.
        for name in started:
            mesh.env = usual | own.get(name, {})
            mesh.launch(name)
        mesh.env = usual
        for name in started:
            mesh.await_serving(name)

        def examined():
            report = Report.of_command(mesh, env={"BERTH_ADDRESS": f"{mesh.address},{dead}"})
            return len(report.all("ok", "contact")) == 3 and report  # Submit may have dialled before they listened.

        report = wait_until(examined)
        assert report.one("ok", "ledger", f"submit {mesh.address}")
        assert "Start Submit" in report.one("fault", "contact", f"submit {dead}")
        assert "berth serve commit" in report.one("fault", "contact", "commit")
        assert "no connection" in report.one("fault", "contact", "agent dead")
        assert "check its log" in report.one("fault", "contact", "agent silent")
        assert "service token" in report.one("fault", "contact", "agent locked")
        assert 'cluster "lab"' in report.one("fault", "identity", "agent alias")
        assert "not been accepted" in report.one("fault", "acceptance", "agent lab")
        assert "behind" in report.one("fault", "clock", "agent lab")
        assert "0.0.1" in report.one("warning", "version", "agent lab")
        for secret in (mesh.token, (mesh.state_dir / "service-token").read_text().strip(), "another-token"):
            assert secret not in str(report.rows)
        user = {"BERTH_TOKEN": make_token(mesh, "someone")}
        assert "only an administrator" in Report.of_command(mesh, env=user).one("fault", "contact")

        mesh.kill("submit-0")
        report = Report.of_file(tmp_path, mesh.config | {"remoteClusters": {}})
        assert report.one("fault", "contact", "submit")
        assert report.one("ok", "contact", "sampler")
        assert report.one("fault", "clock", "agent lab")
