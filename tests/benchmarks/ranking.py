"""50,000 queued jobs from 1,000 users with shares, beside the same jobs from one user"""

import statistics
import time
from pathlib import Path

import grpc

from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import CALL_SECONDS
from berth_api.v1 import sharing_pb2 as pb
from berth_api.v1.sharing_pb2_grpc import SharingServiceStub
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, WrongResultError

USERS, JOBS_EACH = 1000, 50
POOL = "default"
TARGET_PERCENT = 20


def run(folder: Path, yardstick: float) -> list[Figure]:
    turns: dict[int, list[tuple[float, float]]] = {1: [], USERS: []}
    for turn, users in enumerate((1, USERS, USERS, 1)):  # In this order, a steady drift favours neither.
        turns[users].append(_placement_rates(folder / f"turn-{turn}", users))
    figures = []
    for clock, name in enumerate(("placements", "with submitting")):
        one, many = (statistics.mean(rates[clock] for rates in same) for same in turns.values())
        figures += [
            Figure(f"{name}, 1 user", one, "per s"),
            Figure(f"{name}, {USERS:,} users", many, "per s"),
            Figure("  slower by", 100 * (1 - many / one), "%", decimals=1, under=TARGET_PERCENT),
        ]
    return figures


def _placement_rates(folder: Path, users: int) -> tuple[float, float]:
    """Return the rate from the pool's start, and that from the first submission.

    The pool is paused while the jobs come in. Otherwise each would be placed on arrival, with little to rank.
    """
    jobs, requests = USERS * JOBS_EACH, plain_fleet.mixed_jobs(JOBS_EACH)
    with (
        plain_fleet.mesh_of(folder, {POOL: jobs // plain_fleet.JOBS_PER_NODE}) as mesh,
        grpc.insecure_channel(mesh.state.address.read_text().strip(), CLIENT_OPTIONS) as channel,
        PlacementWatch(mesh) as watch,
    ):
        sharing, options = SharingServiceStub(channel), {"metadata": mesh.credential, "timeout": CALL_SECONDS}
        sharing.SetPoolState(pb.SetPoolStateRequest(pool=POOL, state=pb.POOL_STATE_PAUSED), **options)
        for number in range(users):
            sharing.SetLimit(_share(number), **options)
        submitted_at, owners = time.perf_counter(), {}
        for number in range(USERS):
            user = f"user-{number % users}"
            owners |= dict.fromkeys(plain_fleet.submit(mesh, requests, user), user)
        started_at = time.perf_counter()
        sharing.SetPoolState(pb.SetPoolStateRequest(pool=POOL, state=pb.POOL_STATE_ACTIVE), **options)
        ended_at = plain_fleet.await_placements(watch, jobs)
    _check(folder, owners, users)
    return jobs / (ended_at - started_at), jobs / (ended_at - submitted_at)


def _share(number: int) -> pb.SetLimitRequest:
    """The shares vary so that few users tie, and CPU is dominant for some and memory for others."""
    amounts = {"cpu": str(20 + number % 61), "memory": f"{64 + number % 193}Gi"}
    subject = pb.Subject(user=f"user-{number}", pool=POOL)
    return pb.SetLimitRequest(kind=pb.LIMIT_KIND_SHARE, subject=subject, amounts=amounts, reason="benchmark")


def _check(folder: Path, owners: dict[str, str], users: int) -> None:
    started = [str(start["job"]) for start in sorted(plain_fleet.starts_in(folder), key=lambda start: start["time"])]
    if sorted(started) != sorted(owners):
        raise WrongResultError("the clusters did not start each job once")
    # In the order of submission, half of the users would have none.
    if (served := len({owners[job] for job in started[: len(started) // 2]})) < 0.9 * users:
        raise WrongResultError(f"the queue was not ranked: the first half of the starts served {served:,} users")
