"""Setting and deleting shares and quotas, with all that must follow in the same transaction."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple

from berth_core.model import GPU, GPU_SHARE
from berth_core.queue.limits import Limit, overlaid
from berth_core.syntax.quantities import format_amounts
from berth_ledger import audit
from berth_ledger.db.database import Transaction
from berth_ledger.events import event_log
from berth_ledger.sharing import limits, pools, usage
from berth_ledger.sharing.limits import NO_POOL, LimitKind, Origin, Record


class Change(NamedTuple):
    kind: LimitKind
    pool: str  # Or NO_POOL.
    owner: str  # A user, or WHOLE_POOL.
    by: str
    reason: str = ""


def merge(transaction: Transaction, change: Change, amounts: Limit, *, last: bool = True) -> bool:
    """Set some resources and keep the rest. Return whether a record that names the pool overrides this one.

    A caller that makes many changes passes `last=False`, and then calls `settle` once for each pool.
    """
    pool = change.pool or pools.default(transaction)
    found = limits.records(transaction, change.kind, pool, change.owner)
    # A first record that names the default pool takes over from one that names none, and must not lift its limits.
    before = limits.prevailing(found) if change.pool else found.get(NO_POOL)
    kept = {name: origin for name, origin in before.origins.items() if name not in amounts} if before else {}
    _put(transaction, change, change.pool, overlaid(before.amounts if before else {}, amounts), kept)
    if last:
        settle(transaction, change.kind, pool)
    return not change.pool and pool in found and bool(found[pool].amounts)


def delete(transaction: Transaction, change: Change, resources: Collection[str] = (), *, last: bool = True) -> bool:
    """Remove some resources, or else all, from every record that bears on the pool. Return whether any was set."""
    pool = change.pool or pools.default(transaction)
    found = limits.records(transaction, change.kind, pool, change.owner)
    current = limits.prevailing(found)
    if GPU in resources:
        resources = {*resources, GPU_SHARE}
    # If the record in force goes, one that it overrode must not come to light.
    whole = not resources or (current is not None and current.amounts.keys() <= set(resources))
    changed = False
    for named, record in found.items():
        rest = {} if whole else {name: amount for name, amount in record.amounts.items() if name not in resources}
        if rest != record.amounts:
            _put(transaction, change, named, rest, record.origins)
            changed = True
    if changed and last:
        settle(transaction, change.kind, pool)
    return changed


def audited(transaction: Transaction, by: audit.Author, change: Change, verb: str) -> AbstractContextManager[None]:
    """Put what the block does to the owner's records in the audit trail."""
    pool = change.pool or pools.default(transaction)

    def look() -> audit.Values:
        found = limits.records(transaction, change.kind, pool, change.owner)
        in_force, values = limits.prevailing(found), dict[str, str]()
        for record in found.values():
            prefix = "" if record is in_force else "overridden."
            values |= {prefix + name: amount for name, amount in format_amounts(record.amounts).items()}
        return values

    return audit.change(transaction, by, f"{change.kind.name.lower()}.{verb}", f"{pool}/{change.owner}", look)


def _put(transaction: Transaction, change: Change, named: str, amounts: Limit, kept: Mapping[str, Origin]) -> None:
    origin = Origin(change.reason, change.by, transaction.now)
    record = Record(amounts, *origin, {name: kept.get(name, origin) for name in amounts})
    limits.put(transaction, change.kind, named, change.owner, record)


def settle(transaction: Transaction, kind: LimitKind, pool: str) -> None:
    if kind is LimitKind.QUOTA:
        usage.follow_quotas(transaction, pool)
    event_log.signal(transaction, event_log.POLICY_CHANGED)
