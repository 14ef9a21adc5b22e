"""Counts what a history holds, and adds up several. It imports nothing of Berth."""

import bisect
import itertools
from collections import Counter, defaultdict

from tests.faults.rules import (
    backfill_rules,
    device_rules,
    file_rules,
    operator_rules,
    pipeline_rules,
    pod_rules,
    sharing_rules,
)
from tests.faults.rules.facts import Facts, node_loads

# These spend much of their time waiting for their moment, so none of it counts as in force.
_LYING_IN_WAIT = ("crash-", "stall", "kill-rebalancers")


def count(history):
    """Return the counts under each title."""
    facts, faults = Facts(history), history.get("faults", [])
    jobs = [job for job in facts.jobs.values() if not facts.members[job["id"]]]
    plans, asked = history["plans"].values(), facts.asked.values()
    return {
        "faults that took effect": _with_sum(fault["kind"] for fault in faults),
        "faults that hit a worker": Counter(fault["kind"] for fault in faults if "worker" in fault["target"]),
        "jobs": _with_sum(job["state"] for job in jobs),
        "runs in the ledger": Counter(run["reason"] for job in jobs for run in job["runs"]),
        "starts in the journals": _starts(history, faults),
        "starts by cluster": Counter(run.cluster for runs in facts.runs.values() for run in runs),
        "the upgrade": upgrade_tally(facts),
        "sharing the fleet": sharing_rules.tally(facts),
        "backfill": backfill_rules.tally(facts),
        "transfers": file_rules.tally(facts),
        "jobs that a client changed": Counter(key for each in asked for key in ("released", "retried") if key in each),
        "starts of shares of a GPU": device_rules.tally(facts),
        "conditions of jobs and members": pipeline_rules.tally(facts),
        "real runs on workers": Counter(
            e["reason"] for e in history["journals"].get("hosts", ()) if e["event"] == "end"
        ),
        "operators": operator_rules.tally(facts),
        "disks that were filled": Counter(fault["target"] for fault in faults if fault["kind"] == "fill-disk"),
        "pods that ran": pod_rules.tally(facts),
        "plans": Counter(plan["state"] for plan in plans),
        "moves": Counter(move["state"] for plan in plans for move in plan["moves"]),
        "failed calls": history.get("errors", {}),
    }


def upgrade_tally(facts):
    if not (times := facts.history.get("upgraded")):
        return {}
    first, last = min(times.values()), max(times.values())
    runs = [run for runs in facts.runs.values() for run in runs]
    sent = [each for each in facts.history["submits"] if each["answers"] and each["acknowledged"] < first]
    starts = [facts.runs[job][0].start for each in sent for job in each["answers"][0] if facts.runs.get(job)]
    return {
        "starts on the release": sum(run.start < first for run in runs),
        "starts in the mixed fleet": sum(first <= run.start < last for run in runs),
        "runs that outlasted it": sum(run.start < first and last < run.end for run in runs),
        "jobs queued over the migration": sum(start > first for start in starts),
        "faults before its end": sum(fault["began"] < last for fault in facts.history["faults"]),
        "seconds": last - first,
    }


def add_up(reports):
    totals = defaultdict(Counter)
    for report in reports:
        for title, counts in report.items():
            for name, number in counts.items():
                so_far = totals[title][name]
                totals[title][name] = max(so_far, number) if name.startswith("most ") else so_far + number
    return totals


def show(report):
    for title, counts in report.items():
        print(title, *(f"  {name:<34}{round(number, 1):>9}" for name, number in sorted(counts.items())), sep="\n")
    starts = report["starts in the journals"]
    if starts["in all"] and starts["seconds of faults"]:
        during, in_force = (starts[name] / starts["in all"] for name in ("during the faults", "with a fault in force"))
        rate = starts["during the faults"] / starts["seconds of faults"]
        print(
            f"{during:.1%} of the starts came during the faults, {rate:.0f} a second; {in_force:.1%} with one in force"
        )


def _with_sum(names):
    counts = Counter(names)
    return {**counts, "in all": counts.total()}


def _starts(history, faults):
    first = min((fault["began"] for fault in faults), default=0)
    last = max((fault["healed"] for fault in faults), default=0)
    spans = sorted((each["began"], each["healed"]) for each in faults if not each["kind"].startswith(_LYING_IN_WAIT))
    begins = [began for began, _ in spans]
    reach = [0, *itertools.accumulate((healed for _, healed in spans), max)]  # The last healing of the first so many.
    counts = Counter({"in all": 0, "seconds of faults": last - first})
    for _, start, used, capacity in node_loads(history):
        counts["in all"] += 1
        counts["during the faults"] += first <= start["time"] < last
        counts["with a fault in force"] += start["time"] < reach[bisect.bisect(begins, start["time"])]
        counts["that filled their node"] += any(0 < most <= used[resource] for resource, most in capacity.items())
    return counts
