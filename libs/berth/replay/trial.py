"""One configuration's turn in a replay."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from berth.replay.inputs import ReplayInputs
from berth.replay.job_list import Needs
from berth.replay.packing import Point, packing_curve
from berth.replay.placements import Placement, fetch_placements_by_id
from berth.replay.playback import Observer, Outcome, play


@dataclass(frozen=True)
class Trial:
    name: str
    outcome: Outcome
    placements: list[Placement]
    curve: list[Point]


def run_trial(name: str, plan: ReplayInputs, folder: Path, observer: Observer, *, in_detail: bool) -> Trial:
    """Only `in_detail` does the trial have placements and a curve."""
    with plan.mesh(folder) as mesh:
        outcome = play(mesh, plan.workload, observer)
        if not in_detail:
            return Trial(name, outcome, [], [])
        placements = fetch_placements_by_id(mesh)
    placed_on = [placements[job_id][2] if job_id in placements else None for job_id in outcome.job_ids]
    curve = packing_curve(plan.nodes, cast("list[Needs]", plan.workload.shapes), placed_on)
    return Trial(name, outcome, list(placements.values()), curve)
