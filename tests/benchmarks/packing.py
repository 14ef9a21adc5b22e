"""GPUs allocated up to full demand: the trace's job lists and resampled ones, on 1,523 nodes in 4 clusters"""

import csv
import math
import random
from pathlib import Path

from berth.replay.inputs import read_inputs
from tests.benchmarks.checked_replay import replay
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.job_mixes import Mix, most_gpus_possible, resample, up_to_full_demand
from tests.benchmarks.kubernetes import packing_peer
from tests.support import placement_checker as checker
from tests.support import traces
from tests.support.kubernetes.programs import CannotRunError

RUNS = 1
CLUSTERS = 4
TARGET_SHARE = 0.995
TARGET_WITH_MODELS = 5900
SHUFFLE_SEEDS = (1, 2, 3)
PEER_LISTS = ("default", "cpu200")
MIXES = (
    Mix(201, "first", cpu_only=0.25),
    Mix(202, "first", cpu_only=0.3),
    Mix(203, "shuffled", cpu_only=0.3),
    Mix(204, "shuffled", multi_gpu=0.4),
    Mix(205, "shuffled", multi_gpu=0.5),
    Mix(206, "spread", multi_gpu=0.5),
    Mix(207, "first", multi_gpu=0.4),
    Mix(208, "shuffled", cpu_only=0.3, multi_gpu=0.5),
)


def run(folder: Path, yardstick: float, peers: bool = False) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    fleet_gpus = sum(int(row["gpu"]) for row in checker.rows(traces.NODES))
    nearly_all = math.ceil(TARGET_SHARE * fleet_gpus)
    cases = [
        ("default", None, nearly_all),
        ("cpu200", None, nearly_all),
        *(("multigpu30", seed, nearly_all) for seed in SHUFFLE_SEEDS),
        ("gpuspec10", None, TARGET_WITH_MODELS),
    ]
    figures, unit = [], f"of {fleet_gpus:,} GPUs"
    for number, (name, seed, target) in enumerate(cases):
        rows, label, jobs = checker.rows(traces.job_list(name)), name, folder / f"jobs-{number}.csv"
        if seed is not None:
            random.Random(seed).shuffle(rows)
            label = f"{name}, shuffle {seed}"
        write_rows(jobs, up_to_full_demand(rows, fleet_gpus))
        figures.append(
            Figure(f"{label}: Berth", allocated_gpus(folder / f"mesh-{number}", jobs), unit, at_least=target)
        )
        if peers and name in PEER_LISTS:
            for index, profile in enumerate(packing_peer.PROFILES):
                gpus = allocated_by_peer(folder / f"peer-{number}-{index}", profile, jobs)
                figures.append(Figure(f"{label}: kube-scheduler, {profile}", gpus, unit))
    return figures + resampled(folder, fleet_gpus, nearly_all)


def resampled(folder: Path, fleet_gpus: int, target: int) -> list[Figure]:
    rows, nodes = checker.rows(traces.job_list("default")), list(checker.read_nodes(traces.NODES).values())
    figures, shares, unit = [], [], f"of {fleet_gpus:,} GPUs"
    for number, mix in enumerate(MIXES):
        jobs = folder / f"mix-{number}.csv"
        write_rows(jobs, up_to_full_demand(resample(rows, mix), fleet_gpus))
        gpus = allocated_gpus(folder / f"mix-mesh-{number}", jobs)
        bound = most_gpus_possible(nodes, list(checker.read_jobs(jobs).values()))
        if gpus > bound:
            raise WrongResultError(f"{gpus:,} GPUs are allocated on the list with {mix}, where {bound:,} is the most")
        figures.append(Figure(f"{mix}: Berth", gpus, unit, at_least=target))
        if bound < target:
            figures.append(Figure(f"{mix}: no scheduler can exceed", bound, unit))
        shares.append(100 * gpus / fleet_gpus)
    return [
        *figures,
        Figure("resampled lists, lowest", min(shares), "% of the GPUs", decimals=2, at_least=100 * TARGET_SHARE),
        Figure("resampled lists, highest", max(shares), "% of the GPUs", decimals=2),
    ]


def write_rows(path: Path, rows: list[dict]) -> None:
    with open(path, "w", encoding="utf-8", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def allocated_gpus(folder: Path, jobs: Path) -> int:
    outcome, _ = replay(folder, read_inputs(traces.NODES, jobs, CLUSTERS, None), traces.NODES, jobs)
    listed, (started, _) = checker.read_jobs(jobs), checker.read_journals(folder / "state")
    gpus = sum(listed[placement.job].needs[2] for placement in started)
    if gpus != outcome.gpus_allocated:
        raise WrongResultError(f"the mesh reports {outcome.gpus_allocated:,} GPUs in use, and the journals {gpus:,}")
    return gpus


def allocated_by_peer(folder: Path, profile: str, jobs: Path) -> int:
    # No job of the peers' lists names a GPU model, so amounts are all that matters.
    capacities = {name: node.capacity for name, node in checker.read_nodes(traces.NODES).items()}
    needs = {name: job.needs for name, job in checker.read_jobs(jobs).items()}
    try:
        return packing_peer.allocated_gpus(folder, profile, capacities, needs)
    except CannotRunError as reason:
        raise UnavailableError(f"{reason} Without --peers, Berth's rows need none of this.") from None
