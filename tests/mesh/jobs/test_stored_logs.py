"""Logs that outlive their workers and clusters, and reading parts of logs."""

import asyncio
import random
import shutil
import signal

import pytest

import berth
from berth import GroupSpec
from berth_runtime.blobs.marks import LEDGER_KEY
from tests.support.doctor import Report
from tests.support.mesh import Mesh, wait_until
from tests.support.s3 import shared_s3
from tests.support.stored_logs import is_recorded, shell, text, wait_for_store
from tests.support.workers import Worker, hosts_cluster


def local(name):
    return {"name": name, "connector": "local", "labels": {"kind": name}, "capacity": {"cpu": "4"}}


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory):
    config = {"clusters": [hosts_cluster(labels={"kind": "hosts"}), local("here"), local("doomed")]}
    with Mesh(tmp_path_factory.mktemp("stored-logs"), config | {"store": {"keepFree": 0}}, ledger="sqlite") as mesh:
        yield mesh


def spoil_store(mesh):
    """Put a store that has not been used yet out of order, and return what mends it."""
    if mesh.bucket:
        (objects := shared_s3().objects(mesh.bucket)).put(LEDGER_KEY, b"another ledger")
        return lambda: objects.delete(LEDGER_KEY)
    shutil.rmtree(store := mesh.state_dir / "store", ignore_errors=True)
    store.write_text("in the way")
    return store.unlink


def test_logs_outlive_their_worker_while_another_host_is_silent(mesh):
    client = mesh.client()
    leaving, paused = (Worker(mesh, name, "--attribute", f"name={name}") for name in ("leaving", "paused"))
    leaving.joined(), paused.joined()
    mend_store = spoil_store(mesh)
    late = client.wait(client.submit(shell("echo caught up", "hosts", node_selector="name=paused")), timeout=60)
    wait_until(lambda: Report.of_command(mesh).all("warning", "logs"))
    assert text(client, late.id) == b"caught up\n"

    there = {"kind": "hosts", "node_selector": "name=leaving"}
    large, silent = client.submit(shell("seq 900000", **there)), client.submit(shell("true", **there))
    sweep = client.submit(shell("echo first; echo member $JOB_COMPLETION_INDEX", group=GroupSpec(3), **there))
    client.wait_many([large, silent, sweep], timeout=60)
    expected = "".join(f"{number}\n" for number in range(1, 900_001)).encode()
    assert text(client, large, tail=2) == b"899999\n900000\n"
    reading = client.logs(large)
    begun = next(reading)
    paused.process.send_signal(signal.SIGSTOP)
    try:
        mend_store()
        wait_for_store(mesh, large, silent, *(member.id for member in client.list(group=sweep)))
        assert not is_recorded(mesh, late.id)
    finally:
        paused.process.send_signal(signal.SIGCONT)
    wait_for_store(mesh, late.id)
    assert not Report.of_command(mesh).all("warning", "logs")
    leaving.kill()
    shutil.rmtree(leaving.folder)

    assert begun.data + b"".join(chunk.data for chunk in reading) == expected
    assert begun.data + text(client, large, cursor=begun.cursor) == expected
    assert list(client.logs(silent)) == []
    assert mesh.cli("logs", "--tail", 1, sweep).stdout == "".join(f"[{n}] member {n}\n" for n in range(3))
    with pytest.raises(berth.AccessDeniedError):
        text(mesh.client(as_user="another"), large)


def test_a_log_outlives_its_cluster_and_one_that_was_pruned_first_says_so(mesh):
    client, gate = mesh.client(), mesh.folder / "pruned.gate"
    kept = client.submit(shell("echo kept", "doomed"))
    pruned = client.submit(shell(f"echo lost; until [ -e {gate} ]; do sleep 0.05; done", "doomed"))
    wait_until(lambda: text(client, pruned))
    (mesh.state_dir / "clusters/doomed/output" / client.get(pruned).runs[0].uid / "log").unlink()
    gate.touch()
    client.wait_many([kept, pruned], timeout=60)
    wait_for_store(mesh, kept)
    done = mesh.cli("logs", "--tail", 5, pruned, check=False)
    assert (done.returncode, done.stdout) == (1, "")
    assert "does not have it any more" in done.stderr

    del mesh.config["clusters"][2]
    mesh.write_config()
    mesh.cli("reload")
    wait_until(lambda: len(client.clusters()) == 2)
    assert text(client, kept) == b"kept\n"


