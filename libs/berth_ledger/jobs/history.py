"""Who has held, released or updated a job. A change to a group is kept once, with the group."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from berth_core.jobspec.updates.revision import Difference
from berth_ledger.db.database import Transaction

KEPT_CHANGES = 50  # For each job.


class Author(NamedTuple):
    user: str
    token: str  # Its name.
    call: str  # Random. A call that writes in pieces is noted once.
    person: str = ""


class Change(NamedTuple):
    user: str
    token: str
    person: str
    time: float
    differences: list[Difference]


def note(transaction: Transaction, author: Author, differences: Mapping[int, Sequence[Difference]]) -> None:
    sql = "SELECT job_id FROM job_changes WHERE job_id IN ? AND call_id = ?"
    noted = {job_id for (job_id,) in transaction.query(sql, list(differences), author.call)}
    differences = {job_id: some for job_id, some in differences.items() if job_id not in noted}
    sql = "SELECT job_id, max(number) FROM job_changes WHERE job_id IN ? GROUP BY job_id"
    latest: dict[int, int] = dict(transaction.query(sql, list(differences)))
    transaction.insert(
        "job_changes",
        ("job_id", "number", "changed_by", "changed_with", "call_id", "person", "changed_at", "differences"),
        [
            (job_id, latest.get(job_id, 0) + 1, *author, transaction.now, msgspec.json.encode(some).decode())
            for job_id, some in differences.items()
        ],
    )
    for job_id, number in latest.items():
        if number >= KEPT_CHANGES:
            sql = "DELETE FROM job_changes WHERE job_id = ? AND number <= ?"
            transaction.execute(sql, job_id, number + 1 - KEPT_CHANGES)


def of_job(transaction: Transaction, job_id: int) -> list[Change]:
    """Oldest first."""
    sql = """SELECT changed_by, changed_with, person, changed_at, differences FROM job_changes
    WHERE job_id = ? ORDER BY number"""
    return [
        Change(user, token, person, time, msgspec.json.decode(differences, type=list[Difference]))
        for user, token, person, time, differences in transaction.query(sql, job_id)
    ]
