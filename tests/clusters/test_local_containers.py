"""The runner with real containers, of podman and of Docker."""

import asyncio
import os
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from berth_connectors.interface import RefusalKind
from berth_connectors.local import container_shim, engines
from berth_connectors.local.cgroups import Cgroups
from berth_connectors.local.engines import find_engine
from berth_core.errors import InputError
from berth_core.model import GPU_SHARE, PORTS, Ability, EndReason, Phase, Rules, Shape
from tests.support.connector_contract import until, with_open_driver
from tests.support.connector_drivers import LocalDriver
from tests.support.docker import private_docker
from tests.support.memory_store import with_files, with_store
from tests.support.mesh import wait_until
from tests.support.nvidia import Nvidia
from tests.support.podman import IMAGE, private_podman
from tests.support.registry import registry
from tests.support.users import make_token

SHAPE = Shape(((PORTS, 1), ("pods", 1)), Rules(needs=(Ability.CONTAINERS,)))
POLITE = "trap 'exit 0' TERM; echo ready; sleep 300 & wait"


@pytest.fixture(scope="module")
def podman():
    with private_podman() as podman:
        yield podman


@pytest.fixture(scope="module")
def docker():
    with private_docker() as docker:
        yield docker


@pytest.fixture
def engine(request):
    return request.getfixturevalue(getattr(request, "param", "podman"))


with_both_engines = pytest.mark.parametrize("engine", ["podman", "docker"], indirect=True)
with_docker = pytest.mark.parametrize("engine", ["docker"], indirect=True)


@pytest.fixture
def driver(tmp_path, engine, monkeypatch):
    for name, value in engine.env.items():
        monkeypatch.setenv(name, value)
    yield with_store(LocalDriver(tmp_path))
    assert engine.containers() == []


def pod(script=None, spec=None, **container):
    command = {"command": ["sh", "-c", script.replace("$", "$$")]} if script else {}
    return {"spec": {"containers": [{"image": IMAGE} | command | container], **(spec or {})}}


async def ending(driver, pod):
    uid = await driver.run(pod, shape=SHAPE)
    status = await driver.reach(uid, Phase.ENDED)
    return status, (await driver.log(uid)).decode()


async def ready(driver, pod):
    uid = await driver.run(pod, shape=SHAPE)
    assert await anext(driver.connector.read_log(uid, 0, follow=True)) == b"ready\n"
    return uid


async def shim_of(driver, uid):
    started = driver.state_dir / "runs" / uid / "started"
    *_, client, _ = await until(lambda: started.exists() and started.read_text().split())
    return psutil.Process(int(client)).parent()


@with_both_engines
@with_open_driver
async def test_a_users_text_stays_text(driver):
    values = {"A": " --privileged 'x\" #", "B": "one\n--volume=/:/host", "CONTAINERS_CONF": "/missing"}
    script = f'printf "%s|" "$0" "$1" "$A" "$B" "$CONTAINERS_CONF" "$PWD"; test -e {driver.folder} || exit 125'
    env = [{"name": name, "value": value} for name, value in values.items()]
    status, log = await ending(driver, pod(script, args=["--rm", "-v"], env=env, workingDir="/tmp"))
    assert log.split("|") == ["--rm", "-v", *values.values(), "/tmp", ""]
    assert (status.reason, status.exit_code) == (EndReason.FAILED, 125)  # Also the engine's code for its own faults.

    for image in ("--privileged", "oci:folder", "docker-archive:/box.tar", "dir:5000/a", "/a", "a/../b"):
        refusal = await driver.create(pod("true", image=image), shape=SHAPE)
        assert (refusal.kind, "is not the name of one" in refusal.message) == (RefusalKind.REJECTED, True)
    for name in ("#A", "A*", " A", "NVIDIA_VISIBLE_DEVICES", "BERTH_PORTS"):
        assert name in (await driver.create(pod("true", env=[{"name": name}]), shape=SHAPE)).message


@with_both_engines
@with_open_driver
async def test_each_way_to_fail_has_its_reason(driver):
    hungry = pod("head -c 200000000 /dev/zero | tail", resources={"limits": {"memory": "24Mi", "cpu": "900m"}})
    late = pod(spec={"activeDeadlineSeconds": 2, "terminationGracePeriodSeconds": 0})
    pods = [pod(command=["missing"]), pod("true", image="localhost/absent:1"), hungry, late]
    missing, absent, hungry, late = [status for status, _ in await asyncio.gather(*(ending(driver, p) for p in pods))]
    assert (missing.reason, missing.exit_code) == (EndReason.START_FAILED, 127)
    assert (absent.reason, "localhost/absent:1" in absent.message) == (EndReason.START_FAILED, True)
    assert (hungry.reason, hungry.exit_code) == (EndReason.OUT_OF_MEMORY, 137)
    assert "unknown" not in hungry.message
    assert late.reason == EndReason.TIME_LIMIT


