"""The audit trail's entries about jobs. Their target is OWNER/IDS, as in "vision/7,10-12"."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from berth_core.jobspec.updates.revision import Difference
from berth_core.model import JobState
from berth_ledger import audit
from berth_ledger.audit import Author, Values
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import gangs, groups, writes


def ranges(ids: Iterable[int]) -> str:
    runs = ([each for _, each in run] for _, run in itertools.groupby(enumerate(sorted(ids)), lambda at: at[1] - at[0]))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def is_due(author: Author, owner: str) -> bool:
    """What users do to their own jobs is no administrative act, but a reason that they give is kept."""
    return bool(author.acting_for or author.reason) or owner != author.user


def before_cancel(transaction: Transaction, author: Author, ids: list[int]) -> None:
    """The reason for cancelling one's own job stays with the job."""
    sql = "SELECT id, owner, state FROM jobs WHERE id IN ? AND finished_at + 0 IS NULL AND stopping = 0 AND owner != ?"
    alike: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
    own = "" if author.acting_for else author.user
    for job_id, owner, state in transaction.query(sql, gangs.widen(transaction, ids), own):
        alike[owner, state].append(job_id)
    for (owner, state), some in alike.items():
        after = {"state": "cancelled" if state == JobState.QUEUED else "stopping"}
        audit.note(transaction, author, "job.cancel", f"{owner}/{ranges(some)}", _state(state), after)


def state_of(transaction: Transaction, job_id: int) -> Values:
    state = transaction.value("SELECT state FROM jobs WHERE id = ?", job_id)
    return _state(state) if state else {}


def after_retry(
    transaction: Transaction, author: Author, call: str, owner: str, job_id: int, before: Values, count: int
) -> None:
    changes = _changes(transaction, gangs.widen(transaction, [job_id]), call)
    old, new = _sides([each for _, differences in changes for each in differences])
    after = {"state": "queued", "jobs": str(count), **new}
    audit.note(transaction, author, "job.retry", f"{owner}/{job_id}", {**before, **old}, after)


def after_change(transaction: Transaction, author: Author, call: str, action: str, ids: list[int]) -> None:
    """Copy from the jobs' histories, which go when the jobs do. A sweep that takes several writes is noted once."""
    for (owner, differences), some in _changes(transaction, ids, call).items():
        if is_due(author, owner):
            target = f"{owner}/{ranges(some)}"
            audit.note(transaction, author, action, target, *_sides(differences), once=f"{call} {target}")


def before_deleting_files(transaction: Transaction, author: Author, job_id: int) -> None:
    owner = writes.owners(transaction, [job_id]).get(job_id)
    if owner and is_due(author, owner):
        spans = [(job_id, job_id), *(group.members for group in groups.load_many(transaction, [job_id]).values())]
        sql = "SELECT 1 FROM job_files WHERE job_id BETWEEN ? AND ? AND archive_id + 0 IS NOT NULL LIMIT 1"
        if any(transaction.value(sql, *span) for span in spans):
            audit.note(
                transaction, author, "files.delete", f"{owner}/{job_id}", {"files": "kept"}, {"files": "deleted"}
            )


def _changes(
    transaction: Transaction, ids: Sequence[int], call: str
) -> dict[tuple[str, tuple[Difference, ...]], list[int]]:
    sql = "SELECT id, owner, differences FROM job_changes JOIN jobs ON id = job_id WHERE job_id IN ? AND call_id = ?"
    alike = defaultdict(list)
    for job_id, owner, differences in transaction.query(sql, list(ids), call):
        alike[owner, msgspec.json.decode(differences, type=tuple[Difference, ...])].append(job_id)
    return alike


def _sides(differences: Sequence[Difference]) -> tuple[Values, Values]:
    return {each.field: each.before for each in differences}, {each.field: each.after for each in differences}


def _state(state: int) -> Values:
    return {"state": JobState(state).name.lower()}
