"""`berth reload`."""

import json
import stat

import pytest

from tests.support.mesh import Mesh, is_alive

SCHEDULER = ("supervisor", "submit", "sampler", "decision", "commit", "rebalancer")


def local(name, **settings):
    return {"name": name, "connector": "local", **settings}


def reload(mesh, config, *options):
    (mesh.folder / "berth.yaml").write_text(json.dumps({"services": {"console": []}} | config))
    return mesh.cli("reload", *options, check=False)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("reload"), {"clusters": [local("a"), local("b")]}) as mesh:
        yield mesh


def test_clusters_change_while_the_scheduler_runs(running):
    before = running.pids()
    running.config = {"clusters": [local("b", labels={"tier": "new"}), local("c", labels={"tier": "third"})]}
    result = reload(running, running.config | {"reservationSeconds": 9})
    assert result.stdout == "added c\nchanged b\nremoved a\n", result.stderr
    assert result.stderr.count("warning") == 1
    assert result.stderr.endswith(": reservationSeconds\n")

    after = running.pids()
    assert list(after) == [*SCHEDULER, "agent-b", "agent-c"]
    assert [after[name] for name in SCHEDULER] == [before[name] for name in SCHEDULER]
    assert not is_alive(before["agent-a"])
    assert not is_alive(before["agent-b"])
    ready = {each.name: each.labels.get("tier") for each in running.client().clusters() if each.ready}
    assert ready == {"b": "new", "c": "third"}
    assert running.cli("run", "--cluster-selector", "tier=third", "--", "echo", "here").stdout == "here\n"
    assert stat.S_IMODE((running.state_dir / "mesh.yaml").stat().st_mode) == 0o600


def test_the_same_file_changes_nothing(running):
    before = running.pids()
    assert reload(running, running.config, "--config", "berth.yaml").stdout == "no cluster has changed\n"
    assert running.pids() == before


@pytest.mark.parametrize(
    ("cluster", "others", "words"),
    [
        (local("d", lables={}), {}, 'did you mean "labels"'),
        (local("d", pool="new"), {"pools": [{"name": "default"}, {"name": "new"}]}, "needs a restart (pools)"),
        ({"name": "d", "connector": "simulated", "nodes": "absent.yaml"}, {}, "agent-d did not start: "),
    ],
)
def test_a_bad_change_leaves_the_mesh_as_it_was(running, cluster, others, words):
    resolved = running.state_dir / "mesh.yaml"
    before = running.pids(), resolved.read_text()
    result = reload(running, {"clusters": [*running.config["clusters"], cluster]} | others)
    assert result.returncode == 1
    assert words in result.stderr
    assert (running.pids(), resolved.read_text()) == before


def test_there_must_be_a_mesh(tmp_path):
    assert "not running" in Mesh(tmp_path).cli("reload", check=False).stderr
