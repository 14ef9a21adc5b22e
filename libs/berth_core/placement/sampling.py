"""The agent's sampling pipeline, for all the shapes of a batch at once."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from berth_core.framework.fit import fit_table, fit_with_lending, request_matrix
from berth_core.framework.gpu_shares import settle, widened
from berth_core.framework.interface import RoomScore, SamplingStrategy
from berth_core.framework.lending import Lending, room_now, room_rows
from berth_core.framework.node_table import Catalog, Floats, Ints, Mask, Nodes
from berth_core.framework.topology_domains import Kind
from berth_core.model import Shape
from berth_core.placement.inter_pod_rules import BatchRule, batch_rules, on_nodes
from berth_core.placement.pipeline import Pipeline, Weighted, own_fitness, room_scores
from berth_core.plugins.host_constraints import is_balanced, unbalanced
from berth_core.plugins.sampling_strategies import nodes_to_sample
from berth_core.syntax.steps import Steps, finish

# Far below any difference between scores that means something.
TIE_BREAK = 1e-7
_DRAW_SENT_WHOLE = 1024  # Up to so many nodes cost less to send than to rank.
_SCORES_AT_ONCE = 2**17  # So many stay in the processor's cache.


class Demand(NamedTuple):
    shape: Shape
    jobs: int
    wide: bool = False
    admitted: bool = True  # False if the cluster turns the shape away, whatever the node.


class SamplingOptions(NamedTuple):
    strategy: SamplingStrategy
    basis_points: int = 0  # With 0, every node is scanned and the best are returned.
    spare_nodes: int = 0
    details: bool = False  # The scheduler's own plugins will look at the nodes.
    every_node: bool = False  # Return all that are eligible, for a gang or a holder.
    held_rows: Sequence[int] = ()  # The node that is kept for each job. These are in the table, eligible or not.


@dataclass(slots=True)
class Sample:
    """One cluster's answer for some shapes, over one table of nodes."""

    cluster: str
    names: Sequence[str]
    resources: tuple[str, ...]
    capacity: Ints
    free: Ints
    members: Mask  # Shape (shapes, nodes).
    fixed_scores: list[Floats]  # For each shape: one for each node, or one for all.
    fixed_weight: float
    room_scorers: Sequence[Weighted[RoomScore]]
    rules: Sequence[BatchRule] = ()
    details: tuple[Catalog, Floats] | None = None  # With the nodes' idle seconds.
    held_nodes: Sequence[str] = ()
    lending: Lending | None = None

    def nodes(self) -> Nodes:
        """Return the table as plugins see it. The sample must have been taken with details."""
        assert self.details is not None
        return Nodes(self.cluster, self.details[0], self.resources, self.capacity, self.free, self.details[1])

    def room(self, times: Sequence[float]) -> Ints:
        """Return the room to compare with `request_matrix` for the same times. It may be `free` itself."""
        room = room_rows(self.free, self.lending, times)
        return settle(self.resources, room) if self.lending else room

    def widened(self, resources: tuple[str, ...]) -> "Sample":
        """Return it with the rows of `resources`, which has all of its own."""
        if resources == self.resources:
            return self
        capacity, free = (widened(self.resources, each, resources) for each in (self.capacity, self.free))
        if lending := self.lending:
            lent, spare = (widened(self.resources, self.free + each, resources) - free for each in lending[1:])
            lending = lending._replace(lent=lent, spare=spare)
        return dataclasses.replace(self, resources=resources, capacity=capacity, free=free, lending=lending)


class GangEligibility(NamedTuple):
    eligible: Mask  # Shape (shapes, nodes).
    requests: Ints
    rules: list[BatchRule]


def eligible_nodes(pipeline: Pipeline, shapes: Sequence[Shape], nodes: Nodes) -> tuple[Mask, Ints]:
    """Return which nodes can take each shape, with shape (shapes, nodes), and the shapes' requests."""
    return finish(_eligible_nodes(pipeline, shapes, nodes))


def _eligible_nodes(pipeline: Pipeline, shapes: Sequence[Shape], nodes: Nodes) -> Steps[tuple[Mask, Ints]]:
    requests, unlisted = request_matrix(shapes, nodes.resources)
    eligible = fit_table(requests, nodes.free)
    if lending := nodes.lending:
        held = lending.columns()
        eligible[:, held] = fit_with_lending(shapes, nodes.resources, nodes.free[:, held], lending.on(held))
    eligible[unlisted] = False
    for group in pipeline.alike(shapes):
        if (allowed := pipeline.allowed(shapes[group[0]], nodes)) is not None:
            eligible[group[0] if len(group) == 1 else group] &= allowed
        yield
    return eligible, requests


