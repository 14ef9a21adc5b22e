"""Starts another version of Berth on the state that a release wrote, and lists all that was lost or done twice.

It reads that state only through the services, so it holds for any format to which they migrate it.
"""

import json
import math
from collections import Counter
from datetime import timedelta

import berth
from tests.compatibility.comparing import value_breaks
from tests.compatibility.deployment import configure, running
from tests.compatibility.probes.workload import job_on, output_of
from tests.support.mesh import wait_until

_GATES = ("outage", "finish", "never")


def upgrade_breaks(release, successor, folder, ledger_url=None):
    configure(folder, ledger_url)
    try:
        with running(release, folder):
            kept = release.probe(folder, "write_state")
            before = release.probe(folder, "read_state", json.dumps(kept))
        states = Counter(job["state"] for job in before["jobs"].values())
        assert states == {"succeeded": 3, "failed": 2, "cancelled": 1, "running": 10, "queued": 5}, states
        (folder / "outage").touch()
        wait_until(lambda: (folder / "ends").read_text().count("ends-unseen") == 2)

        with running(successor, folder), berth.Client(state_dir=folder / "state") as client:
            breaks, clusters = _await_reports(client, folder)
            breaks += value_breaks(before, successor.probe(folder, "read_state", json.dumps(kept)))
            (folder / "finish").touch()
            breaks += _finish_jobs(client, folder, before, clusters)
            return breaks + list(_account(client)) + list(_go_on(client, kept))
    finally:
        for gate in _GATES:
            (folder / gate).touch()


def _await_reports(client, folder):
    """Wait until the agent and the worker have told of the outage. Return any break, and the clusters in contact."""
    ids = {job.name: job.id for job in client.list()}

    def has_reported(cluster):
        return client.get(ids[f"ends-unseen-{cluster}"]).state.is_final

    def refusal():
        return next((line for line in (folder / "worker.log").read_text().splitlines() if "give-up" in line), None)

    wait_until(lambda: has_reported("here") and (has_reported("metal") or refusal()))
    wait_until(lambda: not client.nodes().unreachable_clusters and all(each.ready for each in client.clusters()))
    return ([], ["here", "metal"]) if has_reported("metal") else ([f"the worker is refused: {refusal()}"], ["here"])


def _finish_jobs(client, folder, before, clusters):
    """Each real job that was running or queued must succeed in one run, and no other may start again."""
    ended = {job["id"]: job for job in before["jobs"].values() if berth.JobState(job["state"]).is_final}
    out_of_contact = () if "metal" in clusters else ("gang", "metal")
    jobs = [job for job in (*client.list(), *client.list(groups=True)) if job.cluster != "what-if"]
    jobs = [job for job in jobs if not any(word in job.name for word in out_of_contact)]
    jobs = client.wait_many([job.id for job in jobs], timeout=60)
    starts = Counter((folder / "starts").read_text().split())
    for job in jobs:
        if job.id not in ended and job.state != "succeeded":
            yield f"{job.name} ended as {job.state}"
        if job.group:
            continue
        expected = len(ended[job.id]["runs"]) if job.id in ended else 1
        if starts[job.id] != expected:
            yield f"{job.name} started {starts[job.id]} times"
        if len(job.runs) != expected:
            yield f"{job.name} has {len(job.runs)} runs"
        if job.id not in ended and (output := output_of(client, job.id)) != "before\nafter\n":
            yield f"{job.name} wrote {output!r}"


def _account(client):
    """Each real run counts once, whether it ended before the upgrade, during it or after it."""
    expected = Counter()
    for job in client.list():
        for run in client.get(job.id).runs:
            if run.start_time and run.end_time:
                expected[run.cluster] += (
                    job.requests.get("cpu", 0) / 1000 * (run.end_time - run.start_time).total_seconds()
                )
    told = {row.cluster: row.cpu_hours * 3600 for row in client.accounting(timedelta(days=1), by="cluster").rows}
    for cluster in ("here", "metal"):
        if not expected[cluster] or not math.isclose(told.get(cluster, 0), expected[cluster], rel_tol=1e-4):
            yield f"{cluster} is accounted {told.get(cluster)} CPU seconds, and its runs had {expected[cluster]}"


def _go_on(client, kept):
    """The stored plan must still work, and no id may be given out again."""
    client.apply_plan(kept["plan"])
    *_, plan = client.watch_plan(kept["plan"])
    if (plan.state, node := client.get(plan.moves[0].subject).node) != ("succeeded", "c"):
        yield f"the plan ended as {plan.state}, with its job on {node}: {plan.message}"
    last_id = max(int(job.id) for job in client.list())
    if int(new_id := client.submit(job_on("what-if", "new"))) <= last_id:
        yield f"a new job got the id {new_id}"
