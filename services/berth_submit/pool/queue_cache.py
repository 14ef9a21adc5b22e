"""Keeps a pool's queue in memory in step with the ledger."""

import asyncio
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

from berth_core.framework.interface import QueuedJob, Sort
from berth_core.model import JobState, decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.label_keys import LabelKeys
from berth_core.syntax.selected_labels import SelectedLabels
from berth_core.syntax.steps import Steps, finish
from berth_ledger.db.database import BRIEF_ROWS
from berth_ledger.events import event_log
from berth_ledger.jobs import evictions
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.jobs.reads.queue_rows import QueueRows, WaitingGang
from berth_ledger.jobs.templates import StoredTemplate
from berth_ledger.sharing import holds, past_usage
from berth_ledger.sharing.holds import Hold
from berth_ledger.sharing.pools import PoolState
from berth_runtime.config.schema import Pool
from berth_runtime.tasks import until_first_ends
from berth_submit.pool.slow_lane import SlowLane
from berth_submit.store import Store

_LOAD_PAGE = 20_000
_BURST_SECONDS, _REST_SECONDS = 0.002, 0.001
_REKEYED_AT_ONCE, _REKEY_PAUSE_SECONDS = 2000, 0.002
_PAST_READS_PER_HALF_LIFE, _SHORTEST_PAST_PAUSE, _LONGEST_PAST_PAUSE = 1000, 0.25, 10.0
_END_BEHIND_ROOM_SECONDS, _END_BEFORE_ROOM_SECONDS = 0.1, 0.02
_ENDS = frozenset({JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED})


