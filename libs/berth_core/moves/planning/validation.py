"""Checks planned moves against the cluster as it is when their turn comes."""

from collections.abc import Sequence

from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant
from berth_core.placement.diagnosis import counted


def check_moves(layout: ClusterSnapshot, moves: Sequence[tuple[Occupant, str]]) -> list[str]:
    """Return what is wrong with each move's target, or nothing. All leave first, and then each takes its target."""
    rows = {name: row for row, name in enumerate(layout.names)}
    for occupant, _ in moves:
        layout.lift(occupant)

    def take(occupant: Occupant, target: str) -> str:
        if (row := rows.get(target)) is None:
            return f"the node {target} is gone"
        for rejection in layout.pipeline_of(occupant.shape.rules.pool).rejections(occupant.shape, layout.nodes):
            if rejection.nodes[row]:
                return counted(f"the node {target}", rejection.reason, singular=True)
        if not layout.is_sure(row, occupant.shape):
            return f"the shares that go to the node {target} would fit its GPUs only if they came in a certain order"
        layout.put(occupant, row)
        return ""

    problems = [take(*move) for move in moves]
    # A rule between pods may let one in only after another.
    while (again := [problem and take(*move) for problem, move in zip(problems, moves, strict=True)]) != problems:
        problems = again
    return problems