@pytest.fixture
def docker_hears_late(tmp_path, docker, monkeypatch):
    """Its `inspect` answers as it does when the container's exit has overtaken the news of the kill."""
    real = shutil.which("docker", path=docker.env["PATH"])
    (client := tmp_path / "late" / "docker").parent.mkdir()
    client.write_text(
        f"""#!/bin/sh
        [ "$2" = inspect ] || exec {real} "$@"
        {real} "$@" | sed 's/"OOMKilled":true/"OOMKilled":false/'"""
    )
    client.chmod(0o755)
    monkeypatch.setitem(docker.env, "PATH", f"{client.parent}{os.pathsep}{docker.env['PATH']}")


@pytest.mark.usefixtures("docker_hears_late")
@with_docker
@with_open_driver
async def test_a_kill_for_memory_is_named_though_docker_hears_of_it_after_the_exit(driver):
    hungry, limits = "head -c 200000000 /dev/zero | tail", {"limits": {"memory": "24Mi"}}
    pods = [pod(script, resources=limits) for script in (hungry, f"{hungry} || exit 3", "exit 137")]
    ends = [status for status, _ in await asyncio.gather(*(ending(driver, each) for each in pods))]
    assert [(end.reason, end.exit_code) for end in ends] == [
        (EndReason.OUT_OF_MEMORY, 137),
        (EndReason.OUT_OF_MEMORY, 3),
        (EndReason.FAILED, 137),
    ]


@with_open_driver
async def test_a_container_outlives_the_agent_and_gets_its_grace(driver, podman):
    uid = await ready(driver, pod("trap 'echo bye; exit 7' TERM; echo ready; sleep 300 & wait"))
    if (cgroups := Cgroups()).is_version_1:
        pid = podman("inspect", "--format={{.State.Pid}}", f"berth-{uid}").strip()
        assert any(pid in procs.read_text().split() for procs in cgroups.parents["memory"].glob("*/cgroup.procs"))
    await driver.restart()
    assert driver.found[uid].status.phase == Phase.RUNNING
    await driver.call("stop", uid)
    status = await driver.reach(uid, Phase.ENDED)
    assert (status.reason, status.exit_code, await driver.log(uid)) == (EndReason.CANCELLED, 7, b"ready\nbye\n")


@with_both_engines
@with_open_driver
async def test_a_container_does_not_outlive_its_shim(driver):
    uid = await ready(driver, pod("echo ready; sleep 300"))
    (await shim_of(driver, uid)).kill()
    assert (await driver.reach(uid, Phase.ENDED)).reason == EndReason.NODE_LOST


@with_both_engines
@with_open_driver
async def test_a_containers_shared_memory_and_threads_follow_its_resources(driver):
    async def sizes(**resources):
        script = "echo $(($(stat -f -c '%b * %S' /dev/shm) >> 20)) ${OMP_NUM_THREADS-0}"
        return tuple(map(int, (await ending(driver, pod(script, resources=resources)))[1].split()))

    assert await sizes(requests={"memory": "300Mi", "cpu": "1500m"}) == (300, 2)
    assert await sizes(requests={"memory": "300Mi"}, limits={"memory": "1Gi"}) == (1024, 0)
    assert await sizes() == (pytest.approx(psutil.virtual_memory().total / 2**21, abs=1), 0)


@with_docker
@with_open_driver
async def test_docker_pulls_an_image_and_its_progress_stays_out_of_the_log(driver, engine):
    with registry("box", listener=engine.listener()) as address:
        status, log = await ending(driver, pod("echo out", image=f"{address}/box"))
    assert (status.reason, log) == (EndReason.COMPLETED, "out\n")


@with_docker
@with_open_driver
async def test_an_engines_whole_error_is_kept(driver):
    status, log = await ending(driver, pod("true", image="localhost/Box"))
    assert (status.reason, "must be lowercase" in log) == (EndReason.START_FAILED, True)
    status, log = await ending(driver, pod("true", image="localhost/absent:1"))
    assert len(log.splitlines()) > 1
    assert all(line in status.message for line in log.splitlines())


