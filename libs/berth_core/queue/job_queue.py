"""Hands out a pool's queued jobs in rank order, going past those that cannot start.

A heap of users, by the rank of their next job, sits over a heap of lanes for each user. A lane holds one user's jobs
of one need, so that all of them are passed over in one step.
"""

from collections import Counter
from collections.abc import Iterable
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, NamedTuple

from berth_core.queue.backoff import Backoff, KeyQueue, Outcome, SchedulingKey
from berth_core.queue.fair_share import Account, Claim, Policy, Ranking

_STEPS_PER_TAKE = 5000  # Bounds the time for which one pool keeps the process from the others.
_FIRST_HORIZON = 64
_ALONE_PER_TAKE = 8


class UserQueue(Claim):
    __slots__ = ("heap", "jobs", "line", "listed")

    def __init__(self, account: Account, line: KeyQueue, weight: int) -> None:
        super().__init__(account, line.amounts, weight)
        self.line = line
        self.infeasible = line.infeasible
        self.heap: list[_Entry] = []  # Entries of jobs that have left stay until they surface.
        self.jobs = 0  # Waiting, in flight or not.
        self.listed: _Entry | None = None  # The entry that stands for this lane among its user's.


_Entry = tuple[Any, int, UserQueue]
_Turn = tuple[float, int, int, _Entry]  # A rank, and the job that has it.


class Batch(NamedTuple):
    job_ids: list[int]  # Of a gang, its own id alone.
    demand_indexes: list[int]
    demands: list[tuple[SchedulingKey, int, bool]]  # Need, number of jobs, wide.
    news: int  # Give it back with the outcomes.


