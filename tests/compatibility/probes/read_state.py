"""Prints all that a mesh shows of what `write_state` stored. Its argument is what that program printed."""

import json
import sys
from contextlib import closing

import berth
from tests.compatibility.probes.command_line import berth_json
from tests.compatibility.probes.workload import output_of
from tests.compatibility.probes.write_state import submit_once


def by_name(items):
    return {item["name"]: item for item in items}


def owner_of(token):
    with berth.Client(token=token) as client:
        try:
            return client.usage().user
        except berth.AccessDeniedError:
            return None


def log_of(client, job_id):
    try:
        return output_of(client, job_id)
    except berth.BerthError as error:
        return f"error: {error}"


def events_after(client, cursor, job_id):
    with closing(client.watch(cursor=cursor, ids=[job_id])) as events:
        for event in events:
            yield event.state
            if event.state.is_final:
                return


def read(client, kept):
    jobs = {f"{job['name']} {job['id']}": job for job in berth_json("list") + berth_json("list", "--groups")}
    # These end while no service runs.
    jobs = {name: job for name, job in jobs.items() if not name.startswith("ends-unseen")}
    return {
        "jobs": {name: berth_json("get", job["id"]) for name, job in jobs.items()},
        "logs": {name: log_of(client, job["id"]) for name, job in jobs.items() if not job["group"]},
        "events": list(events_after(client, kept["cursor"], kept["once"])),
        "repeated submit": submit_once(client),
        "quota": berth_json("quota get", "ada"),
        "quota of the pool": berth_json("quota get", "--whole-pool"),
        "share": berth_json("share get", "ada"),
        "usage": berth_json("usage", "ada"),
        "pools": {pool.name: pool.state for pool in client.pools()},
        "cordons": {node.name: node.cordoned for node in client.nodes(cluster="what-if").nodes},
        "scale rules": {group["name"]: group["rule"] for group in berth_json("autoscale")},
        "tokens": by_name(berth_json("token list")),
        "owners of tokens": {name: owner_of(token) for name, token in kept["tokens"].items()},
        "plans": {plan.id: berth_json("moves show", plan.id) for plan in client.plans()},
    }


if __name__ == "__main__":
    with berth.Client(retry_seconds=0) as client:
        print(json.dumps(read(client, json.loads(sys.argv[1]))))
