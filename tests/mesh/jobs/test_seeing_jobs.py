"""What a job is told, what `get` shows of it, and what it is measured to use, on this machine and on a worker."""

import asyncio
import os
import pty
import signal
import sys
import time

import pytest

import berth
from berth_connectors.usage.gpu_memory import _shares_drivers_pids
from tests.support.mesh import wait_until
from tests.support.nvidia import Nvidia
from tests.support.users import client_with, make_token
from tests.support.workers import Worker, hosts, hosts_cluster

MESH_CONFIG = {
    "clusters": [
        {"name": "here", "connector": "local", "labels": {"at": "here"}, "capacity": {"cpu": "8"}},
        hosts_cluster(labels={"at": "metal"}),
    ]
}
MIB = 2**20
# Two processes with 60 MiB each of their own and 60 MiB in common. One spins until the file appears.
BUSY = """import os, sys, time
shared = b"x" * 60 * 2**20
child = os.fork()
own = b"y" * 60 * 2**20
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05 if child else 0)
    sum(range(100_000 * (not child)))
if child:
    os.wait()
    print(sum(os.times()[:4]))
"""
everywhere = pytest.mark.parametrize("place", ["at=here", "at=metal"])


@pytest.fixture(scope="module")
def nvidia(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield Nvidia(tmp_path_factory.mktemp("nvidia"), monkeypatch)


@pytest.fixture(scope="module", autouse=True)
def worker(nvidia, module_mesh):
    return Worker(module_mesh, "left", "--mps-dir", nvidia.pipes, cpu="8").joined()


def output(client, job_id):
    return b"".join(chunk.data for chunk in client.logs(job_id)).decode()


def sleeper(place, **fields):
    return berth.JobSpec(["sleep", "300"], cluster_selector=place, **fields)


def measured(client, count, **where):
    def complete():
        jobs = list(client.measure(**where))
        return len(jobs) == count and not any(each.use.problem for each in jobs) and jobs

    return wait_until(complete, interval=0.1)


@everywhere
def test_a_run_is_told_its_number_deadline_and_group_size(mesh, place):
    client, began = mesh.client(), time.time()
    script = "echo $BERTH_RUN_NUMBER ${BERTH_GROUP_SIZE-none} ${BERTH_DEADLINE-none}; exit ${CODE-0}"
    variants = [
        {"retries": 1, "env": {"CODE": "1"}},
        {"time_limit_seconds": 500, "group": berth.GroupSpec(3, deadline_seconds=9000)},
        {"time_limit_seconds": 9000, "group": berth.GroupSpec(2, gang=True, deadline_seconds=700)},
        {"time_limit_seconds": 500, "env": {"BERTH_RUN_NUMBER": "mine", "BERTH_DEADLINE": "never"}},
    ]
    ids = [client.submit(berth.JobSpec(["sh", "-c", script], cluster_selector=place, **each)) for each in variants]
    client.wait_many(ids, timeout=60)
    retried, sweep, gang, own = (output(client, job_id).splitlines() for job_id in ids)
    assert (retried, own) == (["1 none none", "2 none none"], ["mine none never"])
    for lines, size, seconds in ((sweep, 3, 500), (gang, 2, 700)):
        assert [line.split()[:2] for line in lines] == [["1", str(size)]] * size
        assert all(began - 1 <= int(line.split()[2]) - seconds <= time.time() for line in lines)


def test_get_shows_what_a_job_runs_to_its_owner_and_no_value_of_a_variable(mesh):
    client = mesh.client()
    options = ["--env", "TOKEN=hunter2", "--time-limit", "90m", "--name", "shown"]
    mesh.cli("run", *options, "--cluster-selector", "at=here", "--", "echo", "$(TOKEN)", "$$ it's", "\x1b[2J")
    job = next(each for each in client.list() if each.name == "shown")
    assert job.details is None
    assert client.get(job.id).details.containers[0].command == ("echo", "$(TOKEN)", "$$ it's", "\x1b[2J")
    text = mesh.cli("get", job.id).stdout
    facts = {name: value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())}
    assert facts["Command"] == """echo '$(TOKEN)' '$$ it'"'"'s' $'\\033[2J'"""
    assert (facts["Variables"], facts["Time limit"], facts["Folder"]) == ("TOKEN", "1h30m", str(mesh.folder))
    assert "hunter2" not in text + mesh.cli("get", job.id, "-o", "json").stdout
    with client_with(mesh, make_token(mesh, "stranger")) as stranger:
        seen = stranger.get(job.id)
    assert (seen.details, seen.runs[0].use) == (None, None)
    assert job.runs[0].use.cpu_seconds > 0
    assert job.runs[0].use.peak_memory_bytes is None  # Not the size of the shim that started it.


