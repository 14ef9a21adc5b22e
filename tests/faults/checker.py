"""Judges and adds up saved histories: `python -m tests.faults.checker HISTORY...`. It imports nothing of Berth."""

import json
import math
import sys
from collections import Counter
from pathlib import Path

from tests.faults import report
from tests.faults.rules import (
    accounting_rules,
    backfill_rules,
    device_rules,
    file_rules,
    operator_rules,
    pipeline_rules,
    sharing_rules,
)
from tests.faults.rules.facts import FINAL, Facts, node_loads

_SHOWN_PER_RULE = 5
_YIELDED = ("preempted", "moved")
_FREE = (*_YIELDED, "given_up")


def _lost(facts):
    stored = {job["name"] for job in facts.jobs.values()}
    for submit in facts.history["submits"]:
        for ids in submit["answers"]:
            if len(ids) != len(submit["jobs"]):
                yield f"request {submit['request']} got {len(ids)} ids for {len(submit['jobs'])} jobs"
            for job_id, entry in zip(ids, submit["jobs"], strict=False):
                if facts.jobs.get(job_id, {}).get("name") != entry["name"]:
                    yield f"{entry['name']} was acknowledged as job {job_id}, and is not there"
                elif len(facts.members[job_id]) < entry["members"]:
                    yield f"group {job_id} has {len(facts.members[job_id])} of its {entry['members']} members"
        # A request that was never answered may or may not have been stored, but not in part.
        if not submit["answers"] and len({entry["name"] in stored for entry in submit["jobs"]}) > 1:
            yield f"only a part of request {submit['request']} was stored"


def _doubled(facts):
    for submit in facts.history["submits"]:
        if len(set(map(tuple, submit["answers"]))) > 1:
            yield f"request {submit['request']} got different answers: {submit['answers']}"
    for name, count in Counter(job["name"] for job in facts.jobs.values()).items():
        if count > 1:
            yield f"{name} is stored {count} times"
    for job in facts.jobs.values():
        request = facts.request_of(job)
        if request is None or len(facts.members[job["id"]]) > request["members"]:
            yield f"job {job['id']} is more than any client asked for"


def _unfinished(facts):
    return (f"job {job['id']} is still {job['state']}" for job in facts.jobs.values() if job["state"] not in FINAL)


def _two_live_runs(facts):
    for job_id, runs in facts.runs.items():
        for position, later in enumerate(runs):
            for earlier in runs[:position]:
                if later.start < earlier.end:
                    yield f"job {job_id} started as {later.uid} while {earlier.uid} ran in {earlier.cluster}"


def _started_twice(facts):
    starts = Counter((run.cluster, run.uid) for runs in facts.real_runs.values() for run in runs)
    return (f"{cluster} started {uid} {count} times" for (cluster, uid), count in starts.items() if count > 1)


def _too_many_starts(facts):
    for job in facts.jobs.values():
        if job["id"] in facts.gangs:
            starts = sum(bool(attempt.runs) and not attempt.was_free for attempt in facts.gangs[job["id"]])
        elif job["group"] in facts.gangs:
            continue
        else:
            starts = sum(run.told not in _FREE for run in facts.runs.get(job["id"], ()))
        if (request := facts.request_of(job)) and starts > request["retries"] + 1:
            yield f"job {job['id']} started {starts} times with {request['retries']} retries"


def _overbooked(facts):
    for cluster, start, used, capacity in node_loads(facts.history):
        for resource, amount in used.items():
            if amount > capacity.get(resource, 0) and resource != device_rules.SHARE:
                yield f"{start['uid']} took {cluster}/{start['node']} to {amount} {resource}"


def _alive_after_cancel(facts):
    for read in facts.history["reads"]:
        if read["state"] == "cancelled":
            for job_id in [read["id"], *(member["id"] for member in facts.members[read["id"]])]:
                for run in facts.runs.get(job_id, ()):
                    if run.end > read["time"]:
                        yield f"job {job_id} ran as {run.uid} after a client read it as cancelled"


