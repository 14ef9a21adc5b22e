"""One configuration's turn in a replay."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from berth.replay.inputs import ReplayInputs
from berth.replay.job_list import Needs
from berth.replay.packing import Point, packing_curve
from berth.replay.placements import Placement, fetch_placements_by_id, read_devices
from berth.replay.playback import Observer, Outcome, play


@dataclass(frozen=True)
class Trial:
    name: str
    outcome: Outcome
    placements: list[Placement]
    curve: list[Point]
    shared_gpus: bool = False
    devices: list[tuple[int, ...]] = field(default_factory=list)  # With shared GPUs, for each placement.

    @property
    def gpus_allocated(self) -> float:
        return self.curve[-1].gpus_allocated if self.shared_gpus else self.outcome.gpus_allocated


def run_trial(name: str, inputs: ReplayInputs, folder: Path, observer: Observer, *, in_detail: bool) -> Trial:
    """Only `in_detail` or with shared GPUs does the trial have placements and a curve."""
    with inputs.mesh(folder) as mesh:
        outcome = play(mesh, inputs.workload, observer)
        if not (in_detail or inputs.shared_gpus):
            return Trial(name, outcome, [], [])
        placements = fetch_placements_by_id(mesh)
    placed_on = [placements[job_id][2] if job_id in placements else None for job_id in outcome.job_ids]
    jobs = cast("list[Needs]", inputs.workload.shapes)
    if not inputs.shared_gpus:
        return Trial(name, outcome, list(placements.values()), packing_curve(inputs.nodes, jobs, placed_on))
    devices = read_devices(folder)
    curve = packing_curve(inputs.nodes, jobs, placed_on, [devices.get(job_id, ()) for job_id in outcome.job_ids])
    return Trial(name, outcome, list(placements.values()), curve, True, [devices.get(each, ()) for each in placements])
