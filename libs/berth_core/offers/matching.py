"""The assignment step of a matching round: tasks, in the order given, onto the merged offers of hosts."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

import msgspec
import numpy as np

from berth_core.framework.fit import MAX_COLUMN_AMOUNT, fit_table, fits
from berth_core.framework.node_table import Catalog, Floats, Ints, Mask, Nodes
from berth_core.framework.pod_queries import is_exclusive
from berth_core.model import PORTS, Amounts, Fitness, HostConstraint, Node
from berth_core.plugins.host_constraints import FITNESS_WEIGHT, SOFT_WEIGHT, meets, soft_score
from berth_core.plugins.host_fitness import fitness_of

# Scores are compared in whole steps, so that the rounding of floats does not decide a tie.
_STEPS = 1e9
_OFF_CENTRE = 0.1180339887  # Round amounts often fall exactly half way between two steps, but never here.
_BEST = (SOFT_WEIGHT + FITNESS_WEIGHT) * _STEPS
_TABLE_BYTES, _TABLE_ROWS = 32 * 2**20, 1024
_EXCLUSIVE = HostConstraint("ExclusiveHost")
# A column that every task needs one of, and that a host lacks if it has no offers or is taken by ExclusiveHost.
_OPEN = ""


class Task(msgspec.Struct, frozen=True, gc=False):
    id: str
    requests: Amounts  # In the units of a Shape, with the number of ports under PORTS.
    group: str = ""
    constraints: tuple[HostConstraint, ...] = ()


class Host(msgspec.Struct, frozen=True, gc=False):
    name: str
    offered: Mapping[str, int] | None  # None for a host without offers, whose running tasks still count.
    ports: Sequence[tuple[int, int]] = ()  # First and last of each range, in order and with no overlap.
    attributes: Mapping[str, str] = {}
    running: Sequence[Task] = ()


class Assignment(msgspec.Struct, frozen=True, gc=False):
    task: Task
    ports: tuple[int, ...]
    score: float  # From 0 to 1.


class Shortage(NamedTuple):
    """On a host, `used` went to earlier tasks of the round. For a group it is all its use, and `offered` its cap."""

    resource: str
    asked: int
    used: int
    offered: int


class HostFailure(NamedTuple):
    constraint: HostConstraint | None = None  # The first that failed, or the ExclusiveHost of a task that is there.
    shortages: tuple[Shortage, ...] = ()  # Empty if a constraint failed.


class Failure(Mapping[str, HostFailure]):
    """By host with offers, why a task did not go there when its turn came. It is worked out when it is read."""

    def __init__(self, task: Task, board: "_Board", over_cap: tuple[Shortage, ...] = ()) -> None:
        self.task = task
        self.over_cap = over_cap  # If its group's caps held it back, no host was tried and the mapping is empty.
        self._board = board
        self._step = board.step

    def __len__(self) -> int:
        return 0 if self.over_cap else len(self._board.offering)

    def __iter__(self) -> Iterator[str]:
        return iter(() if self.over_cap else self._board.offering)

    def __getitem__(self, host: str) -> HostFailure:
        if self.over_cap:
            raise KeyError(host)
        row = self._board.offering[host]
        for constraint, met in self._verdicts:
            if not met[row]:
                return HostFailure(constraint)
        return HostFailure(shortages=self._board.shortages(self.task, row, self._step))

    @cached_property
    def _verdicts(self) -> list[tuple[HostConstraint, Mask]]:
        return self._board.verdicts(self.task, self._step) + self._board.taken(self._step)


class Matching(NamedTuple):
    assignments: dict[str, list[Assignment]]  # By host, in the order of the tasks.
    failures: list[Failure]


def match(
    tasks: Sequence[Task],
    hosts: Sequence[Host],
    *,
    fitness: Fitness | None = None,
    caps: Mapping[str, Mapping[str, int]] | None = None,
    good_enough: float | None = None,
) -> Matching:
    """Give each task the host with the best score, or the first by name whose score is `good_enough`.

    `caps` are by group. With no `fitness`, that of every host is 1.
    """
    board, usage = _Board(tasks, hosts, fitness), _GroupUsage(caps or {}, hosts)
    level = None if good_enough is None else float(np.rint(good_enough * _BEST + _OFF_CENTRE))
    result = Matching({}, [])
    for turn, task in enumerate(tasks):
        if over_cap := usage.excess(task):
            result.failures.append(Failure(task, board, over_cap))
        elif (choice := board.choose(turn, level)) is None:
            result.failures.append(Failure(task, board))
        else:
            row, score = choice
            usage.add(task)
            assignment = Assignment(task, board.assign(task, row), score / _BEST)
            result.assignments.setdefault(board.names[row], []).append(assignment)
    return result


class _GroupUsage:
    def __init__(self, caps: Mapping[str, Mapping[str, int]], hosts: Sequence[Host]) -> None:
        self._caps = caps
        self._used: dict[str, Counter[str]] = {group: Counter() for group in caps}
        for host in hosts if caps else ():
            for task in host.running:
                self.add(task)

    def add(self, task: Task) -> None:
        if task.group in self._caps:
            self._used[task.group].update(dict(task.requests))

    def excess(self, task: Task) -> tuple[Shortage, ...]:
        if task.group not in self._caps:
            return ()
        caps, used = self._caps[task.group], self._used[task.group]
        return tuple(
            Shortage(resource, asked, used[resource], caps[resource])
            for resource, asked in task.requests
            if asked and resource in caps and used[resource] + asked > caps[resource]
        )


class _Whereabouts:
    """The hosts of some tasks, in the order of their coming, so that any moment of the round can be read back."""

    def __init__(self) -> None:
        self._rows = array("q")
        self._steps: list[int] = []

    def add(self, row: int, step: int) -> None:
        self._rows.append(row)
        self._steps.append(step)

    def before(self, step: int) -> Ints:
        return np.array(self._rows[: bisect_left(self._steps, step)], dtype=np.int64)


class _Table:
    """For some sets of requests, the score of every host if a task has no constraints. -inf where it does not fit."""

    def __init__(
        self, wanted: Sequence[Amounts], resources: tuple[str, ...], state: Ints, fitness: Fitness | None
    ) -> None:
        self.places = {amounts: place for place, amounts in enumerate(wanted)}
        asked = [{**dict(amounts), _OPEN: 1} for amounts in wanted]
        self.requests = np.array(
            [[min(each.get(name, 0), MAX_COLUMN_AMOUNT + 1) for each in asked] for name in resources]
        )
        self.ports = [each.get(PORTS, 0) for each in asked]
        self._resources, self._state, self._fitness = resources, state, fitness
        self._scores = np.empty((len(wanted), state.shape[1]))
        for place in range(len(wanted)):  # One at a time, the arrays stay in the processor's cache.
            self._scores[place] = self._score(self.requests[:, place : place + 1], state)
        self.rows = list(self._scores)
        self._known: dict[bytes, Floats] = {}

    def rescore(self, row: int) -> None:
        """Follow a change to one host. Hosts of a kind pass through the same states, so those are remembered."""
        state = self._state[:, row : row + 1]
        column = self._known.get(key := state.tobytes())
        if column is None:
            if len(self._known) * 8 * len(self.rows) > _TABLE_BYTES:
                self._known.clear()
            column = self._known[key] = self._score(self.requests, state)[:, 0]
        self._scores[:, row] = column

    def _score(self, requests: Ints, state: Ints) -> Floats:
        free, capacity = state[: len(requests)], state[len(requests) :]
        scores: Floats | float = _BEST
        if self._fitness is not None:
            fitness = fitness_of(self._fitness, self._resources, requests, capacity, free)
            scores = np.rint(fitness * (FITNESS_WEIGHT * _STEPS) + (SOFT_WEIGHT * _STEPS + _OFF_CENTRE))
        return np.where(fit_table(requests, free), scores, -np.inf)


class _Board:
    """The hosts as columns, in the order of their names. A step is one assignment."""

    def __init__(self, tasks: Sequence[Task], hosts: Sequence[Host], fitness: Fitness | None) -> None:
        self._hosts = hosts = sorted(hosts, key=lambda host: host.name)
        self._tasks, self._fitness = tasks, fitness
        self.names = [host.name for host in hosts]
        self.offering = {host.name: row for row, host in enumerate(hosts) if host.offered is not None}
        self.step = 0
        asked = {resource for requests in {task.requests for task in tasks} for resource, _ in requests}
        self._resources = (_OPEN, *sorted(asked.union(fitness.resources if fitness else ())))
        self._places = {resource: place for place, resource in enumerate(self._resources)}
        self._offered = np.array([self._offers_of(resource) for resource in self._resources], dtype=np.int64)
        # Room, then running plus offered amounts: one array, so that one look-up reads both for some hosts.
        self._state = np.vstack([self._offered, self._offered])
        self._free, self._capacity = np.split(self._state, 2)

        self._assigned: defaultdict[int, list[tuple[int, Task]]] = defaultdict(list)
        self._unused_ports: dict[int, Iterator[int]] = {}
        self._everyone, self._exclusive = _Whereabouts(), _Whereabouts()
        self._sets: defaultdict[str, _Whereabouts] = defaultdict(_Whereabouts)
        for row, host in enumerate(hosts):
            for task in host.running:
                self._settle(task, row, -1)
                for resource, amount in task.requests if fitness else ():
                    if resource in self._places:
                        self._capacity[self._places[resource], row] += min(amount, MAX_COLUMN_AMOUNT)
        self._table = self._table_from(0)

    def choose(self, turn: int, level: float | None) -> tuple[int, float] | None:
        """Return the host for the task with this index, and its score."""
        if not self.offering:
            return None
        task = self._tasks[turn]
        if (place := self._table.places.get(task.requests)) is None:
            self._table, place = self._table_from(turn), 0
        scores = self._table.rows[place]
        if task.constraints and scores.max() > -np.inf:
            scores = self._constrained(task, scores)
        row = int(scores.argmax())
        if scores.item(row) == -np.inf:
            return None
        if level is not None and scores.item(row) >= level:
            row = int((scores >= max(level, 0)).argmax())
        return row, scores.item(row)

    def assign(self, task: Task, row: int) -> tuple[int, ...]:
        """Give the task that was just chosen for its host. Return its ports."""
        table = self._table
        place = table.places[task.requests]
        self._free[:, row] -= table.requests[:, place]
        self._settle(task, row, self.step)
        table.rescore(row)
        self._assigned[row].append((self.step, task))
        self.step += 1
        if not table.ports[place]:
            return ()
        if row not in self._unused_ports:
            ranges = [range(first, last + 1) for first, last in self._hosts[row].ports]
            self._unused_ports[row] = chain.from_iterable(ranges)
        return tuple(islice(self._unused_ports[row], table.ports[place]))

    def verdicts(self, task: Task, step: int) -> list[tuple[HostConstraint, Mask]]:
        """Return each of the task's hard constraints with the hosts that met it at a step."""
        hard = [each for each in task.constraints if not each.soft]
        return [(each, meets(each, self._nodes, self._rivals(each, step))) for each in hard]

    def taken(self, step: int) -> list[tuple[HostConstraint, Mask]]:
        """Return the like for the ExclusiveHost of other tasks."""
        rows = self._exclusive.before(step)
        return [(_EXCLUSIVE, meets(_EXCLUSIVE, self._nodes, rows))] if len(rows) else []

    def shortages(self, task: Task, row: int, step: int) -> tuple[Shortage, ...]:
        earlier = [dict(other.requests) for at, other in self._assigned.get(row, ()) if at < step]
        found = []
        for resource, asked in task.requests:
            used = sum(requests.get(resource, 0) for requests in earlier)
            offered = self._offered.item(self._places[resource], row)
            if not fits(np.array([min(asked, MAX_COLUMN_AMOUNT + 1)]), np.array([offered - used])):
                found.append(Shortage(resource, asked, used, offered))
        return tuple(found)

    @cached_property
    def _nodes(self) -> Nodes:
        catalog = Catalog([Node(host.name, {}, host.attributes) for host in self._hosts])
        return Nodes("", catalog, self._resources, self._capacity, self._free, np.zeros(len(self._hosts)))

    def _offers_of(self, resource: str) -> list[int]:
        if resource == _OPEN:
            return [0 if host.offered is None else MAX_COLUMN_AMOUNT for host in self._hosts]
        if resource == PORTS:
            return [sum(last - first + 1 for first, last in host.ports) for host in self._hosts]
        return [min(host.offered.get(resource, 0), MAX_COLUMN_AMOUNT) if host.offered else 0 for host in self._hosts]

    def _settle(self, task: Task, row: int, step: int) -> None:
        self._everyone.add(row, step)
        if task.constraints:
            for name in {each.set_name for each in task.constraints}:
                self._sets[name].add(row, step)
            if is_exclusive(task.constraints):
                self._exclusive.add(row, step)
                self._free[self._places[_OPEN], row] = 0

    def _rivals(self, constraint: HostConstraint, step: int) -> Ints:
        if constraint.kind == "HostAttrValue":
            return np.zeros(0, dtype=np.int64)
        return (self._everyone if constraint.kind == "ExclusiveHost" else self._sets[constraint.set_name]).before(step)

    def _table_from(self, turn: int) -> _Table:
        """Return a table for as many of the coming tasks as one can hold."""
        most = min(max(_TABLE_BYTES // (8 * len(self._hosts) + 1), 1), _TABLE_ROWS)
        wanted: dict[Amounts, None] = {}
        while turn < len(self._tasks) and len(wanted) < most:
            wanted[self._tasks[turn].requests] = None
            turn += 1
        return _Table(list(wanted), self._resources, self._state, self._fitness)

    def _constrained(self, task: Task, scores: Floats) -> Floats:
        if soft := [each for each in task.constraints if each.soft]:
            met = sum(soft_score(each, self._nodes, self._rivals(each, self.step)) for each in soft) / len(soft)
            fitness: Floats | float = 1.0
            if self._fitness is not None:  # Worked out anew, since rounding twice could split a tie.
                requests = self._table.requests[:, [self._table.places[task.requests]]]
                fitness = fitness_of(self._fitness, self._resources, requests, self._capacity, self._free)[0]
            weighted = np.rint((SOFT_WEIGHT * met + FITNESS_WEIGHT * fitness) * _STEPS + _OFF_CENTRE)
            scores = np.where(scores > -np.inf, weighted, -np.inf)
        for _, allowed in self.verdicts(task, self.step):
            scores = np.where(allowed, scores, -np.inf)
        return scores
