"""The one way from a service to a cluster's agent: callers give the cluster's name, and never see an address."""

from collections.abc import Callable, Coroutine, Set
from typing import Any

import grpc

from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import AgentAddress, Discovery
from berth_runtime.rpc.exchange import Exchange


class AgentChannels:
    def __init__(self, channels: Channels, discovery: Discovery) -> None:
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
        return None if address is None else self._channels.to(address, for_logs=for_logs)

    def exchange(self, channel: grpc.aio.Channel) -> Exchange:
        if channel not in self._exchanges:
            self._exchanges[channel] = Exchange(channel)
        return self._exchanges[channel]

    async def for_each(
        self, work: Callable[[str, grpc.aio.Channel], Coroutine[Any, Any, None]], *, for_files: bool = False
    ) -> None:
        """Run `work` for each cluster until it is removed, and start it afresh whenever its agent moves."""

        async def work_on(agent: AgentAddress) -> None:
            await work(agent.cluster, self._channels.to(agent.address, for_files=for_files))

        await self._discovery.agents.for_each(work_on)
