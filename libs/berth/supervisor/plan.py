"""The services of a mesh, as its resolved configuration lists them."""

import json
import sys
from typing import NamedTuple

from berth.supervisor.files import MeshDir

SCHEDULER_SERVICES = ("submit", "sampler", "decision", "commit")


class Service(NamedTuple):
    name: str
    address: str
    cluster: str | None = None

    def command(self, folder: MeshDir) -> list[str]:
        role = ["agent", "--cluster", self.cluster] if self.cluster else [self.name]
        return python_command("berth", "serve", *role, "--config", str(folder.config), "--listen", self.address)


def python_command(module: str, *arguments: str) -> list[str]:
    # -P keeps a folder named berth in the working directory from shadowing this package.
    return [sys.executable, "-P", "-m", module, *arguments]


def read_services(folder: MeshDir) -> list[Service]:
    """Return every service, Submit first."""
    addresses = json.loads(folder.config.read_bytes())["services"]
    return [
        *(Service(name, addresses[name]) for name in SCHEDULER_SERVICES),
        *(Service(f"agent-{cluster}", address, cluster) for cluster, address in addresses["agents"].items()),
    ]
