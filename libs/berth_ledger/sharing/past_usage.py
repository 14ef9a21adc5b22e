"""Users' past usage, for the pools that have a half-life.

The transaction that records or ends runs also changes their users' records, so each run counts once, however short.
"""

from collections.abc import Collection

import msgspec

from berth_core.queue.limits import WHOLE_POOL
from berth_core.queue.past_usage import NO_PAST, Means, PastUsage, Record
from berth_ledger.db.database import Transaction
from berth_ledger.sharing import usage


def note_runs(transaction: Transaction, job_ids: list[int], sign: int) -> None:
    """`sign` is 1 for jobs whose runs were just recorded, and -1 if they have just ended."""
    if not job_ids:
        return
    for pool, by_user in usage.add_up(transaction, "j.id IN ?", job_ids).items():
        users = by_user.keys() - {WHOLE_POOL}
        if past := load(transaction, pool, users):
            for user in users:
                past.add(user, by_user[user], transaction.now, sign)
            _store(transaction, pool, past)


def set_half_life(transaction: Transaction, pool: str, half_life: float | None) -> None:
    """It applies from now on. Without one the records stay, and the time until one returns counts as idle."""
    before = _half_life(transaction, pool)
    if half_life == before or not (so_far := before or half_life):
        return
    past = PastUsage(so_far, _records(transaction, pool))
    held = dict(usage.of_open_runs(transaction, [pool]).get(pool, ())) if half_life else {}
    for user in {*past.records, *held} - {WHOLE_POOL}:
        past.set_held(user, held.get(user, {}), transaction.now)
    _store(transaction, pool, past)
    transaction.execute("UPDATE pools SET half_life = ? WHERE name = ?", half_life, pool)


def load(transaction: Transaction, pool: str, users: Collection[str] | None = None) -> PastUsage | None:
    """Return the past of all a pool's users or of some, or None if the pool keeps none."""
    half_life = _half_life(transaction, pool)
    return PastUsage(half_life, _records(transaction, pool, users)) if half_life else None


def means(transaction: Transaction, pool: str, users: Collection[str] | None = None) -> Means:
    past = load(transaction, pool, users)
    return past.means(transaction.now) if past else NO_PAST


def faded(transaction: Transaction) -> dict[str, set[str]]:
    """Return, by pool, the users whose records are no longer needed."""
    pools = transaction.query("SELECT name, half_life FROM pools WHERE half_life IS NOT NULL")
    pasts = {pool: PastUsage(half_life, _records(transaction, pool)) for pool, half_life in pools}
    return {pool: users for pool, past in pasts.items() if (users := past.faded(transaction.now))}


def remove_faded(transaction: Transaction, pool: str, users: Collection[str]) -> None:
    if past := load(transaction, pool, users):  # Some may have started a run since they were found.
        sql = "DELETE FROM past_usage WHERE pool = ? AND owner IN ?"
        transaction.execute(sql, pool, list(past.faded(transaction.now)))


def _half_life(transaction: Transaction, pool: str) -> float | None:
    half_life: float | None = transaction.value("SELECT half_life FROM pools WHERE name = ?", pool)
    return half_life


def _records(transaction: Transaction, pool: str, users: Collection[str] | None = None) -> dict[str, Record]:
    only = [] if users is None else [list(users)]
    sql = f"SELECT owner, record FROM past_usage WHERE pool = ? {'AND owner IN ?' * len(only)}"
    return {owner: msgspec.json.decode(record, type=Record) for owner, record in transaction.query(sql, pool, *only)}


def _store(transaction: Transaction, pool: str, past: PastUsage) -> None:
    transaction.execute("DELETE FROM past_usage WHERE pool = ? AND owner IN ?", pool, list(past.records))
    rows = [(pool, owner, msgspec.json.encode(record).decode()) for owner, record in past.records.items()]
    transaction.insert("past_usage", ("pool", "owner", "record"), rows)
