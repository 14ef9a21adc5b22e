"""How widely an attempt samples, and what follows for the jobs that it finds no node for."""

from collections.abc import Callable, Set

from berth_core.placement.decision import Choices
from berth_core.placement.inter_pod_rules import may_await_others
from berth_core.placement.sampling import Demand, SamplingOptions
from berth_core.queue.backoff import Outcome

SPARE_NODES = 16  # Sampled beyond one for each job that is on its way.


def with_every_node(
    demands: list[Demand], options: SamplingOptions, searched: Set[int], node_count: int
) -> tuple[list[Demand], SamplingOptions]:
    """Widen a sample so that it has every node that the gangs of these demands might use."""
    if not searched:
        return demands, options
    if any(may_await_others(demands[index].shape.rules) for index in searched):
        return demands, options._replace(every_node=True)  # Some nodes open up only as other members are placed.
    return [
        each._replace(jobs=node_count) if index in searched else each for index, each in enumerate(demands)
    ], options


def unplaced_job(choices: Choices, shape: int, *, wide: bool, covered: bool) -> Outcome:
    """`covered` says that every cluster that might suit the shape gave a sample."""
    if covered and not choices.passed[shape] and (wide or not choices.sampled[shape]):
        return Outcome.NO_ROOM
    return Outcome.BACK_OFF if wide else Outcome.CROWDED


def unplaced_gang(fits_as_sampled: Callable[[], bool], *, wide: bool, covered: bool) -> Outcome:
    """Only a search of every node parks a gang."""
    if not wide:
        return Outcome.CROWDED
    return Outcome.NO_ROOM if covered and not fits_as_sampled() else Outcome.BACK_OFF
