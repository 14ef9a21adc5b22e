import gc
import random
from collections import Counter
from itertools import product

import pytest

from berth.moves import (
    BatchLimit,
    Constraint,
    CountLimit,
    DisruptionBudget,
    InvalidMovesError,
    Move,
    NoOrderError,
    Stream,
    order,
)
from berth_core.moves.ordering.graph import MoveGraph
from berth_core.moves.ordering.stream import startable
from tests.benchmarks import moves as benchmark
from tests.support.move_checker import broken_rule, components, within


def parse(text):
    """Read "AB1" as a move from A to B of the workload dp1."""
    return [Move(word[:2], f"dp{word[2:]}", word[0], word[1]) for word in text.split()]


def budget(most):
    return DisruptionBudget({f"dp{number}": most for number in range(1, 5)})


def spell(batches):
    return [" ".join(move.pod for move in batch) for batch in batches]


GRAPH_1 = parse("AB1 BC2 CD1 DE2 EB2 BF3 CF1 FG1 GH1 FH3 GI2")
GRAPH_2 = parse("AB1 BC2 CD1 AD2 EG3 FG4 GH4 FH3 HI3")


@pytest.mark.parametrize(
    ("moves", "constraints", "expected"),
    [
        (GRAPH_1, [BatchLimit(4)], ["GH FH GI FG", "BF CF", "BC CD DE EB", "AB"]),
        (GRAPH_1, [budget(3)], ["GH FH GI FG BF CF", "BC CD DE EB AB"]),
        (GRAPH_1, [], ["GH FH GI FG BF CF BC CD DE EB AB"]),
        (GRAPH_2, [BatchLimit(4)], ["CD AD BC AB", "HI GH FH EG", "FG"]),
        (GRAPH_2, [budget(1)], ["CD AD HI GH", "BC AB FH FG", "EG"]),
        (parse("AB BC CD EF FG HI"), [BatchLimit(4)], ["CD BC AB HI", "FG EF"]),
        (parse("AA"), [BatchLimit(4)], []),
    ],
)
def test_moves_fall_into_the_expected_batches(moves, constraints, expected):
    assert spell(order(moves, constraints).batches) == expected


def test_the_nodes_of_a_ring_share_one_depth():
    graph = MoveGraph(GRAPH_1)
    assert [graph.depths()[graph.component_of(node)] for node in "ABCDEFGHI"] == [0, 1, 1, 1, 1, 2, 3, 4, 4]
    assert spell(order(GRAPH_1).rings) == ["BC CD DE EB"]


@pytest.mark.parametrize("limit", [[], [BatchLimit(4)]])
def test_a_ring_over_budget_is_named_with_the_budget(limit):
    with pytest.raises(
        NoOrderError, match=r'ring of BC \(B > C\), CD.*workload "dp2" is 2, and this needs 3'
    ) as caught:
        order(GRAPH_1, [*limit, budget(2)])
    assert spell([caught.value.moves]) == ["BC CD DE EB"]
    assert isinstance(caught.value.constraint, DisruptionBudget)


def test_a_ring_of_five_breaks_the_default_limit():
    with pytest.raises(NoOrderError, match="limit on moves per batch is 4, and this needs 5"):
        order(parse("AB BC CD DE EA"))
    assert gc.isenabled()


def test_a_long_chain_goes_from_the_far_end():
    moves = [Move(str(node), "w", str(node), str(node + 1)) for node in range(100_000)]
    batches = order(moves).batches
    assert len(batches) == 25_000
    assert [move for batch in batches for move in batch] == moves[::-1]


def test_a_pod_may_move_once():
    with pytest.raises(InvalidMovesError, match=r"p \(A > A\) and p \(B > C\)"):
        order([Move("p", "w", "A", "A"), Move("p", "w", "B", "C")])


class PerSource(CountLimit):
    def key(self, move):
        return move.source

    def most(self, key):
        return 2


class Apart(Constraint):
    spans_plans = True

    def refusal(self, batch):
        return "dp1 and dp2 stay apart" if {"dp1", "dp2"} <= {move.workload for move in batch} else None


