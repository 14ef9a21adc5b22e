"""Decision for a batch that has gangs among its jobs. Each gets all its nodes in its turn, or none."""

from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from berth_core.framework.gpu_shares import has_share
from berth_core.framework.node_table import Floats, Ints, Mask
from berth_core.framework.topology_domains import NO_DOMAIN
from berth_core.model import Shape
from berth_core.placement.cluster_load import total_requests
from berth_core.placement.cluster_order import ClusterOrder, ClusterRanking
from berth_core.placement.decision import NONE, Choices, ScoreMatrix, Source, conclude
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.gang_packing import domains_of
from berth_core.placement.inter_pod_rules import BatchRule
from berth_core.placement.pipeline import Pipeline

_QUICK_TRIES = 8  # So many domains cost less to try than one search of them all.


class GangNeed(NamedTuple):
    """Gangs with equal needs can take each other's place."""

    members: tuple[int, ...]  # Each one's index in the batch's shapes, by rank.
    topology_key: str = ""

    def total(self, shapes: Sequence[Shape]) -> Shape:
        return Shape(total_requests((shapes[shape].requests, jobs) for shape, jobs in Counter(self.members).items()))


class Gang(NamedTuple):
    start: int  # Where its members begin among the batch's jobs.
    need: GangNeed

    @property
    def places(self) -> slice:
        return slice(self.start, self.start + len(self.need.members))


def decide_with_gangs(
    pipeline: Pipeline,
    shapes: Sequence[Shape],
    jobs: Sequence[int],
    gangs: Sequence[Gang],
    sources: Sequence[Source],
    width: int,
    random: np.random.Generator,
    *,
    measure: bool = False,
    order: ClusterOrder | None = None,
    slow: Set[str] = frozenset(),
) -> Choices:
    """Like `decide`. Each column of a gang's candidates is in one domain of one cluster, and names every member."""
    matrix = ScoreMatrix(pipeline, shapes, sources, random)
    candidates = np.full((len(jobs), width), NONE, dtype=np.int64)
    scores = np.zeros(candidates.shape)
    if matrix.size:
        ranking = ClusterRanking(order, shapes, matrix.source_of[matrix.order]) if order else None
        placer = _Placer(pipeline, shapes, jobs, sources, matrix, order, slow, random)
        nodes, final_scores = placer.nodes, placer.scores
        for gang in [*gangs, None]:
            if singles := jobs[len(nodes) : gang.start if gang else None]:
                chosen, their_scores = matrix.choose(singles, ranking)
                nodes += chosen
                final_scores += their_scores
            if gang:
                placer.place(gang.need)
        candidates[:, 0], scores[:, 0] = nodes, final_scores
        for gang in gangs:
            candidates[gang.places, 0] = NONE
        matrix.add_fallbacks(np.array(jobs), candidates, scores, ranking)
        candidates[:, 0] = nodes
        placer.add_fallbacks(gangs, candidates, scores)
    return conclude(matrix, jobs, candidates, scores, measure=measure)


def fits_as_sampled(
    pipeline: Pipeline, shapes: Sequence[Shape], need: GangNeed, sources: Sequence[Source], random: np.random.Generator
) -> bool:
    """Say whether the samples would hold a gang if none of Decision's choices came to anything."""
    alone = _Alone(shapes, need)
    own = [each for source in sources if (each := alone.source(source))]
    return any(decide_together(pipeline, alone.pending, [source], 1, random).nodes for source in own)


class _Alone:
    """A gang as the search takes it: with samples that have its shapes and no others."""

    def __init__(self, shapes: Sequence[Shape], need: GangNeed) -> None:
        self._shapes = list(dict.fromkeys(need.members))
        members = list(map(self._shapes.index, need.members))
        self.pending = PendingJobs([shapes[index] for index in self._shapes], members, need.topology_key)

    def source(self, source: Source, placed: Sequence[tuple[int, int]] = ()) -> Source | None:
        """`placed` has the shape and the sampled node of the jobs that its rules between pods do not count yet."""
        sample, indexes = source.sample, list(source.shape_indexes)
        if not set(self._shapes) <= set(indexes) or (self.pending.topology_key and sample.details is None):
            return None
        rows = list(map(indexes.index, self._shapes))
        own, rules = {row: place for place, row in enumerate(rows)}, []
        for rule, binds, counted in sample.rules:
            if not own.keys().isdisjoint(binds):
                counting = {indexes[row] for row in counted}
                codes = rule.codes[[node for shape, node in placed if shape in counting]]
                counts = rule.counts + np.bincount(codes[codes != NO_DOMAIN], minlength=len(rule.counts))
                binds, counted = ([own[row] for row in some if row in own] for some in (binds, counted))
                rules.append(BatchRule(replace(rule, counts=counts), binds, counted))
        fixed = [sample.fixed_scores[row] for row in rows]
        return Source(replace(sample, members=sample.members[rows], fixed_scores=fixed, rules=rules), range(len(rows)))


