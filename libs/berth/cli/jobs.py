"""`berth list`, `get`, `logs`, `watch`, `why` and `cancel`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.job_views import print_jobs, print_story
from berth.cli.options import JobId, JobIds, Output, StateDir, connect
from berth.cli.output import harmless, print_json, print_json_array, tell

if TYPE_CHECKING:
    from berth._types import JobFilter

SomeJobIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these jobs.")]
States = Annotated[list[str] | None, typer.Option("--state", metavar="STATE,...", help="Only jobs in these states.")]
User = Annotated[str, typer.Option(metavar="NAME", help="Only this user's jobs.")]
Pool = Annotated[str, typer.Option(metavar="NAME", help="Only jobs of this pool.")]
Cluster = Annotated[str, typer.Option(metavar="NAME", help="Only jobs whose latest run is in this cluster.")]
Node = Annotated[str, typer.Option(metavar="NAME", help="Only jobs whose latest run is on this node.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", "--selector", "-l", metavar="SELECTOR", help="Only jobs whose labels match."),
]


def list_jobs(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = "",
    pool: Pool = "",
    cluster: Cluster = "",
    node: Node = "",
    labels: Labels = None,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """List jobs, oldest first."""
    with connect(state_dir) as client:
        jobs = client.list(**_job_filter(ids, states, user, pool, cluster, node, labels))
        if output == "json":
            print_json_array(jobs)
        else:
            print_jobs(jobs)


def get(job_id: JobId, output: Output = "table", state_dir: StateDir = None) -> None:
    """Show a job and each of its runs."""
    with connect(state_dir) as client:
        job = client.get(job_id)
    if output == "json":
        print_json(job)
    else:
        print_story(job)


def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    state_dir: StateDir = None,
) -> None:
    """Print a job's output as it wrote it, run after run."""
    with connect(state_dir) as client:
        for chunk in client.logs(job_id, follow=follow):
            sys.stdout.buffer.write(chunk.data)
            sys.stdout.buffer.flush()


def watch(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = "",
    pool: Pool = "",
    cluster: Cluster = "",
    node: Node = "",
    labels: Labels = None,
    cursor: Annotated[str, typer.Option(metavar="TEXT", help="Resume from the cursor of a JSON event.")] = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Print changes of state as they happen, until interrupted."""
    with connect(state_dir) as client:
        for event in client.watch(cursor=cursor, **_job_filter(ids, states, user, pool, cluster, node, labels)):
            if output == "json":
                print_json(event, one_line=True)
            else:
                print(f"{event.job_id}  {event.state}", flush=True)


def why(job_id: JobId, output: Output = "table", state_dir: StateDir = None) -> None:
    """Say why a job is in its state, and what would let it start."""
    with connect(state_dir) as client:
        explanation = client.explain(job_id)
    if output == "json":
        print_json({"id": job_id, **vars(explanation)})
        return
    print(harmless(f"job {job_id} ({explanation.state}): {explanation.summary}"))
    if explanation.remedy:
        print(harmless(explanation.remedy))


def cancel(
    ids: JobIds,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the jobs' history.")] = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Cancel jobs. Prints the ids of those that had not ended; "berth wait" tells when they have stopped."""
    with connect(state_dir) as client:
        cancelled = client.cancel(ids, reason=reason)
    if output == "json":
        print_json({"ids": cancelled})
    elif cancelled:
        print("\n".join(cancelled))
    if ended := len(set(ids)) - len(cancelled):
        tell("1 job had already ended" if ended == 1 else f"{ended:,} jobs had already ended")


def _job_filter(
    ids: list[str] | None,
    states: list[str] | None,
    user: str,
    pool: str,
    cluster: str,
    node: str,
    labels: list[str] | None,
) -> "JobFilter":
    return {
        "ids": ids or None,
        "states": [state.strip() for state in ",".join(states).split(",")] if states else None,
        "user": user,
        "pool": pool,
        "cluster": cluster,
        "node": node,
        "label_selector": ",".join(labels or ()),
    }
