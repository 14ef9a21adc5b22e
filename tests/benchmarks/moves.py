"""Ordering 100,000 moves against 10,000, and streaming against batches on a simulated clock"""

import random
import time
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from pathlib import Path
from typing import NamedTuple

from berth.moves import BatchLimit, Constraint, DisruptionBudget, Move, Stream, order
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support.move_checker import broken_rule, within

SMALL, LARGE = 10_000, 100_000
GROWTH_TARGET = 15
STREAMED = 2_000

Edges = list[tuple[int, int]]


def chain(count: int, rng: random.Random) -> Edges:
    return [(node, node + 1) for node in range(count)]


def small_rings(count: int, rng: random.Random) -> Edges:
    edges: Edges = []
    while len(edges) < count:
        first, size = len(edges), rng.randint(2, 4)
        edges += [(first + step, first + (step + 1) % size) for step in range(size)]
    return edges


def one_ring(count: int, rng: random.Random) -> Edges:
    return [(node, (node + 1) % count) for node in range(count)]


def any_direction(count: int, rng: random.Random) -> Edges:
    return [(source, target) for source, target in (rng.sample(range(count // 2), 2) for _ in range(count))]


def no_rings(count: int, rng: random.Random) -> Edges:
    return [(min(edge), max(edge)) for edge in any_direction(count, rng)]


def separate(count: int, rng: random.Random) -> Edges:
    return [(2 * pair, 2 * pair + 1) for pair in range(count)]


def drain(count: int, rng: random.Random) -> Edges:
    """A tenth of the nodes are emptied onto the rest, so all moves have one depth."""
    return [(rng.randrange(count // 20), rng.randrange(count // 20, count // 2)) for _ in range(count)]


class Case(NamedTuple):
    edges: Callable[[int, random.Random], Edges]
    limit: int | None
    budget: int | None = None


CASES = {
    "chain": Case(chain, 4),
    "chain, budgets": Case(chain, 4, 1),
    "small rings": Case(small_rings, 4),
    "small rings, budgets": Case(small_rings, None, 4),
    "one ring": Case(one_ring, None),
    "random": Case(any_direction, None),
    "random, no rings": Case(no_rings, 4),
    "random, no rings, budgets": Case(no_rings, 16, 2),
    "separate moves, budgets": Case(separate, None, 1),
    "one wide depth, budgets": Case(drain, None, 1),
}
STREAM_CASES = {
    "drain": Case(drain, 16, 8),
    "random, no rings": Case(no_rings, 16, 8),
    "small rings": Case(small_rings, 16, 8),
}


class Problem:
    """Half of the moves belong to one workload, so that its budget blocks most of what waits."""

    def __init__(self, case: Case, count: int) -> None:
        rng = random.Random(count)
        self.moves = [
            Move(f"pod-{pod}", f"app-{rng.choice((0, rng.randrange(count // 10)))}", f"node-{source}", f"node-{target}")
            for pod, (source, target) in enumerate(case.edges(count, rng))
        ]
        self.limit = case.limit
        self.budgets = {move.workload: case.budget for move in self.moves} if case.budget else {}
        self.constraints: list[Constraint] = [BatchLimit(case.limit)] if case.limit else []
        if self.budgets:
            self.constraints.append(DisruptionBudget(self.budgets))

    def accepts(self, moves: Sequence[Move]) -> bool:
        return bool(within(moves, self.limit, self.budgets))

    def seconds_to_order(self, times: int) -> float:
        began = time.process_time()
        orders = [order(self.moves, self.constraints) for _ in range(times)]
        seconds = (time.process_time() - began) / times
        if rule := broken_rule(self.moves, orders[0].batches, self.accepts):
            raise WrongResultError(f"an order of {len(self.moves):,} moves breaks rule ({rule})")
        return seconds


def run(folder: Path, yardstick: float) -> list[Figure]:
    figures = []
    for name, case in CASES.items():
        small = Problem(case, SMALL).seconds_to_order(times=5)
        large = Problem(case, LARGE).seconds_to_order(times=1)
        figures += [
            Figure(f"{name}: {LARGE:,} moves", large * 1000, "ms"),
            Figure(f"{name}: against {SMALL:,}", large / small, "times", decimals=1, at_most=GROWTH_TARGET),
        ]
    for name, case in STREAM_CASES.items():
        figures.append(Figure(f"stream's time, {name}", stream_against_batches(case), "of batches'", 2, under=1))
    # A batch may hold moves that depend on each other, and a stream waits for each, so here it must lose.
    figures.append(Figure("stream's time, one chain", stream_against_batches(Case(chain, 16)), "of batches'", 2))
    return figures


def stream_against_batches(case: Case, count: int = STREAMED) -> float:
    problem, rng = Problem(case, count), random.Random(0)
    lengths = {move.pod: rng.lognormvariate(0, 1) for move in problem.moves}
    batches = order(problem.moves, problem.constraints).batches
    return streamed_time(problem, lengths) / sum(max(lengths[move.pod] for move in batch) for batch in batches)


def streamed_time(problem: Problem, lengths: dict[str, float]) -> float:
    stream = Stream(problem.moves, problem.constraints)
    now = 0.0
    ends: list[tuple[float, str, Move]] = []
    starts: list[tuple[Move, ...]] = []
    while not stream.finished:
        for together in stream.start():
            starts.append(together)
            for move in together:
                heappush(ends, (now + lengths[move.pod], move.pod, move))
        if not ends or not problem.accepts([move for _, _, move in ends]):
            raise WrongResultError("the stream stalled, or broke a constraint")
        now, pod, _ = heappop(ends)
        stream.finish(pod)
    if rule := broken_rule(problem.moves, starts, problem.accepts):
        raise WrongResultError(f"the stream's starts break rule ({rule})")
    return now
