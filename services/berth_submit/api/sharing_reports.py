"""Reads pools, limits and usage from one snapshot of the ledger, as the API shows them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from berth_api.v1 import sharing_pb2 as pb
from berth_core.model import GPU, WHOLE_GPU
from berth_core.queue.limits import (
    COUNT,
    DEFAULT_USER,
    RANKED_RESOURCES,
    WHOLE_POOL,
    Limit,
    Limits,
    amount_of,
    dominant_share,
)
from berth_core.queue.past_usage import Means, past_dru
from berth_core.syntax.quantities import MAX_AMOUNT
from berth_ledger.db.database import Transaction
from berth_ledger.sharing import job_counts, limits, past_usage, pools, usage
from berth_ledger.sharing.limits import LimitKind
from berth_runtime.config.schema import Pool
from berth_submit.reply_size import fitting
from berth_submit.views import write_time


class Scope(NamedTuple):
    """The pools that a report covers, and the one at its top level."""

    pools: Sequence[Pool]
    top: Pool


def of_pools(transaction: Transaction, wanted: Sequence[Pool]) -> list[pb.Pool]:
    counts, default = pools.count_jobs(transaction, [pool.name for pool in wanted]), pools.default(transaction)
    return [
        pb.Pool(
            name=pool.name,
            purpose=pool.purpose,
            state=pb.PoolState.ValueType(pools.state(transaction, pool.name)),
            is_default=pool.name == default,
            dru_mode=pool.dru_mode,
            preempts=pool.preemption is not None,
            default_time_limit_seconds=pool.time_limits.for_job(0),
            max_time_limit_seconds=pool.time_limits.greatest,
            queued=counts[pool.name][0],
            running=counts[pool.name][1],
        )
        for pool in wanted
    ]


def of_limit(transaction: Transaction, kind: LimitKind, owner: str, scope: Scope) -> pb.LimitReport:
    found = {}
    for name in (pool.name for pool in scope.pools):
        found[name] = pb.Limit(pool=name, amounts=_limit_of(limits.in_force(transaction, kind, name, [owner]), owner))
        if record := limits.prevailing(limits.records(transaction, kind, name, owner)):
            when = write_time(record.changed_at)
            found[name].MergeFrom(
                pb.Limit(own=record.amounts, reason=record.reason, changed_by=record.changed_by, change_time=when)
            )
        fall_back = (
            None if owner == WHOLE_POOL else limits.prevailing(limits.records(transaction, kind, name, DEFAULT_USER))
        )
        origins = {**(fall_back.origins if fall_back else {}), **(record.origins if record else {})}
        for resource in origins.keys() & found[name].amounts.keys():
            origin = origins[resource]
            change = pb.LimitChange(user=origin.changed_by, reason=origin.reason, time=write_time(origin.changed_at))
            found[name].changes[resource].CopyFrom(change)
    return pb.LimitReport(user=owner, limit=found[scope.top.name], pools=found.values())


def of_usage(transaction: Transaction, owner: str | None, scope: Scope, after: str) -> pb.GetUsageResponse:
    """Report on one owner, or with None on a page of the users who have jobs, limits or past usage."""
    names, only = [pool.name for pool in scope.pools], None if owner is None else [owner]
    shares = {name: limits.in_force(transaction, LimitKind.SHARE, name, only) for name in names}
    quotas = {name: limits.in_force(transaction, LimitKind.QUOTA, name, only) for name in names}
    used, unfinished = usage.of_open_runs(transaction, names, owner), job_counts.by_pool(transaction, owner)
    pasts = {
        pool.name: past_usage.means(transaction, pool.name, None if owner == WHOLE_POOL else only)
        for pool in scope.pools
        if pool.usage_half_life_seconds
    }

    def in_pool(user: str, pool: Pool) -> pb.Usage:
        amounts = used[pool.name][user] if pool.name in used else Counter()
        share = _limit_of(shares[pool.name], user)
        past = _past_of(pasts[pool.name], user, pool.dru_mode) if pool.name in pasts else None
        return pb.Usage(
            pool=pool.name,
            used={resource: min(amount, MAX_AMOUNT) for resource, amount in amounts.items()},
            share=share,
            quota=_limit_of(quotas[pool.name], user),
            dru=float(dominant_share(amounts, share, pool.dru_mode)),
            queued=unfinished[pool.name][user] - amounts[COUNT],
            running=amounts[COUNT],
            past_used=past,
            past_dru=None if past is None else past_dru(past, share, pool.dru_mode),
        )

    known = {
        user
        for name in names
        for by_user in (shares[name].records, quotas[name].records, unfinished[name], pasts.get(name, ()))
        for user in by_user
    }
    users = only or sorted(user for user in known - {WHOLE_POOL} if user > after)
    reports = fitting(
        pb.UsageReport(user=user, usage=in_pool(user, scope.top), pools=[in_pool(user, pool) for pool in scope.pools])
        for user in users
    )
    return pb.GetUsageResponse(reports=reports, next_page_token=reports[-1].user if len(users) > len(reports) else "")


def _past_of(means: Means, owner: str, mode: str) -> dict[str, float]:
    parts = means.values() if owner == WHOLE_POOL else [means.get(owner, {})]
    totals = {name: sum(amount_of(part, name) for part in parts) for name in (COUNT, *RANKED_RESOURCES[mode])}
    return {name: total / WHOLE_GPU if name == GPU else total for name, total in totals.items() if total}


def _limit_of(in_force: Limits, owner: str) -> Limit:
    return in_force.of_pool if owner == WHOLE_POOL else in_force.of(owner)
