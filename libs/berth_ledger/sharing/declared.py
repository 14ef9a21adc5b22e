"""Makes pools' states and limits match what a file declares."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from berth_core.errors import RefusedError
from berth_core.model import GPU, GPU_SHARE
from berth_core.queue.limits import Limit
from berth_core.syntax.quantities import format_amounts
from berth_ledger import audit
from berth_ledger.db.database import Transaction
from berth_ledger.sharing import limit_changes, limits, pools
from berth_ledger.sharing.limit_changes import Change
from berth_ledger.sharing.limits import LimitKind
from berth_ledger.sharing.pools import PoolState


class DeclaredPool(NamedTuple):
    state: PoolState | None  # None leaves it as it is.
    limits: Mapping[LimitKind, Mapping[str, Limit]]  # All that the pool is to have, by user or WHOLE_POOL.


class Difference(NamedTuple):
    pool: str
    kind: LimitKind | None  # None for the pool's state.
    owner: str
    resource: str
    before: str  # Empty if it is not set.
    after: str


def compare(transaction: Transaction, declared: Mapping[str, DeclaredPool]) -> list[Difference]:
    return [each for name, pool in declared.items() for each in _compare(transaction, name, pool)]


def _compare(transaction: Transaction, name: str, pool: DeclaredPool) -> Iterator[Difference]:
    if pool.state and (state := pools.state(transaction, name)) != pool.state:
        yield Difference(name, None, "", "", state.name.lower(), pool.state.name.lower())
    for kind, wanted in pool.limits.items():
        stored = limits.in_force(transaction, kind, name).records
        for owner in sorted({*stored, *wanted}):
            if stored.get(owner) == wanted.get(owner):
                continue
            before, after = format_amounts(stored.get(owner, {})), format_amounts(wanted.get(owner, {}))
            for resource in sorted({*before, *after}):
                if before.get(resource) != after.get(resource):
                    yield Difference(name, kind, owner, resource, before.get(resource, ""), after.get(resource, ""))


def removals(differences: list[Difference]) -> str:
    """Say what would be removed, if anything."""
    if not (removed := [each for each in differences if not each.after]):
        return ""
    pool, kind, owner, resource, before, _ = removed[0]
    what = f"{kind.name.lower()} of {owner or 'all users'}" if kind else ""
    more = f", and {len(removed) - 1:,} more" * (len(removed) > 1)
    return f'the file leaves out {resource}={before} from the {what} in pool "{pool}"{more}'


def apply(
    transaction: Transaction, declared: Mapping[str, DeclaredPool], author: audit.Author, prune: bool
) -> list[Difference]:
    differences = compare(transaction, declared)
    if not prune and (removed := removals(differences)):
        remedy = "See them with --dry-run. Then add them to the file, or remove them with --prune."
        raise RefusedError("WOULD_REMOVE_LIMITS", f"nothing was changed: {removed}. {remedy}")
    by_limit: dict[Change, list[Difference]] = {}
    acts = []
    for each in differences:
        if each.kind:
            by_limit.setdefault(Change(each.kind, each.pool, each.owner, author.name, author.reason), []).append(each)
        else:
            pools.set_state(transaction, each.pool, PoolState[each.after.upper()])
            acts.append(audit.Act("pool.set-state", each.pool, {"state": each.before}, {"state": each.after}))
    for change, changed in by_limit.items():
        wanted = declared[change.pool].limits[change.kind].get(change.owner, {})
        acts.append(_change_limit(transaction, change, changed, wanted))
    for kind, pool in {(change.kind, change.pool) for change in by_limit}:
        limit_changes.settle(transaction, kind, pool)
    if acts:
        audit.note_all(transaction, author, acts)
    return differences


def _change_limit(transaction: Transaction, change: Change, changed: list[Difference], wanted: Limit) -> audit.Act:
    """Amounts that already match are not set again, and so keep who set them and why."""
    before = {each.resource: each.before for each in changed if each.before}
    after = {each.resource: each.after for each in changed if each.after}
    if after:
        amounts = {name: amount for name, amount in wanted.items() if (GPU if name == GPU_SHARE else name) in after}
        limit_changes.merge(transaction, change, amounts, last=False)
    if dropped := before.keys() - after.keys():
        limit_changes.delete(transaction, change, dropped, last=False)
    action = f"{change.kind.name.lower()}.{'set' if after else 'delete'}"
    return audit.Act(action, f"{change.pool}/{change.owner}", before, after)
