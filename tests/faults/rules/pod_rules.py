"""What the checker knows of the cluster with a real API server. It imports nothing of Berth."""

import math
from collections import Counter

CLUSTER = "kubernetes"


def accountable_seconds(facts):
    """Yield each pod's run with the least and the most time that may be accounted for it.

    Kubernetes keeps whole seconds, counted from a pod's admission. The record of a pod that is stopped goes with the
    pod, so an agent that was away then knows only that it has ended by now, and perhaps not that it ever ran.
    """
    journal = facts.history["journals"].get(CLUSTER, ())
    admitted = {entry["uid"]: entry["admitted"] for entry in journal if entry["event"] == "start"}
    for run in _runs(facts):
        since = math.floor(admitted[run.uid])
        if run.reason in ("completed", "failed"):
            whole = math.floor(run.end) - since
            yield run, min(whole, run.end - admitted[run.uid]), whole
        else:
            yield run, 0, max(run.end, facts.jobs.get(run.job, {}).get("finished", 0)) - since


def tally(facts):
    runs = _runs(facts)
    counts = Counter(run.reason for run in runs)
    counts["in gangs"] = sum(facts.jobs.get(run.job, {}).get("group") in facts.gangs for run in runs)
    counts["retries"] = sum(facts.runs[run.job][0] is not run for run in runs)
    return counts


def _runs(facts):
    return [run for runs in facts.runs.values() for run in runs if run.cluster == CLUSTER]
