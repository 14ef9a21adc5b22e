"""Real `berth worker` processes for a mesh that has a hosts cluster."""

import signal
import subprocess

from berth_api.v1.hosts_pb2 import ListHostsRequest
from tests.support.mesh import wait_until


def hosts_cluster(name="metal", **settings):
    return {"name": name, "connector": "hosts", **settings}


def worker_address(mesh, cluster="metal"):
    return (mesh.state_dir / "clusters" / cluster / "worker-address").read_text().strip()


def worker_token_file(mesh, cluster="metal"):
    return mesh.state_dir / "clusters" / cluster / "worker-token"


def hosts(client, cluster="", with_offers=False):
    """Return the Host messages by name."""
    pages = client._transport.pages("ListHosts", ListHostsRequest(cluster=cluster, with_offers=with_offers))
    return {host.name: host for page in pages for host in page.hosts}


class Worker:
    """It is started at once. The mesh kills it when it closes, after it has cancelled the jobs.

    `options` are further words for the command line. `agent` is another way to the agent, such as a relay.
    """

    def __init__(self, mesh, name, *options, cluster="metal", cpu="2", agent=None, folder=None, env=None):
        self.mesh, self.name, self.cluster, self.env = mesh, name, cluster, env
        self.folder = folder or mesh.folder / "workers" / name
        self.log_file = self.folder.with_name(f"{self.folder.name}.log")
        self.arguments = [
            *("worker", "--agent", agent or worker_address(mesh, cluster)),
            *("--token-file", worker_token_file(mesh, cluster), "--name", name, "--worker-dir", self.folder),
            *("--capacity", f"cpu={cpu}", *(() if "--user" in options else ["--no-isolation"]), *options),
        ]
        self.start()

    def start(self):
        self.log_file.parent.mkdir(parents=True, exist_ok=True)
        with open(self.log_file, "a") as log:
            self.process = self.mesh.spawn(*self.arguments, env=self.env, stdout=log, stderr=subprocess.STDOUT)
        return self

    def joined(self):
        """Wait until the agent has it as connected."""

        def is_connected():
            assert self.process.poll() is None, self.log()
            return (host := hosts(client).get(self.name)) and host.connected

        with self.mesh.client() as client:
            wait_until(is_connected, interval=0.05)
        return self

    def kill(self, number=signal.SIGKILL):
        """End the worker, and none of its jobs."""
        self.process.send_signal(number)
        return self.process.wait(30)

    def log(self):
        return self.log_file.read_text()
