"""The one way from a service to a cluster's agent: callers give the cluster's name, and never see an address."""

from collections.abc import Callable, Coroutine, Sequence, Set
from typing import Any

import grpc

from berth_api.v1.tunnel_pb2 import Route
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import THROUGH_TUNNEL, AgentAddress, Discovery
from berth_runtime.rpc.exchange import Exchange
from berth_runtime.rpc.tunnels import Tunnels


class AgentChannels:
    def __init__(self, channels: Channels, discovery: Discovery, tunnels: Tunnels | None = None) -> None:
        """Only a service that is told the routes needs `tunnels`."""
        self.tunnels = tunnels or Tunnels(channels, "", None, loopback_only=True)
        self._channels = channels
        self._discovery = discovery
        self._exchanges: dict[grpc.aio.Channel, Exchange] = {}

    @property
    def clusters(self) -> Set[str]:
        """The names of the clusters that there are now, whether or not their agents are in contact."""
        return self._discovery.agent_addresses.keys()

    def channel(self, cluster: str, *, for_logs: bool = False) -> grpc.aio.Channel | None:
        """None if there is no such cluster. Ask again for each call, since an agent may move."""
        address = self._discovery.agent_addresses.get(cluster)
        return None if address is None else self._to(cluster, address, for_logs=for_logs)

    def invited_labels(self, cluster: str) -> dict[str, str]:
        """Return the labels that the mesh has given to a joined cluster, and that its agent cannot disown."""
        is_joined = self._discovery.agent_addresses.get(cluster) == THROUGH_TUNNEL
        return dict(self.tunnels.route(cluster).labels) if is_joined else {}

    def _to(self, cluster: str, address: str, *, for_logs: bool = False, for_files: bool = False) -> grpc.aio.Channel:
        if address == THROUGH_TUNNEL:
            return self.tunnels.to(cluster, for_logs=for_logs, for_files=for_files)
        return self._channels.to(address, for_logs=for_logs, for_files=for_files)

    def spares_for_files(self, cluster: str) -> list[grpc.aio.Channel]:
        """A tunnelled connection brings one frame from the agent in each round trip, so a far cluster needs several."""
        if self._discovery.agent_addresses.get(cluster) != THROUGH_TUNNEL:
            return []
        return [self.tunnels.to(cluster, for_files=True, spare=number) for number in (1, 2, 3)]

    def set_routes(self, routes: Sequence[Route]) -> None:
        """These are the joined clusters from now on. One that is also configured is reached at its address."""
        self.tunnels.set_routes(routes)
        self._discovery.set_joined(route.cluster for route in routes)

    def exchange(self, channel: grpc.aio.Channel) -> Exchange:
        if channel not in self._exchanges:
            self._exchanges[channel] = Exchange(channel)
        return self._exchanges[channel]

    async def for_each(
        self, work: Callable[[str, grpc.aio.Channel], Coroutine[Any, Any, None]], *, for_files: bool = False
    ) -> None:
        """Run `work` for each cluster until it is removed, and start it afresh whenever its agent moves."""

        async def work_on(agent: AgentAddress) -> None:
            await work(agent.cluster, self._to(*agent, for_files=for_files))

        await self._discovery.agents.for_each(work_on)