@with_open_driver
async def test_podman_takes_a_short_name_for_a_local_image_or_else_for_one_of_docker_hub(driver, podman, monkeypatch):
    with registry("pytorch/pytorch", "library/plain") as address:
        for name, value in podman.pulling_from(address).items():
            monkeypatch.setenv(name, value)
        await driver.restart()
        for image in ("pytorch/pytorch", "plain", IMAGE.removeprefix("localhost/")):
            status, log = await ending(driver, pod("echo out", image=image))
            assert (status.reason, log) == (EndReason.COMPLETED, "out\n")
        status, _ = await ending(driver, pod("true", image="pytorch/absent"))
    assert (status.reason, "docker.io/pytorch/absent" in status.message) == (EndReason.START_FAILED, True)


@with_both_engines
@with_open_driver
async def test_a_container_that_reopens_its_output_keeps_its_log(driver):
    status, log = await ending(driver, pod("echo one >&2; echo two > /dev/stderr; echo three >&2"))
    assert (status.reason, log) == (EndReason.COMPLETED, "one\ntwo\nthree\n")


@with_docker
@pytest.mark.parametrize("way", ["engine", "engine, back before it is asked", "container"])
@with_open_driver
async def test_a_container_that_its_engine_stops_is_lost_though_it_would_exit_0(driver, engine, way):
    uid = await ready(driver, pod(POLITE))
    shim = await shim_of(driver, uid)
    if way == "container":
        engine("stop", "--time=30", f"berth-{uid}")
    else:
        if way != "engine":
            shim.suspend()
        engine.stop()
        engine.start()
        if way != "engine":  # Otherwise it may have ended with its run.
            shim.resume()
    assert (await driver.reach(uid, Phase.ENDED)).reason == EndReason.NODE_LOST


@with_docker
@with_open_driver
async def test_a_container_that_exits_137_by_itself_has_failed(driver):
    status, _ = await ending(driver, pod("exit 137"))
    assert (status.reason, status.exit_code) == (EndReason.FAILED, 137)


@with_open_driver
async def test_a_container_that_exits_0_as_the_machine_shuts_down_is_lost(driver, podman):
    uid = await ready(driver, pod(POLITE))
    shim = await shim_of(driver, uid)
    shim.suspend()
    shim.terminate()
    os.kill(int(podman("inspect", "--format={{.State.Pid}}", f"berth-{uid}")), signal.SIGTERM)
    await until(lambda: all(client.status() == psutil.STATUS_ZOMBIE for client in shim.children()))
    shim.resume()
    status = await driver.reach(uid, Phase.ENDED)
    assert (status.reason, status.exit_code) == (EndReason.NODE_LOST, 0)


def test_a_docker_client_with_no_engine_does_not_count(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text("""#!/bin/sh\necho '{"ServerVersion": ""}'; echo cannot connect >&2\n""")
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("BERTH_CONTAINER_ENGINE", "auto")
    assert find_engine("auto", False) is None
    with pytest.raises(InputError, match="docker cannot run containers here: cannot connect"):
        find_engine("docker", False)


async def round_trip(driver, image):
    """Return who ran the job, and the mode of a private file that it left."""
    script = """#!/bin/sh -e
        echo more >> 'é/a b'; cp 'é/a b' model; chmod 600 model; ln -s $PWD/model latest
        echo 8 >> $BERTH_CHECKPOINT_DIR/step; id -u"""
    driver.store.checkpoint = driver.store.add({"step": "7\n"})
    job = pod(image=image, command=["./go.sh"]) | {"metadata": {"annotations": {}}}
    upload = {"go.sh": script, "é/a b": "first\n"}
    status, log = await ending(driver, with_files(driver, job, upload, "model\nlatest", checkpoint=True))
    assert (status.reason, status.message) == (EndReason.COMPLETED, ""), log
    assert driver.store.texts(driver.store.results[driver.uids[-1]]) == dict.fromkeys(
        ("model", "latest"), "first\nmore\n"
    )
    assert driver.store.texts(driver.store.checkpoint) == {"step": "7\n8\n"}
    return log.strip(), (driver.state_dir / "output" / driver.uids[-1] / "work/model").stat().st_mode & 0o777


@with_both_engines
@with_open_driver
async def test_an_images_own_user_can_change_its_files_and_they_are_opened_to_a_plain_agent(
    driver, engine, monkeypatch
):
    engine("create", "--name=draft", "--network=none", IMAGE, "true")
    engine("commit", "--change=USER 1234", "draft", "localhost/as-user")
    engine("rm", "draft")
    monkeypatch.setattr(engines, "os", SimpleNamespace(**vars(os) | {"geteuid": lambda: 1000}))
    assert await round_trip(driver, "localhost/as-user") == ("1234", 0o666)


@with_open_driver
async def test_an_images_chmod_does_not_outlive_its_run(driver, engine, monkeypatch):
    script = "cd /bin; printf '#!/bin/sh\\nexec sleep 300' >new; chmod +x new; mv new chmod"
    engine("run", "--name=draft", "--network=none", IMAGE, "sh", "-ec", script)
    engine("commit", "draft", "localhost/stuck")
    engine("rm", "draft")
    monkeypatch.setattr(engines, "os", SimpleNamespace(**vars(os) | {"geteuid": lambda: 1000}))
    monkeypatch.setattr(container_shim, "_ENGINE_SECONDS", 3)
    job = pod("touch out", image="localhost/stuck") | {"metadata": {"annotations": {}}}
    status, _ = await ending(driver, with_files(driver, job, keep="out"))
    assert (status.reason, engine.containers()) == (EndReason.COMPLETED, [])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@with_open_driver
async def test_a_container_of_an_account_has_its_files(driver):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o711)
        driver.settings = {"users": {"vision": "61001"}, "workDir": Path(folder)}
        await driver.restart()
        assert await round_trip(driver, IMAGE) == ("61001", 0o600)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_mesh_runs_mapped_users_jobs_and_tells_the_others_why_not(make_mesh, podman):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o711)
        cluster = {"name": "here", "connector": "local", "users": {"ann": "61001"}, "workDir": folder}
        mesh = make_mesh({"clusters": [cluster]}, env=podman.env)
        ann, bob = ({"BERTH_ADDRESS": mesh.address, "BERTH_TOKEN": make_token(mesh, user)} for user in ("ann", "bob"))
        script = ["sh", "-c", "id -u; grep CapEff /proc/self/status; echo $BERTH_PORTS > /dev/stdout"]
        for place in (["--image", IMAGE], ["--workdir", "/"]):
            uid, _, capabilities, ports = mesh.cli("run", *place, "--ports=2", "--", *script, env=ann).stdout.split()
            assert (uid, int(capabilities, 16), len(set(ports.split(",")))) == ("61001", 0, 2)
        job_id = mesh.cli("run", "--detach", "--", "true", env=bob).stdout.strip()
        wait_until(lambda: 'no Unix account for the user "bob"' in mesh.cli("why", job_id, env=bob).stdout)
        mesh.down()