class QueueCache:
    def __init__(self, store: Store, sort: Sort, pool: Pool, fence: int) -> None:
        self.store = store
        self.pool = pool
        self.fence = fence
        self.queue = JobQueue()
        self.active = self.is_loaded = False
        self.holds: dict[int, list[Hold]] = {}  # By holder.
        self.traceparents: dict[int, str] = {}
        self.on_traced: Callable[[int], object] = lambda _: None  # Told of each traced job that joins the queue.
        self.changed = asyncio.Event()
        self._members: dict[int, range] = {}  # Of the gangs that wait.
        self._label_keys = LabelKeys()
        self._next_rekey: asyncio.TimerHandle | None = None
        self._room_awaits_end: asyncio.TimerHandle | None = None
        self._last_end_at = 0.0
        self._slow_lane = SlowLane()
        self._sort = sort
        self._cursor = 0
        self._applied = 0  # The last event that the queue reflects.
        self._active_from: int | None = None  # The event that a pool which has been started waits to reflect.
        self._advanced = asyncio.Event()
        self._reading_holds = asyncio.Lock()

    def job_ids(self, job_id: int) -> Sequence[int]:
        """Return a waiting gang's members, or else the job itself."""
        return self._members.get(job_id, (job_id,))

    def sort_key(self, job_id: int, owner: str, template: StoredTemplate) -> Any:
        return self._sort.sort_key(QueuedJob(job_id, template.priority, owner, decode_shape(template.shape)))

    async def load(self) -> None:
        ledger = self.store.ledger
        self._applied = self._cursor = await ledger.read(event_log.latest)
        await self._read_policy()
        if self.pool.usage_half_life_seconds:
            await self._read_past()
        await self._read_holds()
        last = 0
        while True:
            rows = await ledger.read(queue_rows.after, self.store.templates, self.pool.name, last, _LOAD_PAGE)
            finish(self._add(rows))
            if len(rows.jobs) < _LOAD_PAGE:
                self.is_loaded = True
                self._activate_if_due()
                return
            last = rows.jobs[-1][0]

    async def follow(self) -> None:
        await until_first_ends(self._follow_events(), self._follow_slow_lane())

    async def follow_past(self, half_life: float) -> None:
        """Past usage changes with time alone, so no event tells of it."""
        pause = min(max(half_life / _PAST_READS_PER_HALF_LIFE, _SHORTEST_PAST_PAUSE), _LONGEST_PAST_PAUSE)
        while True:
            await asyncio.sleep(pause)
            await self._read_past()

    async def _follow_events(self) -> None:
        queue, lane = self.queue, self._slow_lane
        while True:
            named: list[int] = []
            signals = set()
            for event in await self.store.feed.after(self._cursor):
                self._cursor = event.id
                lane.note_changes(event.job_ids)
                if event.kind in (JobState.QUEUED, event_log.RELEASED):
                    named += event.job_ids
                elif event.kind == JobState.COMMITTING and len(queue):
                    queue.start(event.job_ids)
                    self._drop_extras(event.job_ids)
                elif event.kind in _ENDS and queue.ranking.accounts:
                    queue.remove(event.job_ids)
                    self._drop_extras(event.job_ids)
                    self._last_end_at = time.monotonic()
                    if self._room_awaits_end:
                        self._wake_parked()
                elif event.kind in (event_log.POLICY_CHANGED, event_log.HOLDS_CHANGED):
                    signals.add(event.kind)
                if len(named) >= _LOAD_PAGE:
                    break
            if event_log.POLICY_CHANGED in signals:
                await self._read_policy()
            if event_log.HOLDS_CHANGED in signals:
                await self._read_holds()
            if named:
                rows = await self._read_named(named)
                lane.note_changes(named)
                if len(rows.jobs) < len(named):
                    self._remove_gone(named, rows)
                finish(self._add(lane.divert(rows, queue.ranking.waiting, queue.ranking.running)))
            self._after_changes()
            self._applied = self._cursor
            self._activate_if_due()
            self._advanced.set()

    def _activate_if_due(self) -> None:
        """Not before it has the jobs that came while it was paused, or the room would go to those it had first."""
        if self._active_from is not None and self._applied >= self._active_from:
            self.active, self._active_from = True, None
            self.changed.set()

    async def _follow_slow_lane(self) -> None:
        lane = self._slow_lane
        while True:
            async with lane.turn() as job_ids:
                rows = await self.store.ledger.read(queue_rows.among, self.store.templates, self.pool.name, job_ids)
                self._remove_gone([each for each in job_ids if each not in lane.outdated], rows)
                pause_at = 0.0
                for _ in self._add(rows, lane.outdated):
                    if time.monotonic() >= pause_at:
                        await asyncio.sleep(_REST_SECONDS)  # A loop that never waits keeps the GIL from threads.
                        pause_at = time.monotonic() + _BURST_SECONDS
            self._after_changes()

    def _remove_gone(self, named: list[int], rows: QueueRows) -> None:
        if (self.queue.ranking.accounts or self._label_keys) and (gone := set(named) - {row[0] for row in rows.jobs}):
            self.queue.remove(gone)
            self._drop_extras(list(gone))

    def _after_changes(self) -> None:
        self._rekey()
        if self.queue.has_more:
            self.changed.set()

    async def _read_named(self, job_ids: list[int]) -> QueueRows:
        ledger, templates = self.store.ledger, self.store.templates
        if len(job_ids) <= BRIEF_ROWS and (
            rows := await ledger.read_briefly(queue_rows.singles_among, templates, self.pool.name, job_ids)
        ):
            return rows
        return await ledger.read(queue_rows.among, templates, self.pool.name, job_ids)

    def note_room(self) -> None:
        """Agents tell of room before the ledger has the run's end. Its user must not rank as if it still ran."""
        if len(self.queue.ranking.accounts) < 2 or time.monotonic() - self._last_end_at < _END_BEFORE_ROOM_SECONDS:
            self._wake_parked()
        elif self._room_awaits_end is None:
            self._room_awaits_end = asyncio.get_running_loop().call_later(_END_BEHIND_ROOM_SECONDS, self._wake_parked)

    def _wake_parked(self) -> None:
        if self._room_awaits_end:
            self._room_awaits_end.cancel()
            self._room_awaits_end = None
        self.queue.backoff.note_room()
        self.changed.set()

    def report_labels(self, selected: SelectedLabels) -> None:
        self._label_keys.report(selected)
        self._rekey()

    def _rekey(self) -> None:
        """Move jobs to the keys that they have by now, a part at a time so that other work goes on."""
        if self._next_rekey is not None:
            self._next_rekey.cancel()
            self._next_rekey = None
        queue = self.queue
        for job_id, key in self._label_keys.changes(_REKEYED_AT_ONCE):
            if (entry := queue.ranking.waiting.get(job_id)) is None:  # It is in the slow lane.
                continue
            key = key._replace(holder=entry.claim.key_queue.key.holder)
            queue.add(job_id, entry.claim.account.user, entry.sort_key, key, queue.not_before.get(job_id, 0.0))
            self.changed.set()
        if self._label_keys.pending:
            self._next_rekey = asyncio.get_running_loop().call_later(_REKEY_PAUSE_SECONDS, self._rekey)

    async def catch_up(self) -> None:
        """Wait until the queue reflects all that the ledger holds now, but for new jobs in the slow lane."""
        latest = await self.store.ledger.read(event_log.latest)
        while self._applied < latest:
            self._advanced.clear()
            await self._advanced.wait()

    async def grant(self, room: evictions.Grant) -> bool:
        granted = await self.store.ledger.write(evictions.grant, self.pool.name, self.fence, room)
        await self._read_holds()
        return granted

    async def withdraw(self, *holder_ids: int) -> None:
        await self.store.ledger.write(evictions.withdraw, self.pool.name, self.fence, list(holder_ids))
        await self._read_holds()

    async def _read_holds(self) -> None:
        found: dict[int, list[Hold]] = {}
        async with self._reading_holds:  # An older answer must not replace a newer one.
            for hold in await self.store.ledger.read(holds.of_pool, self.pool.name):
                found.setdefault(hold.holder_id, []).append(hold)
        before, self.holds = self.holds, found
        for holder_id in before.keys() ^ found.keys():
            self.queue.set_has_hold(holder_id, holder_id in found)
        if found and not before:  # Attempts have left out time limits until now.
            self.queue.backoff.note_room()
        self.changed.set()

    async def _read_policy(self) -> None:
        state, shares, quotas = await self.store.ledger.read(queue_rows.policy, self.pool.name)
        if state is not PoolState.ACTIVE:
            self.active, self._active_from = False, None
        elif not self.active and self._active_from is None:
            self._active_from = await self.store.ledger.read(event_log.latest)
        policy = self.queue.ranking.policy
        self.queue.set_policy(policy._replace(shares=shares, quotas=quotas, dru_mode=self.pool.dru_mode))
        self.changed.set()

    async def _read_past(self) -> None:
        means = await self.store.ledger.read(past_usage.means, self.pool.name)
        self.queue.set_policy(self.queue.ranking.policy._replace(past_usage=means))
        if self.queue.over_pool_quota:  # Only there can a new order let a job start with no new room.
            self.changed.set()

    def _add(self, rows: QueueRows, outdated: Container[int] = ()) -> Steps[None]:
        """Only the last step changes the queue, so that jobs which come together are ranked together."""
        kinds, gang_keys, concerned = {}, {}, set()
        for template_id, each in rows.templates.items():
            kinds[template_id] = each.priority, decode_shape(each.shape), (key := SchedulingKey((each.shape,)))
            if LabelKeys.concern(key):
                concerned.add(template_id)
            yield
        for job_id, gang in rows.gangs.items():
            gang_keys[job_id] = scheduling_key_of(gang, rows.templates)
            yield
        labelled = set()  # Their keys leave out the labels that do not count.
        for job_id, _, template_id, state, *_ in rows.jobs if concerned else ():
            template_ids = rows.gangs[job_id].template_ids if job_id in gang_keys else (template_id,)
            if concerned.isdisjoint(template_ids) or job_id in outdated:
                continue
            if state == JobState.QUEUED:
                self._label_keys.add(job_id, gang_keys.get(job_id) or kinds[template_id][2])
                labelled.add(job_id)
            else:
                self._label_keys.remove([job_id])
            yield
        key_of = self._label_keys.key_of
        for job_id in labelled:
            if job_id not in outdated:
                key_of(job_id)  # It keeps the answer for the last step.
                yield
        add, sort_key, holders, started = self.queue.add, self._sort.sort_key, self.holds, []
        for job_id, owner, template_id, state, not_before, traceparent, _ in rows.jobs:
            if job_id in outdated:
                continue
            priority, shape, key = kinds[template_id]
            if job_id in gang_keys:
                key = gang_keys[job_id]
                self._members[job_id] = rows.gangs[job_id].members
            if job_id in labelled:
                key = key_of(job_id)
            if job_id in holders:
                key = key._replace(holder=job_id)
            due = not_before and not_before + rows.to_monotonic
            add(job_id, owner, sort_key(QueuedJob(job_id, priority, owner, shape)), key, due)
            if state != JobState.QUEUED:
                started.append(job_id)
            elif traceparent:
                self.traceparents[job_id] = traceparent
                self.on_traced(job_id)
        self.queue.start(started)

    def _drop_extras(self, job_ids: Sequence[int]) -> None:
        if self._label_keys:
            self._label_keys.remove(job_ids)
        for extras in (self.traceparents, self._members):
            if extras:
                for job_id in job_ids:
                    extras.pop(job_id, None)


def scheduling_key_of(gang: WaitingGang, templates: dict[int, StoredTemplate]) -> SchedulingKey:
    return SchedulingKey.of_gang((templates[each].shape for each in gang.template_ids), gang.topology_key)
