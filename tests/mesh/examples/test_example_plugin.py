import json
import os
import tomllib
from pathlib import Path

import pytest

from berth import JobSpec
from tests.support.mesh import wait_until

PLUGIN = Path(__file__).resolve().parents[3] / "examples" / "plugin"
PRICES = {"dear": 9, "fair": 2, "cheap": 0.5, "dearer": 12}


@pytest.fixture
def installed(tmp_path):
    """The environment of a Python that has the example installed, with no build tool or network needed."""
    project = tomllib.loads((PLUGIN / "pyproject.toml").read_text())["project"]
    info = tmp_path / "site" / f"{project['name'].replace('-', '_')}-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n")
    with open(info / "entry_points.txt", "w") as stream:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=stream)
    return {"PYTHONPATH": os.pathsep.join([str(info.parent), str(PLUGIN)])}


def configuration(folder, place, settings):
    nodes = [
        {"name": name, "capacity": {"cpu": 4, "memory": "4Gi"}, "labels": {"example.com/price": str(price)}}
        for name, price in PRICES.items()
    ]
    (folder / "nodes.json").write_text(json.dumps(nodes))
    return {
        "clusters": [{"name": "priced", "connector": "simulated", "nodes": folder / "nodes.json"}],
        place: {"filter": ["NodePrice"], "score": [{"name": "NodePrice", "weight": 3}]},
        "pluginsConfig": [{"name": "NodePrice", "config": settings}],
    }


@pytest.mark.parametrize("place", ["samplingPlugins", "plugins"], ids=["in the agent", "in Decision"])
def test_the_plugin_ranks_and_filters_nodes_and_gives_its_reason(make_mesh, tmp_path, installed, place):
    mesh = make_mesh(configuration(tmp_path, place, {"maxPrice": 2}), env=installed)
    client = mesh.client()

    def submit(cpu, node_selector=""):
        return client.submit(JobSpec(["true"], requests={"cpu": cpu}, node_selector=node_selector))

    def node_of(job_id):
        wait_until(lambda: client.get(job_id).state in ("placed", "running"))
        return client.get(job_id).node

    rejected_everywhere = submit(1, node_selector="example.com/price in (9,12)")
    # Without the plugin's score, the second job would go to an empty node.
    assert [node_of(submit(cpu)) for cpu in (1, 1, 3)] == ["cheap", "cheap", "fair"]

    wait_until(lambda: client.explain(rejected_everywhere).reason == "no_room")
    why = mesh.cli("why", rejected_everywhere).stdout
    assert "2 cost more than 2 an hour" in why
    assert "Raise maxPrice" in why
    assert client.get(rejected_everywhere).state == "queued"


def test_a_bad_setting_stops_start_up_with_the_plugins_words(make_mesh, tmp_path, installed):
    mesh = make_mesh(configuration(tmp_path, "plugins", {"maxPrice": "low"}), env=installed, start=False)
    refusal = mesh.up(check=False)
    assert refusal.returncode != 0
    assert "maxPrice is 'low'" in refusal.stderr
