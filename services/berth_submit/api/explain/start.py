"""Adds to an explanation when the job is likely to start, or why that cannot be known."""

import math
import time
from collections.abc import Iterable

from berth_api.v1 import submit_pb2 as pb
from berth_core.model import JobState, decode_shape
from berth_core.simulation.forecast import Cause
from berth_ledger.jobs.reads import pool_state
from berth_ledger.jobs.reads.queries import StoredJob
from berth_ledger.sharing import pools
from berth_runtime.service import Service
from berth_submit.api.authorization import has_rights_of
from berth_submit.api.explain.pending import could_ever_fit
from berth_submit.forecasts.forecaster import Answer, Forecaster
from berth_submit.store import Store
from berth_submit.views import write_time

_AT_ONCE_SECONDS = 1.0
_LAST_SECOND = 253_402_000_000  # A Timestamp ends with the year 9999.
_ASSUMED = (
    "This assumes that every job runs to its time limit, or for ever with none, and that no other joins the queue."
)
_SET_LIMITS = "Jobs get a limit from --time-limit, or from their pool's default."
_WITHOUT_FORECAST = {
    pb.WAIT_REASON_UNSPECIFIED: "It is not waiting in the queue.",
    pb.WAIT_REASON_POOL_CLOSED: "Its pool starts no jobs. Ask again once an administrator has opened it.",
    pb.WAIT_REASON_HELD: "It is held. Ask again once it has been released.",
    pb.WAIT_REASON_DEPENDENCY: "It waits for other jobs. Ask again once they have ended.",
    pb.WAIT_REASON_NO_CLUSTER: "No cluster matches its cluster selector. Add one, or change the selector.",
    pb.WAIT_REASON_OUT_OF_CONTACT: "A cluster or a service that it needs does not answer. Ask again once it is back.",
}
_CAUSES = {
    Cause.NO_NODE: "Even with no runs, the open nodes could not hold it. Ask for less, or add or open nodes.",
    Cause.RUNS: f"Runs with no time limit are in its way{{}}. {_SET_LIMITS}",
    Cause.JOBS_AHEAD: f"Jobs with no time limit are ahead of it, and would take its room{{}}. {_SET_LIMITS}",
    Cause.KEPT_BACK: "A quota, or room that is kept for another job, would hold it back after every time limit has "
    'run out. "berth usage" shows the quotas.',
    Cause.PARALLELISM: f"It waits for members of its group whose end is not known. {_SET_LIMITS}",
    Cause.TOO_FAR: "It is further back in the queue than a forecast reaches. Ask again when it has moved up.",
}


async def add_estimate(
    response: pb.ExplainJobResponse, service: Service, store: Store, forecaster: Forecaster, job: StoredJob
) -> None:
    if response.estimate_note:  # The explanation has found a cause already.
        return
    if response.reason in _WITHOUT_FORECAST:
        response.estimate_note = _WITHOUT_FORECAST[response.reason]
        return
    if job.members or job.row.group_id:
        job = await store.job(await store.ledger.read(pool_state.next_to_start, job.row.id))
    start, response.estimate_note = await _estimate(response, service, store, forecaster, job)
    if start is not None and (stamp := write_time(min(math.ceil(max(start, time.time())), _LAST_SECOND))):
        response.estimated_start_time.CopyFrom(stamp)


async def _estimate(
    why: pb.ExplainJobResponse, service: Service, store: Store, forecaster: Forecaster, job: StoredJob
) -> tuple[float | None, str]:
    row = job.row
    pool = next((pool for pool in service.config.all_pools if pool.name == row.pool), None)
    # A member that its group keeps back, or a job that waits out a delay, has been told nothing of its pool.
    if pool is None or await store.ledger.read(pools.state, row.pool) is not pools.PoolState.ACTIVE:
        return None, _WITHOUT_FORECAST[pb.WAIT_REASON_POOL_CLOSED]
    if row.message and row.state == JobState.QUEUED and why.reason == pb.WAIT_REASON_DELAYED and not job.members:
        return None, "Its cluster has told it to wait, and not for how long. Free or raise that limit."
    if why.place > pool_state.MOST_WAITING:
        return None, _CAUSES[Cause.TOO_FAR]
    try:
        answer = await forecaster.ask(pool, row.id, thorough=why.reason == pb.WAIT_REASON_DELAYED)
    except Exception:  # It has been logged, and the rest of the explanation still holds.
        return None, "The forecast has failed. Submit's log has the cause."
    if answer is None:
        return None, "The forecast is still being worked out. Ask again in a few seconds."
    if answer.too_large:
        return None, "Its pool has more jobs than a forecast takes."

    start = answer.estimate.start if answer.estimate else None
    if answer.endless is not None and why.reason == pb.WAIT_REASON_IN_LINE and why.place <= why.fitting_nodes:
        start = time.time()
    if start is None or start > max(time.time(), row.not_before) + _AT_ONCE_SECONDS:
        shape = decode_shape(job.template.shape)
        if doubt := next((each for each in answer.doubts if each.concerns(shape, gang=job.members is not None)), None):
            return None, doubt.words
    if start is not None:
        return start, _ASSUMED + " It leaves preemption out." * bool(pool.preemption)
    return None, await _cause(why, service, store, job, answer)


async def _cause(why: pb.ExplainJobResponse, service: Service, store: Store, job: StoredJob, answer: Answer) -> str:
    if answer.estimate and answer.estimate.cause:
        return _CAUSES[answer.estimate.cause].format(
            _example((each.user, each.id) for each in answer.estimate.in_the_way)
        )
    if answer.endless is None:
        return "It has just left the queue."
    if why.reason == pb.WAIT_REASON_NO_ROOM and not (answer.endless and await could_ever_fit(service, store, job)):
        return _CAUSES[Cause.NO_NODE]
    if why.reason == pb.WAIT_REASON_QUOTA and not answer.endless:
        return _CAUSES[Cause.KEPT_BACK]
    example = _example(answer.endless.items())
    return f"No run in its pool has a time limit{example}, so nothing says when room is freed. {_SET_LIMITS}"


def _example(jobs: Iterable[tuple[str, int]]) -> str:
    """Name one of these, if the caller has its owner's rights."""
    return next((f" (job {job_id} has none)" for owner, job_id in jobs if has_rights_of(owner)), "")