class Case:
    """Random moves and constraints, and the same constraints written out for the checker."""

    def __init__(self, seed, most_moves):
        self.rng = rng = random.Random(seed)
        count = rng.randint(1, most_moves)
        self.nodes = rng.randint(2, 2 * count + 1)
        self.downhill = rng.choice([0, 0.8, 1])
        self.moves = [self.move(f"p{pod}") for pod in range(count)]
        self.moves += [Move(f"back-{m.pod}", "dp3", m.target, m.source) for m in self.moves[2:] if rng.random() < 0.1]
        self.limit = rng.choice([None, 1, 2, 3, 4, 8])
        self.budgets = {f"dp{n}": rng.choice([1, 2, 3] * 10 + [0]) for n in range(1, 5) if rng.random() < 0.7}
        self.per_source, self.apart = rng.random() < 0.3, rng.random() < 0.3
        self.constraints = [DisruptionBudget(self.budgets), *[PerSource()] * self.per_source, *[Apart()] * self.apart]
        self.constraints += [BatchLimit(self.limit)] if self.limit else []

    def move(self, pod):
        ends = [self.rng.randrange(self.nodes), self.rng.randrange(self.nodes)]
        if self.rng.random() < self.downhill:
            ends.sort()
        return Move(pod, f"dp{self.rng.randint(1, 4)}", *map(str, ends))

    def accepts(self, batch, elsewhere=()):
        workloads = Counter(move.workload for move in [*batch, *elsewhere])
        return (
            within(batch, self.limit, {})
            and all(workloads[move.workload] <= self.budgets.get(move.workload, 99) for move in batch)
            and not (self.per_source and max(Counter(move.source for move in batch).values()) > 2)
            and not (self.apart and workloads["dp1"] and workloads["dp2"])
        )


def real(moves):
    return [move for move in moves if move.source != move.target]


def units(moves):
    """Each ring, and each other move, in input order."""
    leader, found = components(moves), {}
    for move in moves:
        found.setdefault(leader[move.source] if leader[move.source] == leader[move.target] else move, []).append(move)
    return list(found.values())


def greedy(moves, accepts):
    """The greedy and combining rules as they are stated, with no care for speed."""
    leader = components(moves)
    depth, node_set = dict.fromkeys(leader.values(), 0), {node: node for node in leader}
    for _, move in product(moves, moves):
        source, target = leader[move.source], leader[move.target]
        depth[target] = max(depth[target], depth[source] + (source != target))
        node_set[move.source] = node_set[move.target] = min(node_set[move.source], node_set[move.target])
    queues = []
    for name in set(node_set.values()):
        left = [unit for unit in units(moves) if node_set[unit[0].source] == name]
        left.sort(key=lambda unit: len(unit) == 1)
        batches = [[]]
        while left:
            deepest = max(depth[leader[unit[0].target]] for unit in left)
            level = [unit for unit in left if depth[leader[unit[0].target]] == deepest]
            for unit in level:
                rings = {leader[ring[0].target] for ring in left if len(ring) > 1 and ring is not unit}
                if leader[unit[0].target] not in rings and accepts(batches[-1] + unit):
                    batches[-1] += unit
                    left.remove(unit)
            if any(unit in left for unit in level):
                batches.append([])
        queues.append(batches)
    merged = []
    while queues := [queue for queue in queues if queue]:
        merged.append([])
        for queue in sorted(queues, key=lambda queue: (-len(queue[0]), min(map(moves.index, queue[0])))):
            if accepts(merged[-1] + queue[0]):
                merged[-1] += queue.pop(0)
    return merged


def test_orders_are_valid_and_follow_the_greedy_rule():
    outcomes = Counter()
    for seed in range(1000):
        case = Case(seed, 40)
        # By (b) each of these shares a batch, and no batch that holds it is acceptable.
        if hopeless := [unit for unit in units(real(case.moves)) if not case.accepts(unit)]:
            with pytest.raises(NoOrderError) as caught:
                order(case.moves, case.constraints)
            assert list(caught.value.moves) in hopeless, seed
            outcomes["error"] += 1
            continue
        ordered = order(case.moves, case.constraints)
        assert broken_rule(case.moves, ordered.batches, case.accepts) is None, seed
        assert list(map(list, ordered.batches)) == greedy(real(case.moves), case.accepts), seed
        assert list(map(list, ordered.rings)) == [unit for unit in units(real(case.moves)) if len(unit) > 1], seed
        outcomes["rings" if ordered.rings else "plain"] += 1
    assert min(outcomes[name] for name in ("error", "rings", "plain")) > 100


