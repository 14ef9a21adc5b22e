"""Channels to the agents that dial out, each through the gateway at which its lane ends."""

import functools
import hmac
import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, cast

import grpc

from berth_api.v1.tunnel_pb2 import LANE_BULK, LANE_PLACEMENT, Route
from berth_core.errors import InputError
from berth_runtime.rpc.addresses import require_loopback
from berth_runtime.rpc.channel_options import (
    CLIENT_OPTIONS,
    FILE_OPTIONS,
    FIXED_WINDOW,
    LOG_OPTIONS,
    PATIENT_PINGS,
    cluster_host,
    expecting,
)
from berth_runtime.rpc.channels import NOWHERE, Channels
from berth_runtime.rpc.renewing import RenewingChannel

if TYPE_CHECKING:
    from berth_runtime.rpc.tls import HeldCredentials

log = logging.getLogger(__name__)

NOT_CONNECTED = "its agent is not connected"
# A new route brings a new channel, so one that leads nowhere need not try again.
_NO_RETRY = [(f"grpc.{which}_reconnect_backoff_ms", 3_600_000) for which in ("initial", "max")]


def target(cluster: str, lane: int) -> str:
    """What a gateway is asked to connect to. It ends in ".invalid", so that no entry of `no_proxy` matches it."""
    return f"lane{lane}.{cluster_host(cluster)}.invalid:443"


class Tunnels:
    def __init__(self, channels: Channels, token: str, tls: "HeldCredentials | None", *, loopback_only: bool) -> None:
        self._channels = channels
        self._token = token
        self._tls = tls
        self._loopback_only = loopback_only
        self._routes: dict[str, Route] = {}
        self._open: dict[tuple[str, int, bool, bool], RenewingChannel] = {}

    def caller_token(self, cluster: str) -> str:
        """What the services show to one cluster. Without TLS it stands in for the service token, and hides it."""
        if self._tls:
            return self._token
        return hmac.new(self._token.encode(), f"berth cluster {cluster}".encode(), "sha256").hexdigest()

    def to(self, cluster: str, *, for_logs: bool = False, for_files: bool = False, spare: int = 0) -> grpc.aio.Channel:
        """A cluster always gives the same object, wherever its lanes end. Each `spare` is one more connection."""
        if (key := (cluster, spare, for_logs, for_files)) not in self._open:
            options = LOG_OPTIONS if for_logs else FILE_OPTIONS if for_files else CLIENT_OPTIONS + FIXED_WINDOW
            connect = functools.partial(self._connect, cluster, for_logs or for_files, options)
            self._open[key] = self._channels.open(connect, self.caller_token(cluster), NOT_CONNECTED)
        return cast(grpc.aio.Channel, self._open[key])

    def route(self, cluster: str) -> Route:
        return self._routes.get(cluster, Route())

    def set_routes(self, routes: Iterable[Route]) -> None:
        before, self._routes = self._routes, {route.cluster: route for route in routes}
        if before == self._routes:
            return
        for (cluster, _, *bulk), channel in self._open.items():
            old, new = before.get(cluster, Route()), self._routes.get(cluster, Route())
            if _gateway(old, any(bulk)) != _gateway(new, any(bulk)):
                channel.renew(now=True)
            elif self._tls and old.issuers != new.issuers:
                channel.renew()

    def _connect(self, cluster: str, bulk: bool, usual: list[tuple[str, int]]) -> grpc.aio.Channel:
        route = self.route(cluster)
        gateway = _gateway(route, bulk)
        try:
            if gateway and self._loopback_only:
                require_loopback(gateway, f'not connecting to the gateway of cluster "{cluster}"')
        except InputError as error:
            log.error("%s", error)
            gateway = ""
        if not gateway or not route.issuers:
            return grpc.aio.insecure_channel(NOWHERE, _NO_RETRY)
        through = {"grpc.enable_http_proxy": 1, "grpc.http_proxy": f"http://{gateway}"}
        pings = dict(PATIENT_PINGS if bulk else [])
        options = list({**dict(usual), **pings, **through, "grpc.use_local_subchannel_pool": 1}.items())
        name = target(cluster, LANE_BULK if bulk else LANE_PLACEMENT)
        if self._tls is None:
            return grpc.aio.insecure_channel(name, options)
        credentials = self._tls.current.for_channel(route.issuers)
        return grpc.aio.secure_channel(name, credentials, [*options, expecting(cluster_host(cluster))])


def _gateway(route: Route, bulk: bool) -> str:
    return route.bulk_gateway if bulk else route.gateway