@with_both_engines
@with_open_driver
async def test_a_containers_use_is_sampled_from_its_cgroup_or_its_engine(driver, request):
    script = "head -c 30000000 /dev/zero > /dev/shm/held; while :; do :; done"
    limits = {"resources": {"limits": {"memory": "64Mi", "cpu": "200m"}}}
    uid = await driver.run(pod(script, {"terminationGracePeriodSeconds": 0}, **limits), shape=SHAPE)
    async with asyncio.timeout(60):
        while not (use := (await driver.connector.measure([uid])).get(uid)) or use.problem or use.memory_bytes < 3e7:
            await asyncio.sleep(0.05)
    assert 0 < use.cpu_millicores < 500
    await driver.connector.stop([uid])
    recorded = (await driver.reach(uid)).use
    assert (recorded.sampled, 3e7 < recorded.peak_memory_bytes < 4e7) == (True, True)
    # This Docker has a PID namespace of its own, and an engine tells no total of CPU time.
    assert bool(recorded.cpu_seconds) == (request.node.callspec.params["engine"] == "podman")


@with_both_engines
@with_open_driver
async def test_a_share_in_a_container_gets_its_device_and_reaches_mps(driver, engine, tmp_path, monkeypatch):
    nvidia, kind = Nvidia(tmp_path / "nvidia", monkeypatch), engine.env["BERTH_CONTAINER_ENGINE"]
    # The engine has no real device to pass in, so that one option is noted and left out.
    sift = f'case $word in --device=*|--gpus=*) echo "$word" > {tmp_path}/device;; *) set -- "$@" "$word";; esac'
    nvidia.script(kind, f'#!/bin/sh\nfor word; do shift; {sift}; done\nexec {shutil.which(kind)} "$@"\n')
    driver.runner_settings = {"mpsDir": nvidia.pipes}
    await driver.restart()
    script = "echo $BERTH_GPU_SHARE $NVIDIA_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES; ls $CUDA_MPS_PIPE_DIRECTORY"
    shape = Shape(((GPU_SHARE, 250), ("pods", 1)), Rules(needs=(Ability.CONTAINERS, Ability.GPU_SHARES)))
    await driver.create(pod("true"), shape=shape, slot=0)
    uid = await driver.run(pod(f"{script}; readlink /proc/self/ns/ipc"), shape=shape, slot=1)
    assert await driver.words(uid) == ["0.25", "1", "GPU-bb", "control", os.readlink("/proc/self/ns/ipc")]
    assert (tmp_path / "device").read_text().strip() in ("--device=nvidia.com/gpu=1", '--gpus="device=1"')
