"""The `simulated` connector.

Every method changes memory and appends to the journal without yielding, so that overlapping calls are ordered, and
then waits for the disk. It waits even if it changed nothing, since what it saw may be another call's unsynced change.
"""

import asyncio
import contextlib
import heapq
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from berth_connectors.durable import open_store
from berth_connectors.held_gpus import gpu_uses
from berth_connectors.interface import (
    MOST_GPUS_LISTED,
    ClusterEvents,
    Connector,
    FoundRun,
    GpuUse,
    Launch,
    Refusal,
    RefusalKind,
)
from berth_connectors.simulated import entries
from berth_connectors.simulated.journal import ROTATE_BYTES, Journal
from berth_connectors.simulated.runs import INERT, Run, RunTable
from berth_connectors.simulated.script import encode_requests, read_script
from berth_core.errors import InputError
from berth_core.model import GPU, NO_SLOT, EndReason, Node, Phase, RunStatus
from berth_core.syntax.node_files import SIMULATED_ABILITIES, read_nodes

FORMAT_VERSION = 1
REFUSES_LABEL = "simulated.berth/refuses"

_GONE = RunStatus(Phase.GONE)
_LONGEST_SLEEP_SECONDS = 60.0  # Ends are due by the wall clock, which can jump.
_log = logging.getLogger(__name__)


