"""Jobs, as people read them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from berth.cli.output import harmless, print_table

if TYPE_CHECKING:
    from berth import Job, Run


def print_jobs(jobs: Iterable["Job"]) -> None:
    print_table(
        ("ID", "NAME", "USER", "POOL", "STATE", "CLUSTER", "NODE", "EXIT", "AGE"),
        (
            (job.id, job.name, job.user, job.pool, job.state, job.cluster, job.node, job.exit_code, _age(job))
            for job in jobs
        ),
    )


def print_story(job: "Job") -> None:
    from berth_core.quantities import format_amount

    cancel = job.cancellation
    facts = {
        "Job": job.id,
        "Name": job.name,
        "State": f"{job.state}, being cancelled" if cancel and not job.state.is_final else job.state,
        "Exit code": job.exit_code,
        "Message": job.message,
        "User": job.user,
        "Pool": job.pool,
        "Priority": job.priority,
        "Requests": ", ".join(f"{name}={format_amount(name, amount)}" for name, amount in job.requests.items()),
        "Labels": ", ".join(f"{key}={value}" for key, value in job.labels.items()),
        "Submitted": job.submit_time,
        "Cancel asked": cancel and cancel.time,
        "Cancelled by": cancel and _with_detail(cancel.user, cancel.reason),
        "Finished": job.finish_time,
        "Trace": job.trace_id,
    }
    print_table(None, ((f"{name}:", value) for name, value in facts.items() if value not in (None, "")))
    if job.runs:
        print()
        header = ("RUN", "CLUSTER", "NODE", "PLACED", "STARTED", "ENDED", "REASON", "EXIT", "MESSAGE")
        print_table(header, map(_run_row, job.runs))


def describe_end(job: "Job") -> str:
    """Say in one line how a job that did not succeed came to its end."""
    if job.state == "cancelled" and job.cancellation:
        ending = _with_detail(f"was cancelled by {job.cancellation.user}", job.cancellation.reason)
    elif job.message or not job.runs:
        ending = _with_detail(job.state, job.message)
    else:
        run = job.runs[-1]
        ending = str(job.state)
        if run.end_reason and run.end_reason != "failed":
            ending += f" ({run.end_reason.replace('_', ' ')})"
        if run.exit_code is not None:
            ending += f" with exit code {run.exit_code}"
        ending = _with_detail(ending, run.message)
    return harmless(f"job {job.id} {ending}")


def _run_row(run: "Run") -> tuple[object, ...]:
    times = (run.place_time, run.start_time, run.end_time)
    return (run.number, run.cluster, run.node, *times, run.end_reason, run.exit_code, run.message)


def _with_detail(text: str, detail: str) -> str:
    return f"{text}: {detail}" if detail else text


def _age(job: "Job") -> str | None:
    if job.submit_time is None:
        return None
    seconds = max(0, int((datetime.now(UTC) - job.submit_time).total_seconds()))
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size}{unit}"
    return f"{seconds}s"
