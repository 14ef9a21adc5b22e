"""What open runs count against quotas. The table is kept only for pools that have a quota, so others pay nothing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import msgspec

from berth_core.model import JobState, decode_shape
from berth_core.queue.limits import WHOLE_POOL, charge_of, exceeded
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.sharing import limits
from berth_ledger.sharing.limits import LimitKind


def charge(
    transaction: Transaction, pool: str, job_ids: Sequence[int], gangs: Collection[Sequence[int]] = ()
) -> set[int]:
    """Charge the queued ones of these jobs, in order, and return those that a quota keeps out.

    Some may be the members of waiting `gangs`. Those of one gang are all charged, or all kept out.
    """
    rows = transaction.query(
        f"""SELECT j.id, j.owner, t.shape FROM jobs j JOIN templates t ON t.id = j.template_id
        WHERE j.id IN ? AND j.state = {JobState.QUEUED:d} AND (j.held = 0 OR j.id IN ?)""",
        list(job_ids),
        [member for members in gangs for member in members],
    )
    charges = {shape: charge_of(decode_shape(shape)) for shape in {row[2] for row in rows}}
    asked = {job_id: (owner, charges[shape]) for job_id, owner, shape in rows}
    owners = {row[1] for row in rows}
    members_of = {members[0]: members for members in gangs}
    for first, members in members_of.items():
        owner, total = asked[first][0], Counter[str]()
        for member in members:
            total.update(asked.pop(member)[1])
        asked[first] = owner, total
    quotas = limits.in_force(transaction, LimitKind.QUOTA, pool, owners)
    own_quotas = {owner: quotas.of(owner) for owner in owners}
    used = _load(transaction, pool, owners)
    kept_out: set[int] = set()
    for job_id in filter(asked.__contains__, job_ids):
        owner, amounts = asked[job_id]
        if exceeded(own_quotas[owner], used[owner], amounts) or exceeded(quotas.of_pool, used[WHOLE_POOL], amounts):
            kept_out.update(members_of.get(job_id, (job_id,)))
        else:
            used[owner].update(amounts)
            used[WHOLE_POOL].update(amounts)
    if len(kept_out) < len(rows):
        _store(transaction, pool, used)
    return kept_out


def refund(transaction: Transaction, job_ids: list[int]) -> None:
    """Give back what these jobs were charged. Their pools must have quotas."""
    if not job_ids:
        return
    for pool, returned in add_up(transaction, "j.id IN ?", job_ids).items():
        used = _load(transaction, pool, returned)
        _store(transaction, pool, {owner: used[owner] - amounts for owner, amounts in returned.items()})


def of_open_runs(
    transaction: Transaction, pools: Sequence[str], owner: str | None = None
) -> dict[str, defaultdict[str, Counter[str]]]:
    """Add up the jobs that hold room, as `add_up` does, or those of one user. A group's row has no run."""
    holding = f"j.id IN (SELECT id / {RUNS_PER_JOB} FROM runs WHERE ended_at IS NULL) AND j.pool IN ?"
    if owner is None or owner == WHOLE_POOL:
        return add_up(transaction, holding, list(pools))
    return add_up(transaction, f"{holding} AND j.owner = ?", list(pools), owner)


def follow_quotas(transaction: Transaction, pool: str, *, afresh: bool = False) -> None:
    """Start to keep a pool's usage with its first quota, and stop with its last."""
    has_quotas = limits.any_in_force(transaction, LimitKind.QUOTA, pool)
    if not afresh and has_quotas == transaction.value("SELECT has_quotas FROM pools WHERE name = ?", pool):
        return
    transaction.execute("UPDATE pools SET has_quotas = ? WHERE name = ?", int(has_quotas), pool)
    transaction.execute("DELETE FROM usage WHERE pool = ?", pool)
    if has_quotas and (used := of_open_runs(transaction, [pool])):
        _store(transaction, pool, used[pool])


def add_up(transaction: Transaction, condition: str, *values: object) -> dict[str, defaultdict[str, Counter[str]]]:
    """Return the charges of the jobs `j` that meet a condition, by pool and by user or WHOLE_POOL."""
    rows = transaction.query(
        f"""SELECT s.pool, s.owner, t.shape, s.jobs FROM (SELECT j.pool, j.owner, j.template_id, count(*) AS jobs
            FROM jobs j WHERE {condition} GROUP BY j.pool, j.owner, j.template_id) s
        JOIN templates t ON t.id = s.template_id""",
        *values,
    )
    totals: dict[str, defaultdict[str, Counter[str]]] = {}
    for pool, owner, shape, jobs in rows:
        amounts, by_user = charge_of(decode_shape(shape), jobs), totals.setdefault(pool, defaultdict(Counter))
        by_user[owner].update(amounts)
        by_user[WHOLE_POOL].update(amounts)
    return totals


def _load(transaction: Transaction, pool: str, owners: Collection[str]) -> defaultdict[str, Counter[str]]:
    sql = "SELECT owner, amounts FROM usage WHERE pool = ? AND owner IN ?"
    rows = transaction.query(sql, pool, [*owners, WHOLE_POOL])
    return defaultdict(Counter, {owner: Counter(msgspec.json.decode(amounts)) for owner, amounts in rows})


def _store(transaction: Transaction, pool: str, used: Mapping[str, Counter[str]]) -> None:
    transaction.execute("DELETE FROM usage WHERE pool = ? AND owner IN ?", pool, list(used))
    rows = [(pool, owner, msgspec.json.encode(dict(amounts)).decode()) for owner, amounts in used.items() if amounts]
    transaction.insert("usage", ("pool", "owner", "amounts"), rows)
