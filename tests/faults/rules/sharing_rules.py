"""The checker's rules for quotas, gangs and preemption. It imports nothing of Berth."""

import itertools
import math
from collections import Counter, defaultdict

from tests.faults.rules import device_rules
from tests.faults.rules.device_rules import GPU, SHARE, WHOLE

POOL = ""  # In place of a user's name, as in the ledger.
# How long a broken gang may run on. Faults come one upon another, and each can hold the order to stop up.
STRAGGLER_SECONDS = 60


def _in_thousandths(amounts):
    """Whole GPUs and shares count as one amount."""
    rest = {resource: amount for resource, amount in amounts.items() if resource not in (GPU, SHARE)}
    return rest if rest == amounts else rest | {SHARE: WHOLE * amounts.get(GPU, 0) + amounts.get(SHARE, 0)}


def _charge(requests):
    return {"count": 1} | {resource: n for resource, n in _in_thousandths(requests).items() if resource != "pods"}


def _charged_for(request):
    """Only the default pool has quotas."""
    return [] if request.get("pool") else [request["user"], POOL]


def _name(owner):
    return owner or "the pool"


def _quota_loads(facts):
    """Yield each start twice, with its user's and then the pool's use and quota just after it, over all clusters."""
    quotas = facts.history["quotas"]
    runs = [run for runs in facts.runs.values() for run in runs]
    changes = [(run.start, True, run) for run in runs] + [(run.end, False, run) for run in runs]
    used = defaultdict(Counter)
    for _, starts, run in sorted(changes, key=lambda change: change[:2]):
        request = facts.request_by_id(run.job)
        for owner in _charged_for(request) if request else [POOL]:
            if starts:
                used[owner].update(_charge(run.requests))
                fallback = {} if owner == POOL else quotas.get("default", {})
                yield run, owner, used[owner], _in_thousandths(fallback | quotas.get(owner, {}))
            else:
                used[owner].subtract(_charge(run.requests))


def _over_quota(facts):
    for run, owner, used, quota in _quota_loads(facts):
        for resource, most in quota.items():
            if used[resource] > most:
                yield f"{run.uid} took {_name(owner)} to {used[resource]} {resource}, with a quota of {most}"


def _seconds_in_part(attempt, size):
    """Return for how long some members ran after another had failed, been stopped or been left out."""
    breaks = [run.end for run in attempt.runs if run.reason not in ("completed", "alive")]
    if len(attempt.runs) < size:
        breaks += [run.start for run in attempt.runs]
    return max(run.end for run in attempt.runs) - min(breaks) if breaks else 0


def _gang_in_part(facts):
    for gang, attempts in facts.gangs.items():
        size = facts.request_by_id(gang)["members"]
        for number, attempt in enumerate(attempts, 1):
            which = f"attempt {number} of gang {gang}"
            if len(attempt.recorded) != size:
                yield f"{which} was recorded for {len(attempt.recorded)} of its {size} members"
            if len(clusters := {run["cluster"] for run in attempt.recorded}) > 1:
                yield f"{which} is spread over {sorted(clusters)}"
            if (seconds := _seconds_in_part(attempt, size)) > STRAGGLER_SECONDS:
                yield f"{which} ran on in part {'for ever' if seconds == math.inf else f'for {seconds:.0f} s'}"
        started = [attempt.runs for attempt in attempts if attempt.runs]
        for old, new in itertools.pairwise(started):
            if min(run.start for run in new) < max(run.end for run in old):
                yield f"gang {gang} started again as {new[0].uid} while its last attempt ran"
        last = [run.reason for run in started[-1]] if started else []
        if facts.jobs[gang]["state"] == "succeeded" and last != ["completed"] * size:
            yield f"gang {gang} of {size} succeeded, though its last attempt ended as {last}"


