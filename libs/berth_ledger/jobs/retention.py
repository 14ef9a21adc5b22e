"""Removes what has outlived its use. Each function is one short transaction, and storing a job does no work for it."""

from typing import NamedTuple

from berth_core.errors import NotFoundError
from berth_ledger import stored_logs
from berth_ledger.db import blocks
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind, is_needed
from berth_ledger.files import references
from berth_ledger.jobs import grids, groups
from berth_ledger.jobs.dependencies import conditions

_EVENTS = 200
_PLANS = 10
_REQUESTS = 1000
_SCANNED = 20_000
_FORGET_GIVEN_UP = "DELETE FROM given_up WHERE (SELECT id FROM jobs WHERE id = job_id) IS NULL"

RequestKey = tuple[str, str]  # The owner and the id.


class OldJob(NamedTuple):
    id: int
    kind: int
    runs: int


class TemplatePage(NamedTuple):
    used: set[int]
    last_job: int
    more: bool


def old_jobs(transaction: Transaction, seconds: float) -> list[OldJob]:
    """Return some that finished long enough ago, and that no unfinished job depends on. Members go with their group."""
    rows = transaction.query(
        f"""SELECT id, kind, runs FROM jobs j WHERE finished_at IS NOT NULL AND group_id IS NULL AND finished_at < ?
        AND NOT {is_needed("j")} ORDER BY finished_at LIMIT ?""",
        transaction.now - seconds,
        JOBS_PER_PIECE,
    )
    return [OldJob(*row) for row in rows]


