"""`make test-deploy`. The file's name keeps it out of `make test`."""

import contextlib
import json
import os
import subprocess
from datetime import datetime

import pytest

from tests.deploy.docker_engine import docker_engine
from tests.deploy.engine import INDEX_SETTINGS, ROOT, private_engine
from tests.deploy.machine import Machine
from tests.deploy.stack import SERVERS, SERVICES, Stack
from tests.support.mesh import wait_until

pytestmark = pytest.mark.timeout(1200)

SECRETS = {
    "submit": (
        "/var/lib/berth/token",
        "/credentials/database/password",
        "/credentials/tls/service.key",
        "/credentials/tls/public.key",
    ),
    "agent": ("/credentials/agent/agent.key",),
}


@pytest.fixture(scope="module")
def sources():
    listed = subprocess.check_output(["git", "ls-files", "libs", "services"], cwd=ROOT, text=True)
    return {name.partition("/")[2] for name in listed.splitlines()}


@pytest.fixture(scope="module", params=[docker_engine, private_engine], ids=["docker", "podman"])
def engine(request, sources):
    with request.param() as engine:
        engine.import_base()
        engine.build_berth()
        yield engine


@pytest.fixture(scope="module")
def stack(engine):
    for service in ("postgres", "jaeger"):
        engine.build_stand_in(service, SERVICES[service]["image"])
    stack = Stack(engine)
    stack.up()
    stack.log_in()
    return stack


def in_image(engine, script):
    return engine("run", "--rm", "--network=none", "--read-only", "--entrypoint=sh", "berth", "-c", script)


def secrets_of(stack):
    return {file: stack.exec(service, "cat", file) for service, files in SECRETS.items() for file in files}


def test_the_image_has_every_source_file_with_its_bytecode(engine, sources, capsys):
    files = set(in_image(engine, r"find /opt/berth/lib/*/site-packages -type f -printf '%P\n'").splitlines())
    compiled = {name.replace("__pycache__/", "").partition(".cpython")[0] + ".py" for name in files if ".pyc" in name}
    assert "berth_rebalancer/main.py" in sources
    assert not sources - files
    assert not {name for name in sources if name.endswith(".py")} - compiled
    size, base = (int(engine("image", "inspect", "-f", "{{.Size}}", name)) for name in ("berth", "berth-base"))
    with capsys.disabled():
        print(f"\nthe image has {size / 1e6:.0f} MB, of which {base / 1e6:.0f} MB are its base")


def test_every_module_imports_in_the_image(engine, sources):
    modules = {name.removesuffix(".py").removesuffix("/__init__") for name in sources if name.endswith(".py")}
    names = ", ".join(sorted(name.replace("/", ".") for name in modules if not name.endswith("__main__")))
    assert in_image(engine, f"python -c 'import {names}; print(berth.__file__)'").startswith("/opt/berth/")


def test_the_image_keeps_no_index_setting_and_no_credential(engine):
    described = engine("image", "inspect", "berth") + engine("history", "--no-trunc", "berth")
    assert not [name for name in INDEX_SETTINGS if (os.environ.get(name) or name) in described]
    assert "PIP_" not in in_image(engine, "env")
    assert in_image(engine, "find / -xdev -name pip.conf -o -name pip-cert; ls -A /var/lib/berth") == ""


def test_the_health_check_fails_where_nothing_serves(engine):
    soon = ("--health-start-period=1ms", "--health-interval=1s", "--health-retries=1") * (engine.program == "docker")
    engine("run", "--detach", "--name=idle", "--network=none", *soon, "--init", "--entrypoint=sleep", "berth", "600")
    wait_until(lambda: engine.health("idle") == "unhealthy", interval=1)
    engine("rm", "--force", "idle")


def test_each_service_starts_once_what_it_depends_on_is_ready(stack):
    if stack.engine.program == "podman":
        pytest.skip("podman-compose 1.0 waits for no condition")
    found = {service: stack.inspect(service) for service in SERVICES}
    assert [service for service, each in found.items() if each["RestartCount"]] == []
    for first, then in (("credentials", "postgres"), ("credentials", "agent"), ("migrate", "submit")):
        ended, started = found[first]["State"]["FinishedAt"], found[then]["State"]["StartedAt"]
        assert found[first]["State"]["Status"] == "exited"
        assert datetime.fromisoformat(ended) < datetime.fromisoformat(started)


def test_a_job_from_outside_finishes_and_is_traced(stack):
    assert stack.run_job("echo hello from $(id -u)") == "hello from 10001\n"

    def traced():
        answer = stack.engine.run("curl", "-sS", "--noproxy", "*", "http://127.0.0.1:16686/api/services")
        return set(json.loads(answer.stdout)["data"])

    wait_until(
        lambda: traced() >= {f"berth-{name}" for name in SERVERS if name not in ("rebalancer", "console")}, interval=1
    )


@pytest.mark.parametrize("service", [*SERVERS, "worker"])
def test_a_service_has_no_privileges_and_a_read_only_root(stack, service):
    lines = stack.exec(service, "cat", "/proc/1/status", "/proc/1/mounts").splitlines()
    facts = {line.split()[0]: line.split()[1:] for line in lines}
    assert facts["Uid:"] == ["10001"] * 4
    assert (int(facts["CapBnd:"][0], 16), facts["NoNewPrivs:"]) == (0, ["1"])
    (root,) = (line.split() for line in lines if line.split()[1:2] == ["/"])
    assert "ro" in root[3].split(",")


