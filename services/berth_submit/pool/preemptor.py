"""Makes room for the first jobs of a pool's queue, by evicting jobs that are far over their user's share."""

import asyncio
import functools
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.attempt_pb2 import Hold
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.preemption import JobUnit, Round, Victim
from berth_ledger.jobs.evictions import Grant
from berth_ledger.jobs.reads.queue_rows import LiveRun
from berth_ledger.jobs.templates import StoredTemplate
from berth_ledger.sharing.holds import PLANNED, HoldKind
from berth_runtime.config.schema import Preemption
from berth_runtime.telemetry.logs import about
from berth_runtime.telemetry.metric_names import PREEMPTED
from berth_runtime.telemetry.metrics import Metrics
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.pool.running_units import read_running
from berth_submit.pool.victim_search import VictimSearch

log = logging.getLogger(__name__)


class Preemptor:
    def __init__(self, queue_cache: QueueCache, dry_run: DryRunClient, settings: Preemption, metrics: Metrics) -> None:
        self._metrics = metrics
        self._queue_cache = queue_cache
        self._ranking = queue_cache.queue.ranking
        self._dry_run = dry_run
        self._settings = settings
        # A victim's DRU can drop below that of the job for which it left. It must not take its place back.
        self._evicted_for: dict[int, set[int]] = {}
        # These last for one round, and `_leaving` and `_claims` are by cluster.
        self._runs: defaultdict[int, list[LiveRun]] = defaultdict(list)
        self._leaving: defaultdict[str, list[str]] = defaultdict(list)
        self._claims: defaultdict[str, list[Hold]] = defaultdict(list)
        self._unheld: list[Grant] = []
        # Their holds stay until the round ends: if it makes them more room, what was freed is never up for grabs.
        self._lapsed: set[int] = set()

    async def run(self, lock: asyncio.Lock) -> None:
        while True:
            await asyncio.sleep(self._settings.interval_seconds)
            if self._queue_cache.active and self._ranking.waiting:
                async with lock:
                    try:
                        await self._go_round()
                        if self._lapsed:
                            await self._queue_cache.withdraw(*self._lapsed)
                    finally:
                        for each in (self._runs, self._leaving, self._claims, self._unheld, self._lapsed):
                            each.clear()

    async def _go_round(self) -> None:
        settings, waiting, running = self._settings, self._ranking.waiting, self._ranking.running
        store, pool = self._queue_cache.store, self._queue_cache.pool.name
        # A job that comes later waits a round. It could not evict the latest runs, and would take older ones.
        newest = max(waiting, default=0)
        units, self._runs, self._leaving = await read_running(store, pool, self._sort_key)
        await self._queue_cache.catch_up()
        promised = await self._review_holds()
        # Jobs that have started since the runs were read count towards their users' DRUs, as do those about to.
        # The queue knows a gang by its own id while it waits, and by its members' once it runs.
        counted = {run.job_id for runs in self._runs.values() for run in runs}
        newcomers = (promised & waiting.keys() | running.keys()) - self._runs.keys() - counted
        units += [self._as_unit(job_id)._replace(evictable=False) for job_id in newcomers]
        self._evicted_for = {
            job: others for job, others in self._evicted_for.items() if job in waiting or job in self._runs
        }
        in_order = (rank.entry for rank in self._ranking.in_order(within_quota=False))
        pending = (each for each in in_order if each.job_id not in promised and each.job_id not in self._runs)
        head = [
            (self._as_unit(entry.job_id), entry.claim.key_queue.key)
            for entry in itertools.islice(pending, settings.max_preemption)
            if entry.job_id <= newest
        ]
        if not head:
            return
        limits = self._ranking.policy, settings.safe_dru_threshold, settings.min_dru_diff
        state = await asyncio.to_thread(Round, *limits, units, time.time(), settings.min_run_seconds)
        for job, _ in head:
            if state.victims_for(job):
                await self._serve(state, head)
                break
            await asyncio.sleep(0)

    async def _serve(self, state: Round, head: list[tuple[JobUnit, SchedulingKey]]) -> None:
        search = VictimSearch(state, self._runs, self._dry_run)
        for job, key in head:
            ready = job.id in self._ranking.waiting and job.id not in self._queue_cache.queue.not_before
            victims = await self._make_room(search, job, key) if ready else None
            if victims is None and job.id not in self._ranking.running:
                state.pass_over(job)
            else:
                state.admit(job, victims or ())
            await asyncio.sleep(0)

    def _sort_key(self, unit_id: int, owner: str, template: StoredTemplate) -> Any:
        entry = self._ranking.running.get(unit_id)
        return entry.sort_key if entry else self._queue_cache.sort_key(unit_id, owner, template)

    async def _review_holds(self) -> set[int]:
        """Return the jobs whose holds stand, and mark those that no longer lead anywhere as lapsed."""
        queue_cache, waiting = self._queue_cache, self._ranking.waiting
        valid = {job_id for job_id, (hold, *_) in queue_cache.holds.items() if hold.kind in PLANNED}
        granted = {
            job_id: Grant(job_id, HoldKind.PREEMPTION, holds[0].cluster, {each.job_id: each.node for each in holds})
            for job_id, holds in queue_cache.holds.items()
            if holds[0].kind == HoldKind.PREEMPTION
        }
        made_at = {job_id: queue_cache.holds[job_id][0].made_at for job_id in granted}
        keys = {job_id: waiting[job_id].claim.key_queue.key for job_id in granted if job_id in waiting}
        for job_id, key in keys.items():
            self._claim(granted[job_id], key)
        for job_id, grant in granted.items():
            is_valid = False
            position = self._ranking.position(job_id) if job_id in keys else None
            if position and (self._leaving or not position.excess):
                answers = await self._dry_run.ask(self._questions(job_id, keys[job_id]))
                silent = grant.cluster in answers and answers[grant.cluster] is None
                is_valid = any(room and room.nodes for room in answers.values()) or (
                    silent and time.time() - made_at[job_id] < queue_cache.pool.keep_room_after_seconds
                )
            if is_valid:
                valid.add(job_id)
                continue
            self._lapsed.add(job_id)
            if position:
                self._claim(grant._replace(nodes=dict.fromkeys(grant.nodes, "")), keys[job_id])
        return valid

    async def _make_room(self, search: VictimSearch, job: JobUnit, key: SchedulingKey) -> list[Victim] | None:
        """Return the jobs that were evicted for this one, or None if it gets no room."""
        job_ids = self._queue_cache.job_ids(job.id)
        option = await search.best(job, key, self._evicted_for.get(job.id, ()), self._questions(job.id, key))
        if option is None:
            return None
        cluster, names, victims = option
        runs = [run for victim in victims for run in self._runs[victim.unit.id]]
        nodes = dict(zip(job_ids, names, strict=True))
        grant = Grant(job.id, HoldKind.PREEMPTION, cluster, nodes, [(run.job_id, run.number) for run in runs])
        if runs or self._leaving:
            # Jobs that were to take free room need holds now, since a victim would be queued beside them.
            while self._unheld:
                await self._grant(self._unheld.pop())
            if not await self._grant(grant):
                return None
        else:  # The room is free already, and the job's next attempt takes it.
            self._unheld.append(grant)
        if runs:
            self._metrics.count(PREEMPTED, (self._queue_cache.pool.name,), len(runs))
            ids = about(job.id, self._queue_cache.traceparents.get(job.id, ""))
            log.info("preempts %d runs in cluster %s for job %d", len(runs), cluster, job.id, extra=ids)
        for run in runs:
            self._leaving[run.cluster].append(run.uid)
            self._evicted_for.setdefault(run.unit_id, set()).add(job.id)
        self._claim(grant, key)
        return victims

    async def _grant(self, grant: Grant) -> bool:
        if granted := await self._queue_cache.grant(grant):
            self._lapsed.discard(grant.holder_id)
        else:
            await self._queue_cache.catch_up()  # The job may have started.
        return granted

    def _claim(self, grant: Grant, key: SchedulingKey) -> None:
        """Have the rest of the round's questions count this room as kept, whatever its agent has heard."""
        self._claims[grant.cluster] += [
            Hold(job_id=job_id, gang_id=grant.holder_id if key.gang else 0, node=node, shape=key.shapes[index])
            for (job_id, node), index in zip(grant.nodes.items(), key.shape_indexes, strict=True)
        ]

    def _questions(self, job_id: int, key: SchedulingKey) -> Callable[[str], pb.FindRoomRequest]:
        return functools.partial(self._question, write_pending(key, self._queue_cache.job_ids(job_id)))

    def _question(self, seeker: pb.Seeker, cluster: str) -> pb.FindRoomRequest:
        waiting, running = self._ranking.waiting, self._ranking.running
        claims = [(hold.gang_id or hold.job_id, hold) for hold in self._claims.get(cluster, ())]
        return pb.FindRoomRequest(
            question=pb.ROOM_QUESTION_PREEMPT,
            seekers=[seeker],
            leaving_uids=self._leaving.get(cluster, ()),
            holds=[hold for holder, hold in claims if holder in waiting or holder in running],
        )

    def _as_unit(self, job_id: int) -> JobUnit:
        entry = self._ranking.waiting.get(job_id) or self._ranking.running[job_id]
        return JobUnit(entry.sort_key, math.inf, job_id, entry.claim.account.user, entry.claim.amounts)
