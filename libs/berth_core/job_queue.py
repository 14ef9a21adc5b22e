"""A pool's queued jobs in rank order, with those that cannot start set aside by shape."""

import math
from collections.abc import Iterable
from enum import IntEnum
from heapq import heapify, heappop, heappush, heapreplace
from typing import Any, NamedTuple

_GROWTH = 4  # After a wait, each success lets this many more jobs of the shape go.
_FREE_ALLOWANCE = 4096
_QUICK_RETRIES = 2
_AFTER_PAUSE = 64  # A pause, unlike parking, does not mean that room is short.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
# News of room costs one attempt for each parked shape. This spaces the news so that they cost at most 2,000 a second.
_SECONDS_PER_PROBE = 0.0005


class Outcome(IntEnum):
    """Numbered and explained as OutcomeKind in the protos."""

    LEFT_QUEUE = 1
    NO_ROOM = 2
    CROWDED = 3
    CONFLICT = 4
    BACK_OFF = 5


class _Line:
    """The jobs of one shape."""

    __slots__ = ("allowance", "failures", "heap", "jobs", "listed", "resting", "shape", "wide")

    def __init__(self, shape: bytes) -> None:
        self.shape = shape
        self.heap: list[_Entry] = []  # Entries of jobs that were removed stay until they surface.
        self.jobs = 0  # Waiting or in flight.
        self.listed: _Entry | None = None  # The entry that stands for this line among the heads.
        self.allowance: float = math.inf  # How many more may go before an outcome comes back.
        self.resting = False  # Parked or paused.
        self.wide = False
        self.failures = 0

    def __lt__(self, other: object) -> bool:
        return False  # Reached only when a job meets its own dead entry.


_Entry = tuple[Any, int, _Line]  # Sort key, job id, line.


class Batch(NamedTuple):
    job_ids: list[int]
    shape_indexes: list[int]
    demands: list[tuple[bytes, int, bool]]  # Shape, number of jobs, wide.
    news: int  # Give it back with the outcomes.


