"""Keeps a pool's queue in memory in step with the ledger."""

import asyncio
from collections.abc import Sequence
from typing import Any

from berth_core.framework.interface import QueuedJob, Sort
from berth_core.model import JobState, decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.job_queue import JobQueue
from berth_core.queue.label_keys import LabelKeys
from berth_core.syntax.selected_labels import SelectedLabels
from berth_ledger.db.database import BRIEF_ROWS
from berth_ledger.events import event_log
from berth_ledger.jobs import evictions, queue_rows
from berth_ledger.jobs.queue_rows import QueueRows, WaitingGang
from berth_ledger.jobs.templates import StoredTemplate
from berth_ledger.sharing import holds
from berth_ledger.sharing.holds import Hold
from berth_ledger.sharing.pools import PoolState
from berth_runtime.config.schema import Pool
from berth_submit.store import Store

_LOAD_PAGE = 20_000
_REKEYED_AT_ONCE, _REKEY_PAUSE_SECONDS = 2000, 0.002
_ENDS = frozenset({JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED})


class QueueCache:
    def __init__(self, store: Store, sort: Sort, pool: Pool, fence: int) -> None:
        self.store = store
        self.pool = pool
        self.fence = fence
        self.queue = JobQueue()
        self.active = False
        self.holds: dict[int, list[Hold]] = {}  # By holder.
        self.traceparents: dict[int, str] = {}
        self.changed = asyncio.Event()
        self._members: dict[int, range] = {}  # Of the gangs that wait.
        self._label_keys = LabelKeys()
        self._next_rekey: asyncio.TimerHandle | None = None
        self._sort = sort
        self._cursor = 0
        self._applied = 0  # The last event that the queue reflects.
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
        await self._read_holds()
        last = 0
        while True:
            rows = await ledger.read(queue_rows.after, self.store.templates, self.pool.name, last, _LOAD_PAGE)
            self._add(rows)
            if len(rows.jobs) < _LOAD_PAGE:
                return
            last = rows.jobs[-1][0]

    async def follow(self) -> None:
        queue = self.queue
        while True:
            named: list[int] = []
            signals = set()
            for event in await self.store.feed.after(self._cursor):
                self._cursor = event.id
                if event.kind in (JobState.QUEUED, event_log.RELEASED):
                    named += event.job_ids
                elif event.kind == JobState.COMMITTING and len(queue):
                    queue.start(event.job_ids)
                    self._drop_extras(event.job_ids)
                elif event.kind in _ENDS and queue.ranking.accounts:
                    queue.remove(event.job_ids)
                    self._drop_extras(event.job_ids)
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
                if len(rows.jobs) < len(named) and queue.ranking.accounts:
                    gone = set(named).difference(row[0] for row in rows.jobs)
                    queue.remove(gone)
                    self._drop_extras(list(gone))
                self._add(rows)
            self._rekey()
            if len(queue) > queue.in_flight:
                self.changed.set()
            self._applied = self._cursor
            self._advanced.set()

    async def _read_named(self, job_ids: list[int]) -> QueueRows:
        ledger, templates = self.store.ledger, self.store.templates
        if len(job_ids) <= BRIEF_ROWS and (
            rows := await ledger.read_briefly(queue_rows.singles_among, templates, self.pool.name, job_ids)
        ):
            return rows
        return await ledger.read(queue_rows.among, templates, self.pool.name, job_ids)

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
            entry = queue.ranking.waiting[job_id]
            key = key._replace(holder=entry.claim.key_queue.key.holder)
            queue.add(job_id, entry.claim.account.user, entry.sort_key, key, queue.not_before.get(job_id, 0.0))
            self.changed.set()
        if self._label_keys.pending:
            self._next_rekey = asyncio.get_running_loop().call_later(_REKEY_PAUSE_SECONDS, self._rekey)

    async def catch_up(self) -> None:
        """Wait until the queue reflects all that the ledger holds now."""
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
        self.changed.set()

    async def _read_policy(self) -> None:
        state, shares, quotas = await self.store.ledger.read(queue_rows.policy, self.pool.name)
        self.active = state is PoolState.ACTIVE
        self.queue.set_policy(Policy(shares, quotas, self.pool.dru_mode))
        self.changed.set()

    def _add(self, rows: QueueRows) -> None:
        kinds = {
            template_id: (each.priority, decode_shape(each.shape), SchedulingKey((each.shape,)))
            for template_id, each in rows.templates.items()
        }
        add, sort_key, holders = self.queue.add, self._sort.sort_key, self.holds
        gang_keys = {job_id: scheduling_key_of(gang, rows.templates) for job_id, gang in rows.gangs.items()}
        reduced = self._reduced_keys(rows, {each: kind[2] for each, kind in kinds.items()}, gang_keys)
        started = []
        for job_id, owner, template_id, state, not_before, traceparent, _ in rows.jobs:
            priority, shape, key = kinds[template_id]
            if job_id in rows.gangs:
                key = gang_keys[job_id]
                self._members[job_id] = rows.gangs[job_id].members
            if job_id in reduced:
                key = reduced[job_id]
            if job_id in holders:
                key = key._replace(holder=job_id)
            add(job_id, owner, sort_key(QueuedJob(job_id, priority, owner, shape)), key, not_before)
            if state != JobState.QUEUED:
                started.append(job_id)
            elif traceparent:
                self.traceparents[job_id] = traceparent
        self.queue.start(started)

    def _reduced_keys(
        self, rows: QueueRows, by_template: dict[int, SchedulingKey], by_gang: dict[int, SchedulingKey]
    ) -> dict[int, SchedulingKey]:
        """Return, for the queued jobs with labels or selectors, their keys without the labels that do not count."""
        concerned = set(filter(LabelKeys.concern, {*by_template.values(), *by_gang.values()}))
        if not concerned:
            return {}
        added = []
        for job_id, _, template_id, state, *_ in rows.jobs:
            if (key := by_gang.get(job_id) or by_template[template_id]) not in concerned:
                continue
            if state == JobState.QUEUED:
                self._label_keys.add(job_id, key)
                added.append(job_id)
            else:
                self._label_keys.remove([job_id])
        return {job_id: self._label_keys.key_of(job_id) for job_id in added}

    def _drop_extras(self, job_ids: Sequence[int]) -> None:
        if self._label_keys:
            self._label_keys.remove(job_ids)
        for extras in (self.traceparents, self._members):
            if extras:
                for job_id in job_ids:
                    extras.pop(job_id, None)


def scheduling_key_of(gang: WaitingGang, templates: dict[int, StoredTemplate]) -> SchedulingKey:
    shapes: dict[bytes, int] = {}
    indexes = tuple(shapes.setdefault(templates[each].shape, len(shapes)) for each in gang.template_ids)
    return SchedulingKey(tuple(shapes), indexes, True, gang.topology_key)