def remove_jobs(transaction: Transaction, seconds: float) -> None:
    job_ids, run_ids, size = [], list[int](), 0
    for job_id, kind, runs in old_jobs(transaction, seconds):
        job_ids.append(job_id)
        run_ids += range(job_id * RUNS_PER_JOB + 1, job_id * RUNS_PER_JOB + runs + 1)
        size += 1 + (_remove_members(transaction, job_id) if kind == Kind.GROUP else runs // 2)
        if size >= JOBS_PER_PIECE:
            break
    transaction.execute("DELETE FROM runs WHERE id IN ?", run_ids)
    stored_logs.remove(transaction, "id IN ?", run_ids)
    references.remove_of(transaction, job_ids)
    conditions.remove_of(transaction, job_ids)
    transaction.execute("DELETE FROM job_changes WHERE job_id IN ?", job_ids)
    transaction.execute("DELETE FROM traces WHERE id IN ?", job_ids)
    transaction.execute("DELETE FROM jobs WHERE id IN ?", job_ids)
    blocks.forget(transaction, job_ids)
    transaction.execute(_FORGET_GIVEN_UP)


def _remove_members(transaction: Transaction, group_id: int) -> int:
    """Return how many went at once. Those of a large sweep are left to `remove_expired_members`."""
    first, last = groups.load(transaction, group_id).members
    transaction.execute("DELETE FROM job_groups WHERE id = ?", group_id)
    grids.remove(transaction, group_id)
    return _remove_piece(transaction, first, last)


def expired_members(transaction: Transaction) -> list[tuple[int, int]]:
    """Return a range of ids, if there is one, whose group has been removed."""
    return transaction.query("SELECT first_id, last_id FROM expired_members ORDER BY last_id LIMIT 1")


def remove_expired_members(transaction: Transaction) -> None:
    for first, last in expired_members(transaction):
        transaction.execute("DELETE FROM expired_members WHERE last_id = ?", last)
        _remove_piece(transaction, first, last)
        transaction.execute(_FORGET_GIVEN_UP)


def _remove_piece(transaction: Transaction, first: int, last: int) -> int:
    end = min(first + JOBS_PER_PIECE, last + 1)
    transaction.execute("DELETE FROM runs WHERE id >= ? AND id < ?", first * RUNS_PER_JOB, end * RUNS_PER_JOB)
    stored_logs.remove(transaction, "id >= ? AND id < ?", first * RUNS_PER_JOB, end * RUNS_PER_JOB)
    references.remove_between(transaction, first, end - 1)
    transaction.execute("DELETE FROM job_changes WHERE job_id >= ? AND job_id < ?", first, end)
    transaction.execute("DELETE FROM traces WHERE id >= ? AND id < ?", first, end)
    transaction.execute("DELETE FROM jobs WHERE id >= ? AND id < ?", first, end)
    blocks.forget(transaction, range(first, end))
    if end <= last:
        transaction.insert("expired_members", ("first_id", "last_id"), [(end, last)])
    return end - first


def no_longer_kept(transaction: Transaction, job_id: int) -> NotFoundError | None:
    """Return the error for a missing job, if it ever existed. Ids are given out with no gaps."""
    if not 0 < job_id <= transaction.last_number("job"):
        return None
    return not_kept(job_id)


def not_kept(job_id: int) -> NotFoundError:
    message = f'the job "{job_id}" has finished and is no longer kept. retention.jobSeconds sets how long jobs stay.'
    return NotFoundError("NO_SUCH_JOB", message)


def old_plans(transaction: Transaction, seconds: float) -> list[int]:
    """Return some plans of moves that ended long enough ago, or were made as long ago and never applied."""
    rows = transaction.query(
        """SELECT id FROM plans WHERE coalesce(finished_at, CASE WHEN applied_at IS NULL THEN created_at END) < ?
        LIMIT ?""",
        transaction.now - seconds,
        _PLANS,
    )
    return [plan_id for (plan_id,) in rows]


def remove_plans(transaction: Transaction, seconds: float) -> None:
    plan_ids = old_plans(transaction, seconds)
    transaction.execute("DELETE FROM moves WHERE plan_id IN ?", plan_ids)
    transaction.execute("DELETE FROM plans WHERE id IN ?", plan_ids)


def old_events(transaction: Transaction, seconds: float) -> list[int]:
    """Return only the very oldest, so that those that stay have no gap even if the clock has been set back."""
    old = []
    for number, happened_at in transaction.query("SELECT id, happened_at FROM events ORDER BY id LIMIT ?", _EVENTS):
        if happened_at >= transaction.now - seconds:
            break
        old.append(number)
    return old


def remove_events(transaction: Transaction, seconds: float) -> None:
    transaction.execute("DELETE FROM events WHERE id IN ?", old_events(transaction, seconds))


def spent_requests(
    transaction: Transaction, seconds: float, after: RequestKey
) -> tuple[list[RequestKey], RequestKey | None]:
    """Look at a page of requests. Return the old ones with no job left, and where to go on, or None at the end."""
    rows = transaction.query(
        """SELECT owner, request_id, received_at < ? AND (first_id = 0 OR
            (SELECT id FROM jobs WHERE id >= first_id AND id < first_id + id_count LIMIT 1) IS NULL)
        FROM requests WHERE (owner, request_id) > (?, ?) ORDER BY owner, request_id LIMIT ?""",
        transaction.now - seconds,
        *after,
        _REQUESTS,
    )
    return [(owner, name) for owner, name, spent in rows if spent], rows[-1][:2] if len(rows) == _REQUESTS else None


def remove_requests(transaction: Transaction, seconds: float, spent: list[RequestKey]) -> None:
    for owner in {owner for owner, _ in spent}:
        transaction.execute(
            # Since it was found, another process may have removed it, and its owner used the id anew.
            "DELETE FROM requests WHERE owner = ? AND request_id IN ? AND received_at < ?",
            owner,
            [name for whose, name in spent if whose == owner],
            transaction.now - seconds,
        )


def templates_after(transaction: Transaction, after: int) -> list[int]:
    rows = transaction.query("SELECT id FROM templates WHERE id > ? ORDER BY id LIMIT ?", after, _SCANNED)
    return [template_id for (template_id,) in rows]


def templates_in_use(transaction: Transaction, after_job: int) -> TemplatePage:
    """Return the templates of a page of jobs."""
    rows = transaction.query(
        """SELECT template_id, max(id), count(*)
        FROM (SELECT id, template_id FROM jobs WHERE id > ? ORDER BY id LIMIT ?) page GROUP BY template_id""",
        after_job,
        _SCANNED,
    )
    last = max((row[1] for row in rows), default=after_job)
    return TemplatePage({row[0] for row in rows}, last, sum(row[2] for row in rows) == _SCANNED)


def remove_templates(transaction: Transaction, unused: list[int], up_to_job: int, since_event: int = 0) -> None:
    """Remove templates that no job up to an id used, but for those that a later job or an update has taken since."""
    revived = transaction.query("SELECT DISTINCT template_id FROM jobs WHERE id > ?", up_to_job)
    sql = "DELETE FROM templates WHERE id IN ? AND chosen_at <= ?"
    transaction.execute(sql, list(set(unused) - {row[0] for row in revived}), since_event)
