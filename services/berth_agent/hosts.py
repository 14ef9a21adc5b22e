"""What the agent of a hosts cluster serves beside the rest: the calls on hosts and offers, and the worker port."""

import contextlib
import time
from collections.abc import AsyncIterator, Set

import grpc

from berth_agent.cluster import Cluster
from berth_api.v1 import hosts_pb2 as pb
from berth_api.v1.host_agent_pb2 import ReleaseHostRequest, ReleaseHostResponse
from berth_api.v1.host_agent_pb2_grpc import add_HostAgentServiceServicer_to_server
from berth_api.v1.hosts_pb2_grpc import add_HostServiceServicer_to_server
from berth_connectors.hosts.connector import HostsConnector
from berth_connectors.hosts.registry import Host, room_of
from berth_connectors.hosts.resources import write_room
from berth_connectors.hosts.worker_server import admitting_workers, worker_token
from berth_connectors.interface import Connector
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import Node
from berth_runtime.errors import CallError
from berth_runtime.rpc.addresses import require_loopback
from berth_runtime.server.grpc_server import Context, ServiceRegistration
from berth_runtime.service import Service

_LONGEST_DISABLING = 366 * 86_400


@contextlib.asynccontextmanager
async def serving_hosts(
    service: Service, cluster: Cluster, connector: Connector
) -> AsyncIterator[list[ServiceRegistration]]:
    """Admit workers for the length of the block, and yield what the agent's own server is to add."""
    assert isinstance(connector, HostsConnector)
    tls = None
    if service.config.tls:
        from berth_runtime.rpc.tls import load_credentials

        # Workers show a token and no certificate, since one that passed here would pass at every service.
        own = load_credentials(service.config.tls, "agent").own
        tls = grpc.ssl_server_credentials([(own.key, own.chain)])
    elif service.config.loopback_only and connector.settings.worker_listen:
        require_loopback(connector.settings.worker_listen, "workerListen")
    token = worker_token(connector)
    if await service.peers(token) or token == service.state.token.read_text().strip():
        raise InputError("workerTokenFile holds the services' or the administrator's token. Give workers their own.")
    servicer = HostServicer(cluster, connector)
    async with admitting_workers(connector, tls):
        yield [
            ServiceRegistration("HostService", add_HostServiceServicer_to_server, servicer),
            ServiceRegistration("HostAgentService", add_HostAgentServiceServicer_to_server, servicer),
        ]


class HostServicer:
    def __init__(self, cluster: Cluster, connector: HostsConnector) -> None:
        self._cluster = cluster
        self._connector = connector
        self._registry = connector.registry

    async def ListHosts(self, request: pb.ListHostsRequest, context: Context) -> pb.ListHostsResponse:
        names = sorted(
            name for name in self._registry.hosts if name > request.page_token and request.host in ("", name)
        )
        page, kept = names[: request.page_size or None], self._kept_hosts()
        return pb.ListHostsResponse(
            hosts=[self._describe(self._registry.hosts[name], kept, request.with_offers) for name in page],
            next_page_token=page[-1] if len(page) < len(names) else "",
        )

    async def ExpireOffers(self, request: pb.ExpireOffersRequest, context: Context) -> pb.ExpireOffersResponse:
        self._require_cluster(request.cluster)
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
        self._require_cluster(request.cluster)
        if not 0 <= request.seconds <= _LONGEST_DISABLING:
            raise InputError('a host can be disabled for up to a year. For longer, use "berth nodes cordon".')
        # Nothing is awaited between the check and the change, so no reservation comes between them.
        host, kept = self._host(request.host), self._kept_hosts()
        if request.only_if_idle and (_is_in_use(host, kept) or not host.link):
            return pb.DisableHostResponse(host=self._describe(host, kept))
        if request.seconds:
            self._registry.disable(host, time.time() + request.seconds)
        else:
            self._registry.enable(host.name)
        await self._connector.save()
        return pb.DisableHostResponse(disabled=request.seconds > 0, host=self._describe(host, kept))

    async def ReleaseHost(self, request: ReleaseHostRequest, context: Context) -> ReleaseHostResponse:
        self._require_cluster(request.cluster)
        await self._connector.release(request.host)
        return ReleaseHostResponse()

    def _require_cluster(self, name: str) -> None:
        if name != self._cluster.settings.name:
            raise InputError(f'the agent at its address serves the cluster "{self._cluster.settings.name}"')

    def _host(self, name: str) -> Host:
        if (host := self._registry.find(name)) is None:
            cluster = self._cluster.settings.name
            message = f'cluster "{cluster}" has no host {describe(name)}. "berth hosts" shows the names.'
            raise CallError(grpc.StatusCode.NOT_FOUND, "NO_SUCH_HOST", message)
        return host

    def _kept_hosts(self) -> set[str]:
        return {hold.node for hold in self._cluster.cache.holds.values()}

    def _describe(self, host: Host, kept: Set[str], with_offers: bool = False) -> pb.Host:
        record, held = host.record, self._registry.book.hosts.get(host.name)
        message = pb.Host(
            cluster=self._cluster.settings.name,
            name=host.name,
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
