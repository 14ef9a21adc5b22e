"""The checker's rules for jobs that wait for others. It imports nothing of Berth.

No client retries a job of a pipeline, so each ends once, and the final states say what became of each condition.
"""

import math
from collections import Counter
from typing import NamedTuple

from tests.faults.rules.facts import FINAL

KINDS = ("success", "failure", "any", "each")


class Condition(NamedTuple):
    kind: str
    outcome: str  # "met", "ruled out" or "open".
    since: float  # When that was settled.


def _ended(facts, job):
    """When the ledger says that it ended, or later if a journal shows a run of it after that."""
    if job["state"] not in FINAL:
        return math.inf
    runs = [run for each in (job, *facts.members[job["id"]]) for run in facts.runs.get(each["id"], ())]
    return max([job["finished"], *(run.end for run in runs)])


def _settle(facts, kind, awaited):
    last = max(_ended(facts, job) for job in awaited)
    spoilt = [_ended(facts, job) for job in awaited if job["state"] in ("failed", "cancelled")]
    if kind in ("success", "each") and spoilt:
        return Condition(kind, "ruled out", min(spoilt))
    if any(job["state"] not in FINAL for job in awaited):
        return Condition(kind, "open", math.inf)
    is_met = kind != "failure" or any(job["state"] == "failed" for job in awaited)
    return Condition(kind, "met" if is_met else "ruled out", last)


def _conditions(facts, job):
    """Return those of a job or a member. A group's are its members'."""
    found = []
    for kind, names in (facts.request_of(job) or {}).get("after", ()):
        awaited = [facts.named[name] for name in names if name in facts.named]  # Another rule names a lost job.
        if kind == "each":
            awaited = [
                each for group in awaited for each in facts.members[group["id"]] if each["index"] == job["index"]
            ]
        if awaited:
            found.append(_settle(facts, kind, awaited))
    return found


def _waiters(facts):
    for job in facts.jobs.values():
        if not facts.members[job["id"]] and (conditions := _conditions(facts, job)):
            yield job, conditions


def is_ruled_out(facts, job):
    return any(condition.outcome == "ruled out" for condition in _conditions(facts, job))


def _started_early(facts):
    for job, conditions in _waiters(facts):
        for run in facts.runs.get(job["id"], ())[:1]:
            for kind, outcome, since in conditions:
                if outcome != "met":
                    yield f"job {job['id']} started, though its {kind} condition is {outcome}"
                elif run.start < since:
                    yield f"job {job['id']} started {since - run.start:.3f} s before its {kind} condition was met"


def _waited_in_vain(facts):
    cancels = set(facts.history["cancels"])
    for job, conditions in _waiters(facts):
        ruled_out = [since for _, outcome, since in conditions if outcome == "ruled out"]
        if job["state"] not in FINAL and not job["runs"]:
            if ruled_out:
                yield f"job {job['id']} still waits for a condition that is ruled out"
            elif all(condition.outcome == "met" for condition in conditions):
                yield f"job {job['id']} still waits, though its conditions are met"
        # A gang's failure also cancels members, but only those that had runs.
        by_berth = job["state"] == "cancelled" and not job["runs"] and cancels.isdisjoint([job["id"], job["group"]])
        if by_berth and job["finished"] < min(ruled_out, default=math.inf):
            yield f"job {job['id']} was cancelled while its conditions could still be met"


def tally(facts):
    """Count what the rules had to judge."""
    counts = Counter()
    for job, conditions in _waiters(facts):
        for kind, outcome, _ in conditions:
            counts[f"started after {kind}"] += job["id"] in facts.runs
            counts[f"ruled out by {kind}"] += outcome == "ruled out"
    return +counts


RULES = {"started-early": _started_early, "waited-in-vain": _waited_in_vain}
