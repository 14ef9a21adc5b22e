"""One WatchRuns stream: the agent reports its runs to a Commit, and takes orders from it if its ledger owns them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence

from berth_agent.cluster import Cluster
from berth_agent.ledger_binding import LedgerBinding
from berth_agent.runs import RunChange, Runs
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_connectors.interface import Connector
from berth_core.errors import UnavailableError, other_ledger
from berth_core.model import RunStatus
from berth_runtime.proto_codec import write_reports
from berth_runtime.rpc.batch_streams import Outbox
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import Pace, until_first_ends, wait_for_event

log = logging.getLogger(__name__)

# Each report costs a write to the ledger and wakes every watch. Freed room does not wait for it.
_REPORT_SECONDS, _REPORT_BURST = 0.05, 4


class RunStream:
    def __init__(self, cluster: Cluster, runs: Runs, binding: LedgerBinding, context: Context) -> None:
        self._cluster = cluster
        self._runs = runs
        self._binding = binding
        self._context = context
        self._changes: Outbox[list[RunChange]] = Outbox(list)
        self._replaced = asyncio.Event()

    async def serve(
        self,
        connector: Connector,
        requests: AsyncIterator[pb.WatchRunsRequest],
        obey: Callable[[pb.WatchRunsRequest], None],
    ) -> None:
        with self._cluster.watching() as changed:
            while self._cluster.stale and not self._binding.ledger_id:  # Only its runs can say whose it is.
                await wait_for_event(changed, None)
        identity = pb.AgentIdentity(
            cluster=self._cluster.settings.name,
            incarnation=self._cluster.incarnation,
            store_id=connector.store_id,
            abilities=sorted(connector.abilities),
            ledger_id=self._binding.ledger_id,
            may_have_runs=self._may_have_runs(),
        )

        async def listen() -> None:
            async for request in requests:
                if request.refusal:
                    self._note_refusal(request)
                    continue
                if request.accepted:
                    self._bind(request)
                if self._replaced in self._binding.streams:
                    obey(request)

        self._runs.listeners.add(self._note)
        try:
            await self._report(self._runs.started(), identity)
            reporting = self._changes.drain(self._report, Pace(_REPORT_SECONDS, _REPORT_BURST))
            await until_first_ends(listen(), reporting, self._until_replaced())
        finally:
            self._runs.listeners.discard(self._note)
            self._binding.streams.discard(self._replaced)

    def _may_have_runs(self) -> bool:
        return self._runs.holds_any() or bool(self._cluster.stale)

    def _bind(self, request: pb.WatchRunsRequest) -> None:
        """Commit has judged the agent as it introduced itself. Another ledger may have given it runs since."""
        served = self._binding.ledger_id
        if served not in ("", request.ledger_id) and self._may_have_runs() and not request.adopt:
            raise UnavailableError(other_ledger(self._cluster.settings.name))
        self._binding.bind(request.ledger_id)
        self._binding.streams.add(self._replaced)
        self._cluster.set_refusal("")

    def _note_refusal(self, request: pb.WatchRunsRequest) -> None:
        if request.ledger_id != self._binding.ledger_id and self._binding.streams:
            return  # A stranger's word must not stop the agent from serving its own ledger.
        if request.refusal != self._cluster.refusal:
            log.warning("the ledger %s has not accepted this cluster: %s", request.ledger_id, request.refusal)
        self._cluster.set_refusal(request.refusal)

    def _note(self, job_id: int, uid: str, status: RunStatus) -> None:
        self._changes.next().append(RunChange(job_id, uid, status))

    async def _report(self, some: Sequence[RunChange], identity: pb.AgentIdentity | None = None) -> None:
        reports = write_reports(*zip(*some, strict=True)) if some else []
        await self._context.write(pb.WatchRunsResponse(identity=identity, reports=reports))

    async def _until_replaced(self) -> None:
        await self._replaced.wait()
        raise UnavailableError("its agent now serves another ledger")