def eligible_together(
    pipeline: Pipeline, shapes: Sequence[Shape], nodes: Nodes, weights: Mapping[str, float]
) -> GangEligibility:
    """Like `eligible_nodes`, with the nodes that open up as other members are placed, and the rules that say when."""
    return finish(_eligible_together(pipeline, shapes, nodes, weights))


def _eligible_together(
    pipeline: Pipeline, shapes: Sequence[Shape], nodes: Nodes, weights: Mapping[str, float]
) -> Steps[GangEligibility]:
    rules = yield from batch_rules(shapes, nodes, weights)
    loosened = list(shapes)
    for rule, binds, _ in rules:
        for index in binds:
            shape = loosened[index]
            if field := {Kind.SPREAD: "spread", Kind.TOGETHER: "pod_affinity"}.get(rule.kind):
                loosened[index] = replace(shape, rules=replace(shape.rules, **{field: ()}))
            elif rule.kind is Kind.BALANCED:
                loosened[index] = replace(shape, rules=unbalanced(shape.rules))
    eligible, requests = yield from _eligible_nodes(pipeline, loosened, nodes)
    return GangEligibility(eligible, requests, rules)


def take_sample(
    pipeline: Pipeline, demands: Sequence[Demand], nodes: Nodes, options: SamplingOptions, random: np.random.Generator
) -> Sample:
    return finish(sample_in_steps(pipeline, demands, nodes, options, random))


def sample_in_steps(
    pipeline: Pipeline, demands: Sequence[Demand], nodes: Nodes, options: SamplingOptions, random: np.random.Generator
) -> Steps[Sample]:
    """Pause after each shape. The room stays that of the view, but later shapes see the residents that come and go."""
    shapes = [demand.shape for demand in demands]
    pipeline.see_batch(shapes, [0 if demand.wide else demand.jobs for demand in demands])  # A wide one was seen before.
    turned_away = [index for index, demand in enumerate(demands) if not demand.admitted]
    if options.every_node:
        members, _, rules = yield from _eligible_together(pipeline, shapes, nodes, pipeline.weights)
        members[turned_away] = False
        return (yield from _tabulate(pipeline, demands, nodes, options, members, rules))
    # First, since Decision adds to these counts whatever was reserved after the view was taken.
    rules = yield from batch_rules(shapes, nodes, pipeline.weights)
    members, requests = yield from _eligible_nodes(pipeline, shapes, nodes)
    members[turned_away] = False
    bound = {index for rule in rules for index in rule.binds}
    for index in bound:
        own = shapes[index].rules
        if (own.spread or is_balanced(own.host_constraints)) and members[index].any():
            members[index] = _eligible_once_level(pipeline, shapes[index], nodes)
            yield
    counts = np.count_nonzero(members, axis=1).tolist()
    limits = {}
    for index, demand in enumerate(demands):
        count, useful, filtered_later = (
            counts[index],
            demand.jobs + options.spare_nodes,
            demand.wide and options.details,
        )
        if options.basis_points and not demand.wide:
            for_one = nodes_to_sample(options.basis_points, len(nodes))
            _keep(members[index], options.strategy.pick(members[index], demand.jobs * for_one, random))
            # A draw grows with both the cluster and the batch, yet Decision can use only the best of it.
            count, useful = min(count, demand.jobs * for_one), max(useful, for_one, _DRAW_SENT_WHOLE)
            filtered_later = options.details
        # The best nodes of a shape that is bound by a rule may all be in one domain.
        if count > useful and index not in bound and not filtered_later:
            limits[index] = useful
    if limits:
        yield from _keep_best(pipeline, shapes, requests, nodes, members, limits, random)
    return (yield from _tabulate(pipeline, demands, nodes, options, members, rules))


