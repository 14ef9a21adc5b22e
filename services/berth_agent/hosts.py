"""What the agent of a hosts cluster serves beside the rest: the calls on hosts and offers, and the worker port."""

import contextlib
import time
from collections.abc import AsyncIterator, Set
from typing import TYPE_CHECKING

import grpc

from berth_agent.cluster import Cluster
from berth_api.v1 import hosts_pb2 as pb
from berth_api.v1.host_agent_pb2 import ReleaseHostRequest, ReleaseHostResponse
from berth_api.v1.host_agent_pb2_grpc import add_HostAgentServiceServicer_to_server
from berth_api.v1.hosts_pb2_grpc import add_HostServiceServicer_to_server
from berth_connectors.hosts.connector import HostsConnector
from berth_connectors.hosts.files import AUTHORITY_FILE
from berth_connectors.hosts.registry import Host, room_of
from berth_connectors.hosts.resources import write_room
from berth_connectors.hosts.worker_server import admitting_workers, worker_token
from berth_connectors.interface import Connector
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import Node
from berth_core.syntax.labels import check_dns_name
from berth_runtime.errors import CallError
from berth_runtime.rpc.addresses import is_loopback
from berth_runtime.rpc.join_tokens import JoinToken
from berth_runtime.server.grpc_server import Context, ServiceRegistration
from berth_runtime.service import Service

if TYPE_CHECKING:
    from berth_connectors.hosts.port_tls import PortTls

_DAY = 86_400
_LONGEST_DISABLING = 366 * _DAY


@contextlib.asynccontextmanager
async def serving_hosts(
    service: Service, cluster: Cluster, connector: Connector
) -> AsyncIterator[list[ServiceRegistration]]:
    """Admit workers for the length of the block, and yield what the agent's own server is to add."""
    assert isinstance(connector, HostsConnector)
    tls, settings = None, connector.settings
    (connector.state_dir / AUTHORITY_FILE).unlink(missing_ok=True)
    if service.config.tls or (service.config.loopback_only and not is_loopback(settings.worker_listen or "[::1]:0")):
        from berth_connectors.hosts.port_tls import PortTls

        tls = PortTls(connector.state_dir, service.tls if service.config.tls else None)
    if settings.worker_token_file and not settings.allow_worker_token:
        raise InputError("workerTokenFile is of no use with allowWorkerToken: false. Remove one of them.")
    if settings.allow_worker_token:
        token, administrators = worker_token(connector), service.state.token
        if await service.peers(token) or (administrators.exists() and token == administrators.read_text().strip()):
            raise InputError(
                "workerTokenFile holds the services' or the administrator's token. Give workers their own."
            )
    servicer = HostServicer(cluster, connector, tls)
    async with admitting_workers(connector, tls.for_server() if tls else None):
        yield [
            ServiceRegistration("HostService", add_HostServiceServicer_to_server, servicer),
            ServiceRegistration("HostAgentService", add_HostAgentServiceServicer_to_server, servicer),
        ]


