"""Conditions. Each has an edge from every job that it names, and counts those jobs by how they have ended.

EACH is one condition for a whole sweep. A member's verdict is read from the state of its counterpart.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from berth_core.lifecycle.dependencies import DependencyKind, Verdict, verdict
from berth_core.model import JobState
from berth_ledger.db.database import Transaction

_OF_WHOLE = f"kind != {DependencyKind.EACH:d}"
_UNSUCCESSFUL = f"{JobState.FAILED:d}, {JobState.CANCELLED:d}"
_OF_COUNTERPART: dict[int | None, Verdict] = {
    JobState.SUCCEEDED: Verdict.MET,
    JobState.FAILED: Verdict.IMPOSSIBLE,
    JobState.CANCELLED: Verdict.IMPOSSIBLE,
    None: Verdict.IMPOSSIBLE,  # It is no longer kept.
}


def count(transaction: Transaction, job_ids: list[int], state: int, sign: int) -> set[int]:
    """Count jobs that have ended in a state (1), or left it (-1). Return the jobs for which that changes a verdict."""
    edges = transaction.query("SELECT condition_id FROM edges WHERE upstream_id IN ?", job_ids)
    by_number = defaultdict(list)
    for (condition_id,), number in Counter(edges).items():
        by_number[sign * number].append(condition_id)
    changed: set[int] = set()
    for ended, ids in by_number.items():
        failed, cancelled = ended * (state == JobState.FAILED), ended * (state == JobState.CANCELLED)
        rows = transaction.query(
            f"""UPDATE conditions SET unfinished = unfinished - ?, failed = failed + ?, cancelled = cancelled + ?
            WHERE id IN ? AND {_OF_WHOLE} RETURNING job_id, kind, unfinished, failed, cancelled""",
            ended,
            failed,
            cancelled,
            ids,
        )
        changed.update(
            job_id
            for job_id, kind, u, f, c in rows
            if verdict(kind, u, f, c) != verdict(kind, u + ended, f - failed, c - cancelled)
        )
    return changed


def waiting_counterparts(transaction: Transaction, member_ids: list[int]) -> set[int]:
    """Return the members of other sweeps that wait for these through EACH."""
    sql = "SELECT id, group_id FROM jobs WHERE id IN ?"
    members: list[tuple[int, int]] = transaction.query(sql, member_ids)
    shifts = defaultdict(list)
    sql = "SELECT sweep_id, shift FROM conditions WHERE sweep_id IN ? AND sweep_id IS NOT NULL"
    for sweep_id, shift in transaction.query(sql, list({sweep_id for _, sweep_id in members})):
        shifts[sweep_id].append(shift)
    return {member - shift for member, sweep_id in members for shift in shifts[sweep_id]}


def verdicts(transaction: Transaction, jobs: Mapping[int, int | None]) -> dict[int, Verdict]:
    """`jobs` has each one's group. A member's verdict is that of EACH alone, and a group's is that of the rest."""
    found = dict.fromkeys(jobs, Verdict.MET)
    if tops := [job_id for job_id, group_id in jobs.items() if group_id is None]:
        sql = f"SELECT job_id, kind, unfinished, failed, cancelled FROM conditions WHERE job_id IN ? AND {_OF_WHOLE}"
        for job_id, kind, unfinished, failed, cancelled in transaction.query(sql, tops):
            found[job_id] = max(found[job_id], verdict(kind, unfinished, failed, cancelled))
    for member, _, _, state in counterparts(transaction, jobs):
        found[member] = max(found[member], _OF_COUNTERPART.get(state, Verdict.PENDING))
    return found


def counterparts(transaction: Transaction, jobs: Mapping[int, int | None]) -> list[tuple[int, int, int, int | None]]:
    """Return for the members among the jobs: the member, a sweep it follows, its counterpart there, and its state."""
    if not (group_ids := set(jobs.values()) - {None}):
        return []
    followed = defaultdict(list)
    sql = f"SELECT job_id, sweep_id, shift FROM conditions WHERE job_id IN ? AND NOT {_OF_WHOLE}"
    for group_id, sweep_id, shift in transaction.query(sql, list(group_ids)):
        followed[group_id].append((sweep_id, shift))
    pairs = [(job, sweep_id, job + shift) for job, group_id in jobs.items() for sweep_id, shift in followed[group_id]]
    states = _states(transaction, [pair[2] for pair in pairs])
    return [(*pair, states.get(pair[2])) for pair in pairs]


def causes(transaction: Transaction, jobs: Mapping[int, int | None]) -> dict[int, tuple[int | None, str]]:
    """Return for each job whose verdict is IMPOSSIBLE a job that is to blame, if one is kept, and the words."""
    found: dict[int, tuple[int | None, str]] = {}
    rows = transaction.query(
        f"""SELECT job_id, kind, unfinished, failed, cancelled, (SELECT upstream_id FROM edges
            WHERE condition_id = c.id AND (SELECT state FROM jobs WHERE id = upstream_id) IN ({_UNSUCCESSFUL}) LIMIT 1)
        FROM conditions c WHERE job_id IN ? AND {_OF_WHOLE} ORDER BY id + 0 DESC""",  # + keeps the plan on jobs.
        [job_id for job_id, group_id in jobs.items() if group_id is None],
    )
    rows = [row for row in rows if verdict(*row[1:5]) is Verdict.IMPOSSIBLE]
    states = _states(transaction, {row[5] for row in rows} - {None})
    for job_id, kind, _, _, _, culprit in rows:
        if kind == DependencyKind.FAILURE:
            found[job_id] = culprit, "it waited for a failure, and none of the jobs that it waited for failed"
        elif culprit is None:
            found[job_id] = None, "a job that it waited for did not succeed, and is no longer kept"
        else:
            found[job_id] = culprit, f"it waited for the success of job {culprit}, which {_how(states[culprit])}"
    for member, sweep_id, counterpart, state in counterparts(transaction, jobs):
        if _OF_COUNTERPART.get(state) is Verdict.IMPOSSIBLE:
            words = f"it waited for the member with its index in sweep {sweep_id}, which {_how(state)}"
            found[member] = counterpart if state else None, words
    return found


def remove_of(transaction: Transaction, job_ids: list[int]) -> None:
    """A condition outlives the jobs that it names, since its counts still hold."""
    if rows := transaction.query("DELETE FROM conditions WHERE job_id IN ? RETURNING id", job_ids):
        transaction.execute("DELETE FROM edges WHERE condition_id IN ?", [row[0] for row in rows])


def _states(transaction: Transaction, ids: Collection[int]) -> dict[int, int]:
    return dict(transaction.query("SELECT id, state FROM jobs WHERE id IN ?", list(ids))) if ids else {}


def _how(state: int | None) -> str:
    return "is no longer kept" if state is None else "failed" if state == JobState.FAILED else "was cancelled"
