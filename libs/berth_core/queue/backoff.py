"""How many jobs of one scheduling key may be tried at once, given how their earlier attempts ended."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from berth_core.model import Shape, decode_shape
from berth_core.queue.limits import charge_of

_GROWTH = 4  # After a wait, each success lets this many more jobs of the key go.
_FREE_ALLOWANCE = 4096
_QUICK_RETRIES = 2
_CHANCES = 4  # After so many waits with no success, the room that is being freed is taken not to suit a key.
_AFTER_PAUSE = 64  # A pause, unlike parking, does not mean that room is short.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 1.0
# Keys that compete for freed room each send enough jobs that rank decides who gets it, and not one each.
_RIVAL_PROBE, _PROBE_BUDGET = 32, 1000
# A probe costs an attempt for each parked key, and a look at each of its users. These space the probes.
_SECONDS_PER_PROBE, _SECONDS_PER_USER = 0.0005, 0.00002


class Outcome(IntEnum):
    """Numbered and explained as OutcomeKind in the protos."""

    LEFT_QUEUE = 1
    NO_ROOM = 2
    CROWDED = 3
    CONFLICT = 4
    BACK_OFF = 5


class SchedulingKey(NamedTuple):
    """What a job or a gang needs. Those with equal keys can take each other's place."""

    shapes: tuple[bytes, ...]
    shape_indexes: tuple[int, ...] = (0,)  # For each member of a gang.
    gang: bool = False
    topology_key: str = ""
    holder: int = 0  # The job's own id, if room is kept for it.

    def seconds(self) -> float:
        """Return the longest that it can hold its room."""
        return max(decode_shape(shape).seconds or math.inf for shape in self.shapes)

    @classmethod
    def of_gang(cls, member_shapes: Iterable[bytes], topology_key: str) -> "SchedulingKey":
        shapes: dict[bytes, int] = {}
        indexes = tuple(shapes.setdefault(each, len(shapes)) for each in member_shapes)
        return cls(tuple(shapes), indexes, True, topology_key)

    def untimed(self) -> "SchedulingKey":
        """Return the key with no time limits, which is itself if it has none."""
        shapes = list(map(decode_shape, self.shapes))
        if not any(shape.seconds for shape in shapes):
            return self
        encoded = tuple(Shape(shape.requests, shape.rules).encode() for shape in shapes)
        if len(shapes) == 1:
            return self._replace(shapes=encoded)
        return self.of_gang((encoded[index] for index in self.shape_indexes), self.topology_key)

    def charge(self) -> Counter[str]:
        if len(self.shape_indexes) == 1:
            return charge_of(decode_shape(self.shapes[0]))
        total = Counter[str]()
        for index, count in Counter(self.shape_indexes).items():
            total.update(charge_of(decode_shape(self.shapes[index]), count))
        return total


class KeyState(Enum):
    ACTIVE = auto()  # Its jobs go while it has an allowance. After that, lower ranks go past them.
    BLOCKING = auto()  # Likewise, but lower ranks then wait for the outcomes of its attempts.
    PAUSED = auto()  # Suspended for a time, after conflicts or a timeout.
    PARKED = auto()  # Suspended until room may have appeared.


_SUSPENDED = (KeyState.PAUSED, KeyState.PARKED)


@dataclass(slots=True, eq=False)
class KeyQueue:
    """The waiting jobs of one scheduling key."""

    key: SchedulingKey
    amounts: Mapping[str, int]
    untimed: SchedulingKey
    user_queues: dict[str, Any] = field(default_factory=dict)  # By user.
    allowance: float = math.inf  # How many more may go before an outcome comes back.
    state: KeyState = KeyState.ACTIVE
    # The rest is what its attempts have shown, which outlasts any state.
    contended: bool = False  # It has been suspended before.
    ran_out_in: int = -1  # The capacity generation in which room last ran out for it.
    streak: int = 0  # Its starts from attempts of later generations.
    chances: int = _CHANCES
    starts_seen: int = 0  # The pool's count when it last started a job or waited. 0 until it has started one.
    infeasible: bool = False  # No node could ever hold such a job.
    wide: bool = False  # Its samples must cover every node.
    failures: int = 0

    @property
    def suspended(self) -> bool:
        return self.state in _SUSPENDED

    @classmethod
    def of(cls, key: SchedulingKey) -> "KeyQueue":
        return cls(key, key.charge(), key.untimed())