@everywhere
def test_use_is_shown_live_and_recorded(mesh, place, tmp_path):
    client, gate = mesh.client(), tmp_path / "gate"
    job_id = client.submit(berth.JobSpec([sys.executable, "-S", "-c", BUSY, gate], cluster_selector=place))
    wait_until(lambda: measured(client, 1, ids=[job_id])[0].use.memory_bytes > 180 * MIB, interval=0.1)
    (live,) = mesh.json("top", job_id)
    assert live["use"]["memory_bytes"] < 230 * MIB
    assert 0 < live["use"]["cpu_millicores"] < 1500
    assert live["use"]["gpu_memory_bytes"] is None
    gate.touch()
    use = client.wait(job_id, timeout=60).runs[0].use
    assert use.cpu_seconds == pytest.approx(float(output(client, job_id)), abs=0.2)
    assert (180 * MIB < use.peak_memory_bytes < 230 * MIB, use.sampled) == (True, False)


def test_top_shows_only_ones_own_jobs_and_a_silent_host_reads_unknown(mesh, worker):
    admin, token = mesh.client(), make_token(mesh, "ada")
    with client_with(mesh, token) as ada:
        group = ada.submit(sleeper("at=here", group=berth.GroupSpec(2), requests={"cpu": "250m", "memory": "1Gi"}))
        other = admin.submit(sleeper("at=metal"))
        measured(admin, 3)
        assert {each.job.group_id for each in measured(ada, 2)} == {group}
        with pytest.raises(berth.AccessDeniedError):
            list(ada.measure(ids=[other]))

    async def members():
        async with berth.AsyncClient(mesh.address, token=token) as client:
            return [each.job.index async for each in client.measure(ids=[group])]

    assert asyncio.run(members()) == [0, 1]
    worker.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: next(admin.measure(ids=[other])).use.problem, interval=0.1)
        shown = mesh.cli("top")
    finally:
        worker.process.send_signal(signal.SIGCONT)
    header, *rows = (line.split() for line in shown.stdout.splitlines())
    cells = {row[0]: dict(zip(header, row, strict=True)) for row in rows}
    assert cells.pop(other)["MEMORY"] == "unknown"
    assert {(each["CPU"], each["CPU-REQUEST"], each["MEMORY-REQUEST"]) for each in cells.values()} == {
        ("0.00", "0.25", "1Gi")
    }
    assert f'unknown for job {other}: the host "left"' in shown.stderr


def test_top_refreshes_on_a_terminal_until_it_is_interrupted(mesh):
    screen, terminal = pty.openpty()
    top = mesh.spawn("top", stdout=terminal)
    os.close(terminal)
    drawn = b""
    while drawn.count(b"0 running") < 2:
        drawn += os.read(screen, 4096)
    top.send_signal(signal.SIGINT)
    assert "Traceback" not in top.communicate(timeout=30)[1]
    os.close(screen)


def test_a_pipeline_says_what_waits_and_what_to_retry(module_mesh, tmp_path):
    client, flag = module_mesh.client(), tmp_path / "flag"
    first, sweep, paired = client.submit_many(
        [
            berth.JobSpec(["test", "-e", flag], name="first", cluster_selector="at=here"),
            berth.JobSpec(["true"], name="sweep", after="first", group=berth.GroupSpec(2)),
            berth.JobSpec(["true"], name="paired", after_each="sweep", group=berth.GroupSpec(2)),
        ]
    ).ids
    assert client.wait(paired, timeout=60).state == "cancelled"
    for job_id in (sweep, paired, next(client.list(group=paired)).id):
        assert f'"berth retry {first}"' in client.explain(job_id).remedy

    flag.touch()
    client.retry(first)
    assert client.wait(paired, timeout=60).state == "succeeded"

    held = client.submit(berth.JobSpec(["true"], name="gate", hold=True, group=berth.GroupSpec(2)))
    member = next(client.list(group=held)).id
    last = module_mesh.cli("run", "-d", "--after", f"{member}\n{paired}", "--", "true").stdout.strip()
    follower = client.submit(berth.JobSpec(["true"], after_each=held, group=berth.GroupSpec(2)))
    assert [(job.waiting, job.held) for job in client.list(ids=[member, last])] == [(False, True), (True, False)]
    assert client.get(last).details.dependencies == (berth.Dependency(kind="success", jobs=(paired, member)),)
    why = {job_id: client.explain(job_id) for job_id in (held, member, last, follower)}
    assert [each.reason for each in why.values()] == ["held", "held", "dependency", "dependency"]
    assert f'"berth release {held}"' in why[member].remedy
    assert why[last].summary == f'it waits for the success of job {member} ("gate-0", held)'

    graph = client.graph(member)
    assert [job.id for job in graph.jobs] == [first, sweep, paired, held, last, follower]
    assert (graph.jobs[4].dependencies[0].jobs, graph.truncated) == ((paired, held), False)
    assert "succeeded: 2 succeeded" in module_mesh.cli("graph", last).stdout

    with client_with(module_mesh, make_token(module_mesh, "onlooker")) as other:
        assert (other.get(last).waiting, other.get(last).details) == (True, None)
        assert other.explain(last).summary == "it is queued (dependency)"
        with pytest.raises(berth.AccessDeniedError):
            other.graph(last)
    client.cancel(held)


