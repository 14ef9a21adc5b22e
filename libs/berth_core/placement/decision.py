"""The decision pipeline: the best nodes for each job of a batch, in rank order."""

import itertools
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from berth_core.framework.fit import count_slots, fit_table, request_matrix
from berth_core.framework.gpu_shares import (
    MOST_SLOTS,
    has_share,
    real_resources,
    share_rows,
    take_each,
    take_listed,
    with_slots,
)
from berth_core.framework.interface import RoomScore
from berth_core.framework.lending import start_times
from berth_core.framework.node_table import Floats, Ints, Mask
from berth_core.model import Shape
from berth_core.placement.cluster_order import ClusterOrder, ClusterRanking
from berth_core.placement.inter_pod_counts import InterPodCounts
from berth_core.placement.pipeline import Pipeline, Weighted, own_fitness, room_scores
from berth_core.placement.sampling import Sample

NONE = -1
_STREAK, _FURTHEST_AHEAD = 3, 64


class Assumed(NamedTuple):
    """Earlier choices in one cluster that a sample does not count yet."""

    nodes: Sequence[str]
    shapes: Sequence[Shape]
    shape_indexes: Ints  # For each of the nodes.


class Charged(NamedTuple):
    """Those of some earlier choices whose nodes are in a sample."""

    assumed: Assumed
    shape_indexes: Ints  # In `assumed.shapes`.
    nodes: Ints  # In the sample.


class Source(NamedTuple):
    sample: Sample
    shape_indexes: Sequence[int]  # Which of the batch's shapes the sample's rows are.
    assumed: Sequence[Assumed] = ()


@dataclass(frozen=True, slots=True)
class Choices:
    candidates: Ints  # Shape (jobs, width): indexes in `nodes`, best first, then NONE.
    scores: Floats  # The candidates' final scores.
    nodes: list[str]
    sources: Ints  # For each of the nodes, the index of its source.
    sampled: Mask  # For each shape: did any cluster offer a node?
    passed: Mask  # For each shape: did one of those pass the global filters?
    headroom: int | None = None  # If it was measured: about how many more such jobs the samples would hold.


def use_as_last_resort(sources: Sequence[Source], clusters: Set[str], exempt: Sequence[bool]) -> None:
    """Take these clusters' nodes out of the sample of each shape that has nodes elsewhere, and is not exempt."""
    elsewhere = np.zeros(len(exempt), dtype=bool)
    for sample, indexes, _ in sources:
        if sample.cluster not in clusters:
            elsewhere[list(indexes)] |= sample.members.any(axis=1)
    elsewhere &= ~np.array(exempt, dtype=bool)
    for sample, indexes, _ in sources:
        if sample.cluster in clusters:
            sample.members = sample.members & ~elsewhere[list(indexes)][:, None]


def decide(
    pipeline: Pipeline,
    shapes: Sequence[Shape],
    jobs: Sequence[int],
    sources: Sequence[Source],
    width: int,
    random: np.random.Generator,
    *,
    measure: bool = False,
    order: ClusterOrder | None = None,
) -> Choices:
    """Give up to `width` candidates to each job, named by the index of its shape."""
    matrix = ScoreMatrix(pipeline, shapes, sources, random, len(jobs))
    candidates = np.full((len(jobs), width), NONE, dtype=np.int64)
    scores = np.zeros((len(jobs), width))
    if matrix.size:
        cluster_ranking = ClusterRanking(order, shapes, matrix.source_of[matrix.order]) if order else None
        candidates[:, 0], scores[:, 0] = matrix.choose(jobs, cluster_ranking)
        matrix.add_fallbacks(np.array(jobs), candidates, scores, cluster_ranking)
    return conclude(matrix, jobs, candidates, scores, measure=measure)


def conclude(matrix: "ScoreMatrix", jobs: Sequence[int], candidates: Ints, scores: Floats, *, measure: bool) -> Choices:
    """Name the nodes of candidates that are given as columns of the matrix."""
    chosen = candidates != NONE
    headroom = matrix.headroom(np.array(jobs)[chosen[:, 0]], candidates[chosen[:, 0], 0]) if measure else None
    used, candidates[chosen] = np.unique(candidates[chosen], return_inverse=True)
    origins = matrix.order[used]
    names = [matrix.names[origin] for origin in origins.tolist()]
    return Choices(candidates, scores, names, matrix.source_of[origins], matrix.sampled, matrix.passed, headroom)