def test_ports_are_published_on_loopback_alone(stack):
    listed = "".join(
        stack.engine("port", stack.engine.container(service)) for service in (*SERVERS, "postgres", "jaeger")
    )
    assert {line.split()[-1] for line in listed.splitlines()} == {"127.0.0.1:7443", "127.0.0.1:7480", "127.0.0.1:16686"}


def test_a_job_sees_no_credential_but_the_workers_own(stack):
    assert stack.run_job("find /credentials -type f | sort").split() == [
        "/credentials/worker/ca.crt",
        "/credentials/worker/worker-token",
    ]
    seen = stack.run_job("env; grep -rIh '' /credentials /var/lib/berth --exclude-dir=output")
    assert stack.exec("agent", "cat", "/credentials/agent/worker-token") in seen
    assert not [file for file, secret in secrets_of(stack).items() if secret.strip() in seen]


def test_a_second_start_keeps_credentials_and_jobs(stack):
    stack.run_job("echo before", "--name", "kept")
    (job,) = (job for job in stack.report("list") if job["name"] == "kept")
    before = secrets_of(stack)
    stack.compose("down", "--timeout", "10")
    assert stack.engine("ps", "--all", "--quiet") == ""
    stack.up()
    assert secrets_of(stack) == before
    assert stack.run_job("echo after") == "after\n"
    assert stack.report("get", job["id"])["state"] == "succeeded"
    assert stack.berth("logs", job["id"]) == "before\n"


def test_a_cluster_is_added_by_an_entry_in_remote_clusters(stack):
    folder = stack.engine.folder / "east"
    folder.mkdir()
    for name in ("ca.crt", "agent.crt", "agent.key"):
        (folder / name).write_text(stack.exec("agent", "cat", f"/credentials/agent/{name}"))
    (folder / "east.yaml").write_text(
        "clusters: [{name: east, connector: local}]\ntls: {ca: ca.crt, cert: agent.crt, key: agent.key}\n"
    )
    stack.engine(
        *("run", "--detach", "--name=east", "--network=berth_scheduler", "--read-only"),
        *("--volume=east:/var/lib/berth", f"--volume={folder}:/etc/berth:ro", "berth"),
        *("serve", "agent", "--config=/etc/berth/east.yaml", "--listen=0.0.0.0:7444"),
    )
    started = stack.inspect("submit")["State"]["StartedAt"]
    file = stack.folder / "config/scheduler.yaml"
    edited = file.read_text().replace("\nremoteClusters:\n", '\nremoteClusters:\n  east: {address: "east:7444"}\n')
    file.with_suffix(".new").write_text(edited)
    file.with_suffix(".new").replace(file)  # As editors save.
    wait_until(lambda: any(node["cluster"] == "east" for node in stack.report("nodes")), interval=1)
    stack.berth("clusters", "cordon", "compose")
    assert stack.run_job("ls /etc/berth/east.yaml") == "/etc/berth/east.yaml\n"
    stack.berth("clusters", "uncordon", "compose")
    assert stack.inspect("submit")["State"]["StartedAt"] == started


def test_under_systemd_runs_outlast_every_restart(engine):
    if engine.program != "docker":
        pytest.skip("one engine is enough to hold systemd")
    with contextlib.closing(Machine(engine)) as machine:
        machine(r"printf 'clusters:\n- {name: here, connector: local, labels: {name: here}}\n' > /etc/berth/berth.yaml")
        machine("systemctl enable --now berth-mesh")
        assert machine("stat -c '%U %a' /var/lib/berth") == "berth 700\n"
        machine("""
            cd /etc/berth; umask 077; set -f
            echo '- {name: rack, connector: hosts, labels: {name: rack}, workerListen: "127.0.0.1:7448"}' >> berth.yaml
            systemctl reload berth-mesh
            berth hosts invite box > worker.token
            berth clusters invite edge > agent.token
            echo 'clusters: [{name: edge, connector: local, labels: {name: edge}}]' > agent.yaml
            echo BERTH_WORKER_OPTIONS=--name box --user *=nobody --agent 127.0.0.1:7448 \
                --join-token-file $PWD/worker.token > worker.env
            echo BERTH_AGENT_OPTIONS=--join 127.0.0.1:7443 --join-token-file $PWD/agent.token > agent.env
            systemctl enable --now berth-worker berth-agent
        """)
        units = {"here": "berth-mesh", "rack": "berth-runs", "edge": "berth-runs"}
        script = "grep ^0:: /proc/self/cgroup; until [ -e /etc/berth/done ]; do sleep 1; done"
        wait_until(lambda: {node["cluster"] for node in machine.report("nodes")} == units.keys(), interval=1)
        start = "berth run --detach --cpu 100m --cluster-selector name={} -- sh -c '{}'"
        jobs = {name: machine(start.format(name, script)).strip() for name in units}
        for name, job in jobs.items():
            assert f"/{units[name]}.service" in wait_until(lambda job=job: machine(f"berth logs {job}"), interval=1)

        machine("systemctl restart berth-mesh berth-worker berth-agent")
        machine("systemctl stop berth-mesh; test ! -e /var/lib/berth/address; systemctl start berth-mesh")
        machine("systemctl kill --kill-whom=main --signal=KILL berth-mesh")
        restarted = {"NRestarts=1", "ActiveState=active"}
        wait_until(lambda: restarted <= set(machine("systemctl show berth-mesh").splitlines()), 120, interval=1)

        machine(f"touch /etc/berth/done; berth wait {' '.join(jobs.values())}")
        for job in jobs.values():
            found = machine.report(f"get {job}")
            assert (found["state"], len(found["runs"])) == ("succeeded", 1)
