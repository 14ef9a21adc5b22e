"""How many jobs of one need may be tried at once, given how their earlier attempts ended."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from berth_core.model import decode_shape
from berth_core.queue.limits import charge_of

_GROWTH = 4  # After a wait, each success lets this many more jobs of the line go.
_FREE_ALLOWANCE = 4096
_QUICK_RETRIES = 2
_CHANCES = 4  # After so many rests with no success, the room that is being freed is taken not to suit a line.
_AFTER_PAUSE = 64  # A pause, unlike parking, does not mean that room is short.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
# Lines that compete for freed room each send enough jobs that rank decides who gets it, and not one each.
_RIVAL_PROBE, _PROBE_BUDGET = 32, 1000
# News of room costs an attempt for each parked line, and a look at each of its users. These space the news.
_SECONDS_PER_PROBE, _SECONDS_PER_LANE = 0.0005, 0.00002


class Outcome(IntEnum):
    """Numbered and explained as OutcomeKind in the protos."""

    LEFT_QUEUE = 1
    NO_ROOM = 2
    CROWDED = 3
    CONFLICT = 4
    BACK_OFF = 5


class SchedulingKey(NamedTuple):
    """What a job or a gang needs. Those with equal needs can take each other's place."""

    shapes: tuple[bytes, ...]
    shape_indexes: tuple[int, ...] = (0,)  # For each member of a gang.
    gang: bool = False
    topology_key: str = ""
    holder: int = 0  # The job's own id, if room is kept for it.

    def charge(self) -> Counter[str]:
        if len(self.shape_indexes) == 1:
            return charge_of(decode_shape(self.shapes[0]))
        total = Counter[str]()
        for index, count in Counter(self.shape_indexes).items():
            total.update(charge_of(decode_shape(self.shapes[index]), count))
        return total


@dataclass(slots=True, eq=False)
class KeyQueue:
    """The waiting jobs of one need."""

    need: SchedulingKey
    amounts: Mapping[str, int]
    alone: bool  # Each travels as a batch of its own.
    lanes: dict[str, Any] = field(default_factory=dict)  # By user.
    allowance: float = math.inf  # How many more may go before an outcome comes back.
    resting: bool = False  # Parked or paused.
    contended: bool = False  # It has had to rest.
    chances: int = _CHANCES
    awaited: bool = False  # When its allowance is used up, lower ranks wait for its outcomes.
    infeasible: bool = False
    wide: bool = False
    failures: int = 0

    @classmethod
    def of(cls, need: SchedulingKey) -> "KeyQueue":
        return cls(need, need.charge(), need.gang or bool(need.holder))


class Backoff:
    """Room is freed a moment before the news of it comes, so a line that rests could lose it to any that does not.

    So when a line that has chances left must rest, its rivals send one job each, and if one starts, the line wakes.
    """

    def __init__(self, on_open: Callable[[KeyQueue], None]) -> None:
        self._on_open = on_open
        self.open: set[KeyQueue] = set()  # Those with an allowance.
        self.parked: set[KeyQueue] = set()
        self.news = 0
        self._paused: dict[KeyQueue, float] = {}
        self._watchful: set[KeyQueue] = set()  # Resting, with chances left.
        self._news_pending = False
        self._next_probe = 0.0

    def forget(self, line: KeyQueue) -> None:
        for lines in (self.open, self.parked, self._watchful):
            lines.discard(line)
        self._paused.pop(line, None)

    def note_room(self) -> None:
        self.news += 1
        self._news_pending = True

    def note_stalled(self, line: KeyQueue) -> None:
        if not line.resting:
            line.awaited = False
            self._allow(line, line.allowance + 1)

    def next_due(self) -> float | None:
        probe = [self._next_probe] if self._news_pending and self.parked else []
        return min([*self._paused.values(), *probe], default=None)

    def learn(self, line: KeyQueue, count: int, outcome: Outcome, news: int, now: float) -> None:
        if outcome is Outcome.LEFT_QUEUE:
            line.chances = _CHANCES
            if line.resting:
                self._watchful.add(line)
                return
            line.failures, line.awaited = 0, True
            self._allow(line, line.allowance + _GROWTH * count)
            if line.allowance > _FREE_ALLOWANCE:
                line.allowance, line.wide = math.inf, False
            if line.contended:
                self._wake(list(self._watchful))
            return
        if line.resting:
            return
        line.wide |= outcome is not Outcome.CONFLICT
        if outcome is Outcome.NO_ROOM:
            self._rest(line)
            line.failures = 0
            self.parked.add(line)
            # Room that appeared after the sample was taken must not be missed.
            self._news_pending |= news != self.news
            return
        line.failures += 1
        if outcome is Outcome.BACK_OFF or line.failures > _QUICK_RETRIES:
            self._rest(line)
            self._paused[line] = now + min(_FIRST_PAUSE * 2 ** min(line.failures, 16), _LONGEST_PAUSE)
        else:
            self._allow(line, count if line.allowance == math.inf else line.allowance + count)

    def advance(self, now: float) -> None:
        waking = [line for line, until in self._paused.items() if until <= now]
        if self._news_pending and now >= self._next_probe:
            self._news_pending = False
            self._next_probe = now + sum(
                _SECONDS_PER_PROBE + len(each.lanes) * _SECONDS_PER_LANE for each in self.parked
            )
            waking = list({*waking, *self.parked, *self._watchful})
        if waking:
            self._wake(waking)

    def _wake(self, lines: list[KeyQueue]) -> None:
        rivals = len(lines) + len(self.open)
        probe = max(min(_RIVAL_PROBE, _PROBE_BUDGET // rivals), 1) if rivals > 1 else 1
        for line in lines:
            jobs = probe if line in self.parked else _AFTER_PAUSE
            self.forget(line)
            line.awaited = line.chances > 0
            self._allow(line, 1 if line.alone else jobs)

    def _allow(self, line: KeyQueue, allowance: float) -> None:
        line.allowance, line.resting = allowance, False
        if line not in self.open:
            self.open.add(line)
            self._on_open(line)

    def _rest(self, line: KeyQueue) -> None:
        line.allowance, line.resting, line.contended, line.awaited = 0, True, True, False
        self.open.discard(line)
        line.chances = max(line.chances - 1, 0)
        if line.chances:
            self._watchful.add(line)
            for rival in self.open:
                if rival.contended:
                    rival.allowance = 1