def _retry_taken(facts):
    """A retry is spent only on a run that really failed, and so never on a preemption."""
    for job in facts.jobs.values():
        if attempts := facts.gangs.get(job["group"] or job["id"]):
            failures = sum(attempt.failed for attempt in attempts)
        elif facts.members[job["id"]]:
            continue
        else:
            failures = sum(run.reason == "failed" for run in facts.runs.get(job["id"], ()))
        forfeited = job["id"] in facts.forfeited  # The ledger counts that as its last failure.
        if (counted := facts.history["failures"].get(job["id"], 0)) > failures + forfeited:
            yield f"job {job['id']} failed {failures} times, and the ledger counts {counted}"
        request = facts.request_of(job)
        if request and job["state"] == "failed" and failures <= request["retries"] and not forfeited:
            yield f"job {job['id']} is failed after {failures} failures, with {request['retries']} retries"


def _usage_drifted(facts):
    for number, books in enumerate(facts.history["books"], 1):
        due = defaultdict(Counter)
        for request in filter(None, map(facts.request_by_id, books["open_runs"])):
            for owner in _charged_for(request):
                due[owner].update(_charge(request["requests"]))
        for owner in due.keys() | books["usage"].keys():
            if (kept := Counter(_in_thousandths(books["usage"].get(owner, {})))) != due[owner]:
                yield f"reading {number} charges {_name(owner)} {dict(kept)} for open runs of {dict(due[owner])}"


def _hold_left(facts):
    return (f"room is still kept for job {job_id}" for job_id in facts.history["books"][-1]["holds"])


def _held_back(facts):
    """Return, by a quota's owner, the single jobs that awaited their first start while it had no room for them."""
    arrivals = sorted(
        (request["acknowledged"], job_id)
        for job_id in facts.runs
        if (request := facts.request_by_id(job_id)) and not request["members"] and not request.get("after")
    )[::-1]
    waiting, held = defaultdict(lambda: defaultdict(list)), defaultdict(set)  # The first by owner and by size.
    for run, owner, used, quota in _quota_loads(facts):
        while arrivals and arrivals[-1][0] <= run.start:
            _, job_id = arrivals.pop()
            request = facts.request_by_id(job_id)
            for each in _charged_for(request):
                waiting[each][tuple(_charge(request["requests"]).items())].append(job_id)
        for size, jobs in waiting[owner].items():
            if any(used[resource] + amount > quota.get(resource, math.inf) for resource, amount in size):
                held[owner].update(job_id for job_id in jobs if facts.runs[job_id][0].start > run.start)
                jobs.clear()
    return held


def tally(facts):
    """Count what the rules had to judge."""
    attempts = [(facts.request_by_id(gang)["members"], each) for gang, some in facts.gangs.items() for each in some]
    held_back = _held_back(facts)
    preempted = [run for runs in facts.runs.values() for run in runs if run.told == "preempted"]
    longest = max((_seconds_in_part(attempt, size) for size, attempt in attempts), default=0)
    return {
        "gangs that ran": sum(any(attempt.runs for attempt in some) for some in facts.gangs.values()),
        "gang attempts that ran": sum(bool(attempt.runs) for _, attempt in attempts),
        "gang attempts that failed": sum(attempt.failed for _, attempt in attempts),
        "gang attempts started in part": sum(0 < len(attempt.runs) < size for size, attempt in attempts),
        "most seconds run in part": round(longest, 1),
        "preempted runs": len(preempted),
        "preempted runs of gangs": sum(facts.jobs[run.job]["group"] in facts.gangs for run in preempted),
        "jobs held by a user's quota": sum(len(jobs) for owner, jobs in held_back.items() if owner != POOL),
        "jobs held by the pool's quota": len(held_back[POOL]),
        "readings of the usage table": len(facts.history["books"]),
    }


def _proves_nothing(facts):
    counts = tally(facts)
    needed = ("gangs that ran", "preempted runs", "jobs held by a user's quota")
    yield from (f"there were no {name}" for name in needed if not counts[name])
    if not device_rules.tally(facts)["beside another"]:
        yield "there were no shares of one GPU at once"


RULES = {
    "over-quota": _over_quota,
    "gang-in-part": _gang_in_part,
    "retry-taken": _retry_taken,
    "usage-drifted": _usage_drifted,
    "hold-left": _hold_left,
    "proves-nothing": _proves_nothing,
}
