"""A job's life as waits, starts and runs."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from berth import Job, Run
from berth.cli.jobs.views.details import use_cells
from berth.cli.output import duration
from berth_console.rendering import span

MAX_RUNS = 50
_RUNS_IN_A_LANE = 5
_THINNEST = 0.006  # Of the whole, so that the briefest stretch can be seen.
_GROWTH = 1.05  # An open end moves in such steps, so that the page need not change at every update.
_TONES = {None: "running", "completed": "succeeded"} | dict.fromkeys(
    ("cancelled", "group_failed", "preempted", "moved", "given_up", "refused", "reservation_lost", "not_bound"),
    "cancelled",
)


class Stretch(NamedTuple):
    tone: str
    label: str
    left: float  # In percent.
    width: float


class Row(NamedTuple):
    """A run, with the wait before it. A last wait has no run."""

    run: Run | None
    waited: str
    tone: str
    outcome: str
    startup: str = ""
    ran: str = ""
    use: tuple[str | None, ...] = (None, None, None)


class Timeline(NamedTuple):
    stretches: list[Stretch]
    rows: list[Row]
    runs_left_out: int
    start: datetime
    seconds: float


def lasted(seconds: float) -> str:
    return duration(round(max(seconds, 0), 2)) if seconds < 10 else span(seconds)


def outcome(run: Run) -> str:
    words = run.end_reason.replace("_", " ") if run.end_reason else "running" if run.start_time else "starting"
    return f"{words}, exit code {run.exit_code}" if run.exit_code else words


def timeline(job: Job, now: datetime | None = None, most_runs: int = MAX_RUNS) -> Timeline:
    now, runs = now or datetime.now(UTC), job.runs[-most_runs:]
    left_out = runs[0].number - 1 if runs else 0
    start = at = (runs[0].record_time if left_out else job.submit_time) or now
    parts: list[tuple[str, str, float]] = []

    def until(end: datetime | None, tone: str, label: str) -> str:
        nonlocal at
        seconds = max(((end or now) - at).total_seconds(), 0)  # Nodes have clocks of their own.
        if end is None:
            parts.append((tone, f"{label}, until now", _GROWTH ** math.ceil(math.log(max(seconds, 1), _GROWTH))))
            return "until now"
        parts.append((tone, f"{label}: {lasted(seconds)}", seconds))
        at = max(at, end)
        return lasted(seconds)

    rows = []
    for run in runs:
        tone, name = _TONES.get(run.end_reason, "failed"), f"Run {run.number}"
        waited = "" if left_out and run is runs[0] else until(run.record_time, "queued", "Wait")
        startup = until(run.start_time or run.end_time, "starting", f"{name}, start-up")
        ran = until(run.end_time, tone, f"{name}, {outcome(run)}") if run.start_time else ""
        rows.append(Row(run, waited, tone, outcome(run), startup, ran, use_cells(run)))
    was_cancelled_waiting = job.state == "cancelled" and runs and runs[-1].end_reason != "cancelled"
    if job.state == "queued" or not runs or was_cancelled_waiting:
        state = "held" if job.held else "waiting" if job.waiting else job.state
        rows.append(Row(None, until(job.finish_time, "queued", "Wait"), state, state))
    whole = sum(seconds for *_, seconds in parts)
    least = _THINNEST * (whole or 1)
    scale = 100 / sum(max(seconds, least) for *_, seconds in parts)
    stretches, left = [], 0.0
    for tone, label, seconds in parts:
        width = max(seconds, least) * scale
        stretches.append(Stretch(tone, label, round(left, 2), round(width, 2)))
        left += width
    return Timeline(stretches, rows, left_out, start, whole)


def lanes(jobs: Sequence[Job], now: datetime | None = None) -> list[list[Stretch]]:
    """Return each job's stretches, all on one scale."""
    lines = [timeline(job, now, _RUNS_IN_A_LANE) for job in jobs]
    first = min((line.start for line in lines), default=datetime.now(UTC))
    placed = [((line.start - first).total_seconds(), line) for line in lines]
    whole = max((offset + line.seconds for offset, line in placed), default=0) or 1
    return [
        [
            each._replace(
                left=round((100 * offset + each.left * line.seconds) / whole, 1),
                width=round(max(each.width * line.seconds / whole, 100 * _THINNEST), 1),
            )
            for each in line.stretches
        ]
        for offset, line in placed
    ]
