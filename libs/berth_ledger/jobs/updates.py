"""Holds and releases jobs that have no open run, and gives them other templates. A large sweep goes in pieces."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from berth_core.errors import RefusedError
from berth_core.jobspec.updates.revision import Difference, Revision
from berth_core.model import JobState
from berth_core.queue.limits import charge_of
from berth_ledger.db.database import JOBS_PER_PIECE, Transaction
from berth_ledger.db.schema import Kind, Waits
from berth_ledger.events import event_log
from berth_ledger.jobs import admission, gangs, groups, history, templates, writes
from berth_ledger.jobs.dependencies import gates
from berth_ledger.jobs.history import Author
from berth_ledger.sharing import holds, job_counts

_ROWS = "SELECT id, owner, pool, template_id, kind, group_id, finished_at IS NULL, held, state, waits FROM jobs WHERE"
_WAITS = f"state = {JobState.QUEUED:d} AND stopping = 0"

Revisions = Mapping[int, Revision]  # By the id of the template that each replaces.


class UncheckedError(Exception):
    """Jobs have templates for which there is no revision yet. Nothing was changed."""

    def __init__(self, template_ids: set[int]) -> None:
        self.template_ids = template_ids


class Changed(NamedTuple):
    ids: list[int]  # Jobs and groups, with no member of a group that is among them.
    jobs: int  # A group counts as its members that changed.
    more: bool


class _Job(NamedTuple):
    id: int
    owner: str
    pool: str
    template_id: int
    kind: int
    group_id: int | None
    unfinished: bool
    gated: int
    state: int
    waits: int


def changeable(transaction: Transaction, ids: list[int]) -> list[int]:
    """Return the jobs and gangs that are queued, and the sweeps that have such members.

    A member of a gang stands for the gang, and one of a sweep is left out if the sweep is there.
    """
    rows = transaction.query(
        "SELECT id, kind, group_id, state FROM jobs WHERE id IN ? AND finished_at + 0 IS NULL AND stopping = 0",
        gangs.widen(transaction, ids),
    )
    group_ids = {job_id for job_id, kind, _, _ in rows if kind == Kind.GROUP}
    sweeps = group_ids - gangs.among(transaction, group_ids)
    some = f"SELECT 1 FROM jobs WHERE group_id = ? AND finished_at IS NULL AND {_WAITS} LIMIT 1"
    return sorted(
        job_id
        for job_id, _, group_id, state in rows
        if group_id not in sweeps
        and (transaction.value(some, job_id) if job_id in sweeps else state == JobState.QUEUED)
    )


def require_changeable(transaction: Transaction, ids: list[int], revisions: Revisions | None = None) -> None:
    """Refuse a call that names a job which has started or ended, unless it is updated already, as in a repeat."""
    wanted = set(gangs.widen(transaction, ids)) - set(found := changeable(transaction, ids))
    sql = f"""SELECT id, state, kind, finished_at IS NOT NULL OR stopping != 0, template_id FROM jobs WHERE id IN ?
    AND NOT ({_WAITS} AND coalesce(group_id, 0) IN ?) ORDER BY id"""
    rows = transaction.query(sql, list(wanted), found)
    if revisions is not None:
        _require_revisions({row[-1] for row in rows}, revisions)
        rows = [row for row in rows if revisions[row[-1]].differences]
    for job_id, state, kind, is_over, _ in rows:
        retry = f'"berth retry {job_id}" takes the same changes as "berth update"'
        if state == JobState.SUCCEEDED:
            problem = "has succeeded. Submit it anew"
        elif is_over:
            problem = f"has ended or is being stopped. To run it again, {retry}"
        else:
            what = "has no member left that waits" if kind == Kind.GROUP else "has started"
            problem = f"{what}. To start it afresh, cancel it; then {retry}"
        noun = "group" if kind == Kind.GROUP else "job"
        raise RefusedError("NOT_QUEUED", f"nothing was changed: {noun} {job_id} {problem}.")


def change(
    transaction: Transaction,
    ids: list[int],
    revisions: Revisions | None,
    hold: bool | None,
    author: Author | None,
    piece: int = 0,
) -> Changed:
    """Change what is `changeable` of the ids of a `cancels.Piece`. With no author, only check and count.

    A large sweep is alone there. Repeat the call with the next `piece` while there is `more`.
    """
    ids = changeable(transaction, ids)
    jobs, more = _load(transaction, "id IN ?", ids), False
    whole = {job.id for job in jobs if job.state == JobState.QUEUED}
    for group in groups.load_many(transaction, [job.id for job in jobs if job.kind == Kind.GROUP]).values():
        if revisions is None and hold and group.id in whole:
            continue
        size = group.policy.size if group.policy.gang else JOBS_PER_PIECE
        firsts = group.member_ids[::size]
        first = firsts[-1 - piece if hold else piece]  # Each member that is held would let a later one start.
        more |= piece + 1 < len(firsts)
        last = min(first + size - 1, group.members[1])
        jobs += _load(transaction, f"id BETWEEN ? AND ? AND {_WAITS}", first, last)
    changes = {} if revisions is None else _revise(transaction, jobs, revisions, writing=bool(author))
    if hold is not None:
        for job in _set_held(transaction, jobs, whole, hold, writing=bool(author)):
            changes[job] = [*changes.get(job, ()), Difference("held", str(not hold).lower(), str(hold).lower())]
    by_named = _by_named(changes, set(ids))
    if author:
        history.note(transaction, author, by_named)
    # A group that is held or released as a whole counts as its members, even if they were not read.
    counted = {job.id for job in changes if job.kind == Kind.GROUP and changes[job][-1].field == "held"}
    count = sum(job.kind != Kind.GROUP and job.group_id not in counted for job in changes)
    return Changed(sorted(by_named), count + sum(groups.count_unfinished(transaction, each) for each in counted), more)


def check_retry(transaction: Transaction, named: int, failed_only: bool, revisions: Revisions) -> None:
    """Refuse a retry of a sweep if any of its pieces would be. One member for each template tells."""
    for group in groups.load_many(transaction, [named]).values():
        states = writes.retried_states(failed_only)
        some = "SELECT min(id) FROM jobs WHERE id BETWEEN ? AND ? AND state IN ? GROUP BY template_id LIMIT ?"
        ids = [job_id for (job_id,) in transaction.query(some, *group.members, states, JOBS_PER_PIECE)]
        _revise(transaction, _load(transaction, "id IN ?", ids), revisions, writing=False)


def before_retry(transaction: Transaction, named: int, ids: list[int], revisions: Revisions, author: Author) -> None:
    """Update the jobs that a retry of `named` is about to queue. For a gang, those are all its members."""
    (named,) = gangs.widen(transaction, [named])
    if ids:
        changes = _revise(transaction, _load(transaction, "id IN ?", list({named, *ids})), revisions, writing=True)
        history.note(transaction, author, _by_named(changes, {named}))


def changed_since(transaction: Transaction, template_ids: Mapping[int, int]) -> set[int]:
    """Return those of the jobs that no longer have these templates."""
    rows = transaction.query("SELECT id, template_id FROM jobs WHERE id IN ?", list(template_ids))
    return {job_id for job_id, template_id in rows if template_id != template_ids[job_id]}


def _load(transaction: Transaction, condition: str, *parameters: object) -> list[_Job]:
    return [_Job(*row) for row in transaction.query(f"{_ROWS} {condition} ORDER BY id", *parameters)]


def _require_revisions(template_ids: set[int], revisions: Revisions) -> None:
    if missing := template_ids - revisions.keys():
        raise UncheckedError(missing)


def _revise(
    transaction: Transaction, jobs: Sequence[_Job], revisions: Revisions, *, writing: bool
) -> dict[_Job, list[Difference]]:
    _require_revisions({job.template_id for job in jobs}, revisions)
    changes = {job: some for job in jobs if (some := revisions[job.template_id].differences)}
    _admit(transaction, jobs, revisions)
    if writing and changes:
        _write(transaction, list(changes), revisions)
        event_log.emit(transaction, event_log.RELEASED, [job.id for job in jobs if job.unfinished and not job.gated])
    return changes


def _set_held(
    transaction: Transaction, jobs: Sequence[_Job], whole: set[int], hold: bool, *, writing: bool
) -> list[_Job]:
    """A group that has yet to start is held as a `whole`, and a sweep that is under way member by member."""
    due = [
        job
        for job in jobs
        if job.state == JobState.QUEUED
        and bool(job.waits & Waits.SUSPENDED) != hold
        and not (hold and job.group_id in whole)
    ]
    if writing:
        (gates.suspend if hold else gates.resume)(transaction, [job.id for job in due])
    return due


def _by_named(changes: Mapping[_Job, list[Difference]], named: set[int]) -> dict[int, list[Difference]]:
    """A group's differences are its own, and for any other field those of its first member with some."""
    found: defaultdict[int, dict[str, Difference]] = defaultdict(dict)
    for job, differences in changes.items():
        for each in differences:
            found[job.id if job.id in named else job.group_id or 0].setdefault(each.field, each)
    return {job_id: list(by_field.values()) for job_id, by_field in found.items()}


