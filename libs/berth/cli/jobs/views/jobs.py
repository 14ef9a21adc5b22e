"""Jobs, as people read them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import compress
from typing import TYPE_CHECKING

from berth.cli.jobs.grids import describe_values
from berth.cli.jobs.views.details import USE_HEADER, detail_facts, use_cells
from berth.cli.jobs.views.groups import describe_counts
from berth.cli.output import harmless, print_table

if TYPE_CHECKING:
    from berth import Change, GraphJob, Job, Run


def print_jobs(jobs: Iterable["Job"]) -> None:
    header = ("ID", "NAME", "USER", "POOL", "STATE", "CLUSTER", "NODE", "EXIT", "AGE", "MEMBERS", "VALUES")
    rows = [_job_row(job) for job in jobs]
    shown = [name not in ("MEMBERS", "VALUES") or any(row[at] for row in rows) for at, name in enumerate(header)]
    print_table(list(compress(header, shown)), (list(compress(row, shown)) for row in rows))


def print_story(job: "Job", failed_indexes: str = "") -> None:
    from berth_core.model import GPU, GPU_SHARE
    from berth_core.syntax.quantities import format_amounts

    cancel, group = job.cancellation, job.group
    is_stopping = cancel and not cancel.withdrawn and not job.state.is_final
    facts = {
        noun(job).capitalize(): job.id,
        "Name": job.name,
        "State": f"{job.state}, being cancelled" if is_stopping else describe_state(job),
        "Warning": "; ".join(_may_be_alive(run) for run in job.runs if run.may_be_alive),
        "Member of": job.group_id,
        "Index": job.index,
        "Values": describe_values(job.values),
        "Grid": group and ", ".join(group.grid_keys),
        "Members": group and f"{group.size:,}: {describe_counts(group.counts)}",
        "Parallelism": group.parallelism if group and not group.gang else None,
        "First failure": describe_first_failure(job),
        "Failed indexes": failed_indexes,
        "Exit code": job.exit_code,
        "Stopped" if group and job.state != "queued" else "Message": job.message,
        "User": job.user,
        "Pool": job.pool,
        "Priority": job.priority,
        "Requests": ", ".join(f"{name}={quantity}" for name, quantity in format_amounts(job.requests).items()),
        "Labels": ", ".join(f"{key}={value}" for key, value in job.labels.items()),
        "Submitted": job.submit_time,
        "Submitted by": job.submitted_by,
        "Submitted with": _describe_token(job.submitted_with, job.user, job.submitted_by),
        "Retried by": job.retried_by,
        "Cancel asked": cancel and cancel.time,
        "Cancelled by": cancel and _with_detail(cancel.person or cancel.user, cancel.reason),
        "Cancelled with": cancel and _describe_token(cancel.cancelled_with, cancel.user, cancel.person),
        "Cancel withdrawn": "by a retry" if cancel and cancel.withdrawn else None,
        "Finished": job.finish_time,
        "Trace": job.trace_url or job.trace_id,
        "Note": f"only {job.user} or an administrator sees more" if job.redacted else None,
    }
    lines: list[tuple[str, object]] = list(facts.items())
    at = list(facts).index("Requests") + 1
    lines[at:at] = detail_facts(job)
    print_table(None, ((f"{name}:", value) for name, value in lines if value not in (None, "")))
    if job.runs:
        print()
        had_gpus = bool(job.requests.keys() & {GPU, GPU_SHARE}) or any(
            each.field == f"requests.{GPU}" for each in job.changes
        )
        figures = 0 if job.redacted else 3 if had_gpus else 2
        header = ("RUN", "CLUSTER", "NODE", "PLACED", "STARTED", "ENDED", "REASON", "EXIT", *USE_HEADER[:figures])
        rows = ((*_run_row(run), *use_cells(run)[:figures], run.message) for run in job.runs)
        print_table((*header, "MESSAGE"), rows)
    if job.changes:
        print()
        print_table(("CHANGED", "BY", "SETTING", "FROM", "TO", "WITH"), map(_change_row, job.changes))


def describe_state(job: "Job | GraphJob") -> str:
    """It has no space, so that a table keeps its columns for awk."""
    return job.state + ",held" * job.held + ",waiting" * job.waiting


def noun(job: "Job") -> str:
    return "job" if job.group is None else "gang" if job.group.gang else "group"


def describe_end(job: "Job") -> str:
    """Say in one line how a job or a group that did not succeed came to its end."""
    if job.group is None:
        return harmless(f"job {job.id} {_ending(job)}")
    text = f"{noun(job)} {job.id} {_ending(job)} ({describe_counts(job.group.counts)})"
    if job.group.first_failure:
        text += f"; first failure: {describe_first_failure(job)}"
    return harmless(text)


def _may_be_alive(run: "Run") -> str:
    return f"run {run.number} may still be alive on {run.cluster}/{run.node}, which has not confirmed its end"


def _describe_token(recorded: str | None, user: str, person: str | None) -> str | None:
    if not recorded:
        return None
    administrator, _, name = recorded.rpartition("/")
    if person:
        return f"a sign-in, acting for {user}" if administrator else "a sign-in"
    return f"token {name} of {administrator}, acting for {user}" if administrator else f"token {name}"


def describe_first_failure(parent: "Job") -> str | None:
    if not parent.group or not (job := parent.group.first_failure):
        return None
    # The run tells what went wrong, also when the member was stopped afterwards while it waited for another try.
    failures = [run for run in job.runs if run.end_reason not in (None, "cancelled", "group_failed", "preempted")]
    place = "rank" if parent.group.gang else "index"
    values = f" ({describe_values(job.values, brief=True)})" if job.values else ""
    ending = _run_ending("failed", failures[-1]) if failures else _ending(job)
    return f"{place} {job.index}{values}, job {job.id}, {ending}"


def _ending(job: "Job") -> str:
    if job.state == "cancelled" and job.cancellation and not job.cancellation.withdrawn:
        cancel = job.cancellation
        return _with_detail(f"was cancelled by {cancel.person or cancel.user}", cancel.reason)
    if job.message or not job.runs:
        return _with_detail(job.state, job.message)
    return _run_ending(job.state, job.runs[-1])


def _run_ending(ending: str, run: "Run") -> str:
    if run.end_reason and run.end_reason != "failed":
        ending += f" ({run.end_reason.replace('_', ' ')})"
    if run.exit_code is not None:
        ending += f" with exit code {run.exit_code}"
    return _with_detail(ending, run.message)


def _job_row(job: "Job") -> tuple[object, ...]:
    members = job.group and describe_counts(job.group.counts)
    cells = (job.id, job.name, job.user, job.pool, describe_state(job), job.cluster, job.node, job.exit_code, _age(job))
    return (*cells, members, describe_values(job.values))


def _run_row(run: "Run") -> tuple[object, ...]:
    times = (run.place_time, run.start_time, run.end_time)
    return (run.number, run.cluster, run.node, *times, run.end_reason, run.exit_code)


def _change_row(change: "Change") -> tuple[object, ...]:
    token = _describe_token(change.changed_with, change.user, change.person)
    return (change.time, change.person or change.user, change.field, change.before, change.after, token)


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
