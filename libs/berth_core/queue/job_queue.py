"""Hands out a pool's queued jobs in rank order, going past those that cannot start.

A heap of users, by the rank of their next job, sits over a heap of user queues for each user. A user queue holds one
user's jobs of one scheduling key, so that all of them are passed over in one step.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, NamedTuple

from berth_core.queue.backoff import Backoff, KeyQueue, KeyState, Outcome, SchedulingKey
from berth_core.queue.fair_share import Account, Claim, Entry, Policy, Rank, Ranking

_STEPS_PER_TAKE = 5000  # Bounds the time for which one pool keeps the process from the others.
_FIRST_HORIZON = 64
_ALONE_PER_TAKE = 8


class UserQueue(Claim):
    __slots__ = ("heap", "jobs", "key_queue", "listed")

    def __init__(self, account: Account, key_queue: KeyQueue, weight: int) -> None:
        super().__init__(account, key_queue.amounts, weight)
        self.key_queue = key_queue
        self.infeasible = key_queue.infeasible
        self.heap: list[_Entry] = []  # Entries of jobs that have left stay until they surface.
        self.jobs = 0  # Waiting, in flight or not.
        self.listed: _Entry | None = None  # The entry that stands for this queue among its user's.


_Entry = Entry[UserQueue]
_Rank = Rank[UserQueue]


class KeyDemand(NamedTuple):
    """A batch's jobs of one scheduling key. While no room is kept in the pool, the key has no time limits."""

    key: SchedulingKey
    jobs: int
    wide: bool


class MemberDemand(NamedTuple):
    shape: bytes
    wide: bool
    gang: bool


class Batch(NamedTuple):
    job_ids: list[int]  # A gang is among them by its own id.
    demand_indexes: list[int]
    demands: list[KeyDemand]
    capacity_generation: int  # Give it back with the outcomes.

    def member_demands(self) -> tuple[list[MemberDemand], list[list[int]]]:
        """Return what is sampled for, and for each key its members' indexes in that. Gangs of any sizes share them."""
        found: dict[MemberDemand, int] = {}
        by_key = []
        for key, _, wide in self.demands:
            indexes = [found.setdefault(MemberDemand(shape, wide, key.gang), len(found)) for shape in key.shapes]
            by_key.append([indexes[index] for index in key.shape_indexes])
        return list(found), by_key