def _admit(transaction: Transaction, jobs: Sequence[_Job], revisions: Revisions) -> None:
    """A job that asks no more of its pool than before is there already, and stays whatever the pool's state."""
    reshaped = {job.group_id or job.id for job in jobs if _is_reshaped(revisions[job.template_id])}
    units: defaultdict[int, list[_Job]] = defaultdict(list)
    gang_ids = gangs.among(transaction, reshaped)
    for job in jobs:
        if job.kind != Kind.GROUP and (job.group_id or job.id) in reshaped:
            units[job.group_id if job.group_id in gang_ids and job.group_id else job.id].append(job)

    def demands(owner: str) -> Iterator[tuple[str, Mapping[str, int]]]:
        for ids in {tuple(job.template_id for job in unit) for unit in units.values() if unit[0].owner == owner}:
            shapes = [revisions[template_id].template.shape for template_id in ids]
            yield shapes[0].rules.pool, sum(map(charge_of, shapes), Counter[str]())

    try:
        for owner in {unit[0].owner for unit in units.values()}:
            admission.check(transaction, owner, demands(owner))
    except RefusedError as error:
        raise RefusedError(error.reason, str(error).replace("queued", "changed", 1)) from None


def _is_reshaped(revision: Revision) -> bool:
    return any(each.field == "pool" or each.field.startswith("requests.") for each in revision.differences)


def _write(transaction: Transaction, jobs: Sequence[_Job], revisions: Revisions) -> None:
    by_template: defaultdict[int, list[int]] = defaultdict(list)
    for job in jobs:
        by_template[job.template_id].append(job.id)
    new = [revisions[template_id].template for template_id in by_template]
    new_ids = templates.store(transaction, templates.encode(new))
    # Retention may have found one of them unused a moment ago.
    transaction.execute("UPDATE templates SET chosen_at = ? WHERE id IN ?", event_log.latest(transaction) + 1, new_ids)
    moving = [
        job.id for job in jobs if job.unfinished and job.pool != revisions[job.template_id].template.shape.rules.pool
    ]
    job_counts.add(transaction, moving, -1)
    for ids, template, template_id in zip(by_template.values(), new, new_ids, strict=True):
        sql = "UPDATE jobs SET template_id = ?, pool = ? WHERE id IN ?"
        transaction.execute(sql, template_id, template.shape.rules.pool, ids)
    job_counts.add(transaction, moving, 1)
    reshaped = [job for job in jobs if _is_reshaped(revisions[job.template_id])]
    holds.release(transaction, list({*(job.id for job in reshaped), *filter(None, (job.group_id for job in reshaped))}))
