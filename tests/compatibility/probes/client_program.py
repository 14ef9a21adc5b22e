"""A user's program for a fresh mesh. It prints the results that are the same in every run, or a call's error."""

import asyncio
import json
from contextlib import closing

import berth
from tests.compatibility.probes.workload import job_on, output_of, reach, start_movable, worker_has_joined
from tests.support.mesh import wait_until

_POD = b"""
apiVersion: v1
kind: Pod
metadata: {name: from-a-file, annotations: {berth/cluster-selector: site=here}}
spec: {containers: [{name: main, command: [echo, from a file]}]}
"""


def outcome(job):
    runs = [[run.number, run.cluster, run.end_reason, run.exit_code] for run in job.runs]
    return {"name": job.name, "state": job.state, "exit_code": job.exit_code, "labels": dict(job.labels), "runs": runs}


def run_jobs(client):
    jobs = [
        job_on("here", "greets", "echo $WORD", env={"WORD": "hello"}, labels={"team": "a"}),
        job_on("metal", "fails", "echo oops; exit 3", retries=1, labels={"team": "a"}),
    ]
    ids = client.submit_many(jobs, request_id="once").ids
    yield "a repeat gives the same ids", client.submit_many(jobs, request_id="once").ids == ids
    ids += client.submit_files(berth.Manifest(_POD, "pod.yaml")).ids
    yield "outcomes", [outcome(job) for job in client.wait_many(ids, timeout=60)]
    yield "logs", [output_of(client, job_id) for job_id in ids]
    yield "listed", [job.name for job in client.list(label_selector="team=a", states=["failed"])]
    yield "retried", [client.retry(ids[1]), outcome(client.wait(ids[1], timeout=60))]


def run_groups(client):
    sweep = client.submit(job_on("here", "sweep", "echo $JOB_COMPLETION_INDEX", group=berth.GroupSpec(2)))
    gang = client.submit(job_on("metal", "gang", "echo $BERTH_RANK", group=berth.GroupSpec(2, gang=True)))
    for job in client.wait_many([sweep, gang], timeout=60):
        members = [[member.index, output_of(client, member.id)] for member in client.list(group=job.id)]
        yield job.name, [job.state, job.group.counts["succeeded"], members]


def explain_and_cancel(client):
    job_id = client.submit(job_on("what-if", "too-large", requests={"cpu": 100}, labels={"team": "b"}))
    with closing(client.watch(ids=[job_id])) as events:
        yield "first event", next(events).state
        yield "would cancel", client.cancel_matching(label_selector="team=b", dry_run=True).count
        yield "cancelled", client.cancel(job_id, reason="too large") == (job_id,)
        yield "next event", next(events).state
    yield "reason", client.get(job_id).cancellation.reason
    job_id = client.submit(job_on("what-if", "too-large", requests={"cpu": 100}))
    rejections = wait_until(lambda: client.explain(job_id).rejections)
    yield "short of", [[each.count, each.resource] for each in rejections]


def share(client):
    client.set_limit("quota", "bob", amounts={"cpu": 2, "count": 5}, reason="a thesis")
    client.delete_limit("quota", "bob", resources=["count"], reason="not needed")
    yield "quota", dict(client.limit("quota", "bob").amounts)
    yield "usage", [dict(client.usage("bob").quota), "bob" in [each.user for each in client.usage_by_user()]]
    client.set_pool_state("spare", "paused")
    yield "pools", {pool.name: pool.state for pool in client.pools()}
    yield "clusters", {cluster.name: cluster.connector for cluster in client.clusters()}


def move(client):
    job_id = start_movable(client, "c")
    plan = client.plan_moves(moves=[(job_id, "c", "d")], cluster="what-if")
    client.apply_plan(plan.id)
    *_, last = client.watch_plan(plan.id)
    yield "plan", [last.state, client.get_plan(plan.id).done_count, len(client.plans()), client.get(job_id).node]
    client.cancel(job_id)
    reach(client, job_id, "cancelled")


def be_refused(client):
    with berth.Client(token="wrong") as stranger:
        calls = {
            "no such job": lambda: client.get("999999"),
            "no such pool": lambda: client.submit(job_on("here", "lost", pool="absent")),
            "wrong token": stranger.pools,
        }
        for name, call in calls.items():
            try:
                call()
            except berth.BerthError as error:
                yield name, [type(error).__name__, error.reason]


def use_asyncio(_):
    async def run():
        async with berth.AsyncClient() as client:
            job_id = await client.submit(job_on("metal", "awaited", "echo awaited"))
            output = b"".join([chunk.data async for chunk in client.logs(job_id, follow=True)])
            return [output.decode(), outcome(await client.wait(job_id, timeout=60))]

    yield "awaited", asyncio.run(run())


if __name__ == "__main__":
    results = {}
    with berth.Client() as client:
        wait_until(lambda: worker_has_joined(client))
        for part in (run_jobs, run_groups, explain_and_cancel, share, move, be_refused, use_asyncio):
            try:
                results[part.__name__] = dict(part(client))
            except berth.BerthError as error:
                results[part.__name__] = f"{error.reason}: {error}"
    print(json.dumps(results))
