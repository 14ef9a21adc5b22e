"""The checker's rules for cordons and give-ups. It imports nothing of Berth.

To every other rule, a run that an operator gave up ends at that moment: see `Facts`. These judge the rest of its life.
"""

from collections import Counter, defaultdict

from tests.faults.rules.facts import covers


def _placed_on_cordoned(facts):
    """A run that was recorded before the cordon's answer may still start."""
    cordons = defaultdict(list)
    for cordon in facts.history.get("cordons", ()):
        cordons[cordon["cluster"]].append(cordon)
    for job in facts.jobs.values():
        for run in job["runs"]:
            for cordon in cordons[run["cluster"]]:
                if cordon["closed"] < run["recorded"] < cordon["opened"] and covers(cordon, run):
                    yield f"run {run['uid']} was recorded on {run['cluster']}/{run['node']} while that was cordoned"


def _ran_again(facts):
    for job_id, runs in facts.real_runs.items():
        if (facts.request_by_id(job_id) or {}).get("at_most_once") and len(runs) > 1:
            yield f"job {job_id} may run at most once, and started {len(runs)} times"
    for job_id, told, give_up in facts.given_up:
        job = facts.jobs[job_id]
        if facts.forfeits(job, give_up) and _was_hit_by_the_call(told, give_up) and told is not job["runs"][-1]:
            yield f"job {job_id} was placed again after {told['uid']} was given up for good"


def _outlived_give_up(facts):
    """Berth says that a run may be alive for as long as it may."""
    for job_id, told, give_up in facts.given_up:
        for run in facts.real_runs.get(job_id, ()):
            if run.uid == told["uid"] and _was_hit_by_the_call(told, give_up) and run.end > give_up["confirmed"]:
                yield f"run {run.uid} of job {job_id} was given up, and lived on after Berth took it for stopped"


def _was_hit_by_the_call(told, give_up):
    """The agent of a host also gives up what was recorded while the call was on its way."""
    return told["recorded"] < give_up["asked"]


def tally(facts):
    """Count what the rules had to judge."""
    counts = Counter({"cordons": len(facts.history.get("cordons", ())), "runs given up": len(facts.given_up)})
    for job_id, told, give_up in facts.given_up:
        runs = facts.real_runs.get(job_id, ())
        counts["of at-most-once jobs"] += bool((facts.request_by_id(job_id) or {}).get("at_most_once"))
        counts["with --fail"] += give_up["fail"]
        counts["that overlapped the next"] += any(
            old.uid == told["uid"] and old.start < new.start < old.end for old in runs for new in runs
        )
    return counts


RULES = {"placed-on-cordoned": _placed_on_cordoned, "ran-again": _ran_again, "outlived-give-up": _outlived_give_up}
