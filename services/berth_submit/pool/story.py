"""The spans of one job's waits and runs."""

from collections import defaultdict
from typing import Any

from berth_core.error_text import counted
from berth_core.model import EndReason, JobState
from berth_ledger.db.schema import Kind
from berth_ledger.jobs.traces import Progress, Run, TracedJob
from berth_runtime.telemetry.tracing import Tracer, fixed_child
from berth_submit.pool.waits import BACKOFF, HELD, TURN, Stretch, Wait, Waits

_SHORTEST_STRETCH_SECONDS = 0.05
_ARRIVAL_SECONDS = 1.0  # A job that takes longer to reach the queue was held, or gated by its sweep.
_NO_FAULT = (EndReason.COMPLETED, EndReason.CANCELLED, EndReason.PREEMPTED, EndReason.MOVED, EndReason.GROUP_FAILED)


def tell(tracer: Tracer, job: TracedJob, waits: Waits) -> Progress | None:
    """Send the steps that have ended since the last time. Return None if no more can follow."""
    assert job.progress is not None
    steps, since = job.progress
    while job.kind != Kind.GROUP:
        number = steps // 2 + 1
        run, previous = job.runs.get(number), job.runs.get(number - 1)
        if steps % 2:
            if run is None or run.ended_at is None:
                break
            _tell_run(tracer, job, number, run, run.ended_at)
        else:
            began = max(since, (previous and previous.ended_at) or 0.0)
            ended = run.recorded_at if run else None if job.may_go_on else job.finished_at
            if ended is None or not (run or _ended_in_queue(job, previous, since)):
                break
            if not (job.in_gang and job.member_index):  # A gang waits as one.
                wait = waits.take((job.in_gang and job.group_id) or job.id, ended)
                _tell_wait(tracer, job, number, (min(began, ended), ended), wait)
            if run is None:
                break
        steps += 1
    if job.may_go_on:
        return Progress(steps, since)
    if job.kind != Kind.GROUP:
        waits.forget((job.in_gang and not job.member_index and job.group_id) or job.id, job.finished_at or 0.0)
    return None


def _ended_in_queue(job: TracedJob, last: Run | None, since: float) -> bool:
    if last is None or since > (ended_at := last.ended_at or 0.0):
        return True
    if job.state == JobState.CANCELLED:
        return last.end_reason != EndReason.CANCELLED and (job.cancelled_at or job.finished_at or 0.0) > ended_at
    return job.state == JobState.FAILED and job.was_refused


def _member(job: TracedJob) -> str:
    return "" if job.member_index is None else f"{'rank' if job.in_gang else 'index'} {job.member_index}: "


def _tell_wait(tracer: Tracer, job: TracedJob, number: int, times: tuple[float, float], wait: Wait | None) -> None:
    own = fixed_child(job.traceparent, job.id, "queue", number, times[0])
    stretches, seconds = _stretches(job, times, wait), defaultdict[str, float](float)
    for stretch, until in zip(stretches, [*(each.since for each in stretches[1:]), times[1]], strict=True):
        if stretch.cause and until - stretch.since >= _SHORTEST_STRETCH_SECONDS:
            seconds[stretch.cause] += until - stretch.since
            reason = {"berth.reason": stretch.reason} if stretch.reason else {}
            name = f"waits for {stretch.cause}"
            tracer.record(name, own, (stretch.since, until), reason, own=fixed_child(own, stretch.since))
    attributes: dict[str, Any] = {"berth.job.id": str(job.id), "berth.pool": job.pool}
    outcome = "placed" if number in job.runs else "cancelled" if job.state == JobState.CANCELLED else "refused"
    attributes["berth.outcome"] = outcome
    if seconds:
        attributes["berth.waited_for"] = max(seconds, key=seconds.__getitem__)
    if wait and (count := wait.outcomes.total()):
        summary: dict[str, Any] = {"berth.job.id": str(job.id), "berth.attempts": count, "berth.reason": wait.reason}
        summary["berth.outcomes"] = [f"{each:,} {words}" for words, each in wait.outcomes.most_common()]
        name = f"{counted(count, 'more attempt')}: {', '.join(words for words, _ in wait.outcomes.most_common())}"
        tracer.record(name, job.traceparent, wait.times, summary)
    name = f"{'' if job.in_gang else _member(job)}queue{'' if outcome == 'placed' else f': {outcome}'}"
    tracer.record(name, job.traceparent, times, attributes, "a cluster refused the job" * (outcome == "refused"), own)


def _stretches(job: TracedJob, times: tuple[float, float], wait: Wait | None) -> list[Stretch]:
    """Join what the ledger knows of a wait with what this process saw. A stretch that neither knows has no cause."""
    began, ended = times
    seen = wait.stretches if wait else []
    arrival = min(max(seen[0].since, began), ended) if seen else ended
    found, at = [], began
    if job.dependencies_until > at:
        found.append(Stretch(at, "dependencies"))
        at = min(job.dependencies_until, arrival)
    if began < job.not_before <= ended and not (wait and wait.saw_arrival):
        found.append(Stretch(at, BACKOFF))
        at = max(at, job.not_before)
    if not (wait and wait.saw_arrival):
        gated = ""
    elif job.progress and began > job.progress.since:
        gated = "its last run to wind up"
    else:
        gated = HELD if arrival - at >= _ARRIVAL_SECONDS else TURN
    for stretch in [Stretch(at, gated), *seen]:
        stretch = stretch._replace(since=min(max(stretch.since, at), ended))
        while found and found[-1].since == stretch.since:
            found.pop()
        if not found or found[-1].cause != stretch.cause:
            found.append(stretch)
    return found


def _tell_run(tracer: Tracer, job: TracedJob, number: int, run: Run, ended_at: float) -> None:
    own, reason = fixed_child(job.traceparent, job.id, "run", number), EndReason(run.end_reason or EndReason.FAILED)
    words = reason.name.lower().replace("_", " ")
    if run.exit_code and reason not in _NO_FAULT:
        words += f", exit code {run.exit_code}"
    attributes: dict[str, Any] = {
        "berth.job.id": str(job.id),
        "berth.run": number,
        "berth.cluster": run.cluster,
        "berth.node": run.node,
        "berth.end_reason": reason.name.lower(),
    }
    if run.exit_code is not None:
        attributes["berth.exit_code"] = run.exit_code
    # A node's clock may be behind the ledger's.
    ended_at = max(ended_at, run.recorded_at)
    started_at = min(max(run.started_at or ended_at, run.recorded_at), ended_at)
    tracer.record("start", own, (run.recorded_at, started_at), {}, own=fixed_child(own, "start"))
    if run.started_at:
        tracer.record("command", own, (started_at, ended_at), {}, own=fixed_child(own, "command"))
    if number == max(job.runs) and job.finished_at and not _ended_in_queue(job, run, 0.0):
        ended_at = max(ended_at, job.finished_at)  # Its files are stored after its command has ended.
    name = f"{_member(job)}run {number} in {run.cluster}: {words}"
    tracer.record(
        name, job.traceparent, (run.recorded_at, ended_at), attributes, words * (reason not in _NO_FAULT), own
    )
