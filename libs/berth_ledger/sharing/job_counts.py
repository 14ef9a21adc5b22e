"""How many unfinished jobs each user has in each pool, a group as its members.

Only submitting, finishing and retrying change a count, with one statement for a batch. Placing a job writes nothing
here: the jobs that are queued are the unfinished ones that have no open run.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping

from berth_core.queue.limits import WHOLE_POOL
from berth_ledger.db import blocks
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import Kind

_INSERT = "INSERT INTO job_counts (owner, pool, unfinished)"
_OR_ADD = "ON CONFLICT (owner, pool) DO UPDATE SET unfinished = job_counts.unfinished + excluded.unfinished"


def add_new(transaction: Transaction, owner: str, by_pool: Mapping[str, int]) -> None:
    for pool, count in by_pool.items():
        transaction.execute(f"{_INSERT} VALUES (?, ?, ?) {_OR_ADD}", owner, pool, count)


def add(transaction: Transaction, job_ids: list[int], each: int) -> None:
    """`each` is -1 for jobs that have just finished, and 1 for finished ones that were queued again."""
    transaction.execute(
        f"""{_INSERT} SELECT owner, pool, ? * count(*) FROM jobs WHERE id IN ? AND kind != {Kind.GROUP:d}
        GROUP BY owner, pool {_OR_ADD}""",
        each,
        job_ids,
    )
    if each > 0:  # They may have come from another pool, which is no event for a job that is out of the queue.
        blocks.forget(transaction, job_ids)


def by_pool(transaction: Transaction, only: str | None = None) -> defaultdict[str, Counter[str]]:
    """Return the counts by pool and by user or WHOLE_POOL, or `only` those of one of them."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    if only in (None, WHOLE_POOL):
        for pool, jobs in transaction.query("SELECT pool, sum(unfinished) FROM job_counts GROUP BY pool"):
            counts[pool][WHOLE_POOL] = jobs
    if only != WHOLE_POOL:
        sql = "SELECT pool, owner, unfinished FROM job_counts WHERE unfinished > 0"
        rows = transaction.query(sql) if only is None else transaction.query(f"{sql} AND owner = ?", only)
        for pool, owner, jobs in rows:
            counts[pool][owner] = jobs
    return counts


def by_owner(transaction: Transaction) -> Counter[str]:
    sql = "SELECT owner, sum(unfinished) FROM job_counts WHERE unfinished > 0 GROUP BY owner"
    return Counter(dict(transaction.query(sql)))


def has_submitted(transaction: Transaction, user: str) -> bool:
    """A count stays when it reaches 0."""
    return bool(transaction.value("SELECT 1 FROM job_counts WHERE owner = ? LIMIT 1", user))
