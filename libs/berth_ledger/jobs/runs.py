"""Recording runs, and what their agents report of them."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from berth_core.lifecycle.job import AfterRun, Transition, after_run, may_have_started
from berth_core.lifecycle.rules import Match, first_match, overrule
from berth_core.model import EndReason, Phase, RunReport, RunStatus
from berth_ledger import clusters, idempotency, identity, leases, stored_logs
from berth_ledger.db import accounts, blocks
from berth_ledger.db.database import LeaseLostError, Row, Transaction
from berth_ledger.db.schema import MAX_RUNS, RUNS_PER_JOB, Kind
from berth_ledger.jobs import gangs, groups, transitions, writes
from berth_ledger.jobs.dependencies import settling
from berth_ledger.jobs.transitions import Where
from berth_ledger.sharing import holds, past_usage, usage
from berth_ledger.sharing.pools import PoolState

_SET_USE = ", cpu_seconds = ?, peak_memory_bytes = ?, peak_gpu_memory_bytes = ?, use_is_sampled = ?"

Tally = Counter[tuple[str, EndReason]]  # Of ended runs, by pool and reason.


class RunSinceError(Exception):
    """Another attempt has run a job since this one read it, so a run was told the wrong number. None is recorded."""


class UpdatedError(Exception):
    """These jobs were updated after their room was reserved. No run is recorded, so try the others again."""

    def __init__(self, job_ids: set[int]) -> None:
        self.job_ids = job_ids


class Reserved(NamedTuple):
    """Reservations of one cluster, for jobs of one pool."""

    pool: str
    fence: int
    cluster: str
    incarnation: int
    job_ids: list[int]
    nodes: Sequence[str]
    uids: Sequence[str]
    gang_ids: Collection[int] = ()  # Of the gangs whose members are among the jobs.
    earlier_runs: Mapping[int, int] | None = None  # What the runs were told, by job. A job that is left out had none.
    template_ids: Mapping[int, int] | None = None  # What the runs were made from, by job.


class OpenRun(NamedTuple):
    job_id: int
    uid: str
    stop_reason: EndReason | None = None


class Recorded(NamedTuple):
    started: Set[int] = frozenset()
    turned_back: Set[int] = frozenset()  # These are still queued. The rest had left the queue.


class _Ended(NamedTuple):
    status: RunStatus
    run_ids: list[int]


def record(transaction: Transaction, reserved: Reserved) -> Recorded:
    """Write a run for each job that is still queued and fits its quotas.

    All are turned back if the pool's owner or the cluster's agent has been replaced, or if the pool or a node has
    been closed. A gang is recorded whole or not at all.
    """
    cluster, now = reserved.cluster, transaction.now
    ((fence, incarnation, cordon, state, has_quotas, half_life, hold),) = transaction.query(
        """SELECT (SELECT fence FROM leases WHERE name = ?), (SELECT incarnation FROM clusters WHERE name = ?),
        (SELECT node FROM cordons WHERE cluster = ? LIMIT 1), (SELECT state FROM pools WHERE name = ?),
        (SELECT has_quotas FROM pools WHERE name = ?), (SELECT half_life FROM pools WHERE name = ?),
        (SELECT job_id FROM holds LIMIT 1)""",
        leases.name_of("pool", reserved.pool),
        cluster,
        cluster,
        reserved.pool,
        reserved.pool,
        reserved.pool,
    )
    if (fence, incarnation) != (reserved.fence, reserved.incarnation) or state not in (None, PoolState.ACTIVE):
        return Recorded(turned_back=set(reserved.job_ids))
    if cordon is not None and clusters.cordons(transaction, cluster) & {clusters.WHOLE_CLUSTER, *reserved.nodes}:
        return Recorded(turned_back=set(reserved.job_ids))
    allowed, whole = reserved.job_ids, {}
    if reserved.gang_ids:  # The members of any other gang stay gated, and so are neither charged nor recorded.
        waiting, named = gangs.waiting_members(transaction, reserved.gang_ids, reserved.pool), set(allowed)
        whole = {gang_id: ids for gang_id, ids in waiting.items() if named.issuperset(ids)}
    over_quota = usage.charge(transaction, reserved.pool, allowed, whole.values()) if has_quotas else set()
    if over_quota:
        allowed = [job_id for job_id in allowed if job_id not in over_quota]
    if starting := {gang_id: ids for gang_id, ids in whole.items() if ids[0] not in over_quota}:
        gangs.leave_queue(transaction, starting)
    in_queue = Where(f"id IN ? AND held = 0 AND kind != {Kind.GROUP:d}", [allowed])
    rows = transitions.apply(transaction, Transition.RECORD, in_queue, "id, runs, group_id, template_id", message=None)
    if (made_from := reserved.template_ids) and (updated := {row[0] for row in rows if row[3] != made_from[row[0]]}):
        raise UpdatedError(updated)
    numbers = {row[0]: row[1] for row in rows}
    told = reserved.earlier_runs
    if told is not None and any(told.get(job_id, 0) + 1 != number for job_id, number in numbers.items()):
        raise RunSinceError  # So rare that undoing this write costs less than looking before each.
    transaction.insert(
        "runs",
        ("id", "cluster", "node", "uid", "recorded_at"),
        [
            (job_id * RUNS_PER_JOB + numbers[job_id], cluster, node, uid, now)
            for job_id, node, uid in zip(reserved.job_ids, reserved.nodes, reserved.uids, strict=True)
            if job_id in numbers
        ],
    )
    if half_life:
        past_usage.note_runs(transaction, list(numbers), 1)
    if group_ids := {row[2] for row in rows} - {None}:
        transitions.apply(transaction, Transition.START_GROUP, list(group_ids))
    if hold is not None:
        holds.release(transaction, list(numbers))
    return Recorded(numbers.keys(), over_quota)


def apply_reports(
    transaction: Transaction,
    cluster: str,
    reports: Iterable[RunReport],
    ledger_id: str = "",
    *,
    tally: Tally | None = None,
    is_reply: bool = False,
) -> list[tuple[int, str]]:
    """Change the open runs that the reports name, and no other. Late and repeated reports change nothing.

    Return the jobs and UIDs of runs that are said to be alive, although the ledger has ended them or never had them.
    A caller that acts on this gives the `ledger_id` that it expects, since an address can come to lead elsewhere.
    A `tally` is left with the runs that this ended. A reply may be older than what the agent's stream has said, so it
    leaves the message of a run that is already in its phase.
    """
    if tally is not None:
        tally.clear()  # A write may be run more than once.
    if ledger_id and ledger_id != identity.ledger_id(transaction):
        raise LeaseLostError("the ledger's address now leads to another ledger")
    reports = [RunReport(status, ids, uids) for status, ids, uids in reports if status.phase is not Phase.INERT]
    if not reports:
        return []
    rows = transaction.query(
        f"""SELECT r.uid, r.id, r.phase FROM jobs j JOIN runs r ON r.id = j.id * {RUNS_PER_JOB} + j.runs
        WHERE j.id IN ? AND r.ended_at + 0 IS NULL AND r.cluster || '' = ?""",  # + and || keep the plan on ids.
        [job_id for report in reports for job_id in report.job_ids],
        cluster,
    )
    open_by_uid = {row[0]: row for row in rows}
    strays, ends = [], []
    seen_ended: list[str] = []
    advanced: dict[Transition, list[int]] = {Transition.PLACE: [], Transition.START: []}
    for status, job_ids, uids in reports:
        named = set(uids)
        rows = [open_by_uid[uid] for uid in named if uid in open_by_uid]
        if status.node and rows:
            transaction.execute("UPDATE runs SET node = ? WHERE id IN ?", status.node, [row[1] for row in rows])
            blocks.forget(transaction, (row[1] // RUNS_PER_JOB for row in rows))
        if status.phase >= Phase.ENDED:
            ends.append(_Ended(status, [open_by_uid.pop(uid)[1] for uid, _, _ in rows]))
            # An agent that only repeats an operator's word has not seen the run end.
            if len(rows) < len(named) and status.reason is not EndReason.GIVEN_UP:
                seen_ended += named
            continue
        transition = Transition.START if status.phase is Phase.RUNNING else Transition.PLACE
        advanced[transition] += _advance(transaction, rows, status, is_reply)
        if len(reports) > 1:
            open_by_uid.update((uid, (uid, run_id, max(phase, status.phase))) for uid, run_id, phase in rows)
        if len(rows) < len(named):
            strays += [(job_id, uid) for job_id, uid in zip(job_ids, uids, strict=True) if uid not in open_by_uid]
    for transition, moved_on in advanced.items():
        transitions.apply(transaction, transition, moved_on)
    with settling.afterwards(transaction):
        _end(transaction, cluster, ends, tally=tally)
    if seen_ended:
        transaction.execute("DELETE FROM given_up WHERE cluster = ? AND uid IN ?", cluster, seen_ended)
    return strays


def open_runs(transaction: Transaction, cluster: str) -> list[OpenRun]:
    return _open_runs(transaction, "", cluster)


def unsettled_runs(transaction: Transaction, cluster: str, age: float) -> list[OpenRun]:
    """Return the runs that are to be stopped, and those that have been committing for `age` seconds."""
    condition = "AND (placed_at IS NULL OR stop_reason IS NOT NULL) AND (stop_reason IS NOT NULL OR recorded_at <= ?)"
    unconfirmed = transaction.query("SELECT job_id, uid FROM given_up WHERE cluster = ?", cluster)
    found = _open_runs(transaction, condition, cluster, transaction.now - age)
    return found + [OpenRun(job_id, uid, EndReason.GIVEN_UP) for job_id, uid in unconfirmed]


def open_on(transaction: Transaction, cluster: str, node: str) -> list[OpenRun]:
    return _open_runs(transaction, "AND node = ?", cluster, node) if node else open_runs(transaction, cluster)


def give_up(transaction: Transaction, request: idempotency.Request, cluster: str, node: str, fail: bool = False) -> int:
    """End runs without their cluster's word, and return how many. Each is stopped when its agent answers again.

    With `fail`, their jobs are not queued again.
    """
    if (earlier := idempotency.earlier_answer(transaction, request)) is not None:
        return len(earlier)
    lost = open_on(transaction, cluster, node)
    what = f'the node "{node}"' if node else f'the cluster "{cluster}"'
    message = f"{request.owner} gave up {what}; this run may have gone on after that"
    status = RunStatus(Phase.ENDED, EndReason.GIVEN_UP, message=message)
    sql = f"SELECT id * {RUNS_PER_JOB} + runs FROM jobs WHERE id IN ?"
    run_ids = [run_id for (run_id,) in transaction.query(sql, [run.job_id for run in lost])]
    with settling.afterwards(transaction):
        _end(transaction, cluster, [_Ended(status, run_ids)], fail=fail)
    jobs = {run.uid: run.job_id for run in lost}  # An agent that repeats a UID must not keep its jobs by that.
    transaction.execute("DELETE FROM given_up WHERE cluster = ? AND uid IN ?", cluster, list(jobs))
    transaction.insert("given_up", ("cluster", "uid", "job_id"), [(cluster, *each) for each in jobs.items()])
    idempotency.remember(transaction, request, range(len(lost)))
    transaction.announce("orders")
    return len(lost)


def _open_runs(transaction: Transaction, condition: str, *parameters: object) -> list[OpenRun]:
    rows = transaction.query(
        f"SELECT id, uid, stop_reason FROM runs WHERE cluster = ? AND ended_at IS NULL {condition}", *parameters
    )
    return [OpenRun(run_id // RUNS_PER_JOB, uid, why and EndReason(why)) for run_id, uid, why in rows]


def _advance(transaction: Transaction, rows: list[Row], status: RunStatus, is_reply: bool) -> list[int]:
    """Return the jobs whose runs had not come so far."""
    message = writes.storable(status.message) or None
    if not is_reply and (level := [run_id for _, run_id, phase in rows if phase == status.phase]):
        transaction.execute(
            "UPDATE runs SET message = ? WHERE id IN ? AND coalesce(message, '') != ?", message, level, message or ""
        )
    behind = [run_id for _, run_id, phase in rows if phase < status.phase]
    if not behind:
        return []
    running = status.phase is Phase.RUNNING
    transaction.execute(
        "UPDATE runs SET phase = ?, placed_at = coalesce(placed_at, ?), started_at = ?, message = ? WHERE id IN ?",
        int(status.phase),
        min(status.started_at or transaction.now, transaction.now),
        (status.started_at or transaction.now) if running else None,
        message,
        behind,
    )
    return [run_id // RUNS_PER_JOB for run_id in behind]


def _end(
    transaction: Transaction, cluster: str, ends: Sequence[_Ended], *, fail: bool = False, tally: Tally | None = None
) -> None:
    report_of = {run_id: report for report, ended in enumerate(ends) for run_id in ended.run_ids}
    if not report_of:
        return
    by_reason: dict[tuple[int, EndReason, Match | None], list[int]] = {}  # Within each report.
    by_outcome: dict[AfterRun, list[int]] = {}
    failed_runs, failed_members = Counter[int](), Counter[int]()
    charged = []
    rows = transaction.query(
        f"""SELECT r.id, r.phase, r.stop_reason, j.stopping, j.failures, t.retries, j.group_id, p.has_quotas,
        t.at_most_once, p.half_life, j.pool, j.owner, j.submitted_by, j.template_id, r.recorded_at, r.started_at,
        (SELECT 1 FROM log_sources WHERE cluster = ?) FROM runs r
        JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB} JOIN templates t ON t.id = j.template_id
        LEFT JOIN pools p ON p.name = j.pool WHERE r.id IN ?""",
        cluster,
        list(report_of),
    )
    if rows and rows[0][-1]:
        stored_logs.note_ends(transaction, list(report_of))
    loaded = groups.load_many(transaction, {row[6] for row in rows} - {None})
    gang_ends: dict[int, list[gangs.End]] = {group.id: [] for group in loaded.values() if group.policy.gang}
    rules_of = {group.id: rules for group in loaded.values() if (rules := group.policy.failure_rules)}
    completed: dict[int, list[int]] = {group.id: [] for group in loaded.values() if group.policy.success_rules}
    fatal: dict[int, str] = {}  # Why a rule fails a group.
    for run_id, phase, stop_reason, stopping, failures, retries, group_id, has_quotas, once, _, pool, *_ in rows:
        if has_quotas:
            charged.append(run_id // RUNS_PER_JOB)
        report = report_of[run_id]
        status = ends[report].status
        reason = _end_reason(status, Phase(phase), EndReason(stop_reason) if stop_reason else None)
        if tally is not None:
            tally[pool, reason] += 1
        match = first_match(rules_of[group_id], reason, status) if group_id in rules_of and not stopping else None
        # A gang's own message names the rule, since only its first break counts.
        by_reason.setdefault((report, reason, None if group_id in gang_ends else match), []).append(run_id)
        if group_id in completed and reason is EndReason.COMPLETED:
            completed[group_id].append(run_id // RUNS_PER_JOB)
        once = fail or bool(once)
        started = once and may_have_started(reason, Phase.RUNNING if status.started_at else Phase(phase))
        if group_id in gang_ends:
            job_id, number = divmod(run_id, RUNS_PER_JOB)
            gang_ends[group_id].append(
                gangs.End(report, job_id, number, reason, stop_reason is not None, started, once, match)
            )
            continue
        outcome = after_run(reason, cancelled=bool(stopping), failures=failures, retries=retries, last=started)
        if match:
            job_id, number = divmod(run_id, RUNS_PER_JOB)
            outcome = overrule(outcome, match, number=number, last=started)
            if match.action == "FailJob":
                fatal.setdefault(group_id, f"index {job_id - loaded[group_id].first_member} matched {match}")
        if outcome.transition is Transition.REQUEUE and run_id % RUNS_PER_JOB >= MAX_RUNS:
            outcome = outcome._replace(transition=Transition.FAIL)
        by_outcome.setdefault(outcome, []).append(run_id // RUNS_PER_JOB)
        if group_id is not None:
            failed_runs[group_id] += outcome.failures - failures
            failed_members[group_id] += outcome.transition is Transition.FAIL

    usage.refund(transaction, charged)
    accounts.add(transaction, _started(rows, ends, report_of, cluster, transaction.now))
    past_usage.note_runs(transaction, [row[0] // RUNS_PER_JOB for row in rows if row[9]], -1)
    for (report, reason, match), ended in by_reason.items():
        status = ends[report].status
        message = "; ".join(filter(None, [match and f"it matched {match}", status.message]))
        started_at = status.started_at or None
        use = status.use
        figures = (use.cpu_seconds, use.peak_memory_bytes, use.peak_gpu_memory_bytes, int(use.sampled)) if use else ()
        transaction.execute(
            f"""UPDATE runs SET phase = ?, placed_at = coalesce(placed_at, ?), started_at = coalesce(started_at, ?),
            ended_at = ?, end_reason = ?, exit_code = ?, message = ? {_SET_USE if use else ""} WHERE id IN ?""",
            int(Phase.ENDED),
            started_at,
            started_at,
            status.ended_at or transaction.now,
            int(reason),
            status.exit_code,
            writes.storable(message) or None,
            *figures,
            ended,
        )
    for outcome, job_ids in by_outcome.items():
        not_before = transaction.now + outcome.delay if outcome.delay else 0.0
        transitions.apply(transaction, outcome.transition, job_ids, failures=outcome.failures, not_before=not_before)
    for group_id, count in failed_runs.items():
        if count:
            groups.note_failures(transaction, group_id, count, failed_members[group_id])
    for group_id, why in fatal.items():
        if not loaded[group_id].stopping:
            groups.give_up(transaction, loaded[group_id], why)
    for group_id, job_ids in completed.items():
        if job_ids:
            groups.note_successes(transaction, loaded[group_id], job_ids)
    groups.advance(transaction, failed_runs)
    if gang_ends:
        gangs.after_runs(transaction, gang_ends)


def _started(
    rows: list[Row], ends: Sequence[_Ended], report_of: Mapping[int, int], cluster: str, now: float
) -> Iterator[Row]:
    """Yield what accounting needs of the runs that `_end` has read, less those that never started."""
    for row in rows:
        pool, owner, person, template_id, recorded_at, started_at = row[10:16]
        status = ends[report_of[row[0]]].status
        if started_at := started_at or status.started_at:
            use = (status.use.cpu_seconds, status.use.peak_memory_bytes) if status.use else (None, None)
            yield owner, person, pool, cluster, template_id, recorded_at, started_at, status.ended_at or now, *use


def _end_reason(status: RunStatus, phase: Phase, stop_reason: EndReason | None) -> EndReason:
    if status.reason is None or status.reason is EndReason.CANCELLED:
        # Only the ledger knows why Berth stopped a run.
        return (
            stop_reason or status.reason or (EndReason.RESERVATION_LOST if phase is Phase.INERT else EndReason.DELETED)
        )
    return status.reason
