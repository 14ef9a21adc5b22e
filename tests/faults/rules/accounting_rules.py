"""The checker's rule for accounting. It imports nothing of Berth."""

import bisect
from collections import Counter, defaultdict

from tests.faults.rules import pod_rules
from tests.faults.rules.device_rules import GPU, SHARE

TOLERANCE = 0.001
# A worker's job writes its own journal, after its shell has started and before it has ended.
_SELF_TIMED, _SHELL_SECONDS = "hosts", 1.0


class _Clock:
    """An agent's, which faults have set wrong at times."""

    def __init__(self):
        self.times, self.offsets = [0], [0]

    def shown_at(self, time):
        return time + self.offsets[max(bisect.bisect(self.times, time) - 1, 0)]

    def most_ahead(self, since, until):
        return max(self.offsets[bisect.bisect(self.times, since) - 1 : bisect.bisect(self.times, until)], default=0)


def _seconds(facts):
    """Return the least and the most time of each run, by the cases in docs/operating/records.md."""
    clocks = defaultdict(_Clock)
    for jump in facts.history.get("jumps", ()):
        if jump["member"] != _SELF_TIMED:  # There, a run is stamped by a process of its own.
            clocks[jump["member"]].times.append(jump["time"])
            clocks[jump["member"]].offsets.append(jump["offset"])
    bounds = {run.uid: each for run, *each in pod_rules.accountable_seconds(facts)}
    given_up = {told["uid"] for _, told, _ in facts.given_up}
    for job_id, runs in facts.real_runs.items():
        job = facts.jobs.get(job_id, {"runs": []})
        for run in runs:
            clock, true = clocks[run.cluster], run.end - run.start
            if not (clock.times[1:] or run.uid in given_up) or run.told == "nothing":
                bounds.setdefault(run.uid, (true, true))
                continue
            (told,) = (each for each in job["runs"] if each["uid"] == run.uid)
            # The ledger had heard of its end by the time that it recorded the next run, or ended the job.
            later = (each["recorded"] for each in job["runs"] if each["recorded"] > told["recorded"])
            heard = min(later, default=job["finished"])
            known = heard - told["recorded"]
            if run.uid in given_up:
                length = told["ended"] - max(clock.shown_at(run.start), told["recorded"]) if told["started"] else 0
                bounds[run.uid] = max(length, 0), max(length, 0)
            elif run.uid in bounds:  # The agent stamps only the end of a pod that is stopped.
                least, most = bounds[run.uid]
                ahead = 0 if least else clock.most_ahead(told["recorded"], heard)
                bounds[run.uid] = least, max(most, min(most + ahead, known))
            else:
                shown = max(clock.shown_at(run.end) - clock.shown_at(run.start), 0)
                bounds[run.uid] = min(shown, true), min(shown, max(known, true))
    return bounds


def _from_journals(facts):
    """Return the least and the most hours."""
    least, most, bounds = Counter(), Counter(), _seconds(facts)
    for job_id, runs in facts.real_runs.items():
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
                    for hours, seconds in zip((least, most), bounds[run.uid], strict=True):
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
