"""How a job's waits and runs read in its trace."""

from types import SimpleNamespace
from unittest.mock import Mock

from berth_core.model import EndReason, JobState
from berth_ledger.jobs.traces import Progress, Run, TracedJob
from berth_submit.pool.story import tell
from berth_submit.pool.waits import TURN, Stretch, Wait

PREEMPTED = Run("lab", "a", 110, 111, 120, EndReason.PREEMPTED, 143)
JOB = TracedJob(
    id=1,
    traceparent=f"00-{'a' * 32}-{'b' * 16}-01",
    pool="main",
    state=JobState.QUEUED,
    kind=0,
    member_index=None,
    group_id=None,
    finished_at=None,
    cancelled_at=None,
    was_refused=False,
    not_before=0,
    progress=Progress(0, 100),
    in_gang=False,
    may_go_on=True,
    runs={1: PREEMPTED},
    dependencies_until=0,
)


def told(job, wait=None):
    spans = []
    tracer = SimpleNamespace(record=lambda name, _, times, __, error="", own="": spans.append((name, *times, error)))
    return tell(tracer, job, Mock(take=lambda *_: wait)), spans


def test_a_preemption_is_no_error_and_no_step_is_told_twice():
    progress, spans = told(JOB)
    assert spans == [
        ("queue", 100, 110, ""),
        ("start", 110, 111, ""),
        ("command", 111, 120, ""),
        ("run 1 in lab: preempted", 110, 120, ""),
    ]
    waiting = JOB._replace(progress=progress)
    assert told(waiting) == (progress, [])
    cancelled = waiting._replace(state=JobState.CANCELLED, cancelled_at=150, finished_at=150, may_go_on=False)
    assert told(cancelled) == (None, [("queue: cancelled", 120, 150, "")])


def test_a_wait_whose_cause_keeps_changing_makes_few_spans_that_leave_no_gap():
    wait = Wait([Stretch(100, TURN)], saw_arrival=True)
    for second in range(102, 300):
        wait.note(second, "quota" if second % 2 else "room")
    _, (*parts, whole) = told(JOB._replace(runs={1: Run("lab", "a", 300, None, None, None, None)}), wait)
    assert whole == ("queue", 100, 300, "")
    assert len(parts) == 12
    assert [100, *(part[2] for part in parts)] == [*(part[1] for part in parts), 300]