class SimulatedConnector(Connector):
    abilities = SIMULATED_ABILITIES
    has_output = False

    def __init__(self, node_file: Path, state_dir: Path, rotate_bytes: int = ROTATE_BYTES) -> None:
        self._node_file = node_file
        self._state_dir = state_dir
        self._table = RunTable()
        self._runs = self._table.runs
        self._journal = Journal(state_dir, self._table.checkpoint, rotate_bytes)
        self._refusals: dict[str, str] = {}
        self._due: list[tuple[float, str]] = []  # A heap, which may name runs that have ended already.
        self._due_sooner = asyncio.Event()
        self._clock: asyncio.Task[None] | None = None

    async def open(self, events: ClusterEvents) -> None:
        nodes = await asyncio.to_thread(self._load)
        self._refusals = {node.name: node.labels[REFUSES_LABEL] for node in nodes if REFUSES_LABEL in node.labels}
        self._gpu_counts = {node.name: min(node.capacity.get(GPU, 0), MOST_GPUS_LISTED) for node in nodes}
        self._schedule_all()
        self._end_due_runs()
        self._drop_runs_outside({node.name for node in nodes})
        await self._journal.sync()
        events.nodes_changed(nodes)
        events.runs_found(
            [FoundRun(uid, r.job, r.node, r.script.shape, r.status, r.gpu_slot) for uid, r in self._runs.items()]
        )
        self._clock = asyncio.create_task(self._keep_time(events))

    async def close(self) -> None:
        if self._clock:
            self._clock.cancel()
            await asyncio.wait([self._clock])
        await self._journal.close()

    def gpus_of(self, node: str) -> Sequence[GpuUse]:
        return gpu_uses(map(str, range(self._gpu_counts[node])), self._table.gpu_holders(node))

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        results: list[str | Refusal] = []
        reserved, indexes, gangs, slots = [], {}, {}, {}
        runs, template_ids = self._runs, self._table.template_ids
        for uid, job, name, node, template, index, gang, _, slot, _ in launches:  # A key, never reused, is the UID.
            try:
                script = read_script(template.shape, template.pod)
            except InputError as error:
                results.append(Refusal(RefusalKind.REJECTED, str(error)))
                continue
            if script not in template_ids:
                self._journal.append([self._table.add_template(script)])
            if uid not in runs:
                runs[uid] = Run(job, name, node, script, INERT, 0.0, index, gang, slot)
                if index >= 0:
                    indexes[uid] = index
                if gang:
                    gangs[uid] = gang
                if slot != NO_SLOT:
                    slots[uid] = slot
                reserved.append((uid, job, name, node, template_ids[script]))
            results.append(uid)
        if reserved:
            self._journal.append([entries.Reserve(reserved, indexes, gangs, slots)])
        try:
            await self._journal.sync()
        except OSError:
            self._delete_inert([uid for uid, *_ in reserved])  # The agent never learns these UIDs.
            raise
        return results

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        now = time.time()
        running = RunStatus(Phase.RUNNING, started_at=now)
        lines: list[entries.Entry] = []
        for uid in uids:
            run = self._runs.get(uid)
            if run is None or run.status.phase is not INERT.phase:
                continue
            if run.node in self._refusals:
                run.refuse(self._refusals[run.node], now)
                lines.append(entries.Refuse(uid, run.status.message, now))
                continue
            self._table.start(run, running)
            script = run.script
            line = entries.Start(
                uid, run.job, run.name, run.node, encode_requests(script.shape), now, run.index, run.gpus
            )
            if run.gang:
                line.gang, line.rank, line.size = run.gang
            lines.append(line)
            if script.duration is not None or script.time_limit is not None:
                self._schedule(uid, run)
        self._journal.append(lines)
        return await self._durable_statuses(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        self._delete_inert(uids)
        return await self._durable_statuses(uids)

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        self._delete_inert(uids)
        now = time.time()
        for uid in uids:
            run = self._runs.get(uid)
            if run is None or run.status.phase is not Phase.RUNNING or run.stop_asked_at:
                continue
            if run.script.stop_seconds:
                run.stop_asked_at = now
                self._journal.append([entries.Stop(uid, now)])
                self._schedule(uid, run)
            else:
                self._end(uid, run, EndReason.CANCELLED, now)
        return await self._durable_statuses(uids)

    async def forget(self, uids: Sequence[str]) -> None:
        if forgotten := self._remove(uids, Phase.ENDED):
            self._journal.append([entries.Forget(forgotten)])
        if len(self._due) > 2 * len(self._runs) + 1024:
            self._schedule_all()
        await self._journal.sync()

    async def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        no_output: tuple[bytes, ...] = ()
        for piece in no_output:
            yield piece

    def _load(self) -> list[Node]:
        try:
            content = self._node_file.read_bytes()
        except OSError as error:
            raise InputError(
                f'cannot read the node file {self._node_file}: {error.strerror}; check "nodes" in the configuration'
            ) from None
        nodes = read_nodes(content, str(self._node_file))
        self.store_id = open_store(self._state_dir, "simulated", FORMAT_VERSION)
        self._journal.open(self._table.replay)
        return nodes

    async def _durable_statuses(self, uids: Sequence[str]) -> list[RunStatus]:
        statuses = [_GONE if run is None else run.status for run in map(self._runs.get, uids)]
        await self._journal.sync()
        return statuses

    def _remove(self, uids: Sequence[str], phase: Phase) -> list[str]:
        removed = [uid for uid in dict.fromkeys(uids) if uid in self._runs and self._runs[uid].status.phase is phase]
        for uid in removed:
            del self._runs[uid]
        return removed

    def _delete_inert(self, uids: Sequence[str]) -> None:
        if deleted := self._remove(uids, Phase.INERT):
            self._journal.append([entries.Abort(deleted)])

    def _drop_runs_outside(self, nodes: set[str]) -> None:
        stranded = {uid: run for uid, run in self._runs.items() if run.node not in nodes}
        self._delete_inert(list(stranded))
        for uid, run in stranded.items():
            if run.status.phase is Phase.RUNNING:
                self._end(uid, run, EndReason.NODE_LOST, time.time())

    def _end(self, uid: str, run: Run, reason: EndReason, when: float) -> None:
        self._table.end(run, reason, when)
        self._journal.append([entries.End(uid, run.job, run.node, reason.name.lower(), when)])

    def _schedule(self, uid: str, run: Run) -> None:
        when, _ = run.next_end()
        if when < math.inf:
            heapq.heappush(self._due, (when, uid))
            if self._due[0][0] == when:
                self._due_sooner.set()

    def _schedule_all(self) -> None:
        self._due.clear()
        for uid, run in self._runs.items():
            if run.status.phase is Phase.RUNNING:
                self._schedule(uid, run)

    def _end_due_runs(self) -> dict[str, RunStatus]:
        ended = {}
        now = time.time()
        while self._due and self._due[0][0] <= now:
            _, uid = heapq.heappop(self._due)
            run = self._runs.get(uid)
            if run is not None and run.status.phase is Phase.RUNNING:
                when, reason = run.next_end()
                if when <= now:
                    self._end(uid, run, reason, when)
                    ended[uid] = run.status
        return ended

    async def _keep_time(self, events: ClusterEvents) -> None:
        while True:
            self._due_sooner.clear()
            delay = min(self._due[0][0] - time.time(), _LONGEST_SLEEP_SECONDS) if self._due else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._due_sooner.wait()
            if ended := self._end_due_runs():
                await self._sync_until_done()
                events.runs_changed(ended)

    async def _sync_until_done(self) -> None:
        while True:
            try:
                return await self._journal.sync()
            except OSError as error:
                _log.warning("could not write the journal in %s, and will try again: %s", self._state_dir, error)
                await asyncio.sleep(1)
