"""A mesh with a local, a hosts and a simulated cluster, and one worker, run by any version of Berth."""

import json
import subprocess
from contextlib import contextmanager

from tests.support.ports import free_address

_NODES = [{"name": name, "capacity": {"cpu": 8, "memory": "8Gi"}, "labels": {"rack": name}} for name in "abcd"]
_CONFIG = {
    "clusters": [
        {"name": "here", "connector": "local", "capacity": {"cpu": 4}, "labels": {"site": "here"}},
        {"name": "metal", "connector": "hosts", "labels": {"site": "metal"}},
        {"name": "what-if", "connector": "simulated", "nodes": "nodes.json", "labels": {"site": "what-if"}},
    ],
    "pools": [{"name": "default"}, {"name": "spare"}],
    "autoscaling": {
        "intervalSeconds": 0.5,
        "rules": [{"name": "small", "cluster": "metal", "minIdle": 1, "maxIdle": 2, "cooldownSeconds": 1}],
    },
}
_WORKER = ["worker", "--name", "one", "--no-isolation", "--capacity", "cpu=4", "--vm-id", "vm-1"]


def configure(folder, ledger_url=None):
    (folder / "nodes.json").write_text(json.dumps(_NODES))
    # Left to itself, the first release may give its workers a port that it has promised to a service.
    listen = {"workerListen": free_address()}
    clusters = [each | listen if each["connector"] == "hosts" else each for each in _CONFIG["clusters"]]
    config = _CONFIG | {"clusters": clusters} | ({"ledger": ledger_url} if ledger_url else {})
    (folder / "berth.yaml").write_text(json.dumps(config))


@contextmanager
def running(build, folder, worker_build=None):
    """Start the services and the worker as the manual says to, and yield the worker. Jobs outlive the block."""
    if "ledger" in json.loads((folder / "berth.yaml").read_text()):
        build.run(folder, "berth", "migrate", "--config", "berth.yaml")
    try:
        build.run(folder, "berth", "up", "--detach", "--config", "berth.yaml", "--listen", "127.0.0.1:0")
        worker_build = worker_build or build
        command, env = [worker_build.python, "-m", "berth", *_WORKER], worker_build.environment(folder)
        with (
            open(folder / "worker.log", "w") as log,
            subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log) as worker,
        ):
            try:
                yield worker
            finally:
                worker.terminate()
    finally:
        build.run(folder, "berth", "down")
