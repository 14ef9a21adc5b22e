"""Commit's calls to agents. Each is safe to repeat, and each failure is an UnavailableError that settles nothing."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

import grpc

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_core.errors import UnavailableError
from berth_runtime.errors import describe
from berth_runtime.rpc.channels import with_retries
from berth_runtime.service import Service

if TYPE_CHECKING:
    from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceAsyncStub as Stub

T = TypeVar("T")
_RETRY_SECONDS = 2.0
_RESERVE_RETRY_SECONDS = 0.5  # Its jobs are still free to go elsewhere.


class Agents:
    def __init__(self, service: Service) -> None:
        self._agents = service.agents
        self._timeout = service.config.agent_timeout_seconds
        self._stubs: dict[grpc.aio.Channel, Stub] = {}

    def stub(self, channel: grpc.aio.Channel) -> "Stub":
        if channel not in self._stubs:
            self._stubs[channel] = ClusterAgentServiceStub(channel)
        return self._stubs[channel]

    async def reserve(self, cluster: str, request: pb.ReserveRequest) -> pb.ReserveResponse:
        return await self._call(
            cluster, lambda to: self._agents.exchange(to).reserve(request, self._timeout), _RESERVE_RETRY_SECONDS
        )

    async def commit(self, cluster: str, request: pb.CommitRequest) -> pb.CommitResponse:
        request.cluster = cluster
        return await self._call(cluster, lambda to: self._agents.exchange(to).commit(request, self._timeout))

    async def abort(self, cluster: str, request: pb.AbortRequest) -> None:
        await self._call(cluster, lambda to: self.stub(to).Abort(request, timeout=self._timeout))

    async def stop(self, cluster: str, request: pb.StopRequest) -> pb.StopResponse:
        request.cluster = cluster
        return await self._call(cluster, lambda to: self.stub(to).Stop(request, timeout=self._timeout))

    async def _call(
        self, cluster: str, call: Callable[[grpc.aio.Channel], Awaitable[T]], seconds: float = _RETRY_SECONDS
    ) -> T:
        channel = self._agents.channel(cluster)
        if channel is None:
            raise UnavailableError("it is not in this service's configuration")
        try:
            return await with_retries(lambda: call(channel), seconds)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(describe(error)) from None
