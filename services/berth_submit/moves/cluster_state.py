"""What the ledger says about a cluster when a plan is made: its runs, which of them may move, and who waits."""

from typing import NamedTuple

from berth_api.v1.cluster_agent_pb2 import Seeker
from berth_core.errors import RefusedError
from berth_core.jobspec.annotations import MOVABLE, is_movable
from berth_core.model import JobState
from berth_core.queue.backoff import SchedulingKey
from berth_ledger.db.database import Transaction
from berth_ledger.db.schema import RUNS_PER_JOB, Kind
from berth_ledger.jobs import groups
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.jobs.reads.queries import StoredJob
from berth_ledger.jobs.templates import TemplateCache
from berth_ledger.moves import plans
from berth_ledger.moves.plans import MoveState
from berth_ledger.sharing import pools
from berth_ledger.sharing.pools import PoolState
from berth_submit.pool.dry_run_client import write_pending
from berth_submit.pool.queue_cache import scheduling_key_of


class OpenRun(NamedTuple):
    uid: str
    job_id: int
    workload: str
    node: str
    pool: str
    shape: bytes
    fixed_reason: str  # Empty if it may move.


class ClusterState(NamedTuple):
    runs: list[OpenRun]
    leaving_uids: list[str]
    draining: list[str]  # The nodes that applied plans empty.
    moved_by: dict[str, int]  # The applied plan that has still to move a run or a pod, by UID.


def read_cluster_state(transaction: Transaction, cache: TemplateCache, cluster: str, force: bool) -> ClusterState:
    applied = [plan for plan in plans.active(transaction) if plan.draft.cluster == cluster]
    moved_by = {
        move.planned.uid: plan.id
        for plan in applied
        for move in plans.moves_of(transaction, plan.id)
        if move.state <= MoveState.MOVING
    }
    rows = transaction.query(
        f"""SELECT r.uid, j.id, j.group_id, j.pool, j.template_id, j.state, r.node, r.stop_reason IS NOT NULL
        FROM runs r JOIN jobs j ON j.id = r.id / {RUNS_PER_JOB}
        WHERE r.ended_at IS NULL AND r.cluster || '' = ? ORDER BY j.id""",
        cluster,
    )
    templates = cache.load(transaction, (row[4] for row in rows))
    opted_in = {key for key, template in templates.items() if force or is_movable(template.pod)}
    gangs = {each for each in {row[2] for row in rows} if each and groups.load(transaction, each).policy.gang}
    pool_states = {pool: pools.state(transaction, pool) for pool in {row[3] for row in rows}}
    runs, leaving = [], []
    for uid, job_id, group_id, pool, template_id, state, node, stopping in rows:
        reason = ""
        if stopping:
            reason = "it is being stopped"
            leaving.append(uid)
        elif uid in moved_by:
            reason = f"plan {moved_by[uid]} is moving it"
        elif group_id in gangs:
            reason = f"it is a member of gang {group_id}, and gangs are not moved"
        elif templates[template_id].at_most_once:
            reason = "it may run at most once, and a move would start it again"
        elif template_id not in opted_in:
            reason = f"it did not opt in with {MOVABLE}"
        elif state != JobState.RUNNING:
            reason = "it has not started yet"
        elif pool_states[pool] is not PoolState.ACTIVE:
            reason = f'its pool "{pool}" is {pool_states[pool].name.lower()}, so it could not start again'
        workload = f"sweep {group_id}" if group_id else f"job {job_id}"
        runs.append(OpenRun(uid, job_id, workload, node, pool, templates[template_id].shape, reason))
    return ClusterState(runs, leaving, [node for plan in applied for node in plan.draft.drain], moved_by)


def read_pending(transaction: Transaction, cache: TemplateCache, job: StoredJob) -> Seeker:
    """Describe a job or a gang that waits for room, or refuse it."""
    row = job.row
    if row.state != JobState.QUEUED:
        raise _not_waiting(f"job {row.id} is {JobState(row.state).name.lower()}, so it needs no room")
    if row.group_id and groups.load(transaction, row.group_id).policy.gang:
        raise _not_waiting(f"job {row.id} starts only with its gang. Make room for {row.group_id}")
    if row.kind == Kind.GROUP and not groups.load(transaction, row.id).policy.gang:
        raise _not_waiting(f'{row.id} is a sweep. Name one of its members, which "berth list --group {row.id}" shows')
    if (state := pools.state(transaction, row.pool)) is not PoolState.ACTIVE:
        raise _not_waiting(f'job {row.id} waits because its pool is {state.name.lower()}. Run "berth pools start"')
    found = queue_rows.among(transaction, cache, row.pool, [row.id])
    if not found.jobs:
        raise _not_waiting(f'job {row.id} does not wait for room. "berth why {row.id}" says what it waits for')
    if gang := found.gangs.get(row.id):
        return write_pending(scheduling_key_of(gang, found.templates), gang.members)
    return write_pending(SchedulingKey((job.template.shape,), (0,)), [row.id])


def _not_waiting(message: str) -> RefusedError:
    return RefusedError("NOT_WAITING", f"{message}.")