class Backoff:
    """Room is freed a moment before the queue hears of it, so a suspended key could lose it to any other.

    So when a key that has chances left is suspended, its rivals send one job each, and if one starts, the key wakes.
    They do the same when its attempts stall. It also wakes with any rival whose pause ends. A rival may send one more
    for each start in its streak, or one shape that lacks room would throttle a fleet that has room for all the others.
    """

    def __init__(self, on_open: Callable[[KeyQueue], None]) -> None:
        self._on_open = on_open
        self.open: set[KeyQueue] = set()  # Those with an allowance.
        self.parked: set[KeyQueue] = set()
        self.capacity_generation = 0  # Goes up whenever room may have appeared.
        self._paused: dict[KeyQueue, float] = {}
        self._may_wake_early: set[KeyQueue] = set()  # Suspended, with chances left.
        self._far: set[KeyQueue] = set()  # With no allowance until a far cluster answers, or there is new room.
        self._starts = 0  # Counts the outcomes in which jobs left the queue.
        self._probe_pending = False
        self._next_probe = 0.0

    def forget(self, key_queue: KeyQueue) -> None:
        for key_queues in (self.open, self.parked, self._may_wake_early, self._far):
            key_queues.discard(key_queue)
        self._paused.pop(key_queue, None)

    def note_room(self) -> None:
        self.capacity_generation += 1
        self._probe_pending = True

    def note_stalled(self, key_queue: KeyQueue) -> None:
        if key_queue.suspended:
            return
        # What is sent during a stall lands at once, so while room is short it must be too little to upset the ranks.
        room_is_short = key_queue.contended and key_queue.allowance != math.inf
        if room_is_short and key_queue.state is KeyState.BLOCKING:
            self._slow_rivals()
        key_queue.state = KeyState.ACTIVE
        self._allow(key_queue, 1 + key_queue.streak if room_is_short else key_queue.allowance + 1)

    def note_far(self, key_queue: KeyQueue) -> None:
        """Its jobs have no room nearby. If some appears, it wakes with the parked keys, so that rank still decides."""
        if not key_queue.suspended:
            key_queue.state = KeyState.ACTIVE
            if key_queue.allowance <= 0:
                self._far.add(key_queue)

    def next_due(self) -> float | None:
        probe = [self._next_probe] if self._probe_pending and (self.parked or self._far) else []
        return min([*self._paused.values(), *probe], default=None)

    def learn(
        self, key_queue: KeyQueue, count: int, outcome: Outcome, capacity_generation: int, now: float, *, setback: bool
    ) -> None:
        if outcome is Outcome.LEFT_QUEUE:
            self._starts += 1
            if capacity_generation > key_queue.ran_out_in:  # A batch's starts may be told after its lack of room.
                key_queue.streak += count
            key_queue.chances, key_queue.starts_seen = _CHANCES, self._starts
            if key_queue.suspended:
                self._may_wake_early.add(key_queue)
                return
            key_queue.failures, key_queue.state = 0, KeyState.BLOCKING
            self._allow(key_queue, key_queue.allowance + _GROWTH * count)
            if key_queue.allowance > _FREE_ALLOWANCE:
                key_queue.allowance, key_queue.wide = math.inf, False
            if key_queue.contended:
                self._wake(list(self._may_wake_early))
            return
        # With no setback, BACK_OFF means that earlier jobs were given the room, as is usual in a full fleet.
        if outcome is not Outcome.CONFLICT and not (outcome is Outcome.BACK_OFF and setback):
            key_queue.streak, key_queue.ran_out_in = 0, self.capacity_generation
        if key_queue.suspended:
            return
        key_queue.wide |= outcome is not Outcome.CONFLICT
        if outcome is Outcome.NO_ROOM:
            self._suspend(key_queue, KeyState.PARKED)
            key_queue.failures = 0
            self.parked.add(key_queue)
            # Room that appeared after the sample was taken must not be missed.
            self._probe_pending |= capacity_generation != self.capacity_generation
            return
        key_queue.failures += 1
        if outcome is Outcome.BACK_OFF or key_queue.failures > _QUICK_RETRIES:
            self._suspend(key_queue, KeyState.PAUSED)
            self._paused[key_queue] = now + min(_FIRST_PAUSE * 2 ** min(key_queue.failures, 16), _LONGEST_PAUSE)
        else:
            self._allow(key_queue, count if key_queue.allowance == math.inf else key_queue.allowance + count)

    def advance(self, now: float) -> None:
        waking = [key_queue for key_queue, until in self._paused.items() if until <= now]
        if self._probe_pending and now >= self._next_probe:
            self._probe_pending = False
            self._next_probe = now + sum(
                _SECONDS_PER_PROBE + len(each.user_queues) * _SECONDS_PER_USER for each in (*self.parked, *self._far)
            )
            waking += [*self.parked, *self._may_wake_early, *self._far]
        if waking:
            self._wake(list({*waking, *self._may_wake_early}))

    def validate_state(self, key_queues: Collection[KeyQueue]) -> None:
        """Check the sets here against the states of all the key queues that have jobs."""
        assert self.open == {each for each in key_queues if each.allowance > 0}, "open keys"
        assert self.parked == {each for each in key_queues if each.state is KeyState.PARKED}, "parked keys"
        assert self._paused.keys() == {each for each in key_queues if each.state is KeyState.PAUSED}, "paused keys"
        suspended = {*self.parked, *self._paused}
        assert all(each.contended and not each.allowance for each in suspended), "a suspended key has an allowance"
        assert all(each in key_queues and not each.allowance and not each.suspended for each in self._far), "far keys"
        assert self._may_wake_early == {each for each in suspended if each.chances}, "keys that may wake early"

    def _wake(self, key_queues: list[KeyQueue]) -> None:
        rivals = len(key_queues) + len(self.open)
        probe = max(min(_RIVAL_PROBE, _PROBE_BUDGET // rivals), 1) if rivals > 1 else 1
        for key_queue in key_queues:
            jobs = _AFTER_PAUSE if key_queue.state is KeyState.PAUSED else probe
            if rivals == 1 and key_queue.starts_seen:  # Its runs free room for more like them, often several at once.
                jobs = max(jobs, _RIVAL_PROBE)
            self.forget(key_queue)
            key_queue.state = KeyState.BLOCKING if key_queue.chances else KeyState.ACTIVE
            self._allow(key_queue, max(jobs // len(key_queue.key.shape_indexes), 1))

    def _allow(self, key_queue: KeyQueue, allowance: float) -> None:
        key_queue.allowance = allowance
        self._far.discard(key_queue)
        if key_queue not in self.open:
            self.open.add(key_queue)
            self._on_open(key_queue)

    def _suspend(self, key_queue: KeyQueue, state: KeyState) -> None:
        key_queue.allowance, key_queue.state, key_queue.contended = 0, state, True
        self.open.discard(key_queue)
        self._far.discard(key_queue)
        # Finding no room where nobody else has found any says nothing about which keys freed room suits.
        pool_is_full = state is KeyState.PARKED and 0 < key_queue.starts_seen == self._starts
        if not pool_is_full:
            key_queue.chances = max(key_queue.chances - 1, 0)
        if key_queue.starts_seen:
            key_queue.starts_seen = self._starts
        if key_queue.chances:
            self._may_wake_early.add(key_queue)
            self._slow_rivals()

    def _slow_rivals(self) -> None:
        for rival in self.open:
            if rival.contended:
                rival.allowance = min(rival.allowance, 1 + rival.streak)
