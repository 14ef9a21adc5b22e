"""Real PyTorch makes one world of a gang, with no flags."""

import json
import os
import shutil
import struct
import zipfile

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
FIT = """
import json, os, torch, torch.distributed as world
seen = sorted(os.listdir())
assert os.path.islink("data")
world.init_process_group("gloo")
x, y = map(float, open(f"data/rang {world.get_rank()}.txt").read().split())
slope = torch.zeros(1, requires_grad=True)
for _ in range(20):
    ((slope * x - y) ** 2).sum().backward()
    world.all_reduce(slope.grad)
    slope.data -= 0.2 * slope.grad
    slope.grad = None
os.mkdir("out")
torch.save({"slope": slope.data}, "out/modèle final.pt")
with open("out/seen.json", "w") as file:
    json.dump(seen, file)
world.destroy_process_group()
"""

pytestmark = pytest.mark.skipif(not os.path.exists(TORCH / "torchrun"), reason="needs `make torch`")


@pytest.fixture(scope="module", autouse=True)
def workers(module_mesh):
    started = [Worker(module_mesh, name, "--attribute", "on=workers", cpu="1") for name in ("left", "right")]
    return [worker.joined() for worker in started]


@pytest.mark.parametrize("launcher", ["torchrun", "python"])
def test_a_gang_is_one_world(mesh, launcher):
    (script := mesh.folder / "train.py").write_text(TRAIN)
    options = ["--gang=2", "--cpu=100m", "--node-selector=on=local", "--env=GLOO_SOCKET_IFNAME=lo"]
    output = mesh.cli("run", *options, "--", TORCH / launcher, script, timeout=150).stdout
    assert "rank 0 of 2 has 3." in output
    assert "rank 1 of 2 has 3." in output


def test_an_uploaded_project_trains_on_two_workers_and_its_model_comes_back(mesh, tmp_path):
    project = tmp_path / "mon modèle"
    files = {
        "start training.sh": f'#!/bin/sh\nexec "{TORCH}/torchrun" fit.py\n',
        "fit.py": FIT,
        "données/rang 0.txt": "1 2",  # Alone, these would give a slope of 2,
        "données/rang 1.txt": "1 4",  # and these one of 4.
        ".gitignore": "*.log\n",
        ".berthignore": "notes/\n",
        "old.log": "ignored",
        "notes/plan.txt": "ignored",
    }
    for name, text in files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    (project / "start training.sh").chmod(0o755)
    (project / "data").symlink_to("données")
    client = mesh.client()
    client.set_pool_state("default", "paused")
    options = ["--gang=2", "--cpu=1", "--node-selector=on=workers", "--env=GLOO_SOCKET_IFNAME=lo", "--detach"]
    command = ["--upload", ".", "--keep", "out/**", "--", "./start training.sh"]
    gang = mesh.cli("run", *options, *command, cwd=project).stdout.strip()
    shutil.rmtree(project)  # So no worker can see it.
    client.set_pool_state("default", "active")

    assert client.wait(gang, timeout=150).state == "succeeded", mesh.cli("logs", gang).stdout
    assert {member.node for member in client.list(group=gang)} == {"left", "right"}
    mesh.cli("download", gang, "--to", tmp_path / "results")
    for rank in "01":
        out = tmp_path / "results" / rank / "out"
        seen = json.loads((out / "seen.json").read_text())
        assert seen == sorted([".berthignore", ".gitignore", "data", "données", "fit.py", "start training.sh"])
        with zipfile.ZipFile(out / "modèle final.pt") as model:
            (weights,) = (name for name in model.namelist() if name.endswith("/data/0"))
            assert struct.unpack("f", model.read(weights)) == pytest.approx((3.0,), abs=0.01)
