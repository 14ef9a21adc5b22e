"""Real PyTorch makes one world of a gang, with no flags."""

import os

import pytest

from tests.support.kubernetes.programs import PROJECT
from tests.support.workers import Worker, hosts_cluster

TORCH = PROJECT / ".torch" / "bin"
MESH_CONFIG = {"clusters": [{"name": "here", "connector": "local", "nodeLabels": {"on": "local"}}, hosts_cluster()]}
TRAIN = """
import torch, torch.distributed as world
world.init_process_group("gloo")
total = torch.tensor(world.get_rank() + 1)
world.all_reduce(total)
print(f"rank {world.get_rank()} of {world.get_world_size()} has {total.item()}.")
world.destroy_process_group()
"""

pytestmark = pytest.mark.skipif(not os.path.exists(TORCH / "torchrun"), reason="needs `make torch`")


@pytest.fixture(scope="module", autouse=True)
def workers(module_mesh):
    started = [Worker(module_mesh, name, "--attribute", "on=workers", cpu="1") for name in ("left", "right")]
    return [worker.joined() for worker in started]


@pytest.mark.parametrize(("place", "launcher"), [("local", "torchrun"), ("workers", "torchrun"), ("local", "python")])
def test_a_gang_is_one_world(mesh, place, launcher):
    (script := mesh.folder / "train.py").write_text(TRAIN)
    cpu = "1" if place == "workers" else "100m"  # One member on each worker.
    options = ["--gang=2", f"--cpu={cpu}", f"--node-selector=on={place}", "--env=GLOO_SOCKET_IFNAME=lo"]
    output = mesh.cli("run", *options, "--", TORCH / launcher, script, timeout=150).stdout
    assert "rank 0 of 2 has 3." in output
    assert "rank 1 of 2 has 3." in output
