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
_LONGEST_UID = 256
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
        reply = await self._call(
            cluster, lambda to: self._agents.exchange(to).reserve(request, self._timeout), _RESERVE_RETRY_SECONDS
        )
        if not _answers(request, reply):
            raise UnavailableError("its agent's answer is malformed")
        return reply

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


def _answers(request: pb.ReserveRequest, reply: pb.ReserveResponse) -> bool:
    """Say whether each job has a UID of its own or a refusal. A fault later would end the other clusters' attempts."""
    uids, singles = reply.uids[:], len(request.job_ids)
    given = [uid for uid in uids if uid]
    return (
        len(uids) in (singles, singles + sum(len(gang.job_ids) for gang in request.gangs))  # An older one sees no gang.
        and len(set(given)) == len(given)
        and max(map(len, given), default=0) <= _LONGEST_UID
        and "".join(given).isprintable()
        and len(reply.refusals) >= len(uids) - len(given)
        and all(each.kind and each.kind in pb.RefusalKind.values() for each in reply.refusals.values())
    )
