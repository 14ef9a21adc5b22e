"""The shipped units, as systemd reads them. `make test-deploy` runs them under it."""

import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from berth_connectors.local.cgroups import RUNS_CGROUP_VARIABLE
from tests.support.mesh import Mesh, wait_until
from tests.support.programs import run, skip_without

UNITS = Path(__file__).parents[2] / "deploy" / "systemd"


def test_systemd_finds_no_fault_in_the_units(tmp_path):
    skip_without("systemd-analyze")
    for unit in UNITS.iterdir():  # It checks that the programs exist.
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/berth/", f"{sys.prefix}/"))
    done = run("systemd-analyze", "verify", *tmp_path.iterdir())  # Most faults are only warnings.
    assert [line for line in (done.stdout + done.stderr).splitlines() if "berth-" in line] == []


@pytest.mark.parametrize("name", ["worker", "agent"])
def test_a_unit_names_the_cgroup_of_the_unit_for_runs(name):
    text = (UNITS / f"berth-{name}.service").read_text()
    unit = Path(text.partition(f"Environment={RUNS_CGROUP_VARIABLE}=")[2].split()[0]).name
    assert "\nDelegate=" in (UNITS / unit).read_text()


@pytest.mark.parametrize("name", ["mesh", "worker", "agent"])
def test_a_unit_spares_runs_when_it_stops_and_can_start_while_they_live(name):
    settings = settings_of(name)
    assert (settings["KillMode"], settings["OOMPolicy"]) == ("process", "continue")
    assert not settings.keys() & {"Delegate", "PrivateTmp", "DynamicUser"}


def settings_of(name):
    lines = (UNITS / f"berth-{name}.service").read_text().splitlines()
    return dict(line.split("=", 1) for line in lines if "=" in line and not line.startswith("#"))


def test_the_command_lines_of_the_mesh_and_the_agent_start_say_so_reload_join_and_stop(tmp_path):
    def arguments(name, key, options=""):
        line = settings_of(name)[key].replace(f"$BERTH_{name.upper()}_OPTIONS", options)
        line = line.replace("/var/lib/berth", str(mesh.state_dir)).replace("/etc/berth", str(tmp_path))
        return line.removeprefix("/opt/berth/bin/berth ").split()

    mesh = Mesh(tmp_path, {"defaultCluster": False})
    mesh.write_config()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, ExitStack() as undo:
        undo.callback(mesh.close)
        systemd.bind(f"\0{tmp_path}")
        systemd.settimeout(120)
        start = arguments("mesh", "ExecStart", "--listen 127.0.0.1:0")
        supervisor = mesh.spawn(*start, env={"NOTIFY_SOCKET": f"@{tmp_path}"})
        assert systemd.recv(100) == b"READY=1"

        mesh.config = {"clusters": [{"name": "lab", "connector": "local"}]}
        mesh.write_config()
        assert mesh.cli(*arguments("mesh", "ExecReload")).stdout == "added lab\n"

        (tmp_path / "token").write_text(mesh.cli("clusters", "invite", "edge").stdout)
        (tmp_path / "agent.yaml").write_text("clusters: [{name: edge, connector: local}]")
        agent = mesh.spawn(*arguments("agent", "ExecStart", f"--join {mesh.address} --join-token-file token"))
        client = mesh.client()
        wait_until(lambda: {node.cluster for node in client.nodes().nodes} == {"lab", "edge"}, interval=0.2)

        for process in (agent, supervisor):
            process.terminate()
            assert process.wait(60) == 0
