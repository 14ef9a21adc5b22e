"""Whose results a job starts with. A group has its inputs for all its members."""

from collections.abc import Mapping
from typing import NamedTuple

from berth_core.errors import RefusedError
from berth_core.jobspec.files import files_of
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.files import references
from berth_ledger.files.references import Role
from berth_ledger.jobs import groups

_MEMBERS_PER_PAGE = 1000
_RESULTS = f"""jobs j JOIN job_files f ON f.job_id = j.id AND f.role = {Role.RESULTS:d}
    LEFT JOIN archives a ON a.id = f.archive_id WHERE j.id BETWEEN ? AND ? AND j.state + 0 = {JobState.SUCCEEDED:d}"""
_WHY_GONE = "have expired or were deleted"

Named = Mapping[int, Mapping[str, Dependency]]  # By position in a submission, and by name. Each names one job.


class Source(NamedTuple):
    """The job or group that an input comes from."""

    id: int
    by_index: bool = False  # A member gets only the results of the member with its index.


class Part(NamedTuple):
    """One job's results."""

    folder: str  # Within the input's own: a member's index, or nothing.
    job_id: int
    digest: str


def add(transaction: Transaction, ids: range, inputs: Named) -> None:
    """Store those of a submission's jobs, unless one could never be delivered.

    Each is among its job's dependencies too, which checks the owner and makes the results stay.
    """
    rows = [
        (
            ids[at],
            name,
            each.job_ids[0] if each.job_ids else ids[each.positions[0]],
            int(each.kind is DependencyKind.EACH),
        )
        for at, named in inputs.items()
        for name, each in named.items()
    ]
    for source_id, name in {row[2]: row[1] for row in rows}.items():
        first, last, _ = groups.span_of(transaction, source_id)
        title = transaction.value("SELECT name FROM jobs WHERE id = ?", source_id)
        # A job of this submission is about to lose its id.
        whose = f'the job "{title}"' if source_id in ids else f'job {source_id}, "{title}"'
        start = f'nothing was queued: the input "{name}" comes from {whose}'
        if not (_keeps(transaction, source_id, source_id) or _keeps(transaction, first, last)):
            remedy = 'Submit that job with "--keep" or berth/keep, or only wait for it, with "--after" or berth/after.'
            raise RefusedError("INPUT_KEEPS_NOTHING", f"{start}, which keeps no files. {remedy}")
        if _has_lost(transaction, first, last):
            raise RefusedError("INPUT_GONE", f"{start}, whose results {_WHY_GONE}. Submit that job anew.")
    transaction.insert("job_inputs", ("job_id", "name", "source_id", "by_index"), rows)


def of_job(transaction: Transaction, job_id: int) -> dict[str, Source]:
    """Return those of a job, a group or a member, by name."""
    rows = transaction.query(
        """SELECT i.name, i.source_id, i.by_index FROM jobs j
        JOIN job_inputs i ON i.job_id = coalesce(j.group_id, j.id) WHERE j.id = ?""",
        job_id,
    )
    return {name: Source(source_id, bool(by_index)) for name, source_id, by_index in sorted(rows)}


def parts(transaction: Transaction, job_id: int, name: str, start: int) -> tuple[list[Part], int]:
    """Return a page of what an input holds, and where the next starts, or 0. Only jobs that succeeded count."""
    if (source := of_job(transaction, job_id).get(name)) is None:
        raise RefusedError("NO_SUCH_INPUT", f'the ledger has no input "{name}" for job {job_id}')
    if not transaction.value("SELECT id FROM jobs WHERE id = ?", source.id):
        raise _gone(name, source.id)
    first, last, is_group = _delivered(transaction, job_id, source)
    end = min(first + start + _MEMBERS_PER_PAGE - 1, last)
    found = []
    sql = f"SELECT j.id, a.digest, a.file_count FROM {_RESULTS} ORDER BY j.id"
    for each, digest, file_count in transaction.query(sql, first + start, end):
        if digest is None:
            raise _gone(name, each)
        if file_count:
            found.append(Part(str(each - first) if is_group else "", each, digest))
    return found, end + 1 - first if end < last else 0


def reaches(transaction: Transaction, job_id: int, holder_id: int, digest: str) -> bool:
    """Say whether a chunk is part of one job's results, and those are part of the inputs of another."""
    group_id = transaction.value("SELECT group_id FROM jobs WHERE id = ?", holder_id)
    sources = [each for each in of_job(transaction, job_id).values() if each.id in (holder_id, group_id)]
    spans = (_delivered(transaction, job_id, each) for each in sources)
    return any(first <= holder_id <= last for first, last, _ in spans) and references.reaches(
        transaction, holder_id, [Role.RESULTS], digest
    )


def require_kept(transaction: Transaction, job_id: int) -> None:
    """Refuse to retry a job, a group or a member that has lost an input."""
    for name, source in of_job(transaction, job_id).items():
        is_kept = transaction.value("SELECT id FROM jobs WHERE id = ?", source.id)
        if not is_kept or _has_lost(transaction, *groups.span_of(transaction, source.id)[:2]):
            problem = f'the input "{name}" comes from job {source.id}, whose results {_WHY_GONE}'
            raise RefusedError("INPUT_GONE", f"nothing was retried: {problem}. Submit both jobs anew.")


def _delivered(transaction: Transaction, job_id: int, source: Source) -> tuple[int, int, bool]:
    """Return the first and the last job whose results this one gets, and whether each has a folder."""
    first, last, is_group = groups.span_of(transaction, source.id)
    if not source.by_index:
        return first, last, is_group
    own = first + transaction.value("SELECT member_index FROM jobs WHERE id = ?", job_id)
    return own, min(own, last), False


def _has_lost(transaction: Transaction, first: int, last: int) -> bool:
    return bool(transaction.value(f"SELECT j.id FROM {_RESULTS} AND a.id IS NULL LIMIT 1", first, last))


def _keeps(transaction: Transaction, first: int, last: int) -> bool:
    sql = "SELECT pod FROM templates WHERE id IN (SELECT template_id FROM jobs WHERE id BETWEEN ? AND ?)"
    return any((files := files_of(bytes(pod))) and files.keep for (pod,) in transaction.query(sql, first, last))


def _gone(name: str, job_id: int) -> RefusedError:
    problem = f'its input "{name}" is gone, as the results of job {job_id} {_WHY_GONE}. Submit both jobs anew'
    return RefusedError("INPUT_GONE", problem)
