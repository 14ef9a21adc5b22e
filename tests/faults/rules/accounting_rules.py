"""The checker's rule for accounting. It imports nothing of Berth."""

from collections import Counter

from tests.faults.rules import pod_rules
from tests.faults.rules.device_rules import GPU, SHARE

TOLERANCE = 0.001
# A worker's job writes its own journal, after its shell has started and before it has ended.
_SELF_TIMED, _SHELL_SECONDS = "hosts", 1.0


def _from_journals(facts):
    """Return the least and the most hours. They differ only on Kubernetes."""
    least, most = Counter(), Counter()
    pods = {run.uid: bounds for run, *bounds in pod_rules.accountable_seconds(facts)}
    for job_id, runs in facts.runs.items():
        user = (facts.request_by_id(job_id) or {}).get("user")
        for run in runs:
            asked = Counter(run.requests)
            rates = {
                "cpu_hours": asked["cpu"] / 1000,
                "gpu_hours": asked[GPU] + asked[SHARE] / 1000,
                "memory_gib_hours": asked["memory"] / 2**30,
            }
            for field, rate in rates.items():
                if rate and (run.cluster != _SELF_TIMED or field == "cpu_hours"):
                    for hours, seconds in zip((least, most), pods.get(run.uid, [run.end - run.start] * 2), strict=True):
                        hours[user, run.cluster, field] += rate * seconds / 3600
    return least, most


def _misaccounted(facts):
    """Each reading has the rows of a report by user and cluster."""
    least, real = _from_journals(facts)
    self_timed = sum(run["cluster"] == _SELF_TIMED for job in facts.jobs.values() for run in job["runs"])
    for when, rows in facts.history.get("accounting", {}).items():
        told = Counter()
        for row in rows:
            for field in ("cpu_hours", "gpu_hours", "memory_gib_hours"):
                told[row["user"], row["cluster"], field] += row[field]
        for key in sorted(real.keys() | told.keys(), key=str):
            user, cluster, field = key
            slack = self_timed * _SHELL_SECONDS / 3600 if cluster == _SELF_TIMED else 0
            if not least[key] * (1 - TOLERANCE) <= told[key] <= real[key] * (1 + TOLERANCE) + slack:
                yield f"{when}, {user} has {told[key]:.6g} {field} in {cluster}, and {real[key]:.6g} by its journal"


RULES = {"misaccounted": _misaccounted}
