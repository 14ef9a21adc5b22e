"""Finds the clusters that have logs, gives each to one copy of Submit, and deletes what is no longer needed."""

import asyncio
import logging

import grpc

from berth_api.v1.cluster_agent_pb2 import CollectLogsRequest
from berth_api.v1.cluster_agent_pb2_grpc import ClusterAgentServiceStub
from berth_core.errors import RefusedError, UnavailableError
from berth_ledger import leases, stored_logs
from berth_ledger.db.database import Ledger
from berth_runtime.blobs.interface import Blobs
from berth_runtime.doctor.report import Check, warning
from berth_runtime.errors import describe
from berth_runtime.service import Service
from berth_runtime.tasks import keep_running, until_first_ends
from berth_submit.agents import Agents
from berth_submit.log_sources import keys_of
from berth_submit.logs.collector import Collector

log = logging.getLogger(__name__)

_RETRY_SECONDS = 3.0
_CLEANING_SECONDS = 2.0
_UPGRADE_SECONDS = 60.0


class LogKeeper:
    def __init__(self, service: Service, ledger: Ledger, blobs: Blobs) -> None:
        self._service = service
        self._agents = Agents(service)
        self._ledger = ledger
        self._blobs = blobs
        self._capacity = service.config.store.log_capacity
        self._sources: set[str] = set()
        self._problems: dict[str, str] = {}  # By cluster.

    async def run(self) -> None:
        await until_first_ends(
            self._service.agents.for_each(self._learn_of),
            leases.hold(self._ledger, self._service.seat, "logs", lambda: sorted(self._sources), self._collect),
            keep_running("deleting stored logs", self._clean),
        )

    async def check(self) -> list[Check]:
        return [
            warning("logs", f'the logs of cluster "{cluster}" are not being stored, and stay on its nodes: {problem}.')
            for cluster, problem in sorted(self._problems.items())
        ]

    async def _learn_of(self, cluster: str, channel: grpc.aio.Channel) -> None:
        """A cluster with no output gets no lease, and the ledger notes nothing about its runs."""

        async def ask() -> None:
            try:
                answer = await ClusterAgentServiceStub(channel).CollectLogs(CollectLogsRequest(), wait_for_ready=True)
            except grpc.aio.AioRpcError as error:  # Other services report an agent's faults.
                is_old = error.code() is grpc.StatusCode.UNIMPLEMENTED
                await asyncio.sleep(_UPGRADE_SECONDS if is_old else _RETRY_SECONDS)
                return
            is_source = answer.has_output and self._capacity > 0
            if is_source != await self._ledger.read(stored_logs.is_source, cluster):
                await self._ledger.write(stored_logs.set_source, cluster, is_source)
            if is_source:
                self._sources.add(cluster)
            await asyncio.Event().wait()

        async def keep_asking() -> None:
            while True:
                await ask()

        try:
            await keep_running(f"asking cluster {cluster} about logs", keep_asking)
        finally:
            self._sources.discard(cluster)

    async def _collect(self, cluster: str, _: int) -> None:
        """It needs no fence: of two copies that store one log, the ledger takes the first."""
        collector = Collector(cluster, lambda: self._agents.stub_for_logs(cluster), self._ledger, self._blobs)
        collector.on_success = lambda: self._problems.pop(cluster, None)

        async def collect() -> None:
            while cluster in self._agents.clusters:
                try:
                    await collector.run()
                except* grpc.aio.AioRpcError:
                    pass
                except* (RefusedError, UnavailableError) as error:
                    if self._problems.get(cluster) != (problem := describe(error)):
                        log.warning("cannot store the logs of cluster %s for now: %s", cluster, problem)
                    self._problems[cluster] = problem
                await asyncio.sleep(_RETRY_SECONDS)

        try:
            await keep_running(f"storing the logs of cluster {cluster}", collect)
        finally:
            self._problems.pop(cluster, None)

    async def _clean(self) -> None:
        while True:
            await asyncio.sleep(_CLEANING_SECONDS)
            try:
                await clean(self._ledger, self._blobs, self._capacity)
            except RefusedError as error:
                raise UnavailableError(str(error)) from None


async def clean(ledger: Ledger, blobs: Blobs, capacity: int) -> None:
    while await ledger.read(stored_logs.needs_cleaning, capacity):
        unneeded = await ledger.write_piece(stored_logs.unneeded_blobs, capacity)
        await blobs.delete([key for blob in unneeded for key in keys_of(blob)])
        await ledger.write(stored_logs.forget_blobs, unneeded)
