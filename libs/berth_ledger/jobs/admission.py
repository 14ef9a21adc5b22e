"""Refuses work that a pool's state or its quotas would never let start."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from berth_core.errors import RefusedError
from berth_core.queue.limits import COUNT, Limit, amount_of, charge_of, exceeded
from berth_core.syntax.quantities import format_amounts
from berth_ledger import idempotency
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import inputs, writes
from berth_ledger.sharing import limits
from berth_ledger.sharing.limits import LimitKind
from berth_ledger.sharing.pools import PoolState


def submit(transaction: Transaction, submission: writes.Submission, named: inputs.Named | None = None) -> range:
    """Store the jobs unless one is refused. In one transaction, so that none gets in after a stop was answered."""
    check(transaction, submission.request.owner, _demands(submission))
    is_new = bool(named) and idempotency.earlier_answer(transaction, submission.request) is None
    ids = writes.submit(transaction, submission)
    if named and is_new:
        inputs.add(transaction, ids, named)
    return ids


def check(transaction: Transaction, owner: str, demands: Iterable[tuple[str, Mapping[str, int]]]) -> None:
    """A demand is a pool, and the charge of one job or one whole gang. They are not read unless a pool can refuse."""
    states: dict[str, int] = dict(
        transaction.query(f"SELECT name, state FROM pools WHERE has_quotas = 1 OR state = {PoolState.STOPPED:d}")
    )
    if not states:
        return
    caps: dict[str, tuple[Limit, Limit]] = {}
    for pool, charge in demands:
        if pool not in states:
            continue
        if states[pool] == PoolState.STOPPED:
            remedy = f'Use another pool, or ask an administrator to run "berth pools start {pool}".'
            raise _refusal("POOL_STOPPED", f'the pool "{pool}" is stopped. {remedy}')
        if pool not in caps:
            quotas = limits.in_force(transaction, LimitKind.QUOTA, pool, [owner])
            caps[pool] = quotas.of(owner), quotas.of_pool
        own, shared = caps[pool]
        _require_within(own, charge, f'the quota of {owner} in pool "{pool}"', f"{owner} --pool {pool}")
        _require_within(shared, charge, f'the quota of the whole pool "{pool}"', f"--whole-pool --pool {pool}")


def _demands(submission: writes.Submission) -> Iterator[tuple[str, Mapping[str, int]]]:
    gangs = {position: policy.size for position, policy in submission.groups.items() if policy.gang}
    for position, members in submission.members.items():
        charge = sum((charge_of(template.shape) for _, template in members), Counter[str]())
        yield submission.templates[position].shape.rules.pool, charge
    sized = (
        (template.shape, gangs.get(position, 1))
        for position, template in enumerate(submission.templates)
        if position not in submission.members
    )
    for shape, size in dict.fromkeys(sized):
        yield shape.rules.pool, charge_of(shape, size)


def _require_within(quota: Limit, charge: Mapping[str, int], title: str, arguments: str) -> None:
    if (resource := exceeded(quota, {}, charge)) is None:
        return
    asked, most = format_amounts(charge)[resource], format_amounts(quota)[resource]
    what = "a gang" if charge.get(COUNT, 1) > 1 else "a job"
    first = "Use another pool" if amount_of(quota, resource) == 0 else "Ask for less"
    raise _refusal(
        "EXCEEDS_QUOTA",
        f"{what} needs {resource}={asked}, and {title} is {resource}={most}, so it could never start. "
        f'{first}, or ask an administrator to run "berth quota set {arguments} {resource}={asked}".',
    )


def _refusal(reason: str, problem: str) -> RefusedError:
    return RefusedError(reason, f"nothing was queued: {problem}")
