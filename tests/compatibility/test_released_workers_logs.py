"""A released worker takes no questions about many logs at once, and tells no log's size."""

import subprocess

from tests.support.mesh import Mesh, wait_until
from tests.support.stored_logs import shell, text, wait_for_store
from tests.support.workers import hosts_cluster


def test_its_logs_have_tails_and_outlive_it(release, tmp_path):
    config = {"clusters": [hosts_cluster(labels={"kind": "hosts"})], "store": {"keepFree": 0}}
    with Mesh(tmp_path, config, ledger="sqlite") as mesh:
        command = [release.python, "-m", "berth", "worker", "--no-isolation", "--capacity", "cpu=2"]
        client, gate = mesh.client(), tmp_path / "gate"
        with subprocess.Popen(command, cwd=tmp_path, env=release.environment(tmp_path)) as worker:
            try:
                small = client.submit(shell("echo small", "hosts"))
                large = client.submit(shell(f"seq 400000; until [ -e {gate} ]; do sleep 0.05; done", "hosts"))
                wait_until(lambda: text(client, large, tail=2) == b"399999\n400000\n", interval=0.2)
                gate.touch()
                wait_for_store(mesh, small, large)
            finally:
                gate.touch()
                worker.terminate()
        assert text(client, small) == b"small\n"
        assert text(client, large) == "".join(f"{number}\n" for number in range(1, 400_001)).encode()
