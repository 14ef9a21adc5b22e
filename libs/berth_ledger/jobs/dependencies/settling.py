"""What follows when a verdict changes: a job is released, waits again, is cancelled, or comes back.

The last two change further verdicts. Those go on a list that `afterwards` works off, so nothing recurses.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from berth_core.errors import RefusedError
from berth_core.lifecycle.dependencies import Verdict
from berth_core.lifecycle.job import FINISHED, Transition
from berth_core.model import JobState
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import Gate, Kind, Stopping, Waits
from berth_ledger.files import references
from berth_ledger.jobs import gangs, groups, inputs, transitions
from berth_ledger.jobs.dependencies import conditions, gates, reads
from berth_ledger.jobs.dependencies.gates import Standing
from berth_ledger.jobs.transitions import Where

_AT_ONCE = 20_000
_FRESH = {"failures": 0, "not_before": 0.0, "stopping": 0, "message": None}
_unsettled: ContextVar[set[int] | None] = ContextVar("unsettled", default=None)


def after_transition(transaction: Transaction, target: JobState, jobs: list[Row], left: list[Row]) -> None:
    """`jobs` has the id and `waits` of those that finished or were queued. `left` has the id and old state of some."""
    due = set()
    if target in FINISHED:
        if awaited := [job_id for job_id, waits in jobs if waits & Waits.AWAITED]:
            due = conditions.count(transaction, awaited, target, 1)
    else:
        due = {job_id for job_id, waits in jobs if waits & (Waits.DEPENDENT | Waits.SUSPENDED)}
        for state in {state for _, state in left}:
            due |= conditions.count(transaction, [job_id for job_id, old in left if old == state], state, -1)
    if paired := [job_id for job_id, waits in jobs if waits & Waits.PAIRED]:
        due |= conditions.waiting_counterparts(transaction, paired)
    settle(transaction, due)


def settle(transaction: Transaction, ids: Iterable[int]) -> None:
    """Bring these jobs, and all that are down the line, into accord with their conditions."""
    with afterwards(transaction) as due:
        due.update(ids)


@contextmanager
def afterwards(transaction: Transaction) -> Iterator[set[int]]:
    """Put off settling until the outermost such block ends, so that it never meets a change that is half made."""
    if (due := _unsettled.get()) is not None:
        yield due
        return
    due = set()
    token = _unsettled.set(due)
    try:
        yield due
        while due:
            wave, touched = sorted(due), set[int]()
            due.clear()
            for start in range(0, len(wave), _AT_ONCE):
                touched |= _settle_some(transaction, wave[start : start + _AT_ONCE])
            groups.admit(transaction, touched)
    finally:
        _unsettled.reset(token)


def _settle_some(transaction: Transaction, ids: list[int]) -> set[int]:
    jobs = gates.read(transaction, ids)
    verdicts = conditions.verdicts(transaction, {job.id: job.group_id for job in jobs})
    changes, doomed, revived = [], [], []
    for job in jobs:
        verdict = verdicts[job.id]
        if job.state != JobState.QUEUED:
            if verdict is not Verdict.IMPOSSIBLE and job.state in FINISHED and _may_come_back(job):
                revived.append(job)
        elif verdict is not Verdict.IMPOSSIBLE:
            changes.append((job, job.waits | Waits.WAITING if verdict else job.waits & ~Waits.WAITING))
        elif not job.stopping:
            doomed.append(job)
    touched = gates.set_waits(transaction, changes)
    if doomed:
        _cancel(transaction, doomed)
    if revived:
        _revive(transaction, revived)
    return touched


def _may_come_back(job: Standing) -> bool:
    """A sweep that nobody stopped may have members that were cancelled one by one."""
    return job.stopping == Stopping.BY_DEPENDENCY or (job.kind == Kind.GROUP and not job.stopping)


def _cancel(transaction: Transaction, jobs: list[Standing]) -> None:
    causes = conditions.causes(transaction, {job.id: job.group_id for job in jobs})
    stopping, by_words = int(Stopping.BY_DEPENDENCY), defaultdict(list)
    for job in jobs:
        if job.kind != Kind.GROUP:
            by_words[causes[job.id][1]].append(job.id)
    for words, ids in by_words.items():
        groups.finish_jobs(transaction, Transition.CANCEL, ids, stopping=stopping, message=words)
    whole = [job.id for job in jobs if job.kind == Kind.GROUP]
    for group_id in whole:  # It is queued, so none of its members has a run.
        words = causes[group_id][1]
        transaction.execute("UPDATE jobs SET stopping = ?, message = ? WHERE id = ?", stopping, words, group_id)
        members = Where("group_id = ? AND finished_at IS NULL", [group_id])
        groups.finish_jobs(transaction, Transition.CANCEL, members, stopping=stopping, message=words)
    groups.advance(transaction, {*whole, *(job.group_id for job in jobs if job.group_id)})


def _revive(transaction: Transaction, jobs: list[Standing]) -> None:
    lost = references.with_deleted_uploads(transaction, list({job.group_id or job.id for job in jobs}))
    jobs = [job for job in jobs if (job.group_id or job.id) not in lost]
    transitions.apply(
        transaction, Transition.RETRY, [j.id for j in jobs if j.kind == Kind.JOB], "id", gated=0, **_FRESH
    )
    whole, members = {job.id for job in jobs if job.kind == Kind.GROUP}, defaultdict(list)
    for job in jobs:
        if job.group_id:
            members[job.group_id].append(job.id)
    for group in groups.load_many(transaction, whole | members.keys()).values():
        if group.stopping not in (0, Stopping.BY_DEPENDENCY) or _is_barred(transaction, group.id):
            continue
        if group.policy.gang:
            if group.stopping:
                gangs.retry(transaction, group, [JobState.CANCELLED])
            continue
        ids = members[group.id]
        if group.id in whole:
            sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND stopping = {Stopping.BY_DEPENDENCY:d}"
            ids = [member for (member,) in transaction.query(sql, *group.members)]
        if ids := _possible(transaction, dict.fromkeys(ids, group.id)):
            transitions.apply(transaction, Transition.RETRY, ids, "id", gated=int(Gate.BY_GROUP), **_FRESH)
            groups.reopen(transaction, group)


def _possible(transaction: Transaction, jobs: Mapping[int, int | None]) -> list[int]:
    return [job for job, verdict in conditions.verdicts(transaction, jobs).items() if verdict is not Verdict.IMPOSSIBLE]


def _is_barred(transaction: Transaction, top_id: int) -> bool:
    """Whether a job or group has finished, and would be cancelled if it were queued again."""
    sql = f"SELECT 1 FROM jobs WHERE id = ? AND finished_at IS NOT NULL AND waits & {Waits.DEPENDENT} != 0"
    return bool(transaction.value(sql, top_id)) and not _possible(transaction, {top_id: None})


def retryable(transaction: Transaction, top_id: int, ids: list[int], *, or_refuse: bool = True) -> list[int]:
    """Return those of the ids, a job's own or some of a group's, whose conditions can still be met."""
    if ids and _is_barred(transaction, top_id):
        raise _refusal(transaction, top_id, None)
    if ids and or_refuse:
        inputs.require_kept(transaction, top_id)
    if ids in ([], [top_id]):
        return ids
    possible = _possible(transaction, dict.fromkeys(ids, top_id))
    if or_refuse and not possible:
        raise _refusal(transaction, ids[0], top_id)
    return possible


def _refusal(transaction: Transaction, job_id: int, group_id: int | None) -> RefusedError:
    _, words = conditions.causes(transaction, {job_id: group_id})[job_id]
    root = reads.root_cause(transaction, job_id)
    remedy = f'Run "berth retry {root}" first' if root else "Submit it anew, without that condition"
    return RefusedError(
        "DEPENDENCY_NOT_MET", f"nothing was retried, since job {job_id} cannot start: {words}. {remedy}."
    )
