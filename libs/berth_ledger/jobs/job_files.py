"""Jobs and runs, as the store sees them."""

from typing import NamedTuple

from berth_core.errors import RefusedError
from berth_core.jobspec.files import FileSettings, files_of
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB
from berth_ledger.files import references
from berth_ledger.files.chunks import ROWS_PER_PIECE
from berth_ledger.files.references import Role
from berth_ledger.jobs import groups
from berth_ledger.jobs.dependencies import reads
from berth_ledger.jobs.templates import TemplateCache

_MEMBERS_PER_PAGE = 1000
_LARGEST_LISTED = 1000


class RunFiles(NamedTuple):
    job_id: int
    top_id: int  # That of the job's group, or else its own.
    number: int
    owner: str
    settings: FileSettings
    has_ended: bool
    traceparent: str | None = None


class Results(NamedTuple):
    job_id: int
    member_index: int | None  # Only if the group's were asked for.
    keeps: bool
    finished: bool
    runs: int
    run: int | None  # The one that stored them.
    digest: str | None  # None with a run: they have expired, or were deleted.
    size: int | None
    file_count: int | None


def of_run(transaction: Transaction, cache: TemplateCache, job_id: int, uid: str, cluster: str) -> RunFiles | None:
    """Find a run of this cluster, whether or not it has ended."""
    rows = transaction.query(
        f"""SELECT coalesce(j.group_id, j.id), r.id, j.owner, j.template_id, r.ended_at, j.traceparent FROM jobs j
        JOIN runs r ON r.id BETWEEN j.id * {RUNS_PER_JOB} AND j.id * {RUNS_PER_JOB} + j.runs
        WHERE j.id = ? AND r.uid = ? AND r.cluster || '' = ?""",
        job_id,
        uid,
        cluster,
    )
    for top_id, run_id, owner, template_id, ended_at, traceparent in rows:
        settings = files_of(cache.load(transaction, [template_id])[template_id].pod) or FileSettings()
        return RunFiles(job_id, top_id, run_id % RUNS_PER_JOB, owner, settings, ended_at is not None, traceparent)
    return None


def results(transaction: Transaction, cache: TemplateCache, job_id: int, start: int) -> tuple[list[Results], bool]:
    """Return a job's, or a page of a group's members' from an index on. Say whether more follow."""
    first, last, is_group = groups.span_of(transaction, job_id)
    end = min(first + start + _MEMBERS_PER_PAGE - 1, last)
    rows = transaction.query(
        f"""SELECT j.id, j.template_id, j.finished_at IS NOT NULL, j.runs, f.run, a.digest, a.size, a.file_count
        FROM jobs j LEFT JOIN job_files f ON f.job_id = j.id AND f.role = {Role.RESULTS:d}
        LEFT JOIN archives a ON a.id = f.archive_id WHERE j.id BETWEEN ? AND ? ORDER BY j.id""",
        first + start,
        end,
    )
    templates = cache.load(transaction, (row[1] for row in rows))
    keeps = {key: bool((files_of(template.pod) or FileSettings()).keep) for key, template in templates.items()}
    found = [Results(row[0], row[0] - first if is_group else None, keeps[row[1]], *row[2:]) for row in rows]
    return found, end < last


def largest(transaction: Transaction, owner: str) -> list[tuple[int, str, bool, int]]:
    """Return the id and name of jobs and groups that have files, whether they have ended, and the files' size."""
    return transaction.query(
        """SELECT t.id, t.name, t.finished_at IS NOT NULL, sizes.size FROM (
            SELECT coalesce(j.group_id, j.id) AS top_id, CAST(sum(a.size) AS BIGINT) AS size FROM archives a
            JOIN job_files f ON f.archive_id = a.id JOIN jobs j ON j.id = f.job_id
            WHERE a.owner = ? GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT ?
        ) sizes JOIN jobs t ON t.id = sizes.top_id ORDER BY sizes.size DESC, t.id""",
        owner,
        _LARGEST_LISTED,
    )


def require_ended(transaction: Transaction, job_ids: list[int]) -> None:
    if job_id := transaction.value("SELECT min(id) FROM jobs WHERE id IN ? AND finished_at + 0 IS NULL", job_ids):
        message = f"job {job_id} has not ended, and may need its files. Wait for it or cancel it, then delete them."
        raise RefusedError("NOT_ENDED", message)
    if edge := reads.first_in_use(transaction, job_ids):
        raise RefusedError(
            "STILL_NEEDED",
            f"job {edge.job_id} depends on job {edge.upstream_id}, and may need its files. "
            f"Wait for job {edge.job_id} or cancel it, then delete them.",
        )


def delete(transaction: Transaction, job_id: int, start: int) -> int | None:
    """Delete the files of a job, and of a piece of its members from an id on. Return where to go on, if anywhere."""
    require_ended(transaction, [job_id])  # It may have been retried since.
    members = []
    first, last, is_group = groups.span_of(transaction, job_id)
    if is_group:
        sql = "SELECT DISTINCT job_id FROM job_files WHERE job_id BETWEEN ? AND ? ORDER BY job_id LIMIT ?"
        members = [each for (each,) in transaction.query(sql, max(first, start), last, ROWS_PER_PIECE)]
    references.delete(transaction, [job_id, *members])
    return members[-1] + 1 if len(members) == ROWS_PER_PIECE else None
