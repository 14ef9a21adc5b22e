"""A pool's runs and the front of its queue, as a forecast takes them. However large the pool, little is returned."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import msgspec

from berth_core.model import DEFAULT_GRACE_SECONDS, JobState, decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.simulation.forecast import Sweep
from berth_core.simulation.model import HeldRoom, Job, Run
from berth_ledger.db.database import Row, Transaction
from berth_ledger.db.schema import BLOCKED, RUNS_PER_JOB, Gate, Kind
from berth_ledger.jobs import gangs, groups
from berth_ledger.sharing import holds
from berth_runtime.turns import paced

MOST_WAITING = 5000  # Jobs and gangs in the queue, and as many members that sweeps have yet to let in.
MOST_RUNS = 50_000
_MOST_GANG_MEMBERS = 50_000
_MOST_SHAPE_BYTES = 32 * 2**20
_OPEN_RUNS = f"FROM runs r JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB} WHERE r.ended_at IS NULL AND j.pool || '' = ?"
_GATED = f"group_id = ? AND finished_at IS NULL AND held = {Gate.BY_GROUP:d} ORDER BY id LIMIT ?"


class TooLargeError(Exception):
    """The pool has more runs or shapes than a forecast takes."""


class PoolState(NamedTuple):
    """Named as in a forecast's snapshot."""

    running: list[Run]
    waiting: list[Job]
    holds: list[HeldRoom]
    sweeps: list[Sweep]
    stopping: dict[int, float]
    last_known: set[int]
    shapes: list[bytes]
    queue_is_whole: bool
    uids: list[str]  # One for each that is running.


def next_to_start(transaction: Transaction, job_id: int) -> int:
    """Return a member's gang, a sweep's next member, or else the job itself."""
    (job_id,) = gangs.widen(transaction, [job_id])
    group = groups.load_many(transaction, [job_id]).get(job_id)
    if group is None or group.policy.gang:
        return job_id
    released = groups.first_released(transaction, job_id)
    return released or transaction.value(f"SELECT id FROM jobs WHERE {_GATED}", job_id, 1) or job_id


def endless_runs(transaction: Transaction, pool: str) -> dict[str, int] | None:
    """If no run of the pool is known to end, return one running job of each user."""
    rows = transaction.query(
        f"""SELECT j.owner, j.template_id, min(j.id), count(r.stop_reason) {_OPEN_RUNS}
        GROUP BY j.owner, j.template_id LIMIT {MOST_RUNS + 1}""",
        pool,
    )
    if len(rows) > MOST_RUNS:
        raise TooLargeError
    if any(stopping for *_, stopping in rows):
        return None
    shapes = {shape for shape, _ in _templates(transaction, {row[1] for row in rows}).values()}
    return None if any(decode_shape(each).seconds for each in paced(shapes)) else {row[0]: row[2] for row in rows}


def read(transaction: Transaction, pool: str) -> PoolState:
    runs = transaction.query(
        f"""SELECT j.id, j.owner, j.template_id, j.group_id, r.cluster, r.node, r.started_at, r.stop_reason, r.uid
        {_OPEN_RUNS} LIMIT {MOST_RUNS + 1}""",
        pool,
    )
    if len(runs) > MOST_RUNS:
        raise TooLargeError
    held: dict[int, list[holds.Hold]] = {}
    for hold in holds.of_pool(transaction, pool):
        held.setdefault(hold.holder_id, []).append(hold)
    front, have_more = _front(transaction, pool, list(held))
    taken, waiting_gangs = _gangs(transaction, front)
    front, have_more = front[:taken], have_more | {row[1] for row in front[taken:]}
    last_known = set({row[1]: row[0] for row in front if row[1] in have_more}.values())

    under_way: dict[int, list[int]] = {}
    for job_id, _, _, group_id, *_ in paced([*runs, *front]):
        if group_id:
            under_way.setdefault(group_id, []).append(job_id)
    sweeps = _sweeps(transaction, under_way, last_known)
    queued = transaction.query(
        f"""SELECT j.id, j.owner, j.template_id, coalesce(r.ended_at, j.submitted_at), j.not_before
        FROM jobs j LEFT JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs WHERE j.id IN ?""",
        [*(row[0] for row in front), *(job_id for _, following in sweeps for job_id in following)],
    )
    members = [member for gang in waiting_gangs.values() for member in gang.member_ids]
    template_of: dict[int, int] = dict(transaction.query("SELECT id, template_id FROM jobs WHERE id IN ?", members))
    templates = _templates(transaction, {*template_of.values(), *(row[2] for row in (*runs, *queued))})

    def job(job_id: int, owner: str, template_id: int, since: float, not_before: float = 0.0) -> Job:
        shape, priority = templates[template_id]
        key = SchedulingKey((shape,))
        if gang := waiting_gangs.get(job_id):
            shapes = (templates[template_of[each]][0] for each in gang.member_ids)
            key = SchedulingKey.of_gang(shapes, gang.policy.topology_key)
        return Job(job_id, owner, key, since, priority=priority, not_before=not_before)

    jobs, now = {row[0]: job(*row) for row in paced(queued)}, transaction.now
    graces = {each: _grace(transaction, each) for each in paced({row[2] for row in runs if row[7]})}
    return PoolState(
        [
            Run(job(job_id, owner, template_id, start or now), cluster, [node], start or now)
            for job_id, owner, template_id, _, cluster, node, start, *_ in paced(runs)
        ],
        [jobs[row[0]] for row in front],
        [
            HeldRoom(holder, own[0].cluster, [hold.node for hold in own], own[0].kind == holds.HoldKind.PASSED_OVER)
            for holder, own in held.items()
            if holder in jobs and len(own) == len(jobs[holder].key.shape_indexes)
        ],
        [
            Sweep(group.policy.parallelism, under_way[group.id], [jobs[each] for each in following])
            for group, following in sweeps
        ],
        {row[0]: graces[row[2]] for row in runs if row[7]},
        last_known,
        list({shape for shape, _ in templates.values()}),
        not have_more,
        [row[8] for row in runs],
    )


