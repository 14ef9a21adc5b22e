"""Serves a cluster with the mesh's settings, on a socket that only its tunnel leads to."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from berth_agent.incarnation import new_incarnation, next_incarnation
from berth_agent.joining.membership import Membership, Welcome
from berth_agent.joining.tunnel import Tunnel, UnusableWelcomeError
from berth_agent.main import serve_cluster
from berth_agent.servicer import AgentPlugins
from berth_api.v1.tunnel_pb2 import LaneWelcome
from berth_core.errors import InputError
from berth_runtime.config.mesh_settings import given_by_mesh
from berth_runtime.config.schema import Config
from berth_runtime.doctor.report import Check, fault, fine
from berth_runtime.plugin_loader import PerPool
from berth_runtime.rpc.identity import Caller, one_token
from berth_runtime.rpc.pipes import READER_LIMIT
from berth_runtime.rpc.service_auth import BY_CERTIFICATE
from berth_runtime.rpc.tls import Credentials, HeldCredentials, KeyPair, describe_trust
from berth_runtime.service import Join, Service
from berth_runtime.tasks import until_first_ends, wait_for_event
from berth_runtime.telemetry.metric_names import CERTIFICATE_EXPIRY
from berth_runtime.telemetry.metrics import Reading

log = logging.getLogger(__name__)

_START_SECONDS = 5.0


async def serve(service: Service, join: Join) -> None:
    if keys := given_by_mesh(service.config):
        log.warning("the mesh's settings take the place of these keys of the configuration: %s", ", ".join(keys))
    folder = service.state.cluster(service.cluster)
    with new_incarnation(folder) as incarnation, _short_path(folder) as short:
        agent = JoinedAgent(service, Membership(folder), short / "agent.sock")
        tunnel = Tunnel(
            service, join, agent.membership, incarnation, agent.connect, agent.take_welcome, agent.update_credentials
        )
        service.examiners.extend([tunnel.check, agent.check])
        # The tunnel outlasts the server, so that the calls under way at a stop still get their answers.
        lanes = asyncio.create_task(tunnel.run())
        try:
            with service.metrics.reporting(agent.readings):
                await until_first_ends(agent.run(), _outcome_of(lanes))
        finally:
            lanes.cancel()
            await asyncio.gather(lanes, return_exceptions=True)


def configured(own: Config, cluster: str, welcome: Welcome) -> Config:
    """Raises InputError unless this agent can do as the mesh says."""
    config = own.with_mesh_settings(welcome.settings)
    entry = next(each for each in own.clusters if each.name == cluster)
    entry = entry.model_copy(update={"labels": entry.labels | welcome.labels, "pool": welcome.pool or entry.pool})
    if entry.pool and entry.pool not in config.pool_names:
        raise InputError(f'the mesh has no pool "{entry.pool}". Add it, or use one of: {", ".join(config.pool_names)}.')
    PerPool(config, AgentPlugins)  # It needs only those that it runs.
    return config.model_copy(update={"clusters": [entry]})


class JoinedAgent:
    def __init__(self, service: Service, membership: Membership, socket: Path) -> None:
        self.membership = membership
        self._service = service
        self._socket = socket
        self._welcome: Welcome | None = None
        self._config: Config | None = None
        self._problem = ""
        self._tls: HeldCredentials | None = None
        self._welcomed, self._serving = asyncio.Event(), asyncio.Event()
        if welcome := membership.record.welcome:
            try:
                self._apply(welcome)
            except InputError as error:
                log.warning("waiting for the mesh, since its last settings cannot be used: %s", error)

    async def run(self) -> None:
        await self._welcomed.wait()
        folder = self._service.state.cluster(self._service.cluster)
        while self._config:
            config, tls = self._config, self._tls
            service = dataclasses.replace(
                self._service,
                config=config,
                listen=f"unix:{self._socket}",
                peers=self._admit if tls is None else one_token(BY_CERTIFICATE, Caller("service")),
                tls=tls,
                examiners=list(self._service.examiners),
            )
            await serve_cluster(service, next_incarnation(folder), lambda: self._until_changed(config, tls))  # noqa: B023
            log.info("the mesh's settings have changed, so the agent starts afresh with them. Its runs go on.")

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with asyncio.timeout(_START_SECONDS):
            await self._serving.wait()
        return await asyncio.open_unix_connection(str(self._socket), limit=READER_LIMIT)

    def take_welcome(self, sent: LaneWelcome) -> None:
        welcome = Welcome(sent.settings, dict(sent.labels), sent.pool, sent.authorities, sent.caller_token)
        self._problem = ""
        try:
            self._apply(welcome)
        except InputError as error:
            if self._welcome is None:
                raise UnusableWelcomeError(f"cannot use the mesh's settings: {error}") from None
            self._problem = f"it keeps the settings that it had, since it cannot use the mesh's new ones: {error}"
            log.error("%s", self._problem)
            old = self._welcome
            self._apply(Welcome(old.settings, old.labels, old.pool, sent.authorities, sent.caller_token))
        try:
            self.membership.update(welcome=self._welcome)
        except InputError as error:
            log.warning("%s", error)

    def update_credentials(self) -> None:
        identity = self.membership.record.identity
        if not (identity and self._welcome and self._welcome.authorities):
            self._tls = None
            return
        credentials = Credentials(self._welcome.authorities, KeyPair(identity.chain, identity.key), None)
        self._tls = self._tls or HeldCredentials(credentials)
        self._tls.replace(credentials)

    async def check(self) -> list[Check]:
        checks = [fine("certificate", f"it {describe_trust(self._tls.current)}")] if self._tls else []
        return [*checks, fault("settings", self._problem)] if self._problem else checks

    def readings(self) -> list[Reading]:
        identity = self.membership.record.identity
        return (
            [Reading(CERTIFICATE_EXPIRY, ("cluster", self._service.cluster), identity.expires_at)] if identity else []
        )

    def _apply(self, welcome: Welcome) -> None:
        if welcome != self._welcome:
            self._config = configured(self._service.config, self._service.cluster, welcome)
            self._welcome = welcome
            self.update_credentials()
            self._welcomed.set()

    async def _admit(self, token: str) -> Caller | None:
        return await one_token(self._welcome.caller_token if self._welcome else "", Caller("service"))(token)

    async def _until_changed(self, config: Config, tls: HeldCredentials | None) -> None:
        self._serving.set()
        try:
            while self._config == config and self._tls is tls:
                await wait_for_event(self._welcomed, None)
        finally:
            self._serving.clear()


async def _outcome_of(task: asyncio.Task[None]) -> None:
    await asyncio.shield(task)


@contextlib.contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """A socket's path takes 108 bytes at most, and gRPC reads it as a URI."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)