class JobQueue:
    """A job counts as waiting, in flight or not, until it is started or removed."""

    def __init__(self) -> None:
        self.ranking: Ranking[UserQueue] = Ranking()
        self.backoff = Backoff(self._reopen)
        self.key_queues: dict[SchedulingKey, KeyQueue] = {}
        self.over_quota: dict[Account, KeyQueue] = {}  # With the queue of the first job that is kept back.
        self.over_pool_quota: KeyQueue | None = None
        self.not_before: dict[int, float] = {}
        self._heads: dict[Account, list[_Entry]] = {}  # For each user, a heap of its queues' listed entries.
        self._next_jobs: list[_Rank] = []  # A heap. A rank that is not in `_next_of` is dead.
        self._next_of: dict[Account, _Rank] = {}
        self._changed: set[Account] = set()  # Whose next job must be found again before any is taken.
        self._passed_over: dict[KeyQueue, list[UserQueue]] = {}  # Unlisted until their key opens.
        self._in_flight: dict[int, _Entry] = {}
        self._far: set[int] = set()  # Those in flight that wait for a far cluster.
        self._delayed: list[tuple[float, _Entry]] = []
        self._interrupted = False
        self._holder_keys = 0

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_more(self) -> bool:
        """Say whether `take` is worth a call before the next outcome. A job may start long before a far one comes."""
        return len(self) > len(self._in_flight) - len(self._far)

    def __len__(self) -> int:
        return len(self.ranking.waiting)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self.ranking.waiting

    def set_policy(self, policy: Policy) -> None:
        self.ranking.set_policy(policy)
        self._changed.update(self._heads)

    def set_infeasible(self, verdicts: Iterable[tuple[KeyQueue, bool]]) -> None:
        accounts = set()
        for key_queue, infeasible in verdicts:
            if key_queue.infeasible != infeasible:
                key_queue.infeasible = infeasible
                for user_queue in key_queue.user_queues.values():
                    user_queue.infeasible = infeasible
                    accounts.add(user_queue.account)
        self.ranking.reweigh(accounts)
        self._changed |= accounts

    def add(self, job_id: int, user: str, sort_key: Any, key: SchedulingKey, not_before: float = 0.0) -> None:
        """Queue a job, in place of whatever was known of it."""
        if job_id in self.ranking.waiting or job_id in self.ranking.running:
            self.remove([job_id])
        key_queue = self.key_queues.get(key)
        if key_queue is None:
            key_queue = self.key_queues[key] = KeyQueue.of(key)
            self.backoff.open.add(key_queue)
            self._holder_keys += bool(key.holder)
        user_queue = key_queue.user_queues.get(user)
        if user_queue is None:
            if len(self.ranking.accounts) == 1:  # A lone user's next job has no true rank.
                self._changed.update(self._heads)
            user_queue = key_queue.user_queues[user] = UserQueue(
                self.ranking.account(user), key_queue, self.ranking.weigh(key_queue.amounts)
            )
        user_queue.jobs += 1
        entry = Entry(sort_key, job_id, user_queue)
        self.ranking.add(entry)
        self._changed.add(user_queue.account)
        if not_before:
            self.not_before[job_id] = not_before
            heappush(self._delayed, (not_before, entry))
        elif job_id not in self._in_flight:
            self._push(entry)

    def set_has_hold(self, job_id: int, has_hold: bool) -> None:
        """A job for which room is kept can go where others of its shape cannot, so it gets a key of its own."""
        if (entry := self.ranking.waiting.get(job_id)) is not None:
            key = entry.claim.key_queue.key._replace(holder=job_id if has_hold else 0)
            self.add(job_id, entry.claim.account.user, entry.sort_key, key, self.not_before.get(job_id, 0.0))

    def start(self, job_ids: Iterable[int]) -> None:
        """Count these jobs as running. Unknown ones are ignored, here and in `remove`."""
        waiting = self.ranking.waiting
        for job_id in job_ids:
            if (entry := waiting.get(job_id)) is not None:
                self.ranking.start(job_id)
                self._leave(entry)
                # A job that was ahead of its user's next counts the same towards that one's rank once it runs.
                following = self._next_of.get(entry.claim.account)
                if following is None or not entry < following.entry or entry.claim.infeasible:
                    self._changed.add(entry.claim.account)

    def remove(self, job_ids: Iterable[int]) -> None:
        waiting, running = self.ranking.waiting, self.ranking.running
        for job_id in job_ids:
            if job_id in running:
                self._changed.add(self.ranking.remove(job_id))
            elif (entry := waiting.get(job_id)) is not None:
                self._changed.add(self.ranking.remove(job_id))
                self._leave(entry)

    def note_stalled(self, job_ids: Iterable[int]) -> None:
        """These attempts are slow to come back. Their keys need not wait for them to send more."""
        for job_id in job_ids:
            if (entry := self._in_flight.get(job_id)) is not None and entry.claim.key_queue.user_queues:
                self.backoff.note_stalled(entry.claim.key_queue)

    def note_far(self, job_ids: Collection[int]) -> None:
        """These attempts wait for a far cluster. Lower ranks need not wait for them."""
        self._far.update(job_ids)
        for key_queue in self.keys_in_flight(job_ids):
            if key_queue.user_queues:
                self.backoff.note_far(key_queue)

    def keys_in_flight(self, job_ids: Iterable[int]) -> set[KeyQueue]:
        """Return the keys under which these jobs were handed out, even if they have left the queue since."""
        return {self._in_flight[job_id].claim.key_queue for job_id in job_ids}

    def next_due(self) -> float | None:
        """Return the time at which `take` may find more although nothing else has happened."""
        if self._interrupted:
            return 0.0
        times = (self.backoff.next_due(), self._delayed[0][0] if self._delayed else None)
        return min((time for time in times if time is not None), default=None)

    def take(self, now: float, max_jobs: int, max_shapes: int) -> list[Batch]:
        """Return the next jobs in rank order. Each is in flight until it is settled.

        A gang counts as its members, and only the first may take the batch past a limit. A job or gang for which room
        is kept is a batch by itself. It follows the one batch of all others unless it ranks before them all.
        While there is such a job, users whose turns tie go by their time limits, so that the shortest backfills first.
        """
        self._advance(now)
        next_jobs, open_keys, generation = self._next_jobs, self.backoff.open, self.backoff.capacity_generation
        job_ids: list[int] = []
        indexes: list[int] = []
        key_queues: dict[KeyQueue, int] = {}  # Each has the index of its demand.
        asked: dict[tuple[SchedulingKey, bool], int] = {}
        alone: list[Batch] = []
        shapes: set[tuple[bytes, bool]] = set()
        ranks: list[_Rank] | None = [] if self._holder_keys and len(self.ranking.accounts) > 1 else None
        leading = members = 0
        # Jobs that rank before the cutoff are known to fit the pool's quota. At first, none is.
        cutoff: _Rank | None = None
        capped, horizon, final = bool(self.ranking.pool_quota), _FIRST_HORIZON, False
        self.over_pool_quota, self._interrupted, steps = None, False, 0
        while next_jobs and open_keys and members < max_jobs and len(alone) < _ALONE_PER_TAKE:
            rank = next_jobs[0]
            entry = rank.entry
            user_queue = entry.claim
            key_queue = user_queue.key_queue
            if self._next_of.get(user_queue.account) is not rank:
                heappop(next_jobs)
                continue
            if key_queue.allowance > 0:
                if capped and (cutoff is None or rank >= cutoff):
                    if final:
                        self.over_pool_quota = key_queue
                        break
                    cutoff, final = self.ranking.pool_cutoff(horizon)
                    capped, horizon = cutoff is not None, 4 * horizon
                    continue
                key = key_queue.key
                if key.holder:
                    alone.append(Batch([entry.job_id], [0], [KeyDemand(key, 1, key_queue.wide)], generation))
                    leading += not job_ids
                else:
                    members += len(key.shape_indexes)
                    if (index := key_queues.get(key_queue)) is None:
                        # Only a hold makes time limits matter, so without one they do not split a batch's shapes.
                        key = key if self._holder_keys else key_queue.untimed
                        shapes.update((shape, key.gang) for shape in key.shapes)
                    if job_ids and (members > max_jobs or len(shapes) > max_shapes):
                        break
                    if index is None:
                        index = key_queues[key_queue] = asked.setdefault((key, key_queue.wide), len(asked))
                    job_ids.append(entry.job_id)
                    indexes.append(index)
                    if ranks is not None:
                        ranks.append(rank)
                self._in_flight[entry.job_id] = entry
                key_queue.allowance -= 1
                if key_queue.allowance <= 0:
                    open_keys.discard(key_queue)
            elif key_queue.state is KeyState.BLOCKING:
                break
            elif (steps := steps + 1) > _STEPS_PER_TAKE:
                self._interrupted = True
                break
            heappop(next_jobs)
            self._rank_next(user_queue.account)
        if ranks:
            ranks.sort(key=lambda each: (each.dru, each.jobs_ahead, each.entry.claim.key_queue.key.seconds()))
            job_ids = [each.entry.job_id for each in ranks]
            indexes = [key_queues[each.entry.claim.key_queue] for each in ranks]
        counts = Counter(indexes)
        demands = [KeyDemand(key, counts[index], wide) for (key, wide), index in asked.items()]
        together = [Batch(job_ids, indexes, demands, generation)] if job_ids else []
        return [*alone[:leading], *together, *alone[leading:]]

    def settle(
        self, job_ids: Iterable[int], outcome: Outcome, capacity_generation: int, now: float, *, setback: bool = False
    ) -> None:
        """`setback` says that a step of the attempt failed or was late."""
        settled: dict[KeyQueue, int] = {}
        left_queue = outcome is Outcome.LEFT_QUEUE
        for job_id in job_ids:
            sent = self._in_flight.pop(job_id)
            self._far.discard(job_id)
            key_queue = sent.claim.key_queue
            settled[key_queue] = settled.get(key_queue, 0) + 1
            entry = self.ranking.waiting.get(job_id)
            if entry is None or job_id in self.not_before:
                continue
            if entry is not sent or not left_queue:  # Being added again overrules the outcome.
                self._push(entry)
        for key_queue, count in settled.items():
            if key_queue.user_queues:
                self.backoff.learn(key_queue, count, outcome, capacity_generation, now, setback=setback)
        if left_queue:
            self.set_infeasible((key_queue, False) for key_queue in settled)

    def validate_state(self, left_queue: Collection[int] = ()) -> None:
        """Recount everything from the waiting and running jobs, and raise AssertionError at the first difference.

        This is slow, and meant for tests. `left_queue` names the jobs that were settled as LEFT_QUEUE and have not been
        started, removed or added since: they still count as waiting, but are never handed out.
        """
        self.ranking.validate_state()
        self.backoff.validate_state(self.key_queues.values())
        waiting = self.ranking.waiting
        counted = Counter(entry.claim for entry in waiting.values())
        stored = {each: each.jobs for queue in self.key_queues.values() for each in queue.user_queues.values()}
        assert counted == stored, "jobs in each user queue"
        assert self.key_queues == {each.key_queue.key: each.key_queue for each in counted}, "key queues"
        assert self._holder_keys == sum(bool(key.holder) for key in self.key_queues), "keys of holders"
        assert all(each.infeasible == each.key_queue.infeasible for each in counted), "verdicts of infeasibility"
        delayed = {entry.job_id: time for time, entry in self._delayed if waiting.get(entry.job_id) is entry}
        assert delayed == self.not_before, "delayed jobs"
        heaps: list[Sequence[Any]] = [
            self._delayed,
            self._next_jobs,
            *self._heads.values(),
            *(each.heap for each in counted),
        ]
        assert all(map(_is_heap, heaps)), "the order of a heap"

        ready = [
            entry
            for user_queue in counted
            for entry in user_queue.heap
            if waiting.get(entry.job_id) is entry and entry.job_id not in self._in_flight
        ]
        elsewhere = {*self._in_flight, *self.not_before, *left_queue}
        assert sorted(entry.job_id for entry in ready) == sorted(waiting.keys() - elsewhere), "jobs that are ready"
        for user_queue in {entry.claim for entry in ready}:
            if user_queue.listed is None:
                assert user_queue in self._passed_over.get(user_queue.key_queue, ()), "a user queue is lost"
                assert user_queue.key_queue not in self.backoff.open, "an open key is passed over"
            else:
                assert user_queue.listed is user_queue.heap[0], "a user queue is not listed by its first job"
                assert user_queue.listed in self._heads.get(user_queue.account, ()), "a user queue is lost"
        for account in {*self.ranking.accounts.values(), *self._next_of, *self.over_quota} - self._changed:
            listed = (entry for entry in ready if entry.claim.account is account and entry.claim.listed is not None)
            self._validate_next(account, min(listed, default=None))

    def _validate_next(self, account: Account, entry: _Entry | None) -> None:
        ranking, found = self.ranking, self._next_of.get(account)
        expected: list[_Rank | None] = [None]
        kept_back = None
        if entry is not None:
            ahead = account.waiting.before(entry)
            if ranking.excess(entry, ahead):
                kept_back = entry.claim.key_queue
            else:
                expected = [ranking.rank(entry, ahead)]
                if len(ranking.accounts) == 1 and not ranking.pool_quota:
                    expected.append(Rank(0.0, 0, 0, entry))
        assert found in expected, f"the next job of {account.user}"
        assert found is None or any(found is each for each in self._next_jobs), f"the next job of {account.user}"
        assert self.over_quota.get(account) is kept_back, f"whether {account.user} is over quota"

    def _advance(self, now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            entry = heappop(self._delayed)[1]
            if self.ranking.waiting.get(entry.job_id) is entry:
                del self.not_before[entry.job_id]
                if entry.job_id not in self._in_flight:
                    self._push(entry)
        self.backoff.advance(now)
        while self._changed:
            self._rank_next(self._changed.pop())
        if len(self._next_jobs) > 2 * len(self._next_of) + 64:
            self._next_jobs = sorted(self._next_of.values())

    def _rank_next(self, account: Account) -> None:
        """Rank a user's first job that may be tried."""
        self.over_quota.pop(account, None)
        entry = self._first_of(account)
        if entry is not None:
            ranking = self.ranking
            if len(ranking.accounts) == 1 and not account.quota and not ranking.pool_quota:
                rank = self._next_of[account] = Rank(0.0, 0, 0, entry)
                heappush(self._next_jobs, rank)
                return
            ahead = account.waiting.before(entry)
            if not account.quota or ranking.excess(entry, ahead) is None:
                rank = self._next_of[account] = ranking.rank(entry, ahead)
                heappush(self._next_jobs, rank)
                return
            self.over_quota[account] = entry.claim.key_queue
        self._next_of.pop(account, None)

    def _first_of(self, account: Account) -> _Entry | None:
        heads = self._heads.get(account)
        while heads:
            entry = heads[0]
            job_id, user_queue = entry.job_id, entry.claim
            if entry is not user_queue.listed:
                heappop(heads)
            elif job_id in self._in_flight or self.ranking.waiting.get(job_id) is not entry:
                heappop(user_queue.heap)
                if user_queue.heap:
                    user_queue.listed = user_queue.heap[0]
                    heapreplace(heads, user_queue.listed)
                else:
                    user_queue.listed = None
                    heappop(heads)
            elif user_queue.key_queue.allowance > 0 or user_queue.key_queue.state is KeyState.BLOCKING:
                return entry
            else:
                user_queue.listed = None
                heappop(heads)
                self._passed_over.setdefault(user_queue.key_queue, []).append(user_queue)
        self._heads.pop(account, None)
        return None

    def _push(self, entry: _Entry) -> None:
        user_queue = entry.claim
        heappush(user_queue.heap, entry)
        # A queue that has jobs and is not listed has been passed over, and returns when its key opens.
        if user_queue.heap[0] is not user_queue.listed and (user_queue.listed is not None or len(user_queue.heap) == 1):
            self._list(user_queue)

    def _list(self, user_queue: UserQueue) -> None:
        user_queue.listed = user_queue.heap[0] if user_queue.heap else None
        if user_queue.listed is not None:
            heappush(self._heads.setdefault(user_queue.account, []), user_queue.listed)
        self._changed.add(user_queue.account)

    def _reopen(self, key_queue: KeyQueue) -> None:
        for user_queue in self._passed_over.pop(key_queue, ()):
            self._list(user_queue)

    def _leave(self, entry: _Entry) -> None:
        user_queue = entry.claim
        self.not_before.pop(entry.job_id, None)
        user_queue.jobs -= 1
        if not user_queue.jobs:
            key_queue = user_queue.key_queue
            user_queue.heap, user_queue.listed = [], None
            del key_queue.user_queues[user_queue.account.user]
            if not key_queue.user_queues:
                del self.key_queues[key_queue.key]
                self._holder_keys -= bool(key_queue.key.holder)
                self._passed_over.pop(key_queue, None)
                self.backoff.forget(key_queue)
        elif len(user_queue.heap) > 2 * user_queue.jobs + 64:
            user_queue.heap = [entry for entry in user_queue.heap if self.ranking.waiting.get(entry.job_id) is entry]
            heapify(user_queue.heap)
            if user_queue.listed is not None:
                self._list(user_queue)


def _is_heap(items: Sequence[Any]) -> bool:
    return not any(items[index] < items[(index - 1) // 2] for index in range(1, len(items)))
