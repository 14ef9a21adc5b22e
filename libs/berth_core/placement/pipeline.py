"""Runs the plugins from PreFilter to NormalizeScores. Agents and Decision each have their own set."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from berth_core.framework.counting_filter import CountingFilter
from berth_core.framework.interface import Filter, PreFilter, PreScore, Rejection, RoomScore, Score
from berth_core.framework.node_table import Catalog, Floats, Ints, Mask, Nodes
from berth_core.model import GPU_SHARE, Fitness, Rules, Shape
from berth_core.placement.holds import clashes_with_holders, hold_rejections, without_holds
from berth_core.plugins.host_fitness import fitness_of
from berth_core.plugins.resources_fit import ResourcesFit
from berth_core.plugins.scarcity import SeesBatch, SeesSlots

_CACHE_BYTES = 32 * 2**20
_ROOM = ResourcesFit({})
P = TypeVar("P")


@dataclass(frozen=True)
class Weighted(Generic[P]):
    plugin: P
    weight: float
    name: str = ""
    config: str = "{}"  # As JSON, so that Decision can make the same plugin as the agent.


class _StaticAnswers(NamedTuple):
    allowed: Mask | None  # None if every node is.
    common_score: float  # The weighted sum of the plugins that score all nodes alike.
    node_scores: list[tuple[Weighted[Score], Floats]]


def own_fitness(shapes: Sequence[Shape]) -> dict[Fitness, list[int]]:
    """Return each fitness that some shapes ask for, with their indexes."""
    found: dict[Fitness, list[int]] = {}
    for index, shape in enumerate(shapes):
        if shape.rules.fitness is not None:
            found.setdefault(shape.rules.fitness, []).append(index)
    return found


def room_scores(
    scorers: Sequence[Weighted[RoomScore]],
    resources: tuple[str, ...],
    requests: Ints,
    capacity: Ints,
    free: Ints,
    own: Mapping[Fitness, list[int]],
) -> Floats:
    """Return the weighted sum, with shape (jobs, nodes). A job's `own` fitness replaces the scores that allow it."""
    if len(scorers) == 1 and scorers[0].weight == 1 and not own:
        return _score_room(scorers[0].plugin, resources, requests, capacity, free)
    total = np.zeros((requests.shape[1], free.shape[1]))
    replaced = 0.0
    for scorer in scorers:
        scores = scorer.weight * _score_room(scorer.plugin, resources, requests, capacity, free)
        if own and scorer.plugin.replaced_by_fitness:
            replaced += scorer.weight
            for jobs in own.values():
                scores[jobs] = 0
        total += scores
    for fitness, jobs in own.items():
        total[jobs] += 100 * (replaced or 1) * fitness_of(fitness, resources, requests[:, jobs], capacity, free)
    return total


