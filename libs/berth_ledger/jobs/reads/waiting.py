"""Sorts a pool's queued jobs into sets whose jobs wait alike, so that one can be explained for many."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from berth_core.model import JobState
from berth_ledger.db import blocks
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import BLOCKED, Kind
from berth_ledger.jobs import gangs
from berth_runtime.turns import paced

_BLOCKS_AT_ONCE = 8
_HIGHEST_ID = 2**62


class Likeness(NamedTuple):
    """All that an explanation's cause depends on, but for a job's place in its owner's queue."""

    owner: str
    unit_id: int = 0  # A gang, or a job for which room is kept.
    gated: bool = False
    blocked: int = 0  # Bits of Waits.
    delayed: bool = False
    shape: bytes = b""
    priority: int = 0


class Alike(NamedTuple):
    likeness: Likeness
    size: int
    ids: str  # With commas, in no order. Most are never looked at.


def after(transaction: Transaction, pool: str, last: int, holder_ids: Sequence[int]) -> tuple[list[Alike], int | None]:
    """Return some of the queued jobs that follow an id, and the id to go on after, or None at the end."""
    tests = {"states": blocks.has_any(int(JobState.QUEUED)), "pools": blocks.has_any(pool)}
    ranges = blocks.worth_reading(transaction, tests, last + 1, _HIGHEST_ID, backwards=False)
    some, rows = list(islice(ranges, _BLOCKS_AT_ONCE)), []
    for low, high in paced(some):
        rows += transaction.query(
            f"""SELECT s.owner, s.gated_by, s.holder, s.blocked, s.delayed, t.shape, t.priority, sum(s.jobs),
            string_agg(s.ids, ',') FROM (
                SELECT owner, CASE WHEN held = 0 THEN -1 ELSE coalesce(group_id, 0) END AS gated_by,
                CASE WHEN id IN ? THEN id ELSE 0 END AS holder, waits & {BLOCKED} AS blocked,
                CASE WHEN message != '' OR (runs > 0 AND not_before > ?) THEN 1 ELSE 0 END AS delayed,
                CASE WHEN held = 0 THEN template_id END AS template, count(*) AS jobs,
                string_agg(CAST(id AS TEXT), ',') AS ids
                FROM jobs WHERE id BETWEEN ? AND ? AND state + 0 = {JobState.QUEUED:d} AND kind != {Kind.GROUP:d}
                AND pool || '' = ? GROUP BY 1, 2, 3, 4, 5, 6
            ) s LEFT JOIN templates t ON t.id = s.template GROUP BY 1, 2, 3, 4, 5, 6, 7""",
            list(holder_ids),
            transaction.now,
            low,
            high,
            pool,
        )
    group_ids = {row[1] for row in rows if row[1] > 0}
    gang_ids = gangs.among(transaction, group_ids)
    waits: dict[int, int] = dict(transaction.query("SELECT id, waits FROM jobs WHERE id IN ?", list(group_ids)))
    found = []
    for owner, gated_by, holder, blocked, delayed, shape, priority, size, ids in paced(rows):
        if gated_by >= 0:
            blocked |= waits.get(gated_by, 0) & BLOCKED
            likeness = Likeness(owner, gated_by if gated_by in gang_ids and not blocked else 0, True, blocked)
        elif delayed:
            likeness = Likeness(owner, delayed=True)
        else:
            likeness = Likeness(owner, holder, shape=shape, priority=priority)
        found.append(Alike(likeness, int(size), ids))
    return found, some[-1][1] if len(some) == _BLOCKS_AT_ONCE else None