@dataclass(slots=True)
class _Progress:
    """What a batch has shown so far of the gangs of one need."""

    total: Shape
    ranks: list[int]  # The hardest to place first.
    has_rules: bool
    ranking: ClusterRanking | None  # Of clusters, by the whole gang's requests.
    untried: Mask  # The nodes of the domains in which taking the best nodes has not failed.
    failed: bool = False
    full_sources: set[int] = field(default_factory=set)


class _Placer:
    """Members take the best nodes in the best node's domain. Only if that fails is there a search."""

    def __init__(
        self,
        pipeline: Pipeline,
        shapes: Sequence[Shape],
        jobs: Sequence[int],
        sources: Sequence[Source],
        matrix: ScoreMatrix,
        order: ClusterOrder | None,
        slow: Set[str],
        random: np.random.Generator,
    ) -> None:
        self._pipeline, self._shapes, self._jobs, self._sources = pipeline, shapes, jobs, sources
        self._matrix, self._order, self._random = matrix, order, random
        self._slow = [source.sample.cluster in slow for source in sources]
        self._source_of = matrix.source_of[matrix.order]
        self._starts = np.searchsorted(matrix.source_of, np.arange(len(sources))).tolist()
        self._columns = np.argsort(matrix.order)  # Of each sampled node.
        self._domains: dict[str, Ints] = {"": self._source_of}
        self._progress: dict[GangNeed, _Progress] = {}
        self.nodes: list[int] = []  # The first choices so far, of single jobs too.
        self.scores: list[float] = []

    def place(self, need: GangNeed) -> None:
        progress = self._progress.get(need) or self._begin(need)
        found = None
        if not progress.failed:
            found = self._take_best(need, progress) or self._search(need, progress)
            progress.failed = found is None
        nodes, scores = found or ([NONE] * len(need.members), [-np.inf] * len(need.members))
        if found and self._order and (load := self._order.loads[self._source_of[nodes[0]]]):
            for shape in need.members:
                load.charge(self._shapes[shape].requests)
        self.nodes += nodes
        self.scores += scores

    def _begin(self, need: GangNeed) -> _Progress:
        members, total, ranking = need.members, need.total(self._shapes), None
        if self._order:
            ranked = any(self._order.ranked[shape] for shape in members)
            ranking = ClusterRanking(self._order._replace(ranked=[ranked]), [total], self._source_of)
        ease = {
            shape: (np.count_nonzero(self._matrix.rows[shape] > -np.inf), [-n for _, n in self._shapes[shape].requests])
            for shape in set(members)
        }
        sharing = [shape for shape in ease if has_share(self._shapes[shape])]
        if sharing:  # They keep the order of their ranks, in which the agent gives them their GPUs.
            ease |= dict.fromkeys(sharing, min(ease[shape] for shape in sharing))
        ranks = sorted(range(len(members)), key=lambda rank: ease[members[rank]])
        untried = (self._domains_of(need.topology_key) != NO_DOMAIN) & ~np.array(self._slow)[self._source_of]
        has_rules = any(map(self._matrix.has_rules, ease))
        if has_rules and len(sharing) > 1:  # A rule may change that order, which only the search checks.
            untried[:] = False
        progress = self._progress[need] = _Progress(total, ranks, has_rules, ranking, untried)
        return progress

    def _domains_of(self, topology_key: str) -> Ints:
        """Number each node's domain, so that no two clusters share one."""
        if topology_key not in self._domains:
            codes = np.full(self._matrix.size, NO_DOMAIN, dtype=np.int64)
            for (sample, _, _), start in zip(self._sources, self._starts, strict=True):
                if sample.names and sample.details is not None:
                    own = domains_of(sample.nodes(), topology_key)
                    codes[start : start + len(own)] = np.where(own == NO_DOMAIN, NO_DOMAIN, own + start)
            self._domains[topology_key] = codes[self._matrix.order]
        return self._domains[topology_key]

    def _merit(self, need: GangNeed, progress: _Progress) -> Floats:
        row = self._matrix.rows[need.members[progress.ranks[0]]]
        return progress.ranking.restrict(0, row) if progress.ranking else row

    def _take_best(self, need: GangNeed, progress: _Progress) -> tuple[list[int], list[float]] | None:
        domains, members = self._domains[need.topology_key], [need.members[rank] for rank in progress.ranks]
        is_ranked = self._order and any(self._order.ranked[shape] for shape in members)
        for _ in range(_QUICK_TRIES):
            merit = self._merit(need, progress)
            # A cluster that ranks first is passed over only once the search has failed there.
            best = int((merit if is_ranked else np.where(progress.untried, merit, -np.inf)).argmax())
            if merit[best] == -np.inf or not progress.untried[best]:
                return None
            among = domains == domains[best]
            nodes, scores = self._matrix.choose(members, None, among)
            if NONE not in nodes:
                by_rank = sorted(zip(progress.ranks, nodes, scores, strict=True))
                return [node for _, node, _ in by_rank], [score for _, _, score in by_rank]
            for shape, node in zip(members, nodes, strict=True):
                if node != NONE:
                    self._matrix.move(shape, node, -1)
            progress.untried &= ~among
        return None

    def _sources_to_search(self, need: GangNeed, progress: _Progress) -> Iterator[int]:
        best = np.maximum.reduceat(np.append(self._merit(need, progress)[self._columns], -np.inf), self._starts)
        for index in sorted(range(len(self._sources)), key=lambda index: (self._slow[index], -best[index])):
            if self._sources[index].sample.names and best[index] > -np.inf and index not in progress.full_sources:
                yield index

    def _search(self, need: GangNeed, progress: _Progress) -> tuple[list[int], list[float]] | None:
        alone = _Alone(self._shapes, need)
        for index in self._sources_to_search(need, progress):
            start = self._starts[index]
            if source := alone.source(self._sources[index], self._placed_in(index) if progress.has_rules else ()):
                source = source._replace(sample=self._matrix.as_left(index, source.sample))
                found = decide_together(self._pipeline, alone.pending, [source], 1, self._random)
                if found.nodes:
                    rows = [start + source.sample.names.index(name) for name in found.nodes]
                    nodes: list[int] = self._columns[rows][found.candidates[:, 0]].tolist()
                    for shape, node in zip(need.members, nodes, strict=True):
                        self._matrix.move(shape, node, 1)
                    return nodes, found.scores[:, 0].tolist()
            progress.full_sources.add(index)
        return None

    def _placed_in(self, source: int) -> list[tuple[int, int]]:
        nodes = np.array(self.nodes, dtype=np.int64)
        here = np.flatnonzero((nodes != NONE) & (self._source_of[nodes] == source))
        rows = self._matrix.order[nodes[here]] - self._starts[source]
        return [(self._jobs[place], row) for place, row in zip(here.tolist(), rows.tolist(), strict=True)]

    def add_fallbacks(self, gangs: Sequence[Gang], candidates: Ints, scores: Floats) -> None:
        """Members share out the room that the batch leaves in their gang's domain. The agent judges the whole."""
        spare = candidates.shape[1] - 1
        placed = [gang for gang in gangs if spare and self.nodes[gang.start] != NONE]
        alike: dict[tuple[int, str, int], list[int]] = {}
        for start, (members, key) in placed:
            domain = self._domains[key].item(self.nodes[start])
            for place, shape in enumerate(members, start):
                alike.setdefault((shape, key, domain), []).append(place)
        for (shape, key, domain), places in alike.items():
            row = self._matrix.rows[shape]
            roomy = np.flatnonzero((self._domains[key] == domain) & (row > -np.inf))
            if len(roomy):
                best = roomy[np.argsort(-row[roomy], kind="stable")]
                picks = best[(np.arange(len(places))[:, None] + len(places) * np.arange(spare)) % len(best)]
                candidates[places, 1:], scores[places, 1:] = picks, row[picks]
        lacking = (candidates[:, -1] == NONE).tolist()
        for gang in placed:
            if any(lacking[gang.places]):
                candidates[gang.places, 1:] = NONE
