"""`berth cancel` and `retry`."""

import warnings
from typing import Annotated

import typer

from berth.cli.jobs.changes import NewPool, Ports, Priority, TimeLimit, job_update
from berth.cli.jobs.filters import Cluster, Group, Groups, Labels, Node, Pool, SomeJobIds, States, User, job_filter
from berth.cli.jobs.submit import advice_on_repeating
from berth.cli.options import (
    Cpu,
    CpuLimit,
    Gpu,
    JobId,
    Memory,
    MemoryLimit,
    Output,
    Reason,
    RequestId,
    StateDir,
    connect,
)
from berth.cli.output import print_json, tell
from berth_core.error_text import counted


def cancel(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = None,
    pool: Pool = None,
    cluster: Cluster = None,
    node: Node = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    reason: Reason = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would be cancelled.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Cancel jobs or groups, by id or by filter.

    Prints the ids of those that had not ended; "berth wait" tells when they have stopped.
    """
    from berth._requests import MAX_IDS

    where = job_filter(ids, states, user, pool, cluster, node, labels, group, groups)
    if not where.keys() - {"groups"}:
        raise typer.BadParameter("say which jobs, by id or by a filter such as --label or --state", param_hint="ID")
    with connect(state_dir) as client:
        result = client.cancel_matching(reason=reason, dry_run=dry_run, **where)
    if output == "json":
        print_json({**vars(result), "dry_run": dry_run})
    elif result.ids:
        print("\n".join(result.ids), flush=True)
    by_id = where.keys() == {"ids"}
    if dry_run or not by_id or result.count != len(result.ids):
        is_cut = not ids and len(result.ids) == MAX_IDS < result.count
        note = f"; the first {MAX_IDS:,} ids are shown" if is_cut else ""
        tell(f"{'would cancel' if dry_run else 'cancelled'} {counted(result.count, 'job')}{note}")
    if by_id and (ended := len(set(ids or ())) - len(result.ids)) > 0:
        tell(f"{counted(ended, 'job')} had already ended")


def retry(
    job_id: JobId,
    failed: Annotated[
        bool, typer.Option("--failed", help="Leave out what was cancelled, or stopped when its group failed.")
    ] = False,
    priority: Priority = None,
    pool: NewPool = None,
    cpu: Cpu = None,
    memory: Memory = None,
    cpu_limit: CpuLimit = None,
    memory_limit: MemoryLimit = None,
    gpu: Gpu = None,
    ports: Ports = None,
    time_limit: TimeLimit = None,
    request_id: RequestId = None,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Run failed or cancelled jobs again, with any changes. Takes a job or a group; ids and indexes stay the same."""
    changes = job_update(priority, pool, cpu, memory, cpu_limit, memory_limit, gpu, ports, time_limit)
    with connect(state_dir) as client, advice_on_repeating(), warnings.catch_warnings(record=True) as doubts:
        count = client.retry(job_id, failed_only=failed, request_id=request_id, reason=reason, **changes)
    for doubt in doubts:
        tell(f"warning: {doubt.message}")
    if output == "json":
        print_json({"id": job_id, "count": count})
    elif count:
        print(f"queued {counted(count, 'job')} again")
    else:
        tell(f"nothing to retry: no job of {job_id} has failed{'' if failed else ' or was cancelled'}")