def _score_room(plugin: RoomScore, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
    if GPU_SHARE in resources and not isinstance(plugin, SeesSlots):
        end = resources.index(GPU_SHARE) + 1
        return plugin.score_room(resources[:end], requests[:end], capacity[:end], free[:end])
    return plugin.score_room(resources, requests, capacity, free)


def show_batch(scorers: Iterable[Weighted[Any]], shapes: Sequence[Shape], counts: Sequence[int]) -> None:
    for scorer in scorers:
        if isinstance(scorer.plugin, SeesBatch):
            scorer.plugin.see_batch(shapes, counts)


def ruled_out(reason: str, nodes: Nodes) -> Rejection:
    return Rejection(np.ones(len(nodes), dtype=bool), f"are ruled out ({reason})")


class Pipeline:
    def __init__(
        self,
        pre_filters: Sequence[PreFilter] = (),
        filters: Sequence[Filter] = (),
        pre_scores: Sequence[PreScore] = (),
        scores: Sequence[Weighted[Score]] = (),
        room_scorers: Sequence[Weighted[RoomScore]] = (),
    ) -> None:
        self._pre_filters = pre_filters
        # Callers test room for many shapes at once, with the function that ResourcesFit uses.
        self._filters = [plugin for plugin in filters if type(plugin) is not ResourcesFit]
        self._changing_filters = [plugin for plugin in self._filters if not plugin.static]
        self._pre_scores = pre_scores
        self._scores = scores
        self._changing_scores = [entry for entry in scores if not entry.plugin.static]
        self.room_scorers = room_scorers
        self.fixed_weight = sum(entry.weight for entry in scores)
        self.weights = {entry.name: entry.weight for entry in scores}
        self.reads_nodes = bool(pre_filters or self._filters or pre_scores or scores)
        plugins = [*pre_filters, *self._filters, *pre_scores, *(entry.plugin for entry in scores)]
        self._ignores_amounts = all(plugin.ignores_amounts for plugin in plugins)
        self._catalog: Catalog | None = None
        self._static: dict[Rules, _StaticAnswers] = {}

    def see_batch(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        """Show the batch that is about to be scored to the plugins that count it."""
        show_batch([*self._scores, *self.room_scorers], shapes, counts)

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int], others: Iterable[Weighted[RoomScore]] = ()) -> None:
        """Tell each score plugin, and these others, of a batch's jobs."""
        for plugin in {entry.plugin for entries in (self._scores, self.room_scorers, others) for entry in entries}:
            with contextlib.suppress(Exception):  # As with its scores, a plugin's fault must not stop the batch.
                plugin.learn(shapes, counts)

    def alike(self, shapes: Sequence[Shape]) -> list[list[int]]:
        """Group the indexes of shapes that only room tells apart, so that plugins are asked once for each group."""
        if not self._ignores_amounts:
            return [[index] for index in range(len(shapes))]
        groups: dict[tuple[object, ...], list[int]] = {}
        for index, shape in enumerate(shapes):
            groups.setdefault((shape.rules, *dict(shape.requests)), []).append(index)
        return list(groups.values())

    def allowed(self, shape: Shape, nodes: Nodes) -> Mask | None:
        """Return the nodes that pass every filter but that of room, or None if all do. Do not write to it."""
        try:
            if all(plugin.pre_filter(shape) is None for plugin in self._pre_filters):
                allowed = _narrow(self._static_answers(shape, nodes).allowed, self._changing_filters, shape, nodes)
                if nodes.kept is not None:
                    for clash in clashes_with_holders(shape.rules, nodes):
                        allowed = ~clash.nodes if allowed is None else allowed & ~clash.nodes
                return allowed
        except Exception:
            pass  # A job that breaks a plugin must not stop its batch. It waits, and `rejections` tells why.
        return np.zeros(len(nodes), dtype=bool)

    def allows(self, shape: Shape, nodes: Nodes, row: int) -> bool:
        """Say what `allowed` would of one node. The built-in filters do not look at the others for that."""
        try:
            if any(plugin.pre_filter(shape) is not None for plugin in self._pre_filters):
                return False
            if (allowed := self._static_answers(shape, nodes).allowed) is not None and not allowed[row]:
                return False
            for plugin in self._changing_filters:
                if plugin.applies(shape, nodes) and _rejects(plugin, shape, nodes, row):
                    return False
            return nodes.kept is None or not any(each.nodes[row] for each in clashes_with_holders(shape.rules, nodes))
        except Exception:
            return False

    def looks_at_load(self, shape: Shape, nodes: Nodes) -> bool:
        """Say whether placing another job can change what `allowed` returns."""
        try:
            return any(plugin.applies(shape, nodes) for plugin in self._changing_filters)
        except Exception:
            return True

    def rejections(self, shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
        """Yield every reason that keeps the job off some nodes, room and holds included."""
        plugin: PreFilter | Filter | None = None
        try:
            for plugin in self._pre_filters:
                if (reason := plugin.pre_filter(shape)) is not None:
                    yield ruled_out(reason, nodes)
            for plugin in self._filters:
                if plugin.applies(shape, nodes):
                    yield from plugin.filter(shape, nodes)
            plugin = _ROOM
            yield from _ROOM.filter(shape, without_holds(nodes))
            yield from hold_rejections(shape, nodes)
        except Exception as error:
            reason = f"the plugin {type(plugin).__name__} fails on this job: {error!r:.200}"
            yield ruled_out(reason, nodes)._replace(remedy="Change the job, or ask an operator to mend that plugin.")

    def fixed_scores(self, shape: Shape, nodes: Nodes, members: Mask) -> Floats | float:
        """Return the weighted sum of the scores that do not depend on room: one for each member, or one for all."""
        try:
            return self._fixed_scores(shape, nodes, members)
        except Exception:
            return 0.0

    def fixed_parts(self, shape: Shape, nodes: Nodes, members: Mask) -> dict[str, Floats]:
        """Return each plugin's part of `fixed_scores`: one for each of the nodes, or one for all."""
        parts = {}
        with contextlib.suppress(Exception):
            for plugin in self._pre_scores:
                plugin.pre_score(shape, nodes, np.flatnonzero(members))
            for entry in self._scores:
                if isinstance(raw := _score(entry.plugin, shape, nodes), np.ndarray):
                    parts[entry.name] = np.zeros(len(nodes))
                    parts[entry.name][members] = _finish(entry, raw[members])
                else:
                    parts[entry.name] = np.array([_finish_one(entry, raw)], dtype=np.float64)
        return parts

    def _fixed_scores(self, shape: Shape, nodes: Nodes, members: Mask) -> Floats | float:
        answers = self._static_answers(shape, nodes)
        total: Floats | float = answers.common_score
        if not (answers.node_scores or self._changing_scores or self._pre_scores):
            return total
        for plugin in self._pre_scores:
            plugin.pre_score(shape, nodes, np.flatnonzero(members))
        fresh = [(entry, _score(entry.plugin, shape, nodes)) for entry in self._changing_scores]
        for entry, raw in (*answers.node_scores, *fresh):
            if not isinstance(raw, np.ndarray):
                total = total + _finish_one(entry, raw)
            elif members.any():
                total = total + _finish(entry, raw[members])
        return total

    def _static_answers(self, shape: Shape, nodes: Nodes) -> _StaticAnswers:
        if nodes.catalog is not self._catalog:
            self._catalog = nodes.catalog
            self._static.clear()
        answers = self._static.get(shape.rules)
        if answers is None:
            if len(self._static) * (16 * len(nodes) + 2048) > _CACHE_BYTES:
                self._static.clear()
            allowed = _narrow(None, [plugin for plugin in self._filters if plugin.static], shape, nodes)
            raw = [(entry, _score(entry.plugin, shape, nodes)) for entry in self._scores if entry.plugin.static]
            answers = self._static[shape.rules] = _StaticAnswers(
                None if allowed is None or allowed.all() else allowed,
                sum(_finish_one(entry, value) for entry, value in raw if not isinstance(value, np.ndarray)),
                [(entry, value) for entry, value in raw if isinstance(value, np.ndarray)],
            )
        return answers


def _narrow(allowed: Mask | None, filters: Sequence[Filter], shape: Shape, nodes: Nodes) -> Mask | None:
    for plugin in filters:
        if plugin.applies(shape, nodes):
            for rejection in plugin.filter(shape, nodes):
                allowed = ~rejection.nodes if allowed is None else allowed & ~rejection.nodes
    return allowed


def _rejects(plugin: Filter, shape: Shape, nodes: Nodes, row: int) -> bool:
    if isinstance(plugin, CountingFilter) and type(plugin).filter is CountingFilter.filter:
        return not plugin.passes(shape, nodes, row)
    return any(rejection.nodes[row] for rejection in plugin.filter(shape, nodes))


def _score(plugin: Score, shape: Shape, nodes: Nodes) -> Floats | float:
    try:
        return plugin.score(shape, nodes)
    except Exception:
        return 0.0  # A preference is not worth keeping the job, or its batch, from running.


def _finish(entry: Weighted[Score], raw: Floats) -> Floats:
    # fmax also turns NaN into 0, which would otherwise win every comparison.
    return entry.weight * np.minimum(np.fmax(entry.plugin.normalize_scores(raw), 0.0), 100.0)


def _finish_one(entry: Weighted[Score], raw: float) -> float:
    if 0 <= raw <= 100 and type(entry.plugin).normalize_scores is Score.normalize_scores:
        return entry.weight * raw
    return float(_finish(entry, np.array([raw], dtype=np.float64))[0])