def test_an_error_comes_only_when_trying_every_plan_finds_none():
    outcomes = Counter()
    for seed in range(400):
        case = Case(seed, 4)
        moves = real(case.moves)
        plans = (
            [[move for move, at in zip(moves, places, strict=True) if at == place] for place in sorted(set(places))]
            for places in product(range(len(moves)), repeat=len(moves))
        )
        exists = any(broken_rule(moves, plan, case.accepts) is None for plan in plans)
        outcomes[exists] += 1
        if exists:
            order(case.moves, case.constraints)
        else:
            with pytest.raises(NoOrderError):
                order(case.moves, case.constraints)
    assert min(outcomes[True], outcomes[False]) > 10


@pytest.mark.parametrize(
    ("plan", "rule"),
    [("CD|BC CB", "a"), ("CD|BC|CB|AB", "b"), ("CD|AB|BC CB", "c"), ("BC CB|CD|AB", "d"), ("CD|BC CB AB", "e")],
)
def test_the_checker_sees_each_rule_broken(plan, rule):
    assert broken_rule(parse("AB BC CB CD"), list(map(parse, plan.split("|"))), lambda batch: len(batch) < 3) == rule


def unblocked(waiting, departures):
    """The waiting units that depend on nothing. `departures` pairs started units with what is left of them."""
    leader = components(waiting)
    closed = {leader.get(move.source) for unit, left in departures if left for move in unit}
    return [
        unit
        for unit in units(waiting)
        if leader[unit[0].target] not in closed
        and not any(leader[move.source] == leader[unit[0].target] for move in waiting if move not in unit)
    ]


def test_a_stream_starts_all_that_it_may_and_nothing_else():
    seen = Counter()
    for seed in range(400):
        case = Case(seed, 20)
        try:
            stream = Stream(case.moves, case.constraints)
        except NoOrderError:
            assert not all(map(case.accepts, units(real(case.moves)))), seed
            continue
        rng, waiting, departures = case.rng, real(case.moves), []
        for step in range(1000):
            elsewhere = [case.move("other") for _ in range(rng.choice([0, 0, 1, 3]))]
            ready = unblocked(waiting, departures)
            under_way = [move for _, left in departures for move in left]
            for unit in map(list, stream.start(elsewhere)):
                ready.remove(unit)
                under_way += unit
                assert case.accepts(under_way), seed
                assert case.accepts(unit, [*under_way[: -len(unit)], *elsewhere]), seed
                departures.append((unit, list(unit)))
                waiting = [move for move in waiting if move not in unit]
                seen["rings"] += len(unit) > 1
            for unit in ready:
                assert not (case.accepts(under_way + unit) and case.accepts(unit, under_way + elsewhere)), seed
            assert under_way or elsewhere or not waiting, seed
            if under_way:
                left = rng.choice([left for _, left in departures if left])
                stream.finish(left.pop(rng.randrange(len(left))).pod)
            if step < 10 and rng.random() < 0.4:
                joining = real([case.move(f"late-{step}-{pod}") for pod in range(2)])
                if all(map(case.accepts, units(waiting + joining))):
                    stream.add(joining)
                    waiting += joining
                    seen["joined"] += 1
                else:
                    with pytest.raises(NoOrderError):
                        stream.add(joining)
                    seen["refused"] += 1
            assert list(stream.waiting) == waiting, seed
            if stream.finished:
                break
        assert stream.finished, seed
        assert not any(left for _, left in departures), seed
    assert min(seen[name] for name in ("rings", "joined", "refused")) > 10


def test_a_stream_resumes_from_stored_state():
    entering, there, back, lone = parse("XA1 AB1 BA2 YZ2")
    assert startable([entering, there, back], []) == [(there, back)]
    assert startable([entering], [], under_way=[back], done=[there]) == []
    assert startable([entering], [], done=[there, back]) == [(entering,)]
    assert startable([lone], [budget(1)], under_way=[back]) == []
    assert startable([lone], [budget(1)], elsewhere=[back]) == []
    assert startable([lone], [BatchLimit(1)], elsewhere=[back]) == [(lone,)]
    assert startable([lone], [budget(0)]) == []


def test_a_stream_refuses_a_pod_that_is_moving_and_an_end_that_had_no_start():
    stream = Stream(parse("AB BC"))
    assert spell(stream.start()) == ["BC"]
    with pytest.raises(InvalidMovesError, match="two moves"):
        stream.add(parse("BC"))
    with pytest.raises(InvalidMovesError, match="under way"):
        stream.finish("AB")


@pytest.mark.parametrize("name", benchmark.STREAM_CASES)
def test_streaming_is_ahead_on_a_simulated_clock(name):
    assert benchmark.stream_against_batches(benchmark.STREAM_CASES[name], 400) < 1
