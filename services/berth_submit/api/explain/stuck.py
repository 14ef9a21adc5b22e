"""Says which step is stuck, for a job that has room and does not start."""

from berth_api.v1 import attempt_pb2
from berth_api.v1 import submit_pb2 as pb
from berth_api.v1.sampler_pb2 import Standing

_SERVICE_REMEDY = 'An administrator can find that service with "berth services", and resume or restart it.'
_AGENT_REMEDY = 'An administrator should read the log of that cluster\'s agent; "berth doctor" checks it.'
_REMEDIES = {
    attempt_pb2.STEP_SAMPLE: _AGENT_REMEDY,
    attempt_pb2.STEP_RESERVE: _AGENT_REMEDY,
    attempt_pb2.STEP_RECORD: "An administrator should free space on the ledger's disk if it is full, or else check "
    'the ledger with "berth doctor".',
}
_LEASE_REMEDY = f"{_SERVICE_REMEDY} If it runs, its log says why it cannot write to the ledger."


def say_what_is_stuck(response: pb.ExplainJobResponse, standing: Standing, pool: str) -> None:
    """Finish the summary of a job that has room, or correct that of one whose own reservation has taken it."""
    setback = standing.setback
    remedy = _REMEDIES.get(setback.step, _SERVICE_REMEDY)
    stuck = f"held up for {standing.setback_seconds:,.0f} s: {setback.message}"
    if response.reason != pb.WAIT_REASON_IN_LINE:
        if standing.own_setback and setback.step >= attempt_pb2.STEP_COMMIT:
            del response.rejections[:]
            _blame(response, f"a node was chosen for it, but its start has been {stuck}", remedy)
    elif not standing.job_id:
        _blame(
            response, f'{response.summary}, but no Submit service that ranks the pool "{pool}" answers', _LEASE_REMEDY
        )
    elif setback.step:
        what = "its start has" if standing.own_setback else "jobs ahead of it have"
        _blame(response, f"{response.summary}, but {what} been {stuck}", remedy)
    else:
        response.summary += ", and its turn is coming"


def say_nobody_follows(response: pb.ExplainJobResponse, cluster: str) -> None:
    """Only the Commit that follows a cluster tells its agent of holds and stops."""
    _blame(
        response, f'{response.summary}, but no Commit service passes orders to the cluster "{cluster}"', _LEASE_REMEDY
    )


def _blame(response: pb.ExplainJobResponse, summary: str, remedy: str) -> None:
    response.reason, response.summary = pb.WAIT_REASON_OUT_OF_CONTACT, summary
    response.remedy = f"{remedy} The job is kept."