class JobQueue:
    def __init__(self) -> None:
        self._lines: dict[bytes, _Line] = {}
        self._heads: list[_Entry] = []
        self._waiting: dict[int, _Entry] = {}
        self._in_flight: dict[int, _Entry] = {}
        # Jobs that were added (or, with None, removed) in flight. That overrules their outcome.
        self._overruled: dict[int, tuple[Any, bytes, float] | None] = {}
        self._delayed: list[tuple[float, _Entry]] = []
        self._paused: list[tuple[float, _Line]] = []
        self._parked: set[_Line] = set()
        self._news = 0
        self._news_pending = False
        self._next_probe = 0.0

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    def __len__(self) -> int:
        return len(self._waiting) + len(self._in_flight)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self._waiting or job_id in self._in_flight

    def add(self, job_id: int, key: Any, shape: bytes, not_before: float = 0.0) -> None:
        if job_id in self._in_flight:
            self._overruled[job_id] = key, shape, not_before
            return
        if job_id in self._waiting:
            self.remove([job_id])
        line = self._lines.get(shape)
        if line is None:
            line = self._lines[shape] = _Line(shape)
        line.jobs += 1
        entry = self._waiting[job_id] = key, job_id, line
        if not_before:
            heappush(self._delayed, (not_before, entry))
        else:
            heappush(line.heap, entry)
            if line.heap[0] is not line.listed:
                self._list(line)

    def remove(self, job_ids: Iterable[int]) -> None:
        for job_id in job_ids:
            if job_id in self._in_flight:
                self._overruled[job_id] = None
            elif (entry := self._waiting.pop(job_id, None)) is not None:
                self._leave(entry[2], 1)

    def note_room(self) -> None:
        """There may be new room, so parked shapes get another try."""
        self._news += 1
        self._news_pending = True

    def note_stalled(self, job_ids: Iterable[int]) -> None:
        """These attempts are slow to come back. Their shapes need not wait for them to send more."""
        for job_id in job_ids:
            if (entry := self._in_flight.get(job_id)) is not None and not entry[2].resting:
                entry[2].allowance += 1
                self._list(entry[2])

    def next_due(self) -> float | None:
        """Return the time at which `take` may find more although nothing else has happened."""
        times = [timers[0][0] for timers in (self._delayed, self._paused) if timers]
        if self._news_pending and self._parked:
            times.append(self._next_probe)
        return min(times, default=None)

    def take(self, now: float, max_jobs: int, max_shapes: int) -> Batch:
        """Return the next jobs in rank order. Each is in flight until it is settled."""
        self._advance(now)
        heads, waiting, in_flight = self._heads, self._waiting, self._in_flight
        job_ids: list[int] = []
        shape_indexes: list[int] = []
        lines: dict[_Line, int] = {}
        while heads and len(job_ids) < max_jobs:
            entry = heads[0]
            _, job_id, line = entry
            if entry is not line.listed:
                heappop(heads)
                continue
            if waiting.get(job_id) is entry:
                if len(lines) == max_shapes and line not in lines:
                    break
                in_flight[job_id] = waiting.pop(job_id)
                job_ids.append(job_id)
                shape_indexes.append(lines.setdefault(line, len(lines)))
                line.allowance -= 1
            heappop(line.heap)
            if line.heap and line.allowance > 0:
                line.listed = line.heap[0]
                heapreplace(heads, line.listed)
            else:
                line.listed = None
                heappop(heads)
        counts = [0] * len(lines)
        for index in shape_indexes:
            counts[index] += 1
        return Batch(
            job_ids, shape_indexes, [(line.shape, counts[i], line.wide) for line, i in lines.items()], self._news
        )

    def settle(self, job_ids: Iterable[int], outcome: Outcome, news: int, now: float) -> None:
        settled: dict[_Line, int] = {}
        left: dict[_Line, int] = {}
        again = []
        for job_id in job_ids:
            entry = self._in_flight.pop(job_id)
            line = entry[2]
            settled[line] = settled.get(line, 0) + 1
            if job_id in self._overruled:
                if (added := self._overruled.pop(job_id)) is not None:
                    again.append((job_id, *added))
            elif outcome is not Outcome.LEFT_QUEUE:
                self._waiting[job_id] = entry
                heappush(line.heap, entry)
                continue
            left[line] = left.get(line, 0) + 1
        for line, count in settled.items():
            if not line.resting:
                self._learn(line, count, outcome, news, now)
            self._list(line)
        for line, count in left.items():
            self._leave(line, count)
        for job in again:
            self.add(*job)

    def _learn(self, line: _Line, count: int, outcome: Outcome, news: int, now: float) -> None:
        if outcome is Outcome.LEFT_QUEUE:
            line.failures = 0
            line.allowance += _GROWTH * count
            if line.allowance > _FREE_ALLOWANCE:
                line.allowance, line.wide = math.inf, False
            return
        line.wide |= outcome is not Outcome.CONFLICT
        if outcome is Outcome.NO_ROOM:
            line.allowance, line.resting, line.failures = 0, True, 0
            self._parked.add(line)
            # Room that appeared after the sample was taken must not be missed.
            self._news_pending |= news != self._news
            return
        line.failures += 1
        if outcome is Outcome.BACK_OFF or line.failures > _QUICK_RETRIES:
            line.allowance, line.resting = 0, True
            pause = min(_FIRST_PAUSE * 2 ** min(line.failures, 16), _LONGEST_PAUSE)
            heappush(self._paused, (now + pause, line))
        else:
            line.allowance = count if line.allowance == math.inf else line.allowance + count

    def _advance(self, now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            entry = heappop(self._delayed)[1]
            if self._waiting.get(entry[1]) is entry:
                heappush(entry[2].heap, entry)
                self._list(entry[2])
        while self._paused and self._paused[0][0] <= now:
            self._probe(heappop(self._paused)[1], _AFTER_PAUSE)
        if self._news_pending and now >= self._next_probe:
            self._news_pending = False
            self._next_probe = now + len(self._parked) * _SECONDS_PER_PROBE
            while self._parked:
                self._probe(self._parked.pop(), 1)

    def _probe(self, line: _Line, jobs: int) -> None:
        line.allowance, line.resting = jobs, False
        self._list(line)

    def _list(self, line: _Line) -> None:
        head = line.heap[0] if line.heap and line.allowance > 0 else None
        if head is not line.listed:
            line.listed = head
            if head is not None:
                heappush(self._heads, head)

    def _leave(self, line: _Line, count: int) -> None:
        line.jobs -= count
        if not line.jobs:
            del self._lines[line.shape]
            self._parked.discard(line)
            line.heap, line.listed = [], None
        elif len(line.heap) > 2 * line.jobs + 64:
            line.heap = [entry for entry in line.heap if self._waiting.get(entry[1]) is entry]
            heapify(line.heap)
            self._list(line)
