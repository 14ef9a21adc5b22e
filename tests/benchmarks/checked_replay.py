"""One timed replay, by the code of `berth replay`, judged afterwards by the independent checker."""

from pathlib import Path

from berth.replay.inputs import ReplayInputs, read_inputs
from berth.replay.placements import fetch_placements_by_id, write_placements
from berth.replay.playback import Outcome, play
from berth.replay.private_mesh import PrivateMesh
from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.process_usage import ProcessUsage
from tests.support.placement_checker import find_faults

RATE_TARGET = 2.0


def checked_replay(
    folder: Path, yardstick: float, nodes: Path, jobs: Path, clusters: int, config: Path | None = None
) -> list[Figure]:
    plan = read_inputs(nodes, jobs, clusters, config)
    outcome, usage_figures = replay(folder, plan, nodes, jobs)
    rate = outcome.placements_per_second
    gpus = Figure("GPUs allocated", outcome.gpus_allocated, f"of {outcome.gpus_total:,}")
    return [
        Figure("durable placements", rate, "per s"),
        Figure("against the yardstick", rate / yardstick, "times", decimals=2, at_least=RATE_TARGET),
        Figure("placed", outcome.placed, f"of {len(plan.workload):,}"),
        *([gpus] if outcome.gpus_total else []),
        Figure("conflicts", outcome.conflicts, ""),
        *usage_figures,
    ]


def replay(folder: Path, plan: ReplayInputs, nodes: Path, jobs: Path) -> tuple[Outcome, list[Figure]]:
    """Return the outcome, if it is right, and what the processes used."""
    state_dir = folder / "state"
    state_dir.mkdir(mode=0o700, parents=True)
    with plan.mesh(state_dir) as mesh:
        usage = ProcessUsage(state_dir)
        outcome = play(mesh, plan.workload, usage)
        check(mesh, outcome, nodes, jobs, folder / "placements.csv")
        return outcome, usage.figures()


def check(mesh: PrivateMesh, outcome: Outcome, nodes: Path, jobs: Path, placements: Path) -> None:
    write_placements(placements, rows := fetch_placements_by_id(mesh).values())
    if len(rows) != outcome.placed:
        raise WrongResultError(f"{outcome.placed:,} placements were timed, but the ledger has {len(rows):,}")
    if faults := find_faults(nodes, jobs, placements, mesh.state.path):
        raise WrongResultError(f"the checker found {len(faults):,} faults, first {faults[0]}")
