"""The checker's rule for jobs that borrow held room. It imports nothing of Berth.

A loan is a time in which both the ledger and the agent held all of a node for one job. So any other that starts there
in that time has borrowed room.
"""

import math
from collections import defaultdict

_GRACE_SECONDS = 30


def _latest_end(facts, run):
    limit = (facts.request_by_id(run.job) or {}).get("time_limit")
    return run.start + limit + _GRACE_SECONDS if limit else math.inf


def _borrowers(facts):
    """Yield each with its loan, and the time by which the runs in the holder's way had to end."""
    on_node = defaultdict(list)
    for runs in facts.real_runs.values():
        for run in runs:
            on_node[run.cluster, run.node].append(run)
    for loan in facts.history.get("loans", ()):
        runs = [run for run in on_node[loan["cluster"], loan["node"]] if run.job != loan["holder"]]
        if ends := [_latest_end(facts, run) for run in runs if run.start <= loan["since"] < run.end]:
            yield from ((run, loan, max(ends)) for run in runs if loan["since"] < run.start < loan["until"])


def _outstayed_loan(facts):
    for run, loan, due in _borrowers(facts):
        if (end := max(run.end, _latest_end(facts, run))) > due:
            late = "for ever" if end == math.inf else f"by {end - due:.0f} s"
            yield f"run {run.uid} of job {run.job} took room held for job {loan['holder']}, and could delay it {late}"


def tally(facts):
    """Count what the rule had to judge."""
    jobs = {run.job for run, _, _ in _borrowers(facts)}
    return {
        "holds that lent": len(facts.history.get("loans", ())),
        "backfilled jobs": len(jobs),
        "backfilled members of gangs": sum(facts.jobs.get(job, {}).get("group") in facts.gangs for job in jobs),
    }


RULES = {"outstayed-loan": _outstayed_loan}