def test_tails_runs_and_cursors_agree_with_the_whole_output_on_the_node_and_in_the_store(mesh):
    client, chance, source, gate = mesh.client(), random.Random(16), mesh.folder / "next", mesh.folder / "tail.gate"
    outputs = [
        b"".join(b"x" * chance.choice([0, 3, 80, 40_000]) + b"\n" for _ in range(count)) + end
        for count, end in ((30, b"unfinished"), (0, b""), (25, b""))
    ]
    source.write_bytes(outputs[0])
    job_id = client.submit(shell(f"cat {source}; while [ -e {gate} ]; do sleep 0.05; done; exit 1"))
    for output in outputs[1:]:
        client.wait(job_id, timeout=60)
        source.write_bytes(output)
        if output is outputs[-1]:
            gate.touch()
        client.retry(job_id)
    wait_until(lambda: text(client, job_id) == b"".join(outputs))

    def check():
        for _ in range(25):
            run, tail = chance.choice([None, None, 1, 2, 3]), chance.choice([None, 0, 1, 25, 26, *range(3, 70, 9)])
            lines = [line for each in ([outputs[run - 1]] if run else outputs) for line in each.splitlines(True)]
            expected = b"".join(lines if tail is None else lines[max(len(lines) - tail, 0) :])
            chunks = list(client.logs(job_id, run=run, tail=tail))
            assert b"".join(chunk.data for chunk in chunks) == expected, (run, tail)
            if chunks:
                at = chance.randrange(len(chunks))
                rest = text(client, job_id, run=run, tail=tail, cursor=chunks[at].cursor)
                assert b"".join(chunk.data for chunk in chunks[: at + 1]) + rest == expected, (run, tail)

    check()
    assert text(client, job_id, run=1, follow=True) == outputs[0]  # It returns although the job goes on.
    gate.unlink()
    job = client.wait(job_id, timeout=60)
    for run in job.runs:
        wait_for_store(mesh, job_id, run=run.number)
        shutil.rmtree(mesh.state_dir / "clusters/here/output" / run.uid)
    check()
    refused = mesh.cli("logs", "--run", 4, job_id, check=False)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert f"there is no run 4: job {job_id} has runs 1 to 3" in refused.stderr


def test_the_tail_of_a_log_that_keeps_growing_has_only_the_lines_that_were_asked_for(mesh):
    client = mesh.client()
    job_id = client.submit(shell("while sleep 0.001; do echo line; done"))
    wait_until(lambda: len(text(client, job_id).splitlines()) >= 2)
    tails = {text(client, job_id, tail=2) for _ in range(30)}
    client.cancel(job_id)
    assert tails == {b"line\nline\n"}


def test_a_followed_tail_goes_on_with_what_each_member_writes_next(mesh):
    client, gate = mesh.client(), mesh.folder / "follow.gate"
    sweep = client.submit(shell(f"seq 3; until [ -e {gate} ]; do sleep 0.05; done; seq 4 6", group=GroupSpec(2)))
    wait_until(lambda: len(text(client, sweep)) == 12)

    async def follow():
        seen = {0: b"", 1: b""}
        async with berth.AsyncClient(state_dir=mesh.state_dir) as other:
            async for chunk in other.logs(sweep, follow=True, tail=1, run=1):
                seen[chunk.index] += chunk.data
                if all(seen.values()):
                    gate.touch()
        return seen

    assert asyncio.run(follow()) == dict.fromkeys((0, 1), b"3\n4\n5\n6\n")
    with pytest.raises(berth.NotFoundError, match="have only run 1"):
        text(client, sweep, run=2)
