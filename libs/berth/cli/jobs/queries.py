"""`berth list`, `get`, `logs`, `watch` and `why`."""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.jobs.filters import Cluster, Group, Groups, Labels, Node, Pool, SomeJobIds, States, User, job_filter
from berth.cli.jobs.moments import Since, Until
from berth.cli.jobs.views.estimates import describe_estimate
from berth.cli.jobs.views.groups import describe_indexes
from berth.cli.jobs.views.jobs import print_jobs, print_story
from berth.cli.jobs.views.log_writer import LogWriter
from berth.cli.options import JobId, Output, StateDir, connect
from berth.cli.output import harmless, print_json, print_json_array

if TYPE_CHECKING:
    from berth import Client, Job, JobEvent
    from berth._types import JobFilter

_MAX_INDEXES_SHOWN = 2_000


def list_jobs(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = None,
    pool: Pool = None,
    cluster: Cluster = None,
    node: Node = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    name: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Only your jobs whose name matches, as 'train-*' does.")
    ] = None,
    since: Since = None,
    until: Until = None,
    last: Annotated[int | None, typer.Option(metavar="N", min=1, help="Only the newest N of those that match.")] = None,
    newest_first: Annotated[bool, typer.Option("--newest-first", help="Begin with the newest job.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """List jobs, oldest first. One group's id lists its members."""
    where = job_filter(ids, states, user, pool, cluster, node, labels, group, groups)
    with connect(state_dir) as client:
        where = _open_lone_group(client, where)
        jobs = client.list(name=name, since=since, until=until, last=last, newest_first=newest_first, **where)
        if output == "json":
            print_json_array(jobs)
        else:
            print_jobs(jobs)


def get(job_id: JobId, output: Output = "table", state_dir: StateDir = None) -> None:
    """Show a job and its runs, or a group and its members' states."""
    from berth import JobState

    with connect(state_dir) as client:
        job = client.get(job_id)
        failed = job.group.counts[JobState.FAILED] if job.group else 0
        indexes = _failed_indexes(client, job, None if output == "json" else _MAX_INDEXES_SHOWN) if failed else []
    if output == "json":
        print_json({**vars(job), "failed_indexes": indexes} if job.group else job)
    else:
        print_story(job, describe_indexes(indexes, failed))


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    tail: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Begin with the last N lines, of each member in a group.")
    ] = None,
    run: Annotated[int | None, typer.Option(metavar="N", min=1, help='Only run N. "berth get" lists the runs.')] = None,
    state_dir: StateDir = None,
) -> None:
    """Print a job's output as it wrote it, run after run. A group's lines begin with the member's index."""
    writer = LogWriter()
    with connect(state_dir) as client:
        try:
            for chunk in client.logs(job_id, follow=follow, skip_unreadable=True, tail=tail, run=run):
                writer.write(chunk)
        finally:
            writer.finish()
    if writer.has_gaps:
        raise typer.Exit(ExitStatus.ERROR)


def watch(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = None,
    pool: Pool = None,
    cluster: Cluster = None,
    node: Node = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    cursor: Annotated[str, typer.Option(metavar="TEXT", help="Resume from the cursor of a JSON event.")] = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Print changes of state as they happen, until interrupted. With one group's id, follow it until its end."""
    from berth.cli.jobs.group_watch import watch_group

    def report(event: "JobEvent") -> None:
        if output == "json":
            print_json(event, one_line=True)
        else:
            print(f"{event.job_id}  {event.state}", flush=True)

    with connect(state_dir) as client:
        where = _open_lone_group(client, job_filter(ids, states, user, pool, cluster, node, labels, group, groups))
        if where.get("group"):
            watch_group(client, where, cursor, report, wants_events=output == "json")
        else:
            for event in client.watch(cursor=cursor, **where):
                report(event)


def why(
    job_id: Annotated[str | None, typer.Argument(metavar="[ID]")] = None,
    pool: Annotated[
        str | None, typer.Option(metavar="NAME", help="In place of an id: count this pool's waiting jobs by cause.")
    ] = None,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Say why a job is in its state, what would let it start, and when it is likely to. Or why a pool's jobs wait."""
    if (job_id is None) == (pool is None):
        raise typer.BadParameter("give either a job's id or --pool NAME")
    if job_id is None:
        from berth.cli.jobs.views.pools import print_causes

        with connect(state_dir) as client:
            (print_json if output == "json" else print_causes)(client.explain_pool(pool or ""))
        return
    with connect(state_dir) as client:
        explanation = client.explain(job_id)
    if output == "json":
        print_json({"id": job_id, **vars(explanation)})
        return
    print(harmless(f"job {job_id} ({explanation.state}): {explanation.summary}"))
    if explanation.remedy:
        print(harmless(explanation.remedy))
    if explanation.reason and explanation.estimate_note:
        print(harmless(describe_estimate(explanation)))


def _open_lone_group(client: "Client", where: "JobFilter") -> "JobFilter":
    """Turn the id of one group, given alone, into a filter for its members."""
    ids = list(where.get("ids") or ())
    if len(ids) != 1 or "groups" in where or "group" in where or not any(job.group for job in client.list(ids=ids)):
        return where
    members = where.copy()
    del members["ids"]
    members["group"] = ids[0]
    return members


def _failed_indexes(client: "Client", job: "Job", limit: int | None) -> list[int]:
    failed = islice(client.list(group=job.id, states=["failed"]), limit)
    return sorted(member.index for member in failed if member.index is not None)
