"""Which clusters and which copies of the services there are now."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable, Coroutine, Hashable, Iterable
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from berth_core.errors import InputError
from berth_runtime.config.loader import load_config
from berth_runtime.config.schema import Config

log = logging.getLogger(__name__)

T = TypeVar("T", bound=Hashable)
_CHECK_SECONDS = 2.0
THROUGH_TUNNEL = "tunnel"  # The address of every joined cluster's agent.
_LIVE_KEYS = {"clusters", "remote_clusters", "services", "state_dir", "teams", "administrators"}


class Members(Generic[T]):
    """A set that changes, in a fixed order."""

    def __init__(self, members: Iterable[T] = ()) -> None:
        self.now = tuple(members)
        self._changed = asyncio.Event()

    def set(self, members: Iterable[T]) -> None:
        if (new := tuple(members)) != self.now:
            self.now = new
            self._changed.set()
            self._changed = asyncio.Event()

    async def for_each(self, work: Callable[[T], Coroutine[Any, Any, None]]) -> None:
        """Run `work` for each member, for as long as it is one."""
        tasks: dict[T, asyncio.Task[None]] = {}
        try:
            while True:
                changed, members = self._changed, self.now
                leaving = [tasks.pop(member) for member in tasks.keys() - members]
                for task in leaving:
                    task.cancel()
                await asyncio.gather(*leaving, return_exceptions=True)
                tasks |= {member: asyncio.create_task(work(member)) for member in members if member not in tasks}
                await changed.wait()
        finally:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)


class AgentAddress(NamedTuple):
    cluster: str
    address: str


def _in_order(addresses: dict[str, str]) -> list[AgentAddress]:
    return sorted(map(AgentAddress._make, addresses.items()))


class Discovery:
    """Follows the configuration file and DNS, so that clusters and copies come and go without a restart."""

    def __init__(self, config: Config, path: Path | None) -> None:
        self.config = config
        self._path = path
        self._content: bytes | None = None
        self._resolved: dict[str, list[str]] = {}
        self._joined: dict[str, str] = {}
        # Services reach agents through `AgentChannels`, and leave these two alone.
        self.agent_addresses = config.agent_addresses
        self.agents = Members(_in_order(self.agent_addresses))
        self.samplers, self.decisions, self.commits = Members[str](), Members[str](), Members[str]()
        self.rebalancers = Members[str]()

    @property
    def copies(self) -> dict[str, tuple[str, ...]]:
        named = {"sampler": self.samplers, "decision": self.decisions, "commit": self.commits}
        return {name: members.now for name, members in (named | {"rebalancer": self.rebalancers}).items()}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            self._reload()
            await self.resolve()

    async def resolve(self) -> None:
        services = self.config.services
        for members, listed in (
            (self.samplers, services.sampler),
            (self.decisions, services.decision),
            (self.commits, services.commit),
            (self.rebalancers, services.rebalancer if "rebalancer" in services.model_fields_set else []),
        ):
            members.set(sorted({address for entry in listed for address in await self.addresses_of(entry)}))

    async def addresses_of(self, entry: str) -> list[str]:
        """gRPC would look a name up again only when a connection drops, and never see a new copy."""
        host, _, port = entry.rpartition(":")
        try:
            ipaddress.ip_address(host.strip("[]"))
            return [entry]
        except ValueError:
            pass
        try:
            async with asyncio.timeout(_CHECK_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return self._resolved.get(entry, [])  # A resolver's bad moment must not cut off live copies.
        # A name with both kinds of address would give each copy twice.
        hosts = [info[4][0] for info in found if info[0] == socket.AF_INET] or [f"[{info[4][0]}]" for info in found]
        self._resolved[entry] = [f"{each}:{port}" for each in hosts]
        return self._resolved[entry]

    def _reload(self) -> None:
        if self._path is None:
            return
        try:
            content = self._path.read_bytes()
            # An editor may have emptied the file, and not yet written it again.
            if content == self._content or not content.strip():
                return
            self._content = content
            config = load_config(self._path)
        except (OSError, InputError) as error:
            log.warning("keeping the configuration as it was: %s", error)
            return
        if config.model_dump(exclude=_LIVE_KEYS) != self.config.model_dump(exclude=_LIVE_KEYS):
            log.warning("%s has changed in keys that take effect only at the next start", self._path)
        self.config = config
        self._list_agents()

    def set_joined(self, clusters: Iterable[str]) -> None:
        if (joined := dict.fromkeys(clusters, THROUGH_TUNNEL)) != self._joined:
            self._joined = joined
            self._list_agents()

    def _list_agents(self) -> None:
        if (addresses := self._joined | self.config.agent_addresses) != self.agent_addresses:
            log.info("the clusters are now: %s", ", ".join(addresses) or "none")
            self.agent_addresses = addresses
            self.agents.set(_in_order(addresses))
