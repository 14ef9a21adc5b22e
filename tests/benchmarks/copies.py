"""Vela's testbed with four copies of each scheduler service on PostgreSQL, with 3 candidates and with 1"""

from pathlib import Path

import grpc

from berth.replay.job_list import read_jobs
from berth.replay.playback import Observer, Outcome, play
from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from berth_runtime.state_dir import StateDir
from tests.benchmarks.checked_replay import check
from tests.benchmarks.database import new_ledger
from tests.benchmarks.figures import Figure, WrongResultError
from tests.support import testbed
from tests.support.copies import Copies

COPIES = 4
CONFLICT_TARGET_PERCENT = 1
SHARE_TARGET_PERCENT = 15


def run(folder: Path, yardstick: float) -> list[Figure]:
    return [*_measure(folder / "three", 3, has_targets=True), *_measure(folder / "one", 1, has_targets=False)]


def _measure(folder: Path, candidates: int, *, has_targets: bool) -> list[Figure]:
    folder.mkdir()
    clusters = [
        {"name": name, "connector": "simulated", "nodes": testbed.write_cluster(folder / f"{name}.csv", name)}
        for name in testbed.CLUSTERS
    ]
    with new_ledger(folder / "server") as url:
        config = testbed.SETTINGS | {"commitCandidateNodes": candidates, "clusters": clusters, "ledger": url}
        with Copies(folder, config, COPIES) as mesh:
            outcome = _replay(mesh, folder)
            decided = mesh.counts("decision", "attempts")
            attempts = sum(mesh.counts("commit", "attempts"))
            in_conflict = sum(mesh.counts("commit", "attempts_all_in_conflict"))
    if outcome.unplaced:
        raise WrongResultError(f"{outcome.unplaced:,} jobs were not placed, though all fit")
    if min(attempts - in_conflict, sum(decided)) < outcome.placed:
        raise WrongResultError(f"the services counted too few attempts for {outcome.placed:,} placements")
    label = f"{candidates} candidate{'' if candidates == 1 else 's'}"
    most, least = (CONFLICT_TARGET_PERCENT, SHARE_TARGET_PERCENT) if has_targets else (None, None)
    shares = [100 * count / sum(decided) for count in decided]
    return [
        Figure(f"{label}: all in conflict", 100 * in_conflict / attempts, "% of attempts", decimals=2, at_most=most),
        Figure(f"{label}: attempts", attempts, ""),
        # By rank, since a median for each copy would hide one that is starved in a different run each time.
        *(
            Figure(f"{label}: Decision {rank} of {COPIES} by load", share, "% of attempts", decimals=1, at_least=least)
            for rank, share in enumerate(sorted(shares, reverse=True), 1)
        ),
        Figure(f"{label}: durable placements", outcome.placements_per_second, "per s"),
    ]


def _replay(copies: Copies, folder: Path) -> Outcome:
    nodes, jobs = testbed.write_nodes(folder / "nodes.csv"), testbed.write_jobs(folder / "jobs.csv")
    workload = read_jobs(jobs.read_bytes(), jobs.name)
    with grpc.insecure_channel(copies.address, CLIENT_OPTIONS) as channel:
        credential = (("authorization", f"Bearer {copies.token}"),)
        mesh = PrivateMesh(StateDir(copies.state_dir), SubmitServiceStub(channel), credential)
        outcome = play(mesh, workload, Observer())
        check(mesh, outcome, nodes, jobs, folder / "placements.csv")
    return outcome
