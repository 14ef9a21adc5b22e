"""Reading jobs back."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from berth_core.jobspec.grids.values import Values
from berth_core.model import EndReason, JobState, decode_shape
from berth_core.syntax.name_patterns import NamePattern
from berth_ledger.db import blocks
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind, job_column
from berth_ledger.jobs import gangs, groups
from berth_ledger.jobs.dependencies import reads
from berth_ledger.jobs.reads.label_matcher import LabelMatcher
from berth_ledger.jobs.templates import StoredTemplate, TemplateCache
from berth_runtime.turns import paced

_ROWS_SIFTED_AT_ONCE, _ROWS_SIFTED_PER_PAGE = 512, 20_000
# How many blocks are counted row by row, where no summary could ever tell. Each takes about as long.
_BLOCKS_COUNTED, _BLOCKS_COUNTED_BY_SIFTING, _BLOCKS_COUNTED_BY_NODE = 64, 10, 256
_NOT_BLOCKED = reads.Blocked(waiting=False, suspended=False)
_HIGHEST_ID = 2**62


class RunRow(NamedTuple):
    id: int
    cluster: str
    node: str
    uid: str
    recorded_at: float
    placed_at: float | None
    started_at: float | None
    ended_at: float | None
    end_reason: int | None
    exit_code: int | None
    message: str | None
    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    use_is_sampled: int | None = None  # None if nothing was measured.
    may_be_alive: bool = False  # It was given up, and its cluster has not confirmed its end.


class JobRow(NamedTuple):
    id: int
    name: str
    owner: str
    pool: str
    template_id: int
    state: int
    runs: int
    not_before: float
    submitted_at: float
    finished_at: float | None
    cancelled_at: float | None
    cancelled_by: str | None
    cancel_reason: str | None
    message: str | None
    traceparent: str | None
    stopping: int
    kind: int
    gated: int
    group_id: int | None
    member_index: int | None
    submitted_with: str | None
    cancelled_with: str | None
    waits: int = 0
    # People who had signed in. None for a token of Berth's own.
    submitted_by: str | None = None
    retried_by: str | None = None
    cancelled_person: str | None = None


@dataclass(frozen=True, slots=True)
class StoredJob:
    row: JobRow
    template: StoredTemplate
    runs: list[RunRow]
    members: "Members | None" = None  # Of a group.
    values: Values | None = None  # Of a member of a grid.
    blocked: reads.Blocked = _NOT_BLOCKED


class Members(NamedTuple):
    group: groups.Group
    counts: dict[int, int]  # By state.
    first_failure: StoredJob | None


@dataclass(frozen=True)
class JobFilter:
    ids: Sequence[int] | None = None
    states: Sequence[int] = ()
    user: str = ""
    pool: str = ""
    cluster: str = ""
    node: str = ""
    labels: LabelMatcher | None = None
    unfinished: bool = False
    group_id: int | None = None
    groups: bool = False  # Groups in place of jobs. Without it, they are found only by their ids.
    name: NamePattern | None = None
    since: float | None = None
    until: float | None = None


class Page(NamedTuple):
    ids: list[int]
    last: int | None  # Go on after this id. None at the end.


class Counts(NamedTuple):
    by_state: dict[int, int]
    truncated: bool  # Older jobs were not counted.


class Queued(NamedTuple):
    """Columns of queued jobs."""

    ids: Sequence[int] = ()
    names: Sequence[str] = ()
    owners: Sequence[str] = ()
    template_ids: Sequence[int] = ()
    earlier_runs: Sequence[int] = ()
    group_ids: Sequence[int | None] = ()
    completion_indexes: Sequence[int] = ()  # -1 for none.


_RUN_COLUMNS = f"""{", ".join(RunRow._fields[:-1])}, CASE WHEN end_reason = {EndReason.GIVEN_UP:d}
THEN EXISTS (SELECT 1 FROM given_up g WHERE g.cluster = runs.cluster AND g.uid = runs.uid) ELSE FALSE END"""
_JOB_COLUMNS = ", ".join(map(job_column, JobRow._fields))
_QUEUED = f"""SELECT id, name, owner, template_id, runs, group_id,
CASE kind WHEN {Kind.INDEXED_MEMBER:d} THEN member_index ELSE -1 END FROM jobs"""
_RELEASED = f"{_QUEUED} WHERE held = 0 AND kind != {Kind.GROUP:d} AND"


def load_jobs(transaction: Transaction, cache: TemplateCache, ids: Sequence[int]) -> list[StoredJob]:
    """Return those of the jobs that exist, oldest first."""
    rows = transaction.query(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE id IN ? ORDER BY id", list(ids))
    jobs = [JobRow(*row) for row in rows]
    templates = cache.load(transaction, (job.template_id for job in jobs))
    runs: dict[int, list[RunRow]] = {job.id: [] for job in jobs}
    run_ids = [job.id * RUNS_PER_JOB + number for job in jobs for number in range(1, job.runs + 1)]
    for row in transaction.query(f"SELECT {_RUN_COLUMNS} FROM runs WHERE id IN ? ORDER BY id", run_ids):
        runs[row[0] // RUNS_PER_JOB].append(RunRow(*row))
    members = {job.id: _members(transaction, cache, job.id) for job in jobs if job.kind == Kind.GROUP}
    values = groups.grid_values(transaction, {job.id: job.group_id for job in jobs if job.group_id})
    gated = [job.id for job in jobs if job.gated and job.state == JobState.QUEUED]
    blocked = reads.blocked(transaction, gated) if gated else {}
    return [
        StoredJob(
            job,
            templates[job.template_id],
            runs[job.id],
            members.get(job.id),
            values.get(job.id),
            blocked.get(job.id, _NOT_BLOCKED),
        )
        for job in jobs
    ]


def _members(transaction: Transaction, cache: TemplateCache, group_id: int) -> Members:
    group = groups.load(transaction, group_id)
    counts, failure = blocks.count_members(transaction, *group.members)
    return Members(group, counts, load_jobs(transaction, cache, [failure])[0] if failure else None)


def kind(transaction: Transaction, job_id: int) -> int | None:
    found: int | None = transaction.value("SELECT kind FROM jobs WHERE id = ?", job_id)
    return found


def states(transaction: Transaction, ids: Sequence[int]) -> dict[int, int]:
    return dict(transaction.query("SELECT id, state FROM jobs WHERE id IN ?", list(ids)))


def running_members(transaction: Transaction, group_ids: Sequence[int]) -> list[int]:
    sql = f"SELECT id FROM jobs WHERE group_id IN ? AND finished_at IS NULL AND state = {JobState.RUNNING:d}"
    return [job_id for (job_id,) in transaction.query(sql, list(group_ids))]


def find_jobs(
    transaction: Transaction,
    cache: TemplateCache,
    wanted: JobFilter,
    after: int,
    limit: int,
    newest_first: bool = False,
    fold: bool = False,
) -> Page:
    """Return up to `limit` matching ids that follow `after`, or the first if it is 0. A page can be short.

    With `fold`, a group stands in the place of its members, if any of them matches.
    """
    sql, parameters = _selection(wanted, newest_first)
    found, sifted = list[int](), 0
    for low, high in paced(_ranges(transaction, wanted, after, newest_first)):
        while True:
            if after:
                low, high = (low, min(high, after - 1)) if newest_first else (max(low, after + 1), high)
            if low > high:
                break
            size = max(limit + 1 - len(found), _ROWS_SIFTED_AT_ONCE if wanted.labels or wanted.name else 0)
            if not (rows := transaction.query(sql, *parameters, low, high, size)):
                break
            matches, after = _sift(transaction, cache, wanted, rows), rows[-1][0]
            if fold:
                tops = list(dict.fromkeys(row[2] or row[0] for row in matches))
                kept = states(transaction, tops)  # Retention removes a large sweep before its members.
                found += (top for top in tops if top in kept)
                if matches and matches[-1][2] in kept:
                    end = place_after(transaction, matches[-1][2], newest_first)
                    after = min(after, end) if newest_first else max(after, end)
            else:
                found += (row[0] for row in matches)
            if len(found) > limit:
                last = found[limit - 1]
                return Page(found[:limit], place_after(transaction, last, newest_first) if fold else last)
            if (sifted := sifted + len(rows)) > max(limit, _ROWS_SIFTED_PER_PAGE):
                return Page(found, after)
            if len(rows) < size:
                break
    return Page(found, None)


def place_after(transaction: Transaction, job_id: int, newest_first: bool) -> int:
    """Return where a folded listing goes on after this job or group."""
    group = groups.load_many(transaction, [job_id]).get(job_id)
    return group.members[0 if newest_first else 1] if group else job_id


def count_jobs(transaction: Transaction, cache: TemplateCache, wanted: JobFilter) -> Counts:
    """Count the jobs that match in each state, whichever states are wanted."""
    wanted = replace(wanted, states=())
    texts = {"user": wanted.user, "pool": wanted.pool, "cluster": wanted.cluster}
    keys = [f"{field}={text}" for field, text in texts.items() if text]
    summarised = replace(wanted, user="", pool="", cluster="", group_id=None) == JobFilter()
    sifting = wanted.name or wanted.labels
    left = _BLOCKS_COUNTED_BY_SIFTING if sifting else _BLOCKS_COUNTED_BY_NODE if wanted.node else _BLOCKS_COUNTED
    total = Counter[int]()
    for low, high in paced(_ranges(transaction, wanted, 0, newest_first=True, in_blocks=True)):
        if summarised and (known := blocks.counts(transaction, low, high, keys)) is not None:
            total.update(known)
            continue
        if (not summarised or len(keys) > 1) and (left := left - 1) < 0:
            return Counts(dict(total), truncated=True)
        some = wanted
        if wanted.node and wanted.ids is None and not wanted.groups:  # Few ran there, and the rest need no join.
            sql = f"SELECT id / {RUNS_PER_JOB} FROM runs WHERE id >= ? AND id < ? AND node = ?"
            rows = transaction.query(sql, low * RUNS_PER_JOB, (high + 1) * RUNS_PER_JOB, wanted.node)
            some = replace(wanted, ids=[job_id for (job_id,) in rows])
        sql, parameters = _selection(some, newest_first=True)
        values = *parameters, low, high, high - low + 1
        if sifting:
            total.update(row[3] for row in _sift(transaction, cache, wanted, transaction.query(sql, *values)))
        else:
            total.update(dict(transaction.query(f"SELECT state, count(*) FROM ({sql}) m GROUP BY state", *values)))
    return Counts(dict(total), truncated=False)


def _ranges(
    transaction: Transaction, wanted: JobFilter, after: int, newest_first: bool, in_blocks: bool = False
) -> Iterable[tuple[int, int]]:
    """Return, in order, the first and last ids of the ranges that may hold a match."""
    first, last = 1, _HIGHEST_ID
    if after:
        first, last = (first, after - 1) if newest_first else (after + 1, last)
    if wanted.group_id is not None:
        low, high, is_group = groups.span_of(transaction, wanted.group_id)
        if not is_group:
            return []
        first, last = max(first, low), min(last, high)
    tests = _block_tests(wanted)
    if wanted.ids is None and not wanted.groups and (tests or in_blocks):
        return blocks.worth_reading(transaction, tests, first, last, backwards=newest_first)
    return [(first, last)]


def _block_tests(wanted: JobFilter) -> blocks.Tests:
    texts = {"owners": wanted.user, "pools": wanted.pool, "clusters": wanted.cluster, "nodes": wanted.node}
    tests: dict[str, Callable[[Any], bool]] = {field: blocks.has_any(text) for field, text in texts.items() if text}
    if wanted.states:
        tests["states"] = blocks.has_any(*map(int, wanted.states))
    if (since := wanted.since) is not None:
        tests["latest"] = lambda latest: latest >= since
    if (until := wanted.until) is not None:
        tests["earliest"] = lambda earliest: earliest < until
    if matcher := wanted.labels:
        tests["labels"] = lambda labels: matcher.may_match(blocks.label_values(labels))
    if wanted.name:
        tests |= {"stems": wanted.name.may_be_among_stems, "names": wanted.name.may_be_among}
    return tests


def _selection(wanted: JobFilter, newest_first: bool) -> tuple[str, list[object]]:
    """Return a statement and its parameters, but for the last three: the lowest id, the highest, and how many rows."""
    times = {"j.submitted_at >= ?": wanted.since, "j.submitted_at < ?": wanted.until}
    conditions: dict[str, object] = {clause: moment for clause, moment in times.items() if moment is not None}
    if wanted.ids is not None:
        conditions["j.id IN ?"] = list(wanted.ids)
    if wanted.states:
        conditions["j.state IN ?"] = [int(state) for state in wanted.states]
    texts = {"j.owner": wanted.user, "j.pool": wanted.pool, "r.cluster": wanted.cluster, "r.node": wanted.node}
    conditions |= {f"{column} = ?": text for column, text in texts.items() if text}
    clauses = list(conditions)
    if wanted.groups:
        clauses.append("j.id IN (SELECT id FROM job_groups)")
    elif wanted.ids is None:
        clauses.append(f"j.kind != {Kind.GROUP:d}")
    if wanted.unfinished:
        clauses.append("j.finished_at IS NULL")
    join = ""
    if wanted.cluster or wanted.node:
        join = f"JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs"
        clauses.append(f"j.state != {int(JobState.QUEUED)}")
    clauses.append("j.id BETWEEN ? AND ?")
    sql = f"SELECT j.id, j.template_id, j.group_id, j.state{', j.name' if wanted.name else ''} FROM jobs j {join}"
    order = "DESC" if newest_first else "ASC"
    return f"{sql} WHERE {' AND '.join(clauses)} ORDER BY j.id {order} LIMIT ?", list(conditions.values())


def _sift(transaction: Transaction, cache: TemplateCache, wanted: JobFilter, rows: list[Row]) -> list[Row]:
    """Apply the conditions that SQL does not."""
    if wanted.name:
        rows = [row for row in paced(rows) if wanted.name.matches(row[4])]
    if wanted.labels:
        templates = cache.load(transaction, (row[1] for row in rows))
        matching = {
            template_id
            for template_id, template in paced(templates.items())
            if wanted.labels.matches(decode_shape(template.shape).rules.labels)
        }
        rows = [row for row in rows if row[1] in matching]
    return rows


def queued_among(
    transaction: Transaction, cache: TemplateCache, pool: str, ids: Sequence[int], gang_ids: Sequence[int] = ()
) -> tuple[Queued, dict[int, StoredTemplate]]:
    """Return those of the jobs that are queued in the pool, and the members of the gangs that wait there whole."""
    rows = transaction.query(f"{_RELEASED} id IN ? AND pool = ? AND state = {int(JobState.QUEUED)}", list(ids), pool)
    if gang_ids:
        members = [member for some in gangs.waiting_members(transaction, gang_ids, pool).values() for member in some]
        rows += transaction.query(f"{_QUEUED} WHERE id IN ?", members)
    queued = Queued(*zip(*rows, strict=True))
    return queued, cache.load(transaction, queued.template_ids)
