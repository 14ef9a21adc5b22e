"""Stores the conditions of a submission's jobs."""

import graphlib
from collections.abc import Mapping, Sequence

from berth_core.errors import InputError, NotFoundError
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.lifecycle.job import FINISHED
from berth_core.model import JobState
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import Gate, Waits
from berth_ledger.jobs import gangs, groups
from berth_ledger.jobs.dependencies import settling

MOST_SWEEPS_FOLLOWED = 10  # Each costs a read of every member.
_COLUMNS = "id", "job_id", "kind", "total", "unfinished", "failed", "cancelled", "sweep_id", "shift"

_Condition = tuple[int, DependencyKind, set[int]]  # The job that waits, and those that it waits for.


def link(transaction: Transaction, owner: str, ids: range, dependencies: Mapping[int, Sequence[Dependency]]) -> None:
    """`ids` are those of jobs that were just stored, by position. One whose condition cannot be met is cancelled."""
    _refuse_cycles(len(ids), dependencies)
    named = {job_id for some in dependencies.values() for each in some for job_id in each.job_ids}
    sql = "SELECT id, group_id FROM jobs WHERE id IN ? AND owner || '' = ?"
    # An id of this submission's is not known to its sender yet, and would get round the search for cycles.
    earlier = [job_id for job_id in named if 0 < job_id < ids.start]
    group_of: dict[int, int | None] = dict(transaction.query(sql, earlier, owner))
    if absent := named - group_of.keys():
        raise NotFoundError(
            "NO_SUCH_JOB",
            f'nothing was queued: {owner} has no job "{min(absent)}" to wait for. A job can wait only for its '
            'owner\'s jobs, while they are kept. "berth list" shows them.',
        )
    # A gang's member can succeed and yet start again, so only its gang's end counts.
    gang_ids = gangs.among(transaction, set(filter(None, group_of.values())))
    stands_for = {job_id: group if group and group in gang_ids else job_id for job_id, group in group_of.items()}
    wanted: list[_Condition] = []
    for position, some in dependencies.items():
        for each in some:
            upstream = {*(stands_for[job_id] for job_id in each.job_ids), *(ids[at] for at in each.positions)}
            parts = [{one} for one in sorted(upstream)] if each.kind == DependencyKind.EACH else [upstream]
            wanted += [(ids[position], each.kind, part) for part in parts if part]
    if wanted:
        members = _store(transaction, wanted, group_of)
        settling.settle(transaction, [*(job_id for job_id, _, _ in wanted), *members])


def _refuse_cycles(size: int, dependencies: Mapping[int, Sequence[Dependency]]) -> None:
    graph = {position: [at for each in some for at in each.positions] for position, some in dependencies.items()}
    if all(0 <= at < position for position, upstream in graph.items() for at in upstream):
        return
    if not all(0 <= at < size for upstream in graph.values() for at in upstream):
        raise InputError("nothing was queued: a job waits for one that is not in the submission")
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        raise InputError(
            f"nothing was queued: job {error.args[1][0] + 1} of the submission waits for itself, directly or through "
            "others. Remove one of those dependencies."
        ) from None


def _store(transaction: Transaction, wanted: Sequence[_Condition], group_of: Mapping[int, int | None]) -> list[int]:
    """Return the members for which EACH cannot be met."""
    awaited = set[int]().union(*(upstream for _, _, upstream in wanted))
    sql = f"SELECT id, state FROM jobs WHERE id IN ? AND state IN ({', '.join(f'{each:d}' for each in FINISHED)})"
    ended: dict[int, int] = dict(transaction.query(sql, list(awaited)))
    pairs = [(job_id, min(upstream)) for job_id, kind, upstream in wanted if kind == DependencyKind.EACH]
    sweeps = _pair_up(transaction, pairs)
    rows: list[Row] = []
    edges: list[Row] = []
    for number, (job_id, kind, upstream) in zip(
        transaction.take_numbers("condition", len(wanted)), wanted, strict=True
    ):
        ends = [ended[each] for each in upstream if each in ended]
        counts = len(upstream), len(upstream) - len(ends), ends.count(JobState.FAILED), ends.count(JobState.CANCELLED)
        sweep_id = min(upstream) if kind == DependencyKind.EACH else None
        shift = sweep_id and sweeps[sweep_id].first_member - sweeps[job_id].first_member
        rows.append((number, job_id, int(kind), *counts, sweep_id, shift))
        edges += [(each, number, job_id, group_of.get(each)) for each in upstream]
    transaction.insert("conditions", _COLUMNS, rows)
    transaction.insert("edges", ("upstream_id", "condition_id", "job_id", "group_id"), edges)
    # Retention asks a group about its members.
    _mark(transaction, Waits.AWAITED, "id IN ?", list(awaited.union(filter(None, group_of.values()))))
    _mark(transaction, Waits.DEPENDENT, "id IN ?", list({job_id for job_id, _, _ in wanted}))
    for sweep_id in {sweep_id for _, sweep_id in pairs}:
        _mark(transaction, Waits.PAIRED, "id BETWEEN ? AND ?", *sweeps[sweep_id].members)
    return [member for job_id, sweep_id in pairs for member in _follow(transaction, sweeps[job_id], sweeps[sweep_id])]


def _follow(transaction: Transaction, sweep: groups.Group, followed: groups.Group) -> list[int]:
    """Block a new sweep's members at once, as they may be a million. Return those that wait in vain."""
    shift = followed.first_member - sweep.first_member
    transaction.execute(
        f"""UPDATE jobs SET held = {Gate.BLOCKED:d}, waits = waits | {Waits.DEPENDENT | Waits.WAITING}
        WHERE id BETWEEN ? AND ? AND (SELECT u.state FROM jobs u WHERE u.id = jobs.id + ?) != {JobState.SUCCEEDED:d}""",
        *sweep.members,
        shift,
    )
    _mark(transaction, Waits.DEPENDENT, "id BETWEEN ? AND ?", *sweep.members)
    sql = f"SELECT id FROM jobs WHERE id BETWEEN ? AND ? AND state IN ({JobState.FAILED:d}, {JobState.CANCELLED:d})"
    return [member - shift for (member,) in transaction.query(sql, *followed.members)]


def _pair_up(transaction: Transaction, pairs: Sequence[tuple[int, int]]) -> dict[int, groups.Group]:
    """Return the sweeps of these pairs, in each of which the first follows the second."""
    loaded = groups.load_many(transaction, {each for pair in pairs for each in pair})
    sizes = {group.id: group.policy.size for group in loaded.values() if not group.policy.gang}
    followed = dict.fromkeys(sizes, 0)
    for job_id, sweep_id in pairs:
        if job_id not in sizes or sweep_id not in sizes:
            problem = f"the job that {'is waited for' if job_id in sizes else 'waits'} is not a sweep"
        elif sizes[job_id] != sizes[sweep_id]:
            problem = f"one of {sizes[job_id]:,} members waits for one of {sizes[sweep_id]:,}"
        elif followed[job_id] == MOST_SWEEPS_FOLLOWED:
            problem = f"a sweep may follow at most {MOST_SWEEPS_FOLLOWED} others"
        else:
            followed[job_id] += 1
            continue
        raise InputError(
            f'nothing was queued: "after-each" pairs the members of two sweeps of one size, but {problem}. '
            'Use "after" to wait for a job or a group as a whole.'
        )
    return loaded


def _mark(transaction: Transaction, flag: int, where: str, *parameters: object) -> None:
    transaction.execute(f"UPDATE jobs SET waits = waits | {flag} WHERE {where} AND waits & {flag} = 0", *parameters)
