"""The Host service's calls, each of which goes on to an agent."""

import logging
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

import grpc

from berth_api.v1 import hosts_pb2 as pb
from berth_api.v1.host_agent_pb2 import ReleaseHostRequest
from berth_api.v1.host_agent_pb2_grpc import HostAgentServiceStub
from berth_api.v1.hosts_pb2_grpc import HostServiceStub
from berth_core.error_text import describe as quoted
from berth_core.errors import InputError, NotFoundError, RefusedError, UnavailableError
from berth_core.syntax.labels import check_dns_name
from berth_ledger.audit import Author, time_text
from berth_ledger.db.database import Ledger
from berth_runtime.errors import describe
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.grpc_server import Context
from berth_runtime.service import Service
from berth_submit.agents import Agents
from berth_submit.authors import administrator, at_agent, note_refusal
from berth_submit.reply_size import fitting
from berth_submit.views import page_size, plain_text

if TYPE_CHECKING:
    from berth_api.v1.hosts_pb2_grpc import HostServiceAsyncStub

log = logging.getLogger(__name__)

T = TypeVar("T")
_ANSWER_SECONDS = 4.0
_LONGEST_DISABLING = 366 * 86_400  # The agent has the last word.


class HostServicer:
    def __init__(self, service: Service, ledger: Ledger) -> None:
        self._ledger = ledger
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
        by, cluster = _author("expire offers", request), request.cluster
        if request.host:
            target = f"{cluster}/{(await self._host(cluster, request.host)).name}"
        else:
            target = cluster
            await self._list(cluster, pb.ListHostsRequest(page_size=1))  # One that is out of contact gets no entry.
        after = {"expired": "all" if request.all or request.host else request.offer_id[:256]}
        async with at_agent(self._ledger, by, "offer.expire", target, {}, after):
            call = self._agent(cluster).ExpireOffers(request, timeout=_ANSWER_SECONDS)
            ids = (await _relayed(cluster, call, "NO_SUCH_HOST" if request.host else "NO_SUCH_OFFER")).offer_ids
        return pb.ExpireOffersResponse(offer_ids=fitting(ids), count=len(ids))

    async def DisableHost(self, request: pb.DisableHostRequest, context: Context) -> pb.DisableHostResponse:
        by, cluster = _author("disable hosts", request), request.cluster
        if not 0 <= request.seconds <= _LONGEST_DISABLING:
            raise InputError('a host can be disabled for up to a year. For longer, use "berth nodes cordon".')
        host = await self._host(cluster, request.host)
        before = {"disabled_until": _time(host.disabled_until.seconds)}
        after = {"disabled_until": _time(request.seconds and time.time() + request.seconds)}
        if request.only_if_idle:
            after["only_if_idle"] = "true"
        action = "host.disable" if request.seconds else "host.enable"
        async with at_agent(self._ledger, by, action, f"{cluster}/{host.name}", before, after):
            call = self._agent(cluster).DisableHost(request, timeout=_ANSWER_SECONDS)
            response = await _relayed(cluster, call, "NO_SUCH_HOST")
        if request.seconds and not response.disabled:
            await note_refusal(self._ledger, by, action, f"{cluster}/{host.name}", "NOT_IDLE")
        return response

    async def InviteHost(self, request: pb.InviteHostRequest, context: Context) -> pb.InviteHostResponse:
        by, cluster = _author("invite hosts", request), request.cluster
        name = check_dns_name(request.host)
        known = await self._list(cluster, pb.ListHostsRequest(host=name), is_new=True)
        before = {"credential": _credential(known.hosts[0])} if known.hosts else {}
        async with at_agent(self._ledger, by, "host.invite", f"{cluster}/{name}", before, before | {"invited": "true"}):
            call = self._agent(cluster).InviteHost(request, timeout=_ANSWER_SECONDS)
            response = await _relayed(cluster, call, "NO_SUCH_HOST", is_new=True)
        log.info('%s invites the host "%s" to cluster %s', by.name, request.host, cluster)
        return response

    async def RevokeHost(self, request: pb.RevokeHostRequest, context: Context) -> pb.RevokeHostResponse:
        by, cluster = _author("revoke hosts", request), request.cluster
        host = await self._host(cluster, request.host, is_new=True)
        before = {"credential": _credential(host)} | ({"invited": "true"} if host.HasField("invited_until") else {})
        async with at_agent(
            self._ledger, by, "host.revoke", f"{cluster}/{host.name}", before, {"credential": "revoked"}
        ):
            call = self._agent(cluster).RevokeHost(request, timeout=_ANSWER_SECONDS)
            response = await _relayed(cluster, call, "NO_SUCH_HOST", is_new=True)
        log.info('%s revokes the host "%s" of cluster %s', by.name, request.host, cluster)
        return response

    async def _host(self, cluster: str, name: str, *, is_new: bool = False) -> pb.Host:
        """Find a host by its name or VM id, to learn its values before an act."""
        for only in (name, ""):
            question = pb.ListHostsRequest(host=only, page_size=page_size(0))
            while True:
                page = await self._list(cluster, question, is_new=is_new)
                for host in page.hosts:
                    if name and name in (host.name, host.vm_id):
                        return host
                if page.next_page_token <= question.page_token:
                    break
                question.page_token = page.next_page_token
        message = f'cluster "{cluster}" has no host {quoted(name)}. "berth hosts" shows the names.'
        raise NotFoundError("NO_SUCH_HOST", message)

    async def _list(self, cluster: str, question: pb.ListHostsRequest, *, is_new: bool = False) -> pb.ListHostsResponse:
        call = self._agent(cluster).ListHosts(question, timeout=_ANSWER_SECONDS)
        return await _relayed(cluster, call, "NO_SUCH_HOST", is_new=is_new)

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
                raise NotFoundError(missing, describe(error)) from None
            case grpc.StatusCode.INVALID_ARGUMENT:
                raise InputError(describe(error)) from None
        raise UnavailableError(f'cluster "{cluster}" is out of contact ({describe(error)})') from None


def _author(
    doing: str, request: pb.ExpireOffersRequest | pb.DisableHostRequest | pb.InviteHostRequest | pb.RevokeHostRequest
) -> Author:
    """The request goes on to the agent, which has no need of the reason."""
    by = administrator(doing, request.reason)
    request.ClearField("reason")
    return by


def _time(seconds: float) -> str:
    return time_text(seconds) if seconds else ""


def _credential(host: pb.Host) -> str:
    return {pb.HOST_CREDENTIAL_OWN: "own", pb.HOST_CREDENTIAL_REVOKED: "revoked"}.get(host.credential, "shared")


def _has_no_hosts(cluster: str, otherwise: str = "") -> RefusedError:
    message = f'cluster "{cluster}" does not have the hosts connector{otherwise}. "berth clusters" shows which do.'
    return RefusedError("NOT_A_HOSTS_CLUSTER", message)
