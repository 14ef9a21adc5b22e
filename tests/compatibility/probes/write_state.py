"""Fills a fresh mesh with finished, running and queued work, and prints the ids, tokens and cursor that it was given.

Each real job adds its id to the file `starts`. One that is held goes on until a file with its gate's name appears.
"""

import json
import os
from contextlib import closing

import berth
from tests.compatibility.probes.command_line import berth_json, berth_text
from tests.compatibility.probes.workload import job_on, output_of, reach, start_movable, worker_has_joined
from tests.support.mesh import wait_until

REAL_SITES = ("here", "metal")


def real_job(site, name, *, gate=".", exit_code=0, **settings):
    script = (
        f"echo $BERTH_JOB_ID >> starts; echo before; until [ -e {gate} ]; do sleep 0.2; done; "
        f"echo after; echo $BERTH_JOB_NAME >> ends; exit {exit_code}"
    )
    return job_on(site, name, script, working_dir=os.getcwd(), time_limit_seconds=600, **settings)


def start(client, *jobs):
    """Return their ids once each, or each member that may, is running and has written its first line."""
    ids = client.submit_many(jobs).ids
    for job_id, job in zip(ids, jobs, strict=True):
        _await_start(client, job_id, (job.group.parallelism or job.group.completions) if job.group else 1)
    return ids


def _await_start(client, job_id, count):
    def running_count():
        job = client.get(job_id)
        return job.group.counts["running"] if job.group else int(job.state == "running")

    wait_until(lambda: running_count() == count)
    wait_until(lambda: output_of(client, job_id) == "before\n" * count)


def write_finished(client):
    """Return the ids, for the caller to wait for."""
    jobs = [real_job(site, f"succeeded-{site}") for site in REAL_SITES]
    jobs += [real_job(site, f"failed-{site}", exit_code=3, retries=1) for site in REAL_SITES]
    ids = client.submit_many(jobs).ids
    doomed = real_job("here", "cancelled", gate="never", requests={"cpu": 1})  # Accounting must come to have it.
    return ids + client.cancel(start(client, doomed), reason="a change of mind")


def write_unfinished(client):
    gang, sweep = berth.GroupSpec(2, gang=True), berth.GroupSpec(3, parallelism=1)
    start(
        client,
        real_job("metal", "gang", gate="finish", requests={"cpu": 1}, group=gang),
        real_job("here", "sweep", gate="finish", requests={"cpu": 1}, group=sweep),
        *(real_job(site, f"running-{site}", gate="finish", requests={"cpu": 2}, retries=1) for site in REAL_SITES),
        *(real_job(site, f"ends-unseen-{site}", gate="outage") for site in REAL_SITES),
    )
    settings = {"requests": {"cpu": 3}, "priority": 70, "labels": {"team": "a"}}
    client.submit_many(real_job(site, f"queued-{site}", **settings) for site in REAL_SITES)


def write_limits_and_tokens(client):
    tokens = {name: berth_json("token create", "ada", "--name", name, "--expires", "30d") for name in ("kept", "lost")}
    berth_text("token", "revoke", "lost", "--user", "ada")
    client.set_limit("quota", "ada", amounts={"count": 1, "memory": "1Gi"}, reason="a trial")
    client.set_limit("share", "ada", amounts={"cpu": 2}, reason="a thesis")
    client.set_limit("quota", "", whole_pool=True, amounts={"cpu": 500}, reason="the budget")
    client.set_pool_state("spare", "paused")
    berth_text("autoscale", "set", "small", "maxIdle=7")
    with berth.Client(token=tokens["kept"]["token"]) as ada:
        start(ada, real_job("here", "within-quota", gate="finish"))
        ada.submit(real_job("here", "over-quota"))
    return {name: made["token"] for name, made in tokens.items()}


def write_plans(client):
    """One has been carried out, and has left its node cordoned. Return the other, which is only proposed."""
    moved = start_movable(client, "a")
    done = client.plan_moves(drain=["a"], cluster="what-if")
    client.apply_plan(done.id)
    list(client.watch_plan(done.id))
    reach(client, moved, "running")
    return client.plan_moves(moves=[(start_movable(client, "b"), "b", "c")], cluster="what-if").id


def submit_once(client):
    return client.submit(real_job("here", "submitted-once"), request_id="once")


if __name__ == "__main__":
    with berth.Client() as client:
        wait_until(lambda: worker_has_joined(client))
        with closing(client.watch()) as events:
            once = client.wait(submit_once(client), timeout=60).id
            cursor = next(events).cursor
        finished = write_finished(client)
        write_unfinished(client)
        kept = {"once": once, "cursor": cursor, "tokens": write_limits_and_tokens(client), "plan": write_plans(client)}
        client.wait_many(finished, timeout=60)
    print(json.dumps(kept))
