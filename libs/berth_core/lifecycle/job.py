"""What the end of a run means for its job."""

from typing import NamedTuple

from berth_core.model import EndReason, JobState

# The job had no chance to fail, so these cost it no retry.
_FREE = frozenset(
    {
        EndReason.REFUSED,
        EndReason.RESERVATION_LOST,
        EndReason.NOT_BOUND,
        EndReason.GIVEN_UP,
        EndReason.PREEMPTED,
        EndReason.MOVED,
    }
)
_LONGEST_DELAY = 60.0


class Transition(NamedTuple):
    state: JobState
    failures: int
    delay: float = 0.0  # Seconds before a queued job is tried again.


def after_run(reason: EndReason, *, cancelled: bool, failures: int, retries: int) -> Transition:
    if reason is EndReason.COMPLETED:
        return Transition(JobState.SUCCEEDED, failures)  # Even against a cancel, which came too late.
    if cancelled:
        return Transition(JobState.CANCELLED, failures)
    if reason in _FREE:
        return Transition(JobState.QUEUED, failures)
    if failures >= retries:
        return Transition(JobState.FAILED, failures + 1)
    return Transition(JobState.QUEUED, failures + 1, min(2.0 ** min(failures, 10), _LONGEST_DELAY))