def _final_state_changed(facts):
    for read in facts.history["reads"]:
        state = facts.jobs.get(read["id"], {}).get("state", "missing")
        if read["state"] in FINAL and state != read["state"]:
            yield f"job {read['id']} was read as {read['state']}, and is now {state}"


def _disagrees(facts):
    cancels = set(facts.history["cancels"])
    for job_id in facts.runs.keys() - facts.jobs.keys():
        yield f"job {job_id} ran, and the ledger does not have it"
    for job in facts.jobs.values():
        request = facts.request_of(job)
        if job["state"] not in FINAL or request is None:
            continue  # Other rules name these.
        members = facts.members[job["id"]]
        cancelled = job["group"] in cancels or any(
            each["id"] in cancels or pipeline_rules.is_ruled_out(facts, each) for each in (job, *members)
        )
        if members:
            evidence = sorted({member["state"] for member in members})
            allowed = {
                "succeeded": evidence == ["succeeded"],
                "failed": "failed" in evidence,
                "cancelled": cancelled and evidence != ["succeeded"],
            }
        else:
            runs = facts.runs.get(job["id"], [])
            yield from _compare_runs(facts, job, runs)
            if job["group"] in facts.gangs:
                continue  # Its state follows from its gang's attempts, which other rules judge.
            evidence = [run.reason for run in runs if run.told not in _FREE]
            allowed = {
                "succeeded": evidence[-1:] == ["completed"] and evidence.count("completed") == 1,
                "failed": evidence == ["failed"] * (request["retries"] + 1)
                or (job["id"] in facts.forfeited and job["runs"][-1]["reason"] in ("given_up", "results_not_stored")),
                "cancelled": cancelled and "completed" not in evidence,
            }
        if not allowed[job["state"]]:
            yield f"job {job['id']} is {job['state']} after {evidence}, with {'a' if cancelled else 'no'} cancel"


def _compare_runs(facts, job, runs):
    in_gang = job["group"] in facts.gangs
    stops = ["cancelled", *_YIELDED, *["group_failed"] * in_gang]  # A journal has all these as cancelled.
    real = {(run.cluster, run.node, run.uid): run.reason for run in runs}
    told = {(run["cluster"], run["node"], run["uid"]): run["reason"] for run in job["runs"]}
    for run in job["runs"]:
        if (key := (run["cluster"], run["node"], run["uid"])) not in real and _was_kept_from_starting(facts, run):
            del told[key]
    for key in real.keys() | told.keys():
        fitting = {None: ["reservation_lost", *stops], "cancelled": stops}.get(real.get(key), [real.get(key)])
        if told.get(key) not in fitting:
            yield f"run {key[2]} of job {job['id']} is {told.get(key)} in the ledger, {real.get(key)} in the journal"


def _was_kept_from_starting(facts, run):
    if run["reason"] == "refused" and run["cluster"] == "kubernetes":  # A server that is starting forbids the binding.
        restarts = (each for each in facts.history["faults"] if each["kind"] == "api-server-restart")
        return any(each["began"] < run["ended"] and run["recorded"] < each["healed"] for each in restarts)
    if run["reason"] == "refused":
        return facts.met_a_full_disk(run["node"], run["recorded"], run["ended"])
    return run["reason"] == "given_up" and any(told is run for _, told, _ in facts.given_up)


def _ended_by_accident(facts):
    """Each run that a journal shows as stopped needs a cause in the ledger, and somebody or something behind that."""
    cancels, victims = set(facts.history["cancels"]), set(facts.history["victims"])
    moved = {move["job"] for plan in facts.history["plans"].values() for move in plan["moves"]}
    for job_id, runs in facts.runs.items():
        group = facts.jobs.get(job_id, {}).get("group")
        for run in runs:
            causes = {
                "cancelled": not cancels.isdisjoint([job_id, group]),
                "preempted": run.uid in victims,
                "moved": job_id in moved,
                "group_failed": bool(group),
            }
            if run.reason == "cancelled" and not causes.get(run.told):
                yield f"run {run.uid} of job {job_id} was stopped with no cause; the ledger says {run.told}"


