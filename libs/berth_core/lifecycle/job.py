"""Every way in which a job's state can change, and which of them follows the end of a run."""

from enum import Enum, unique
from typing import NamedTuple

from berth_core.model import EndReason, JobState, Phase

_QUEUED = (JobState.QUEUED,)
LIVE = (JobState.COMMITTING, JobState.PLACED, JobState.RUNNING)  # The job has an open run.
FINISHED = (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)
_GROUP_UNFINISHED = (JobState.QUEUED, JobState.RUNNING)


@unique
class Transition(Enum):
    """A job in one of the `sources` goes to the `target`. docs/design/job-states.md draws these."""

    RECORD = _QUEUED, JobState.COMMITTING
    PLACE = (JobState.COMMITTING,), JobState.PLACED
    START = (JobState.COMMITTING, JobState.PLACED), JobState.RUNNING

    # A run has ended. That report can overtake the earlier ones.
    SUCCEED = LIVE, JobState.SUCCEEDED
    FAIL = LIVE, JobState.FAILED
    STOP = LIVE, JobState.CANCELLED
    REQUEUE = LIVE, JobState.QUEUED

    # The job has no open run.
    REJECT = _QUEUED, JobState.FAILED
    CANCEL = _QUEUED, JobState.CANCELLED
    RETRY = (JobState.FAILED, JobState.CANCELLED), JobState.QUEUED
    REJOIN_GANG = FINISHED, JobState.QUEUED

    # A group never runs itself. Its state sums up its members'.
    START_GROUP = _QUEUED, JobState.RUNNING
    SUCCEED_GROUP = _GROUP_UNFINISHED, JobState.SUCCEEDED
    FAIL_GROUP = _GROUP_UNFINISHED, JobState.FAILED
    CANCEL_GROUP = _GROUP_UNFINISHED, JobState.CANCELLED
    REQUEUE_GROUP = (JobState.RUNNING, *FINISHED), JobState.QUEUED

    def __init__(self, sources: tuple[JobState, ...], target: JobState) -> None:
        self.sources = sources
        self.target = target


BEFORE_THE_START = frozenset({EndReason.REFUSED, EndReason.RESERVATION_LOST, EndReason.NOT_BOUND})
# The job had no chance to fail, so these cost it no retry.
FREE = BEFORE_THE_START | {EndReason.GIVEN_UP, EndReason.PREEMPTED, EndReason.MOVED}
_LONGEST_DELAY = 60.0


class AfterRun(NamedTuple):
    transition: Transition
    failures: int
    delay: float = 0.0  # Seconds before a queued job is tried again.


def may_have_started(reason: EndReason, reached: Phase) -> bool:
    """Whether the command of a run that ended so may have begun."""
    return reached >= Phase.RUNNING or reason not in BEFORE_THE_START


def after_run(reason: EndReason, *, cancelled: bool, failures: int, retries: int, last: bool = False) -> AfterRun:
    """`last` says that the job may not start again by itself, whatever its retries."""
    if reason is EndReason.COMPLETED:
        return AfterRun(Transition.SUCCEED, failures)  # Even against a cancel, which came too late.
    if cancelled:
        return AfterRun(Transition.STOP, failures)
    if last or reason is EndReason.RESULTS_NOT_STORED:  # Its work is done, and its node goes on trying.
        return AfterRun(Transition.FAIL, failures + 1)
    if reason in FREE:
        return AfterRun(Transition.REQUEUE, failures)
    if failures >= retries:
        return AfterRun(Transition.FAIL, failures + 1)
    return AfterRun(Transition.REQUEUE, failures + 1, delay_after(failures))


def delay_after(earlier_failures: int) -> float:
    return min(2.0 ** min(earlier_failures, 10), _LONGEST_DELAY)
