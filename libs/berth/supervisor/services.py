"""The services of a mesh, as its resolved configuration lists them."""

import json
import sys
from typing import NamedTuple

from berth.supervisor.files import MeshDir

SCHEDULER_SERVICES = ("submit", "sampler", "decision", "commit", "rebalancer", "console")
STOP_GRACE_SECONDS = 20  # A service drains for up to about 10 s, and then sends its last spans.


class Service(NamedTuple):
    name: str
    address: str
    cluster: str | None = None
    settings: str = ""  # An agent is restarted when they change.
    metrics: bool = False

    def command(self, folder: MeshDir) -> list[str]:
        role = ["agent", "--cluster", self.cluster] if self.cluster else [self.name]
        listen = ["--listen", self.address, *(["--metrics-listen", "127.0.0.1:0"] if self.metrics else [])]
        return python_command("berth", "serve", *role, "--config", str(folder.config), *listen)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps a folder named berth in the working directory from shadowing this package.
    return [sys.executable, "-P", "-m", module, *arguments]


def read_services(folder: MeshDir) -> list[Service]:
    """Return every service, Submit first."""
    config = json.loads(folder.config.read_bytes())
    addresses = config["services"]
    settings = {cluster["name"]: json.dumps(cluster, sort_keys=True) for cluster in config.get("clusters", [])}
    metrics = json.loads(folder.origin.read_bytes()).get("metrics", False)
    services = [
        *(Service(name, addresses[name]) for name in SCHEDULER_SERVICES if addresses.get(name)),
        *(Service(f"agent-{name}", address, name, settings[name]) for name, address in addresses["agents"].items()),
    ]
    return [service._replace(metrics=metrics) for service in services]