class JobQueue:
    """A job counts as waiting, in flight or not, until it is started or removed."""

    def __init__(self) -> None:
        self.ranking: Ranking[UserQueue] = Ranking()
        self.backoff = Backoff(self._reopen)
        self.lines: dict[SchedulingKey, KeyQueue] = {}
        self.over_quota: dict[Account, KeyQueue] = {}  # With the line of the first job that is kept back.
        self.over_pool_quota: KeyQueue | None = None
        self.not_before: dict[int, float] = {}
        self._heads: dict[Account, list[_Entry]] = {}
        self._turns: list[_Turn] = []
        self._turn_of: dict[Account, _Turn] = {}
        self._changed: set[Account] = set()
        self._passed_over: dict[KeyQueue, list[UserQueue]] = {}
        self._in_flight: dict[int, _Entry] = {}
        self._delayed: list[tuple[float, _Entry]] = []
        self._interrupted = False

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def __len__(self) -> int:
        return len(self.ranking.waiting)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self.ranking.waiting

    def set_policy(self, policy: Policy) -> None:
        self.ranking.set_policy(policy)
        self._changed.update(self._heads)

    def set_infeasible(self, verdicts: Iterable[tuple[KeyQueue, bool]]) -> None:
        accounts = set()
        for line, infeasible in verdicts:
            if line.infeasible != infeasible:
                line.infeasible = infeasible
                for lane in line.lanes.values():
                    lane.infeasible = infeasible
                    accounts.add(lane.account)
        self.ranking.reweigh(accounts)
        self._changed |= accounts

    def add(self, job_id: int, user: str, key: Any, need: SchedulingKey, not_before: float = 0.0) -> None:
        """Queue a job, in place of whatever was known of it."""
        if job_id in self.ranking.waiting or job_id in self.ranking.running:
            self.remove([job_id])
        line = self.lines.get(need)
        if line is None:
            line = self.lines[need] = KeyQueue.of(need)
            self.backoff.open.add(line)
        lane = line.lanes.get(user)
        if lane is None:
            if len(self.ranking.accounts) == 1:  # A lone user's turn has no true rank.
                self._changed.update(self._heads)
            lane = line.lanes[user] = UserQueue(self.ranking.account(user), line, self.ranking.weigh(line.amounts))
        lane.jobs += 1
        entry = key, job_id, lane
        self.ranking.add(entry)
        self._changed.add(lane.account)
        if not_before:
            self.not_before[job_id] = not_before
            heappush(self._delayed, (not_before, entry))
        elif job_id not in self._in_flight:
            self._offer(entry)

    def set_held(self, job_id: int, held: bool) -> None:
        """A job for which room is kept can go where others of its shape cannot, so it gets a line of its own."""
        if (entry := self.ranking.waiting.get(job_id)) is not None:
            key, _, lane = entry
            need = lane.line.need._replace(holder=job_id if held else 0)
            self.add(job_id, lane.account.user, key, need, self.not_before.get(job_id, 0.0))

    def start(self, job_ids: Iterable[int]) -> None:
        """Count these jobs as running. Unknown ones are ignored, here and in `remove`."""
        waiting = self.ranking.waiting
        for job_id in job_ids:
            if (entry := waiting.get(job_id)) is not None:
                self.ranking.start(job_id)
                self._leave(entry)

    def remove(self, job_ids: Iterable[int]) -> None:
        waiting, running = self.ranking.waiting, self.ranking.running
        for job_id in job_ids:
            if job_id in running:
                self._changed.add(self.ranking.remove(job_id))
            elif (entry := waiting.get(job_id)) is not None:
                self.ranking.remove(job_id)
                self._leave(entry)

    def note_stalled(self, job_ids: Iterable[int]) -> None:
        """These attempts are slow to come back. Their lines need not wait for them to send more."""
        for job_id in job_ids:
            if (entry := self._in_flight.get(job_id)) is not None and entry[2].line.lanes:
                self.backoff.note_stalled(entry[2].line)

    def next_due(self) -> float | None:
        """Return the time at which `take` may find more although nothing else has happened."""
        if self._interrupted:
            return 0.0
        times = (self.backoff.next_due(), self._delayed[0][0] if self._delayed else None)
        return min((time for time in times if time is not None), default=None)

    def take(self, now: float, max_jobs: int, max_shapes: int) -> list[Batch]:
        """Return the next jobs in rank order. Each is in flight until it is settled.

        A gang, or a job for which room is kept, is a batch by itself. It follows the one batch of all other jobs unless
        it ranks before them all, since cutting that batch at each gang would cost a round trip each time.
        """
        self._advance(now)
        turns, open_lines = self._turns, self.backoff.open
        job_ids: list[int] = []
        indexes: list[int] = []
        lines: dict[KeyQueue, int] = {}
        alone: list[Batch] = []
        leading = 0
        horizon, cutoff, final = _FIRST_HORIZON, (0.0, 0, 0) if self.ranking.pool_quota else None, False
        self.over_pool_quota, self._interrupted, steps = None, False, 0
        while turns and open_lines and len(job_ids) < max_jobs and len(alone) < _ALONE_PER_TAKE:
            turn = turns[0]
            entry = turn[3]
            lane = entry[2]
            line = lane.line
            if self._turn_of.get(lane.account) is not turn:
                heappop(turns)
                continue
            if line.allowance > 0:
                if cutoff is not None and turn[:3] >= cutoff:
                    if final:
                        self.over_pool_quota = line
                        break
                    cutoff, final = self.ranking.pool_cutoff(horizon)
                    horizon *= 4
                    continue
                if line.alone:
                    alone.append(Batch([entry[1]], [0], [(line.need, 1, line.wide)], self.backoff.news))
                    leading += not job_ids
                elif len(lines) == max_shapes and line not in lines:
                    break
                else:
                    job_ids.append(entry[1])
                    indexes.append(lines.setdefault(line, len(lines)))
                self._in_flight[entry[1]] = entry
                line.allowance -= 1
                if line.allowance <= 0:
                    open_lines.discard(line)
            elif line.awaited:
                break
            elif (steps := steps + 1) > _STEPS_PER_TAKE:
                self._interrupted = True
                break
            heappop(turns)
            self._find_turn(lane.account)
        counts = Counter(indexes)
        demands = [(line.need, counts[index], line.wide) for line, index in lines.items()]
        together = [Batch(job_ids, indexes, demands, self.backoff.news)] if job_ids else []
        return [*alone[:leading], *together, *alone[leading:]]

    def settle(self, job_ids: Iterable[int], outcome: Outcome, news: int, now: float) -> None:
        settled: dict[KeyQueue, int] = {}
        for job_id in job_ids:
            sent = self._in_flight.pop(job_id)
            line = sent[2].line
            settled[line] = settled.get(line, 0) + 1
            entry = self.ranking.waiting.get(job_id)
            if entry is None or job_id in self.not_before:
                continue
            if entry is not sent or outcome is not Outcome.LEFT_QUEUE:  # Being added again overrules the outcome.
                self._offer(entry)
        for line, count in settled.items():
            if line.lanes:
                self.backoff.learn(line, count, outcome, news, now)
        if outcome is Outcome.LEFT_QUEUE:
            self.set_infeasible((line, False) for line in settled)

    def _advance(self, now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            entry = heappop(self._delayed)[1]
            if self.ranking.waiting.get(entry[1]) is entry:
                del self.not_before[entry[1]]
                if entry[1] not in self._in_flight:
                    self._offer(entry)
        self.backoff.advance(now)
        while self._changed:
            self._find_turn(self._changed.pop())
        if len(self._turns) > 2 * len(self._turn_of) + 64:
            self._turns = sorted(self._turn_of.values())

    def _find_turn(self, account: Account) -> None:
        """Rank a user's first job that may be tried."""
        self.over_quota.pop(account, None)
        entry = self._first_of(account)
        if entry is not None:
            ranking = self.ranking
            if len(ranking.accounts) == 1 and not account.quota and not ranking.pool_quota:
                turn = self._turn_of[account] = 0.0, 0, 0, entry
                heappush(self._turns, turn)
                return
            ahead = account.waiting.before(entry)
            if not account.quota or ranking.excess(entry, ahead) is None:
                turn = self._turn_of[account] = *ranking.rank(entry, ahead), entry
                heappush(self._turns, turn)
                return
            self.over_quota[account] = entry[2].line
        self._turn_of.pop(account, None)

    def _first_of(self, account: Account) -> _Entry | None:
        heads = self._heads.get(account)
        while heads:
            entry = heads[0]
            _, job_id, lane = entry
            if entry is not lane.listed:
                heappop(heads)
            elif job_id in self._in_flight or self.ranking.waiting.get(job_id) is not entry:
                heappop(lane.heap)
                if lane.heap:
                    lane.listed = lane.heap[0]
                    heapreplace(heads, lane.listed)
                else:
                    lane.listed = None
                    heappop(heads)
            elif lane.line.allowance > 0 or lane.line.awaited:
                return entry
            else:
                lane.listed = None
                heappop(heads)
                self._passed_over.setdefault(lane.line, []).append(lane)
        self._heads.pop(account, None)
        return None

    def _offer(self, entry: _Entry) -> None:
        lane = entry[2]
        heappush(lane.heap, entry)
        # A lane that has jobs and is not listed has been passed over, and returns when its line opens.
        if lane.heap[0] is not lane.listed and (lane.listed is not None or len(lane.heap) == 1):
            self._list(lane)

    def _list(self, lane: UserQueue) -> None:
        lane.listed = lane.heap[0] if lane.heap else None
        if lane.listed is not None:
            heappush(self._heads.setdefault(lane.account, []), lane.listed)
        self._changed.add(lane.account)

    def _reopen(self, line: KeyQueue) -> None:
        for lane in self._passed_over.pop(line, ()):
            self._list(lane)

    def _leave(self, entry: _Entry) -> None:
        lane = entry[2]
        self._changed.add(lane.account)
        self.not_before.pop(entry[1], None)
        lane.jobs -= 1
        if not lane.jobs:
            line = lane.line
            lane.heap, lane.listed = [], None
            del line.lanes[lane.account.user]
            if not line.lanes:
                del self.lines[line.need]
                self._passed_over.pop(line, None)
                self.backoff.forget(line)
        elif len(lane.heap) > 2 * lane.jobs + 64:
            lane.heap = [entry for entry in lane.heap if self.ranking.waiting.get(entry[1]) is entry]
            heapify(lane.heap)
            if lane.listed is not None:
                self._list(lane)
