"""The Host service's calls, each of which goes on to an agent."""

import logging
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

import grpc

from berth_api.v1 import hosts_pb2 as pb
from berth_api.v1.host_agent_pb2 import ReleaseHostRequest
from berth_api.v1.host_agent_pb2_grpc import HostAgentServiceStub
from berth_api.v1.hosts_pb2_grpc import HostServiceStub
from berth_core.errors import InputError, UnavailableError
from berth_runtime.errors import CallError, describe
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_submit.agents import Agents
from berth_submit.reply_size import fitting
from berth_submit.views import page_size, plain_text

if TYPE_CHECKING:
    from berth_api.v1.hosts_pb2_grpc import HostServiceAsyncStub

log = logging.getLogger(__name__)

T = TypeVar("T")
_ANSWER_SECONDS = 4.0


class HostServicer:
    def __init__(self, service: Service) -> None:
        self._agents = Agents(service)

    async def ListHosts(self, request: pb.ListHostsRequest, context: Context) -> pb.ListHostsResponse:
        require_admin("list hosts and offers")
        first, _, after = request.page_token.partition("/")
        every = [name for name in sorted(self._agents.clusters) if name >= first]
        response = pb.ListHostsResponse()
        for name in [request.cluster] if request.cluster else every:
            room = page_size(request.page_size) - len(response.hosts)
            question = pb.ListHostsRequest(
                host=plain_text(request.host, "the host's name", 256),
                with_offers=request.with_offers,
                page_size=room + 1,
                page_token=after if name == first else "",
            )
            try:
                hosts = (await self._agent(name).ListHosts(question, timeout=_ANSWER_SECONDS)).hosts
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.UNIMPLEMENTED:
                    response.unreachable_clusters.append(name)
                elif request.cluster:
                    raise _has_no_hosts(name) from None
                continue
            if any(host.cluster != name or host.name <= question.page_token for host in hosts):
                response.unreachable_clusters.append(name)  # They would pass for another's, or never end.
                continue
            page = fitting(hosts[:room], response.ByteSize())
            response.hosts.extend(page)
            if len(hosts) > len(page):
                response.next_page_token = f"{name}/{page[-1].name if page else ''}"
                break
        return response

    async def ExpireOffers(self, request: pb.ExpireOffersRequest, context: Context) -> pb.ExpireOffersResponse:
        require_admin("expire offers")
        call = self._agent(request.cluster).ExpireOffers(request, timeout=_ANSWER_SECONDS)
        ids = (await _relayed(request.cluster, call, "NO_SUCH_HOST" if request.host else "NO_SUCH_OFFER")).offer_ids
        return pb.ExpireOffersResponse(offer_ids=fitting(ids), count=len(ids))

    async def DisableHost(self, request: pb.DisableHostRequest, context: Context) -> pb.DisableHostResponse:
        require_admin("disable hosts")
        call = self._agent(request.cluster).DisableHost(request, timeout=_ANSWER_SECONDS)
        return await _relayed(request.cluster, call, "NO_SUCH_HOST")

    async def InviteHost(self, request: pb.InviteHostRequest, context: Context) -> pb.InviteHostResponse:
        who = require_admin("invite hosts")
        call = self._agent(request.cluster).InviteHost(request, timeout=_ANSWER_SECONDS)
        response = await _relayed(request.cluster, call, "NO_SUCH_HOST", is_new=True)
        log.info('%s invites the host "%s" to cluster %s', who.name, request.host, request.cluster)
        return response

    async def RevokeHost(self, request: pb.RevokeHostRequest, context: Context) -> pb.RevokeHostResponse:
        who = require_admin("revoke hosts")
        call = self._agent(request.cluster).RevokeHost(request, timeout=_ANSWER_SECONDS)
        response = await _relayed(request.cluster, call, "NO_SUCH_HOST", is_new=True)
        log.info('%s revokes the host "%s" of cluster %s', who.name, request.host, request.cluster)
        return response

    def _agent(self, cluster: str) -> "HostServiceAsyncStub":
        return HostServiceStub(self._agents.channel(cluster))


async def release_host(service: Service, cluster: str, node: str) -> None:
    """Tell an agent that a node was given up, which lets a new worker take its name.

    The ledger has already placed its jobs again, so a failure is no error: giving it up once more repeats this.
    """
    if channel := service.agents.channel(cluster):
        stub = HostAgentServiceStub(channel)
        try:
            await stub.ReleaseHost(ReleaseHostRequest(cluster=cluster, host=node), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return


async def _relayed(cluster: str, call: Awaitable[T], missing: str, *, is_new: bool = False) -> T:
    """With `is_new`, the first release's agents lack the call."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        match error.code():
            case grpc.StatusCode.UNIMPLEMENTED:
                raise _has_no_hosts(cluster, ", or its agent is too old for this" * is_new) from None
            case grpc.StatusCode.NOT_FOUND:
                raise CallError(grpc.StatusCode.NOT_FOUND, missing, describe(error)) from None
            case grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(describe(error)) from None
        raise UnavailableError(f'cluster "{cluster}" is out of contact ({describe(error)})') from None


def _has_no_hosts(cluster: str, otherwise: str = "") -> CallError:
    message = f'cluster "{cluster}" does not have the hosts connector{otherwise}. "berth clusters" shows which do.'
    return CallError(grpc.StatusCode.FAILED_PRECONDITION, "NOT_A_HOSTS_CLUSTER", message)
