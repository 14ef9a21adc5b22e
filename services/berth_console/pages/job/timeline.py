"""A job's life as waits, starts and runs."""

import math
from datetime import UTC, datetime
from typing import NamedTuple

from berth import Job, Run
from berth.cli.jobs.detail_views import use_cells
from berth.cli.output import duration
from berth_console.rendering import span

MAX_RUNS = 50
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


def lasted(seconds: float) -> str:
    return duration(round(max(seconds, 0), 2)) if seconds < 10 else span(seconds)


def outcome(run: Run) -> str:
    words = run.end_reason.replace("_", " ") if run.end_reason else "running" if run.start_time else "starting"
    return f"{words}, exit code {run.exit_code}" if run.exit_code else words


def timeline(job: Job, now: datetime | None = None) -> Timeline:
    now, runs = now or datetime.now(UTC), job.runs[-MAX_RUNS:]
    left_out = runs[0].number - 1 if runs else 0
    at = (runs[0].record_time if left_out else job.submit_time) or now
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
        state = "held" if job.held else job.state
        rows.append(Row(None, until(job.finish_time, "queued", "Wait"), state, state))
    least = _THINNEST * (sum(seconds for *_, seconds in parts) or 1)
    scale = 100 / sum(max(seconds, least) for *_, seconds in parts)
    stretches, left = [], 0.0
    for tone, label, seconds in parts:
        width = max(seconds, least) * scale
        stretches.append(Stretch(tone, label, round(left, 2), round(width, 2)))
        left += width
    return Timeline(stretches, rows, left_out)