class HostServicer:
    def __init__(self, cluster: Cluster, connector: HostsConnector, tls: "PortTls | None") -> None:
        self._tls = tls
        self._credentials = connector.credentials
        self._cluster = cluster
        self._connector = connector
        self._registry = connector.registry

    async def ListHosts(self, request: pb.ListHostsRequest, context: Context) -> pb.ListHostsResponse:
        known = {*self._registry.hosts, *self._credentials.names()}
        names = sorted(name for name in known if name > request.page_token and request.host in ("", name))
        page, kept = names[: request.page_size or None], self._kept_hosts()
        return pb.ListHostsResponse(
            hosts=[self._describe(name, kept, request.with_offers) for name in page],
            next_page_token=page[-1] if len(page) < len(names) else "",
        )

    async def ExpireOffers(self, request: pb.ExpireOffersRequest, context: Context) -> pb.ExpireOffersResponse:
        self._cluster.require_name(request.cluster)
        book = self._registry.book
        if request.all:
            offers = book.expire_all()
        elif request.host:
            offers = book.expire_host(self._host(request.host).name)
        elif not request.offer_id:
            raise InputError("say which offers to expire: all, those of a host, or one by its id")
        elif not (offers := book.expire_offer(request.offer_id)):
            message = (
                f'there is no offer {describe(request.offer_id)}. It may be used up; "berth offers" shows the ids.'
            )
            raise CallError(grpc.StatusCode.NOT_FOUND, "NO_SUCH_OFFER", message)
        self._registry.reject(offers)
        return pb.ExpireOffersResponse(offer_ids=[offer.id for offer in offers])

    async def DisableHost(self, request: pb.DisableHostRequest, context: Context) -> pb.DisableHostResponse:
        self._cluster.require_name(request.cluster)
        if not 0 <= request.seconds <= _LONGEST_DISABLING:
            raise InputError('a host can be disabled for up to a year. For longer, use "berth nodes cordon".')
        # Nothing is awaited between the check and the change, so no reservation comes between them.
        host, kept = self._host(request.host), self._kept_hosts()
        if request.only_if_idle and (_is_in_use(host, kept) or not host.link):
            return pb.DisableHostResponse(host=self._describe(host.name, kept))
        if request.seconds:
            self._registry.disable(host, time.time() + request.seconds)
        else:
            self._registry.enable(host.name)
        await self._connector.save()
        return pb.DisableHostResponse(disabled=request.seconds > 0, host=self._describe(host.name, kept))

    async def InviteHost(self, request: pb.InviteHostRequest, context: Context) -> pb.InviteHostResponse:
        self._cluster.require_name(request.cluster)
        name = check_dns_name(request.host)
        seconds = request.lifetime_seconds if request.HasField("lifetime_seconds") else _DAY
        if not 0 < seconds <= 365 * _DAY:
            raise InputError("a join token lasts for more than 0 s, and up to 365 days. Give a time between those.")
        secret = self._credentials.invite(name, expires_at := time.time() + seconds)
        await self._connector.save()
        authority, server_name = (self._tls.authority, self._tls.name) if self._tls else (b"", "")
        response = pb.InviteHostResponse(join_token=JoinToken(name, secret, authority, server_name, "host").encode())
        response.expire_time.FromNanoseconds(int(expires_at * 1e9))
        return response

    async def RevokeHost(self, request: pb.RevokeHostRequest, context: Context) -> pb.RevokeHostResponse:
        self._cluster.require_name(request.cluster)
        name = request.host if request.host in self._credentials.names() else self._host(request.host).name
        self._credentials.revoke(name)
        await self._connector.shut_out(name, "it is revoked")
        return pb.RevokeHostResponse(host=self._describe(name, self._kept_hosts()))

    async def ReleaseHost(self, request: ReleaseHostRequest, context: Context) -> ReleaseHostResponse:
        self._cluster.require_name(request.cluster)
        await self._connector.release(request.host)
        return ReleaseHostResponse()

    def _host(self, name: str) -> Host:
        if (host := self._registry.find(name)) is None:
            cluster = self._cluster.settings.name
            message = f'cluster "{cluster}" has no host {describe(name)}. "berth hosts" shows the names.'
            raise CallError(grpc.StatusCode.NOT_FOUND, "NO_SUCH_HOST", message)
        return host

    def _kept_hosts(self) -> set[str]:
        return {hold.node for hold in self._cluster.cache.holds.values()}

    def _describe(self, name: str, kept: Set[str], with_offers: bool = False) -> pb.Host:
        host, credential = self._registry.hosts.get(name), self._credentials.of(name)
        message = self._describe_joined(host, kept, with_offers) if host else pb.Host()
        message.cluster, message.name = self._cluster.settings.name, name
        if credential.revoked:
            message.credential = pb.HOST_CREDENTIAL_REVOKED
        else:
            message.credential = pb.HOST_CREDENTIAL_OWN if credential.digest else pb.HOST_CREDENTIAL_SHARED
        if credential.is_invited:
            message.invited_until.FromNanoseconds(int(credential.expires_at * 1e9))
        return message

    def _describe_joined(self, host: Host, kept: Set[str], with_offers: bool) -> pb.Host:
        record, held = host.record, self._registry.book.hosts.get(host.name)
        message = pb.Host(
            vm_id=record.vm_id,
            address=record.address,
            attributes=record.attributes,
            total=record.total.counts(),
            offered=held.amounts if held else None,
            connected=host.link is not None,
            run_count=len(host.live),
            idle=held is not None and not _is_in_use(host, kept),
            pool=self._cluster.cache.pool_of(Node(host.name, {}, record.attributes)),
            abilities=sorted(record.abilities),
        )
        if until := self._registry.disabled_until.get(host.name):
            message.disabled_until.FromNanoseconds(int(until * 1e9))
        for offer in held.offers if held and with_offers else ():
            entry = message.offers.add(id=offer.id, resources=write_room(room_of(offer)))
            entry.offer_time.FromNanoseconds(int(offer.time * 1e9))
        return message


def _is_in_use(host: Host, kept: Set[str]) -> bool:
    return bool(host.live or host.name in kept or (host.link and host.link.holds_files))