def charge_assumed(free: Ints, resources: Sequence[str], source: Source, times: Sequence[float]) -> list[Charged]:
    """Take earlier choices off a sample's room."""
    if not source.assumed:
        return []
    wanted = {name for assumed in source.assumed for name in assumed.nodes}  # Far fewer than a large sample has.
    places = {name: place for place, name in enumerate(source.sample.names) if name in wanted}
    charged = []
    for assumed in source.assumed:
        found = np.array([places.get(name, NONE) for name in assumed.nodes], dtype=np.int64)
        here = found != NONE
        shapes, nodes = assumed.shape_indexes[here], found[here]
        used, columns = np.unique(shapes, return_inverse=True)
        requests, _ = request_matrix([assumed.shapes[index] for index in used.tolist()], resources, times)
        take_each(resources, free, nodes, requests[:, columns])
        charged.append(Charged(assumed, shapes, nodes))
    return charged


def common_resources(shapes: Sequence[Shape], sources: Sequence[Source], jobs: int) -> tuple[str, ...]:
    """Return those of all the samples, with rows for the slots that so many jobs and the earlier choices may open."""
    real = tuple(dict.fromkeys(name for source in sources for name in real_resources(source.sample.resources)))
    slots = 0
    for sample, _, assumed in sources:
        if rows := share_rows(sample.resources):
            coming = jobs * any(map(has_share, shapes)) + sum(len(each.nodes) for each in assumed)
            most = int(sample.capacity[rows.gpu].max(initial=0))
            slots = max(slots, rows.slots, min(rows.slots + coming, most, MOST_SLOTS))
    return with_slots(real, slots) if slots else real


def apply_plugins(pipeline: Pipeline, shapes: Sequence[Shape], source: Source) -> tuple[Mask, Floats]:
    """Return the sample's members that pass Decision's filters, and the sums of its and the agent's fixed scores."""
    sample = source.sample
    members = sample.members
    sums = np.empty(members.shape)
    if set(map(len, sample.fixed_scores)) == {1}:
        sums[:] = np.concatenate(sample.fixed_scores)[:, None]
    else:
        for row, agent_scores in zip(sums, sample.fixed_scores, strict=True):
            row[:] = agent_scores
    if pipeline.reads_nodes:
        nodes, members = sample.nodes(), members.copy()
        for index, row, member in zip(source.shape_indexes, sums, members, strict=True):
            if (allowed := pipeline.allowed(shapes[index], nodes)) is not None:
                member &= allowed
            row[member] += pipeline.fixed_scores(shapes[index], nodes, member)
    return members, sums