def _left_over(facts):
    clusters = {cluster["name"]: cluster for cluster in facts.history["clusters"]}
    for name in facts.history["nodes"]:
        cluster = clusters.get(name)
        if not (cluster and cluster["ready"]):
            yield f"{name} does not say what it holds"
        elif cluster["runs"] or cluster["reserved"] or any(cluster["used"].values()):
            yield f"{name} has {cluster['runs']} runs and {cluster['reserved']} reservations, using {cluster['used']}"
    for job_id, runs in facts.real_runs.items():
        yield from (f"run {run.uid} of job {job_id} never ended" for run in runs if run.end == math.inf)
    yield from (f"the pod {name} is still there" for name in facts.history.get("pods", ()))


def _miscounted_moves(facts):
    """Each move that is done stopped its job once, and only one that failed may have stopped it besides."""
    moves = Counter((move["job"], move["state"]) for plan in facts.history["plans"].values() for move in plan["moves"])
    for job_id in facts.runs.keys() | {job_id for job_id, _ in moves}:
        stops, done = sum(run.told == "moved" for run in facts.runs.get(job_id, ())), moves[job_id, "done"]
        if not done <= stops <= done + moves[job_id, "failed"]:
            yield f"job {job_id} was stopped {stops} times for {done} moves"
    for plan_id, plan in facts.history["plans"].items():
        if plan["state"] not in ("succeeded", "halted"):
            yield f"plan {plan_id} is still {plan['state']}"


def _started_while_held(facts):
    for job_id, runs in facts.runs.items():
        if runs[0].start < (facts.request_by_id(job_id) or {}).get("released", -math.inf):
            yield f"job {job_id} started as {runs[0].uid} before any client released it"


RULES = {
    "lost": _lost,
    "doubled": _doubled,
    "unfinished": _unfinished,
    "two-live-runs": _two_live_runs,
    "started-twice": _started_twice,
    "too-many-starts": _too_many_starts,
    "overbooked": _overbooked,
    "alive-after-cancel": _alive_after_cancel,
    "final-state-changed": _final_state_changed,
    "disagrees": _disagrees,
    "ended-by-accident": _ended_by_accident,
    "left-over": _left_over,
    "miscounted-moves": _miscounted_moves,
    "started-while-held": _started_while_held,
    **accounting_rules.RULES,
    **backfill_rules.RULES,
    **file_rules.RULES,
    **device_rules.RULES,
    **sharing_rules.RULES,
    **pipeline_rules.RULES,
    **operator_rules.RULES,
    "trouble": lambda facts: facts.history["troubles"],
}


def check(history):
    """Return the violations of each rule that is broken."""
    facts = Facts(history)
    return {name: found for name, rule in RULES.items() if (found := list(rule(facts)))}


def judge(history):
    """Print the verdict, and return an exit status."""
    violations = check(history)
    for name in RULES:
        found = violations.get(name, [])
        print(f"  {name:<30}{len(found):>7}", *found[:_SHOWN_PER_RULE], sep="\n      ")
    print("FAILED" if violations else "every rule holds")
    return int(bool(violations))


def main(files):
    reports, failed = [], []
    for file in files:
        history = json.loads(Path(file).read_text())
        print(f"violations in {file}")
        if judge(history):
            failed.append(file)
        reports.append(report.count(history))
    print(f"totals of {len(files)} {'history' if len(files) == 1 else 'histories'}")
    report.show(report.add_up(reports))
    print(*(f"a rule is broken in {file}" for file in failed), "FAILED" if failed else "every rule holds", sep="\n")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else "usage: python -m tests.faults.checker HISTORY...")
