"""The agent's runs, from the reservation until the ledger has their result."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from berth_agent.cluster import Cluster
from berth_agent.launches import gangs_among, shared_by_gangs
from berth_connectors.interface import Connector, FoundRun, Launch, Refusal, RefusalKind, Resident
from berth_core.model import NO_SLOT, Ability, EndReason, Node, NodeTerm, Phase, RunStatus
from berth_core.placement.gang_reserve import take_room_for_batch
from berth_core.placement.pipeline import Pipeline
from berth_core.scale_up.template_nodes import is_template_node
from berth_runtime.tasks import wait_for_event

_INERT = RunStatus(Phase.INERT)
_EXPIRY_RETRY_SECONDS = 1.0
_FORGET_GAP_SECONDS = 0.2


class RunChange(NamedTuple):
    job_id: int
    uid: str
    status: RunStatus


class _Run:
    __slots__ = ("job_id", "node", "status")

    def __init__(self, job_id: int, node: str, status: RunStatus = _INERT) -> None:
        self.job_id = job_id
        self.node = node
        self.status = status


def _start_of(status: RunStatus) -> float:
    """Return a run's start on the cache's clock. One that has not started is taken to start now."""
    return time.monotonic() - (max(time.time() - status.started_at, 0.0) if status.started_at else 0.0)


class Runs:
    """Room is freed only on the connector's word that a run has ended or is gone, never by a timer alone.

    It is also the connector's ClusterEvents.
    """

    def __init__(self, cluster: Cluster, connector: Connector, reservation_seconds: float) -> None:
        self._cluster = cluster
        self._cache = cluster.cache
        self._connector = connector
        self._reservation_seconds = reservation_seconds
        self._runs: dict[str, _Run] = {}
        self._expiries: deque[tuple[float, list[str]]] = deque()
        self._creating: list[Sequence[Launch]] = []  # These have room, and no UID yet.
        self._starting: set[str] = set()
        self._recorded: list[str] = []  # These wait to be forgotten together.
        self._unforgotten: list[str] = []  # An error kept them, so the next call takes them along.
        self._next_forget_at = 0.0
        self._reserved = asyncio.Event()
        self.interactive: dict[str, str] = {}  # The UIDs of such live runs, each with the cause once it is abandoned.
        self.reservation_count = 0
        self.run_count = 0
        self.conflict_count = 0
        # Told the job, UID and status of each change that no reply to a Commit call is sure to carry.
        self.listeners: set[Callable[[int, str, RunStatus], None]] = set()

    def holds_any(self) -> bool:
        """Whether there is a run, a reservation, or a result that the ledger has yet to record."""
        return bool(self._runs or self.reservation_count)

    def phase_of(self, uid: str) -> Phase:
        return self._runs[uid].status.phase if uid in self._runs else Phase.GONE

    def started(self) -> list[RunChange]:
        return [
            RunChange(run.job_id, uid, run.status) for uid, run in self._runs.items() if run.status.phase > Phase.INERT
        ]

    def residents_of(self, job_ids: Set[int]) -> dict[str, int]:
        """Return the cache's keys for the reservations and live runs of these jobs, each with its job."""
        found = {uid: run.job_id for uid, run in self._runs.items() if run.job_id in job_ids}
        found |= {each.key: each.job_id for some in self._creating for each in some if each.job_id in job_ids}
        return {key: job_id for key, job_id in found.items() if self._cache.node_of(key)}

    def take_room(
        self, launches: Sequence[Launch], objections: Mapping[int, str], checks: Pipeline, *, has_hold: bool
    ) -> dict[int, str]:
        """Return the conflicts by index, beginning with the cluster's own objections. `create` must follow."""
        objections = shared_by_gangs(objections, launches)
        indexes = [index for index in range(len(launches)) if index not in objections]
        rest = [launches[index] for index in indexes]
        keys, nodes = [launch.key for launch in rest], [launch.node for launch in rest]
        shapes = [launch.template.shape for launch in rest]
        awaited, selected = self._cache.awaits_arrival, self._cache.selected_labels()
        holders = frozenset(launch.job_id for launch in rest) if has_hold else frozenset()
        rooms = dict(self._cache.room_counters)
        found = take_room_for_batch(
            self._cache, checks, keys, nodes, shapes, time.monotonic(), holders, gangs_among(rest)
        )
        if self._cache.holds:
            self._cache.claim((launch.key, launch.job_id) for index, launch in enumerate(rest) if index not in found)
        gave_back = self._cache.room_counters != rooms
        if awaited or gave_back or self._cache.holds or self._cache.selected_labels() != selected:
            self._cluster.changed()
        conflicts = {**objections, **{indexes[index]: reason for index, reason in found.items()}}
        self.conflict_count += len(conflicts)
        self.reservation_count += len(launches) - len(conflicts)
        return conflicts

    def take_room_or_growth(
        self, launches: list[Launch], objections: Mapping[int, str], checks: Pipeline, growth_checks: Pipeline
    ) -> dict[int, str]:
        """Like `take_room`, where some launches name template nodes. Those are given their node terms in place."""
        objections = shared_by_gangs(objections, launches)
        upcoming, conflicts = self._cluster.upcoming, dict(objections)
        assert upcoming is not None
        unbound = {i: each for i, each in enumerate(launches) if is_template_node(each.node) and i not in objections}
        real = [i for i in range(len(launches)) if i not in unbound and i not in objections]
        found = self.take_room([launches[i] for i in real], {}, checks, has_hold=False) if real else {}
        keys, names = [each.key for each in unbound.values()], [each.node for each in unbound.values()]
        shapes = [each.template.shape for each in unbound.values()]
        results = upcoming.take_room(growth_checks, keys, names, shapes, time.monotonic())
        for index, result in zip(unbound, results, strict=True):
            if isinstance(result, str):
                conflicts[index] = result
            else:
                launches[index] = launches[index]._replace(node_terms=result)
                self.reservation_count += 1
        self.conflict_count += len(conflicts)
        self._cluster.changed()
        return conflicts | {real[index]: reason for index, reason in found.items()}

    async def create(self, launches: Sequence[Launch], conflicts: Mapping[int, str]) -> list[str | Refusal]:
        taken = [launch for index, launch in enumerate(launches) if index not in conflicts] if conflicts else launches
        if self._cache.has_slots:
            taken = [launch._replace(gpu_slot=self._cache.slot_of(launch.key)) for launch in taken]
        self._creating.append(taken)
        try:
            created = await self._connector.create(taken) if taken else []
        except Exception:
            # What was made after all is inert, and cannot start, since nobody learns its UID.
            self._release([launch.key for launch in taken])
            raise
        finally:
            self._creating.remove(taken)
        renamed, refused = [], []
        for launch, uid in zip(taken, created, strict=True):
            if isinstance(uid, str):
                self._runs[uid] = _Run(launch.job_id, launch.node)
                renamed.append((launch.key, uid))
                if Ability.INTERACTIVE in launch.template.shape.rules.needs:
                    self.interactive[uid] = ""
            else:
                refused.append(launch.key)
        self._cache.rename(renamed)
        if self._cluster.upcoming:
            self._cluster.upcoming.rename(renamed)
        self._release(refused)
        self._expire_later([uid for _, uid in renamed], self._reservation_seconds)
        if refused:
            created = await self._disband(taken, created)
        if not conflicts:
            return created
        rest = iter(created)
        return [
            Refusal(RefusalKind.CONFLICT, conflicts[i]) if i in conflicts else next(rest) for i in range(len(launches))
        ]

    async def _disband(self, launches: Sequence[Launch], created: Sequence[str | Refusal]) -> list[str | Refusal]:
        """Give back what gangs got in part. One refusal then stands for all the members of each."""
        refusals = [(index, each) for index, each in enumerate(created) if not isinstance(each, str)]
        refusals.sort(key=lambda pair: pair[1].kind is not RefusalKind.REJECTED)
        shared = shared_by_gangs(dict(refusals), launches)
        if uids := [uid for index in shared if isinstance(uid := created[index], str)]:
            await self.act(self._connector.abort, uids)
        return [shared.get(index, each) for index, each in enumerate(created)]

    async def act(
        self, action: Callable[[Sequence[str]], Awaitable[list[RunStatus]]], uids: Sequence[str]
    ) -> list[RunStatus]:
        """Start, abort or stop runs through the connector, and return what is then known of each."""
        return self._absorb(uids, await action(uids), replying=True)

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        """Commit asks again about a slow start. Passing that on would only make a busy cluster busier."""
        fresh = [uid for uid in uids if uid not in self._starting] if self._starting else uids
        self._starting.update(fresh)
        try:
            statuses = await self.act(self._connector.start, fresh) if fresh else []
        finally:
            self._starting.difference_update(fresh)
        if len(fresh) == len(uids):
            return statuses
        known = dict(zip(fresh, statuses, strict=True))
        return [known.get(uid, _INERT) for uid in uids]

    async def forget(self, uids: Sequence[str]) -> None:
        """Nothing waits for this, so calls in quick succession are joined, and keep out of the way of starts."""
        if self._recorded:
            self._recorded += uids
            return
        if (wait := self._next_forget_at - time.monotonic()) > 0:
            uids = self._recorded = list(uids)
            try:
                await asyncio.sleep(wait)
            finally:
                self._recorded = []
        self._next_forget_at = time.monotonic() + _FORGET_GAP_SECONDS
        uids, self._unforgotten = [*self._unforgotten, *uids], []
        ended = [
            uid for uid in dict.fromkeys(uids) if uid in self._runs and self._runs[uid].status.phase is Phase.ENDED
        ]
        try:
            if ended:
                await self._connector.forget(ended)
        except Exception:
            self._unforgotten += ended
            raise
        for uid in ended:
            self._runs.pop(uid, None)

    async def expire_reservations(self) -> None:
        while True:
            wait = self._expiries[0][0] - time.monotonic() if self._expiries else None
            if wait is None:
                await wait_for_event(self._reserved, None)
            elif wait > 0:
                await asyncio.sleep(wait)
            elif inert := self._inert(self._expiries.popleft()[1]):
                try:
                    await self.act(self._connector.abort, inert)
                finally:
                    self._expire_later(self._inert(inert), _EXPIRY_RETRY_SECONDS)

    def _unsettled_jobs(self) -> set[int]:
        return {run.job_id for run in self._runs.values() if run.status.phase < Phase.RUNNING}

    def _inert(self, uids: Sequence[str]) -> list[str]:
        return [uid for uid in uids if (run := self._runs.get(uid)) is not None and run.status.phase is Phase.INERT]

    def _expire_later(self, uids: list[str], seconds: float) -> None:
        if uids:
            self._expiries.append((time.monotonic() + seconds, uids))
            self._reserved.set()

    def _release(self, keys: Sequence[str]) -> None:
        if keys:
            self.reservation_count -= len(keys)
            self._cache.remove(keys)
            self._cluster.changed()

    def _absorb(self, uids: Sequence[str], statuses: Sequence[RunStatus], *, replying: bool) -> list[RunStatus]:
        known, freed, began = [], [], {}
        for uid, status in zip(uids, statuses, strict=True):
            run = self._runs.get(uid)
            if run is None:
                known.append(status)
                continue
            before = run.status.phase
            if before is Phase.ENDED or status.phase < before or status == run.status:
                known.append(run.status)
                continue
            if uid in self.interactive and status.phase >= Phase.ENDED and (cause := self.interactive.pop(uid)):
                status = replace(status, message="; ".join(filter(None, [cause, status.message])))
            run.status = status
            run.node = status.node or run.node
            known.append(status)
            if before is Phase.INERT and status.phase is not Phase.INERT:
                self.reservation_count -= 1
                self.run_count += 1
            if before < Phase.RUNNING and status.phase is Phase.RUNNING:
                began[uid] = _start_of(status)
            if status.phase >= Phase.ENDED:
                self.run_count -= 1
                freed.append(uid)
                if status.reason is EndReason.REFUSED:
                    self._cluster.pass_over(run.node, status.message)
                elif status.reason is EndReason.NOT_BOUND and is_template_node(run.node):
                    self._cluster.pass_over_growth(uid)
                elif status.reason is EndReason.NOT_BOUND:
                    self._cluster.pass_over_for_run(run.node, uid, run.job_id, self._unsettled_jobs)
                if status.phase is Phase.GONE:
                    del self._runs[uid]
            # If the reply to a first start is lost, Commit asks again, so that one need not be told twice.
            if not (replying and before is Phase.INERT and status.phase is not Phase.ENDED):
                self._tell(run.job_id, uid, status)
        if began:  # A time limit counts from the start, which may be long after the reservation.
            self._cache.set_starts(began)
        if freed:
            self._cache.remove(freed)
        if freed or (began and self._cache.holds):
            self._cluster.changed()
        return known

    def _tell(self, job_id: int, uid: str, status: RunStatus) -> None:
        for listener in self.listeners:
            listener(job_id, uid, status)

    def nodes_changed(self, nodes: Sequence[Node]) -> None:
        self._cache.set_nodes(nodes)
        self._cluster.changed()

    def nodes_removed(self, names: Sequence[str]) -> None:
        self._cache.remove_nodes(names)
        self._cluster.changed()

    def runs_found(self, runs: Sequence[FoundRun]) -> None:
        new = [run for run in runs if run.uid not in self._runs]
        for run in new:
            self._runs[run.uid] = _Run(run.job_id, run.node, run.status)
            self._tell(run.job_id, run.uid, run.status)
        live = [run for run in new if run.status.phase < Phase.ENDED]
        self.interactive.update((run.uid, "") for run in live if Ability.INTERACTIVE in run.shape.rules.needs)
        uids, slots = [run.uid for run in live], [run.gpu_slot for run in live]
        self._cache.add(uids, [run.node for run in live], [run.shape for run in live], slots=slots)
        self._cache.set_starts({run.uid: _start_of(run.status) for run in live if run.shape.seconds})
        if self._cluster.upcoming:
            self._cluster.upcoming.expect(run.uid for run in live)
        inert = self._inert([run.uid for run in live])
        self.reservation_count += len(inert)
        self.run_count += len(live) - len(inert)
        self._expire_later(inert, self._reservation_seconds)

    def runs_changed(self, statuses: Mapping[str, RunStatus]) -> None:
        self._absorb(list(statuses), list(statuses.values()), replying=False)

    def residents_changed(self, residents: Sequence[Resident]) -> None:
        keys = [resident.key for resident in residents]
        self._cluster.foreign_pods.update(key for key in keys if key not in self._runs)
        starts = {key: start for key in keys if (start := self._cache.start_of(key)) is not None}
        # A slot's number means nothing on another node.
        slots = [
            self._cache.slot_of(key) if self._cache.node_of(key) == node else NO_SLOT for key, node, _ in residents
        ]
        self._cache.remove(keys)
        self._cache.add(keys, [each.node for each in residents], [each.shape for each in residents], slots=slots)
        self._cache.set_starts(starts)
        if self._cluster.upcoming:
            self._cluster.upcoming.expect(keys)
        self._cluster.changed()

    def residents_removed(self, keys: Sequence[str]) -> None:
        self._cluster.foreign_pods.difference_update(keys)
        self._cache.remove(keys)
        self._cluster.changed()

    def namespaces_changed(self, labels: Mapping[str, Mapping[str, str]]) -> None:
        self._cache.namespaces = labels
        self.admission_changed()

    def volumes_changed(self, affinities: Mapping[tuple[str, str], tuple[NodeTerm, ...]]) -> None:
        self._cache.volumes = affinities
        self.admission_changed()

    def admission_changed(self) -> None:
        self._cache.note_room_everywhere()
        self._cluster.changed()

    def staleness_changed(self, reason: str) -> None:
        if not self._cluster.stale:
            self._cluster.stale_since = time.monotonic()
        self._cluster.stale = reason
        self._cluster.changed()
