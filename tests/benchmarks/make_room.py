"""Moves that start the 8-GPU jobs which wait after the trace's first 6,000 jobs are placed least-allocated"""

import json
import math
import time
from dataclasses import replace
from pathlib import Path

import berth
from berth.replay.inputs import read_inputs
from berth.replay.playback import Observer, play
from tests.benchmarks.checked_replay import check
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.support import placement_checker, traces
from tests.support.mesh import wait_until

RUNS = 1
JOB_COUNT = 6000
LARGE_GPUS = 8
SETTINGS = {
    "samplingPlugins": {"score": [{"name": "ResourcesFit"}]},
    "pluginsConfig": [{"name": "ResourcesFit", "config": {"scoringMode": "LeastAllocated"}}],
    "services": {},  # In place of a replay's, which has no Rebalancer.
}


def run(folder: Path, yardstick: float) -> list[Figure]:
    if not traces.NODES.exists():
        raise UnavailableError(traces.ABSENT)
    jobs_file, state_dir = folder / "jobs.csv", folder / "state"
    jobs_file.write_text("".join(traces.job_list("default").read_text().splitlines(keepends=True)[: JOB_COUNT + 1]))
    state_dir.mkdir(mode=0o700)
    replay = replace(read_inputs(traces.NODES, jobs_file, 1, None), settings=SETTINGS)
    for template in replay.workload.templates.values():
        template.movable = True
    nodes, jobs = placement_checker.read_nodes(traces.NODES), placement_checker.read_jobs(jobs_file)
    gpus = placement_checker.RESOURCES.index("GPUs")
    large = [name for name, job in jobs.items() if job.needs[gpus] == LARGE_GPUS]

    with replay.mesh(state_dir) as mesh, berth.Client(state_dir=state_dir) as client:
        outcome = play(mesh, replay.workload, Observer())
        check(mesh, outcome, traces.NODES, jobs_file, folder / "placements.csv")
        ids = dict(zip(replay.workload.names, outcome.job_ids, strict=True))
        before, _ = replay_journals(state_dir, nodes, jobs)
        waiting = [name for name in large if name not in before]
        began = time.perf_counter()
        moves = sum(make_room(client, ids[name]) for name in waiting)
        seconds = time.perf_counter() - began
        running = {job.name: job.node for job in client.list(states=["placed", "running"])}
        after, stops = replay_journals(state_dir, nodes, jobs)

    if lost := before.keys() - after.keys():
        raise WrongResultError(f"{len(lost):,} jobs ran before the moves and do not after, such as {min(lost)}")
    if running != after:
        raise WrongResultError("the ledger and the cluster's journal differ on what runs where")
    if stops != moves:
        raise WrongResultError(f"the plans had {moves:,} moves, but {stops:,} runs were stopped")
    started = sum(name in after for name in waiting)
    return [
        Figure("8-GPU jobs that wait", len(waiting), f"of {len(large)}"),
        Figure("started by making room", started, f"of {len(waiting)}", at_least=math.ceil(len(waiting) / 2)),
        Figure("moves", moves, ""),
        Figure("planning and applying", seconds, "s", decimals=1),
    ]


def make_room(client: berth.Client, job_id: str) -> int:
    """Plan and apply as an administrator would, and return the number of moves."""
    if client.get(job_id).state != "queued":
        return 0
    plan = client.plan_moves(make_room=job_id)
    if plan.id is None:
        return 0
    client.apply_plan(plan.id)
    try:
        ended = wait_until(lambda: (now := client.get_plan(plan.id)).finish_time and now)
        if ended.state is not berth.PlanState.SUCCEEDED:
            raise WrongResultError(f"plan {plan.id} is {ended.state}: {ended.message}")
        wait_until(lambda: client.get(job_id).state == "running")
    except AssertionError:
        raise WrongResultError(f"plan {plan.id} was applied, but job {job_id} did not start in time") from None
    return plan.move_count


def replay_journals(state_dir, nodes, jobs):
    """Check every start in order, with no code of Berth's. Return each running job's node, and how many runs ended."""
    free = {name: node.capacity for name, node in nodes.items()}
    running, names, stops = {}, {}, 0
    for journal in state_dir.glob("clusters/*/journal.jsonl"):
        for entry in map(json.loads, journal.read_text().split("\n")[:-1]):
            if entry["event"] == "start":
                name, node = entry["name"], entry["node"]
                free[node] = [room - need for room, need in zip(free[node], jobs[name].needs, strict=True)]
                if name in running:
                    raise WrongResultError(f"{name} ran on {running[name]} and {node} at once")
                if min(free[node]) < 0 or not jobs[name].accepts(nodes[node]):
                    raise WrongResultError(f"{name} started on {node}, where it did not fit")
                names[entry["uid"]], running[name] = name, node
            elif entry["event"] == "end" and (name := names.pop(entry["uid"], None)):
                node = running.pop(name)
                free[node] = [room + need for room, need in zip(free[node], jobs[name].needs, strict=True)]
                stops += 1
    return running, stops