def _front(transaction: Transaction, pool: str, holders: list[int]) -> tuple[list[Row], set[str]]:
    """Return the holders and then each user's first jobs, and the users who have more.

    The queue is read a page at a time, since sorting it whole would take memory in proportion. A row has the id, the
    owner, the kind, the group and the priority.
    """
    queued = f"""SELECT j.id, j.owner, j.kind, j.group_id, t.priority FROM jobs j
        CROSS JOIN templates t WHERE t.id = j.template_id AND j.held = 0 AND j.finished_at IS NULL
        AND j.state = {JobState.QUEUED:d} AND"""
    following = f"""{queued} j.pool = ? AND j.id > ? AND NOT (j.owner IN ? AND t.priority <= ?)
        ORDER BY j.id LIMIT {MOST_WAITING}"""
    front: list[Row] = []
    left_out: dict[str, int] = {}  # By user, the highest priority. No later job with that or less can come first.
    last = 0
    while page := transaction.query(following, pool, last, list(left_out), min(left_out.values(), default=0)):
        last, places = page[-1][0], Counter[str]()
        ranked = []
        for row in paced(sorted([*front, *page], key=lambda row: -row[4])):
            if row[0] < page[0][0] or row[4] > left_out.get(row[1], -1):
                places[row[1]] += 1
                ranked.append((places[row[1]], row))
        ranked.sort()
        front = [row for _, row in ranked[:MOST_WAITING]]
        left_out |= {row[1]: row[4] for _, row in reversed(ranked[MOST_WAITING:])}
    rows = [*transaction.query(f"{queued} j.id IN ?", holders), *front]
    return list({row[0]: row for row in rows}.values()), set(left_out)


def _gangs(transaction: Transaction, front: list[Row]) -> tuple[int, dict[int, groups.Group]]:
    """Return how many of the rows a forecast takes, given that gangs count as their members, and those gangs."""
    found, members = groups.load_many(transaction, [row[0] for row in front if row[2] == Kind.GROUP]), 0
    for index, row in enumerate(front):
        if row[0] in found and (members := members + found[row[0]].policy.size) > _MOST_GANG_MEMBERS:
            return index, {each[0]: found[each[0]] for each in front[:index] if each[0] in found}
    return len(front), found


def _sweeps(
    transaction: Transaction, under_way: Mapping[int, list[int]], last_known: set[int]
) -> list[tuple[groups.Group, list[int]]]:
    """Return those of the groups that have members to let in, with the first of these. Adds to `last_known`."""
    sql = f"SELECT id FROM jobs WHERE id IN ? AND waits & {BLOCKED} = 0"
    unblocked = [row[0] for row in transaction.query(sql, list(under_way))]
    gated = [each for each, gate in groups.unfinished_gates(transaction, unblocked, highest=True).items() if gate]
    sweeps = [each for each in groups.load_many(transaction, gated).values() if not each.policy.gang]
    most, found = max(MOST_WAITING // max(len(sweeps), 1), 1), []
    for group in paced(sweeps):
        following = [row[0] for row in transaction.query(f"SELECT id FROM jobs WHERE {_GATED}", group.id, most + 1)]
        if len(following) > most:
            last_known.add(following[most - 1])
        found.append((group, following[:most]))
    return found


def _templates(transaction: Transaction, ids: Collection[int]) -> dict[int, tuple[bytes, int]]:
    """Return shapes and priorities. The cache of templates would also read their Pods, which can be large."""
    size = transaction.value("SELECT sum(length(shape)) FROM templates WHERE id IN ?", list(ids))
    if (size or 0) > _MOST_SHAPE_BYTES:
        raise TooLargeError
    rows = transaction.query("SELECT id, shape, priority FROM templates WHERE id IN ?", list(ids))
    return {template_id: (shape, priority) for template_id, shape, priority in rows}


def _grace(transaction: Transaction, template_id: int) -> float:
    pod = msgspec.json.decode(transaction.value("SELECT pod FROM templates WHERE id = ?", template_id))
    grace = pod["spec"].get("terminationGracePeriodSeconds")
    return float(DEFAULT_GRACE_SECONDS if grace is None else grace)