def _keep_best(
    pipeline: Pipeline,
    shapes: Sequence[Shape],
    requests: Ints,
    nodes: Nodes,
    members: Mask,
    limits: Mapping[int, int],
    random: np.random.Generator,
) -> Steps[None]:
    """Cut the members of some shapes, named by index, down to so many."""
    # The shapes break ties alike, so that their best nodes overlap and the table stays small.
    noise = random.random(len(nodes)) * TIE_BREAK
    free = room_now(nodes.free, nodes.lending)
    plentiful, step = list(limits), max(_SCORES_AT_ONCE // len(nodes), 1)
    for some in (plentiful[start : start + step] for start in range(0, len(plentiful), step)):
        fitness = own_fitness([shapes[index] for index in some])
        room = requests[:, some], nodes.capacity, free
        for index, scores in zip(
            some, room_scores(pipeline.room_scorers, nodes.resources, *room, fitness) + noise, strict=True
        ):
            row, wanted = members[index], limits[index]
            eligible = np.flatnonzero(row)
            final = scores[eligible] + pipeline.fixed_scores(shapes[index], nodes, row)
            _keep(row, eligible[np.argpartition(final, -wanted)[-wanted:]])
            yield


def _keep(row: Mask, picked: Ints) -> None:
    kept = row[picked]
    row[:] = False
    row[picked] = kept


def _tabulate(
    pipeline: Pipeline,
    demands: Sequence[Demand],
    nodes: Nodes,
    options: SamplingOptions,
    members: Mask,
    rules: Sequence[BatchRule],
) -> Steps[Sample]:
    table = np.flatnonzero(members.any(axis=0))
    if options.held_rows:
        table = np.union1d(table, options.held_rows)
    details, lending = None, nodes.lending.on(table) if nodes.lending else None
    if options.details:
        sampled = [nodes.catalog.nodes[row] for row in table.tolist()]
        details = Catalog(sampled, nodes.catalog.default_pool), nodes.idle_seconds[table]
    fixed_scores = yield from _fixed_scores(pipeline, [demand.shape for demand in demands], nodes, members, table)
    return Sample(
        cluster=nodes.cluster,
        names=nodes.catalog.names[table].tolist(),
        resources=nodes.resources,
        capacity=nodes.capacity.take(table, axis=1),
        free=nodes.free.take(table, axis=1),
        members=members.take(table, axis=1),
        fixed_scores=fixed_scores,
        fixed_weight=pipeline.fixed_weight,
        room_scorers=pipeline.room_scorers,
        rules=on_nodes(rules, table),
        details=details,
        held_nodes=[nodes.catalog.nodes[row].name for row in options.held_rows],
        lending=lending if lending and len(lending.columns()) else None,
    )


def _fixed_scores(
    pipeline: Pipeline, shapes: Sequence[Shape], nodes: Nodes, members: Mask, table: Ints
) -> Steps[list[Floats]]:
    def in_table(fixed: Floats | float, row: Mask) -> Floats:
        if not isinstance(fixed, np.ndarray):
            return np.array([fixed], dtype=np.float64)
        scores = np.zeros(len(table))
        scores[row[table]] = fixed
        return scores

    found: dict[int, Floats] = {}
    for group in pipeline.alike(shapes):
        shape, anywhere = shapes[group[0]], np.logical_or.reduce(members[group])
        fixed = pipeline.fixed_scores(shape, nodes, anywhere)
        if len(group) > 1 and isinstance(fixed, np.ndarray):  # Scores are normalised among each shape's own members.
            found |= {i: in_table(pipeline.fixed_scores(shape, nodes, members[i]), members[i]) for i in group}
        else:
            found |= dict.fromkeys(group, in_table(fixed, anywhere))
        yield
    return [found[index] for index in range(len(shapes))]


def every_node(nodes: Nodes) -> Sample:
    """Return all the nodes with their details, and no shapes."""
    names, nobody = [node.name for node in nodes.catalog.nodes], np.zeros((0, len(nodes)), dtype=bool)
    details = nodes.catalog, nodes.idle_seconds
    return Sample(nodes.cluster, names, nodes.resources, nodes.capacity, nodes.free, nobody, [], 0, (), details=details)


def _eligible_once_level(pipeline: Pipeline, shape: Shape, nodes: Nodes) -> Mask:
    """Include the domains that are too full now, since they open up as the batch fills the others."""
    unspread = replace(shape, rules=replace(unbalanced(shape.rules), spread=()))
    eligible: Mask = eligible_nodes(pipeline, [unspread], nodes)[0][0]
    return eligible
