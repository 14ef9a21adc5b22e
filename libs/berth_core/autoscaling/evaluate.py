"""Evaluates the rules of all host groups together, since a waiting job counts towards one group only."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from berth_core.autoscaling.estimator import Machines, Waiting
from berth_core.autoscaling.rules import COUNTED_SECONDS, Advice, History, Host, JobKey, ScaleRule, advise
from berth_core.placement.pipeline import Pipeline


def evaluate(
    rules: Iterable[ScaleRule],
    hosts: Sequence[Host],
    waiting: Iterable[Waiting],
    histories: Mapping[str, History],
    now: float,
    filters: Pipeline,
    default_pool: str = "",
) -> tuple[list[Advice], dict[str, History]]:
    """Return each group's advice, by name, and the histories to pass next time if all of it is acted on."""
    ordered = sorted(rules, key=lambda rule: rule.name)
    members = {
        rule.name: [host for host in hosts if host.attributes.get(rule.attribute) == rule.name] for rule in ordered
    }
    after = {name: histories.get(name, History(now)).updated(group, now) for name, group in members.items()}
    machines = {rule.name: Machines(rule, filters, default_pool) for rule in ordered if rule.shortfall}
    shares = _share_out(waiting, machines, after, now)
    advice = []
    for rule in ordered:
        name = rule.name
        reach, provided = _packed(machines[name], shares[name], after[name]) if shares.get(name) else ({}, 0)
        shortfall = max(0, max(reach.values(), default=0) - provided)
        verdict, history = advise(rule, members[name], after[name], shortfall, now)
        after[name] = _counting(history, [key for key, count in reach.items() if count <= provided + verdict.add])
        advice.append(verdict)
    return advice, after


def settled_jobs(histories: Mapping[str, History], now: float) -> set[JobKey]:
    """Return the jobs whose hosts have come, and that may not ask again yet."""
    requests = (request for history in histories.values() for request in history.requests)
    return {key for each in requests if not each.missing and now < each.at + COUNTED_SECONDS for key in each.jobs}


def _share_out(
    waiting: Iterable[Waiting], machines: Mapping[str, Machines], histories: Mapping[str, History], now: float
) -> dict[str, list[Waiting]]:
    """Jobs stay with the group whose hosts they await, so that later jobs are packed into the room they leave."""
    settled = settled_jobs(histories, now)
    awaiting: dict[JobKey, str] = {}
    let_down: dict[str, set[JobKey]] = {name: set() for name in histories}
    for name, history in histories.items():
        for request in history.requests:
            if request.pending:
                awaiting |= dict.fromkeys(request.jobs, name)
            elif request.failure and now < request.at + COUNTED_SECONDS:
                let_down[name].update(request.jobs)
    # By name, except that a group whose request has lately failed comes after the others.
    order = sorted(machines, key=lambda name: max((each.failed_at for each in histories[name].requests), default=0))
    shares: dict[str, list[Waiting]] = {name: [] for name in machines}
    for job in waiting:
        if job.id not in settled:
            for name in [awaiting[job.id]] if job.id in awaiting else order:
                if name in machines and job.id not in let_down[name] and machines[name].could_run(job):
                    shares[name].append(job)
                    break
    return shares


def _packed(machines: Machines, jobs: Sequence[Waiting], history: History) -> tuple[dict[JobKey, int], int]:
    """Return how many hosts it takes to reach each job, and how many need not be asked for."""
    counted = {key for request in history.requests if request.pending for key in request.jobs}
    # Some of the counted jobs' hosts may have only just joined. Those jobs must not ask again.
    old = machines.pack([job for job in jobs if job.id in counted])
    reach = old if all(job.id in counted for job in jobs) else machines.pack(jobs)
    return reach, max([history.promised, *old.values()])


def _counting(history: History, covered: Sequence[JobKey]) -> History:
    """Charge to the latest pending request those of these jobs that no pending one has."""
    pending = [index for index, request in enumerate(history.requests) if request.pending]
    known = {key for index in pending for key in history.requests[index].jobs}
    if not (fresh := [key for key in covered if key not in known]):
        return history
    requests = list(history.requests)
    requests[pending[-1]] = replace(requests[pending[-1]], jobs=(*requests[pending[-1]].jobs, *fresh))
    return replace(history, requests=tuple(requests))