class ScoreMatrix:
    """The final score of every shape on every sampled node, kept current as jobs are given nodes."""

    def __init__(
        self,
        pipeline: Pipeline,
        shapes: Sequence[Shape],
        sources: Sequence[Source],
        random: np.random.Generator,
        jobs: int = MOST_SLOTS,
    ) -> None:
        self._resources = common_resources(shapes, sources, jobs)
        self._shares = share_rows(self._resources)
        self._times = start_times(*(source.sample.lending for source in sources))
        self._requests, _ = request_matrix(shapes, self._resources, self._times)
        self._scored_requests = self._requests[: len(self._resources)]
        self._fitness = own_fitness(shapes)
        self.names = list(itertools.chain.from_iterable(source.sample.names for source in sources))
        self.size = len(self.names)
        self.source_of = np.repeat(np.arange(len(sources)), [len(source.sample.names) for source in sources])
        self.sampled = np.zeros(len(shapes), dtype=bool)
        self.passed = self.sampled.copy()
        # argmax takes the first of equals, so a random order breaks ties at random.
        self.order = random.permutation(self.size)
        self._inter_pod = InterPodCounts(self.order)

        # A node's state is its scorers, its capacity and its room. Nodes in one state score alike.
        self._scorers: list[tuple[list[Weighted[RoomScore]], float]] = []
        states = np.zeros((1 + len(self._resources) + len(self._requests), self.size), dtype=np.int64)
        fixed = np.full((len(shapes), self.size), -np.inf)
        scores = np.empty_like(fixed)
        start = 0
        for source in sources:
            part = slice(start, start + len(source.sample.names))
            if source.sample.names:
                self._lay_out(pipeline, shapes, source, states[:, part], fixed[:, part], start)
                np.add(fixed[:, part], self._score_room(states[:, part]), out=scores[:, part])
            start = part.stop

        self._scores = scores.take(self.order, axis=1)
        # These two are read only for the nodes that are chosen, so they stay in the samples' order.
        self._fixed, self._states = fixed.T, states.T
        self.rows = list(self._scores)
        self._steps = np.zeros((len(shapes), len(states)), dtype=np.int64)
        self._steps[:, 1 + len(self._resources) :] = self._requests.T
        self._asked: list[list[int]] = self._requests.T.tolist() if self._shares else []
        self._given: dict[int, list[int]] = {}  # By node, its shapes in order. Only shares need that to be undone.
        self._node_states: dict[int, bytes] = {}  # Of the nodes that have been chosen.
        # Fleets have few kinds of node and of job, so most steps have been worked out before.
        self._known_steps: dict[tuple[bytes, int], tuple[bytes, Floats]] = {}
        self._known_scores: dict[bytes, Floats] = {}

    def _lay_out(
        self, pipeline: Pipeline, shapes: Sequence[Shape], source: Source, states: Ints, fixed: Floats, start: int
    ) -> None:
        sample = source.sample.widened(self._resources) if self._shares else source.sample
        room_scorers = [*sample.room_scorers, *pipeline.room_scorers]
        weight = sample.fixed_weight + pipeline.fixed_weight + sum(scorer.weight for scorer in room_scorers)
        scorers = (room_scorers, weight or 1.0)
        if scorers not in self._scorers:
            self._scorers.append(scorers)
        states[0] = self._scorers.index(scorers)
        capacity, free = self._split(states)
        rows = self._rows_of(sample)
        capacity[rows[: len(sample.resources)]] = sample.capacity
        free[rows] = sample.room(self._times)

        self._inter_pod.track(sample.rules, source.shape_indexes, start, scorers[1])
        for assumed, earlier, nodes in charge_assumed(free, self._resources, source, self._times):
            if sample.rules:
                indexes_now = {shape: index for index, shape in enumerate(shapes)}
                for shape, node in zip(earlier.tolist(), nodes.tolist(), strict=True):
                    self._inter_pod.count(indexes_now.get(assumed.shapes[shape], NONE), node + start)
        if self._shares and not self._times:
            free[self._shares.share + 1 :].sort(axis=0)

        indexes = list(source.shape_indexes)
        members, sums = apply_plugins(pipeline, shapes, source)
        self.sampled[indexes] |= sample.members.any(axis=1)
        self.passed[indexes] |= members.any(axis=1)
        sums /= scorers[1]
        np.putmask(sums, ~members, -np.inf)
        fixed[indexes] = sums

    def _rows_of(self, sample: Sample) -> list[int]:
        """Return where the rows of a sample's room are in a state's."""
        rows = [self._resources.index(name) for name in sample.resources]
        return [block * len(self._resources) + row for block in range(1 + len(self._times)) for row in rows]

    def _split(self, states: Ints) -> tuple[Ints, Ints]:
        return states[1 : 1 + len(self._resources)], states[1 + len(self._resources) :]

    def _score_room(self, states: Ints) -> Floats:
        """Return the part of the final score that depends on room, for nodes that have the same scorers."""
        scorers, weight = self._scorers[states[0, 0]]
        capacity, free = self._split(states)
        room = self._scored_requests, capacity, free[: len(capacity)]
        scores = room_scores(scorers, self._resources, *room, self._fitness)
        return np.where(fit_table(self._requests, free), scores / weight, -np.inf)

    def choose(
        self, jobs: Sequence[int], cluster_ranking: ClusterRanking | None, among: Mask | None = None
    ) -> tuple[list[int], list[float]]:
        """Give each job the best node, which is then scored again for the jobs after it."""
        scores, fixed, inter_pod, rows, steps = self._scores, self._fixed, self._inter_pod, self.rows, self._steps
        node_states, known_steps, known_scores = self._node_states, self._known_steps, self._known_scores
        choices, final_scores = [], []
        lowest, add, origin_of = -np.inf, np.add, self.order.item
        previous, streak, shares = NONE, 0, self._shares
        for place, shape in enumerate(jobs):
            row = inter_pod.restrict(shape, rows[shape]) if shape in inter_pod.restricted else rows[shape]
            if among is not None:
                row = np.where(among, row, lowest)
            if cluster_ranking is None:
                node = int(row.argmax())
                score = row.item(node)
            else:
                node, score = cluster_ranking.take(shape, row)
            final_scores.append(score)
            if score == lowest:
                choices.append(NONE)
                continue
            choices.append(node)
            streak, previous = streak + 1 if node == previous else 1, node
            origin = origin_of(node)
            state = node_states.get(node) or self._states[origin].tobytes()
            step = known_steps.get((state, shape))
            if step is None:
                before = np.frombuffer(state, dtype=np.int64)
                after = self._after(before, [shape])[0] if shares else before - steps[shape]
                key = after.tobytes()
                if key not in known_scores:
                    if streak < _STREAK:
                        known_scores[key] = self._score_room(after[:, None])[:, 0]
                    else:
                        ahead = list(jobs[place + 1 : place + min(4 * streak, _FURTHEST_AHEAD)])
                        known_scores.update(self._score_ahead(after, ahead))
                step = known_steps[state, shape] = key, known_scores[key]
            node_states[node] = step[0]
            if shares:
                self._given.setdefault(node, []).append(shape)
            add(fixed[origin], step[1], out=scores[:, node])
            if shape in inter_pod.watched:
                inter_pod.place(shape, node)
        return choices, final_scores

    def _after(self, state: Ints, shapes: Sequence[int]) -> Ints:
        """Return a node's state after each of these jobs in turn."""
        if not (shares := self._shares):
            later: Ints = state - self._steps[list(shapes)].cumsum(axis=0)
            return later
        values, states = state.tolist(), []
        head, room = values[: 1 + shares.size], values[1 + shares.size :]
        for shape in shapes:
            take_listed(shares, room, self._asked[shape])
            if not self._times:  # The slots' numbers do not matter here, and without them more nodes are alike.
                room[shares.share + 1 :] = sorted(room[shares.share + 1 :])
            states.append(head + room)
        return np.array(states, dtype=np.int64).reshape(len(shapes), len(state))

    def move(self, shape: int, node: int, jobs: int) -> None:
        """Put a job on a node that was found elsewhere, or with -1 take one off again."""
        origin = self.order.item(node)
        state = np.frombuffer(self._node_states.get(node) or self._states[origin].tobytes(), dtype=np.int64)
        if not self._shares:
            after = state - jobs * self._steps[shape]
        elif jobs > 0:
            self._given.setdefault(node, []).extend([shape] * jobs)
            after = self._after(state, [shape] * jobs)[-1]
        else:
            given = self._given[node]
            del given[-1 - given[::-1].index(shape)]
            after = self._after(self._states[origin], given)[-1] if given else self._states[origin]
        key = self._node_states[node] = after.tobytes()
        if key not in self._known_scores:
            self._known_scores[key] = self._score_room(after[:, None])[:, 0]
        np.add(self._fixed[origin], self._known_scores[key], out=self._scores[:, node])
        if shape in self._inter_pod.watched:
            self._inter_pod.place(shape, node, jobs)

    def has_rules(self, shape: int) -> bool:
        return shape in self._inter_pod.restricted

    def as_left(self, source: int, sample: Sample) -> Sample:
        """Return one source's sample with the room that is left on its nodes."""
        sample = sample.widened(self._resources) if self._shares else sample
        states = self._states.copy()
        changed = np.frombuffer(b"".join(self._node_states.values()), dtype=np.int64)
        states[self.order[list(self._node_states)]] = changed.reshape(-1, states.shape[1])
        room = self._split(states[self.source_of == source].T)[1][self._rows_of(sample)]
        if sample.lending is None:
            return replace(sample, free=room[: len(sample.resources)])
        free, lending = sample.lending.split(room, self._times)
        return replace(sample, free=free, lending=lending)

    def _score_ahead(self, state: Ints, shapes: Sequence[int]) -> Iterator[tuple[bytes, Floats]]:
        """Score a node as it is, and as it will be if it goes on winning. Many states cost little more than one."""
        later = self._after(state, shapes)
        states = np.vstack([state, later[(later >= np.minimum(state, 0)).all(axis=1)]])
        return zip(map(np.ndarray.tobytes, states), self._score_room(states.T).T, strict=True)

    def headroom(self, jobs: Ints, nodes: Ints) -> int | None:
        """Return the room left once these jobs are on these nodes, in jobs. The shapes with least room weigh most."""
        if not len(jobs):
            return None
        free = self._split(self._states.T)[1].take(self.order, axis=1)
        take_each(self._resources, free, nodes, self._requests[:, jobs])
        crowding = 0.0
        for shape, count in zip(*np.unique(jobs, return_counts=True), strict=True):
            room = free.compress(self._scores[shape] > -np.inf, axis=1)
            slots = count_slots(self._requests[:, shape, None], room, resources=self._resources)
            crowding += count / len(jobs) / max(float(slots.sum(dtype=float)), 1.0)
        return min(round(1 / crowding), 2**31)

    def _best(self, shapes: Ints, count: int) -> tuple[Ints, Floats]:
        """Return the few best nodes of many shapes at once, with their scores."""
        scores, rows = self._scores[shapes], np.arange(len(shapes))
        nodes, best = np.empty((len(shapes), count), dtype=np.int64), np.empty((len(shapes), count))
        for place in range(count):
            nodes[:, place] = found = scores.argmax(axis=1)
            best[:, place] = scores[rows, found]
            scores[rows, found] = -np.inf
        return np.where(best > -np.inf, nodes, NONE), np.where(best > -np.inf, best, 0.0)

    def add_fallbacks(
        self, jobs: Ints, candidates: Ints, final_scores: Floats, cluster_ranking: ClusterRanking | None
    ) -> None:
        """Fill in the later candidates from the room that the whole batch leaves.

        Agents reserve every first choice before any fallback, so a node that a later job takes would be no use.
        The jobs of a shape share out its best nodes, or their fallbacks would all collide.
        """
        spare = candidates.shape[1] - 1
        placed = np.flatnonzero(candidates[:, 0] != NONE)
        if not spare or not len(placed):
            return
        if len(placed) < len(jobs) and self._scores.max() == -np.inf:  # The usual end of a batch in a full fleet.
            return
        ranked = np.full((len(jobs), spare + 1), NONE, dtype=np.int64)
        ranked_scores = np.zeros(ranked.shape)
        if cluster_ranking is None and not self._inter_pod.restricted:
            alone = np.bincount(jobs[placed])[jobs[placed]] == 1
            ranked[placed[alone]], ranked_scores[placed[alone]] = self._best(jobs[placed[alone]], spare + 1)
            placed = placed[~alone]
        placed = placed[np.argsort(jobs[placed], kind="stable")]
        shapes, starts, counts = np.unique(jobs[placed], return_index=True, return_counts=True)
        ends = (starts + counts).tolist()
        columns = np.arange(spare + 1)
        for shape, start, end in zip(shapes.tolist(), starts.tolist(), ends, strict=True):
            row = self._scores[shape]
            if shape in self._inter_pod.restricted:
                row = self._inter_pod.restrict(shape, row)
            wanted = min((end - start) * (spare + 1), self.size)
            merit = row if cluster_ranking is None else cluster_ranking.restrict(shape, row)
            best = merit.argpartition(-wanted)[-wanted:]
            best = best[np.argsort(-merit[best], kind="stable")]
            best = best[merit[best] > -np.inf]
            # One more than is needed, since a job's own first choice may be among them.
            taken = min(spare + 1, len(best))
            if taken:
                picks = (np.arange(end - start)[:, None] * taken + columns[:taken]) % len(best)
                picks.sort(axis=1)
                ranked[placed[start:end], :taken] = best[picks]
                ranked_scores[placed[start:end], :taken] = row[best[picks]]
        ranked[ranked == candidates[:, :1]] = NONE
        order = np.argsort(ranked == NONE, axis=1, kind="stable")[:, :spare]
        candidates[:, 1:] = np.take_along_axis(ranked, order, axis=1)
        final_scores[:, 1:] = np.take_along_axis(ranked_scores, order, axis=1)
