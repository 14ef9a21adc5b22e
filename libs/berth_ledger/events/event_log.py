"""The ordered record of changes. One row covers all the jobs that one write changed in the same way."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from berth_ledger.db import blocks
from berth_ledger.db.database import Transaction

# An event's kind is the JobState that its jobs reached, or this: they were queued already, and their pool's queue
# must read them again.
RELEASED = 100
# These name no job. Each pool's queue must read its state and limits again, or its holds.
POLICY_CHANGED, HOLDS_CHANGED = 101, 102
_JOBS_PER_EVENT = 10_000


class Event(NamedTuple):
    id: int  # They count up without a gap, in the order of commits.
    kind: int
    job_ids: tuple[int, ...]


def emit(transaction: Transaction, kind: int, job_ids: Sequence[int]) -> None:
    for start in range(0, len(job_ids), _JOBS_PER_EVENT):
        some = job_ids[start : start + _JOBS_PER_EVENT]
        # Not take_numbers, whose answer would cost a round trip.
        transaction.execute("UPDATE counters SET value = value + 1 WHERE name = 'event'")
        transaction.execute(
            """INSERT INTO events (id, kind, job_ids, happened_at)
            SELECT value, ?, ?, ? FROM counters WHERE name = 'event'""",
            int(kind),
            struct.pack(f"<{len(some)}q", *some),
            transaction.now,
        )
        blocks.forget(transaction, some)
        transaction.announce("events")


def signal(transaction: Transaction, kind: int) -> None:
    emit(transaction, kind, [0])


def latest(transaction: Transaction) -> int:
    return transaction.last_number("event")


def after(transaction: Transaction, cursor: int, limit: int) -> list[Event]:
    rows = transaction.query("SELECT id, kind, job_ids FROM events WHERE id > ? ORDER BY id LIMIT ?", cursor, limit)
    return [Event(number, kind, struct.unpack(f"<{len(packed) // 8}q", packed)) for number, kind, packed in rows]