def test_a_large_pipeline_is_drawn_around_the_job_asked_for(module_mesh):
    client = module_mesh.client()
    fan = [berth.JobSpec(["true"], after="hub") for _ in range(600)]
    hub, *_, leaf = client.submit_many([berth.JobSpec(["true"], name="hub", hold=True), *fan]).ids
    graph = client.graph(leaf)
    assert (len(graph.jobs), graph.truncated) == (500, True)
    assert {hub, leaf} <= {job.id for job in graph.jobs}
    client.cancel(hub)


def test_shares_keep_their_device_through_restarts_and_show_in_nodes_and_top(mesh, worker, nvidia):
    client = mesh.client()

    def start(place, gpu, mib):
        script = f"echo $$, GPU-aa, {mib} >> {nvidia.programs}; echo $CUDA_VISIBLE_DEVICES $BERTH_GPU_SHARE"
        spec = berth.JobSpec(["sh", "-c", f"{script}; exec sleep 300"], cluster_selector=f"at={place}", gpu=gpu)
        job_id = client.submit(spec)
        return job_id, wait_until(lambda: client.get(job_id).state == "running" and output(client, job_id)).split()

    places = {"here": "0", "metal": "GPU-aa"}  # The worker has MPS, under which a device goes by its UUID.
    greedy = [start(place, 0.25, 5000)[0] for place in places]
    worker.kill()
    for place in places:
        mesh.kill(f"agent-{place}")
    wait_until(lambda: len(client.nodes().nodes) == 2, interval=0.1)
    worker.start().joined()
    for place, device in places.items():
        assert start(place, 1, 1)[1] == ["1"]
        modest, seen = start(place, 0.5, 3000)
        assert seen == [device, "0.5"]

    for node in client.nodes().nodes:
        assert [(gpu.id, gpu.state, gpu.used_thousandths) for gpu in node.gpus] == [
            ("0", "shared", 750),
            ("1", "whole", 1000),
        ]
        assert node.used["nvidia.com/gpu"] == node.capacity["nvidia.com/gpu"] == 2
        assert not any("berth/gpu" in name for name in (*node.used, *node.capacity))
    assert mesh.cli("nodes").stdout.count(" 0=0.75,1=whole ") == 2
    host = hosts(client)["left"]
    assert (host.total["nvidia.com/gpu"], host.offered["nvidia.com/gpu"]) == (2, 0)

    ids = [*greedy, modest]
    is_told = _shares_drivers_pids()  # In a container, the driver's pids mean nothing.
    expected = [(5000 * MIB, 4000 * MIB, True)] * 2 + [(3000 * MIB, 8000 * MIB, False)]
    expected = expected if is_told else [(None, allowed, False) for _, allowed, _ in expected]

    def figures():
        uses = {each.job.id: each.use for each in client.measure(ids=ids)}
        return [(uses[each].gpu_memory_bytes, uses[each].gpu_share_bytes, uses[each].over_gpu_share) for each in ids]

    wait_until(lambda: figures() == expected, interval=0.1)
    shown = mesh.cli("top", greedy[0])
    assert shown.stdout.split()[-2:] == ["4.88Gi/3.91Gi!" if is_told else "unknown/3.91Gi", "0.25"]
    assert ("more than its share" in shown.stderr) == is_told
