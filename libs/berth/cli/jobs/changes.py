"""`berth hold`, `release` and `update`, and the options that `retry` shares with the last."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, cast

import typer

from berth.cli.jobs.filters import Group, Groups, Labels, Pool, SomeJobIds, States, User, job_filter
from berth.cli.options import Cpu, CpuLimit, Gpu, Memory, MemoryLimit, Output, Reason, StateDir, connect, parse_duration
from berth.cli.output import print_json, tell
from berth_core.error_text import counted

if TYPE_CHECKING:
    from berth._types import JobFilter, JobUpdate

Priority = Annotated[int | None, typer.Option(min=0, metavar="N", help="Higher goes first among your jobs.")]
NewPool = Annotated[str | None, typer.Option("--pool", metavar="NAME", help="The pool to move it to.")]
Ports = Annotated[int | None, typer.Option(min=0, metavar="N", help="Free ports, named in BERTH_PORTS.")]
TimeLimit = Annotated[
    float | None, typer.Option(parser=parse_duration, metavar="DURATION", help="Stop a run after this long; 0: never.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Only check, and show what would be changed.")]


def hold(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = None,
    pool: Pool = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    dry_run: DryRun = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Keep queued jobs or groups from starting, by id or by filter, until "berth release"."""
    where = job_filter(ids, states, user, pool, None, None, labels, group, groups)
    _change(where, {}, True, dry_run, reason, output, state_dir)


def release(
    ids: SomeJobIds = None,
    states: States = None,
    user: User = None,
    pool: Pool = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    dry_run: DryRun = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Let held jobs or groups into the queue, by id or by filter."""
    where = job_filter(ids, states, user, pool, None, None, labels, group, groups)
    _change(where, {}, False, dry_run, reason, output, state_dir)


def update(
    ids: SomeJobIds = None,
    priority: Priority = None,
    pool: NewPool = None,
    cpu: Cpu = None,
    memory: Memory = None,
    cpu_limit: CpuLimit = None,
    memory_limit: MemoryLimit = None,
    gpu: Gpu = None,
    ports: Ports = None,
    time_limit: TimeLimit = None,
    states: States = None,
    user: User = None,
    in_pool: Pool = None,
    labels: Labels = None,
    group: Group = None,
    groups: Groups = False,
    dry_run: DryRun = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Change the priority, pool, requests or time limit of queued jobs or groups, by id or by filter."""
    changes = job_update(priority, pool, cpu, memory, cpu_limit, memory_limit, gpu, ports, time_limit)
    if not changes:
        raise typer.BadParameter("say what to change, as in: berth update 12 --priority 90 --memory 16Gi")
    where = job_filter(ids, states, user, in_pool, None, None, labels, group, groups)
    _change(where, changes, None, dry_run, reason, output, state_dir)


def job_update(
    priority: int | None,
    pool: str | None,
    cpu: str | None,
    memory: str | None,
    cpu_limit: str | None,
    memory_limit: str | None,
    gpu: str | None,
    ports: int | None,
    time_limit: float | None,
) -> "JobUpdate":
    values = {
        "priority": priority,
        "pool": pool,
        "requests": _given({"cpu": cpu, "memory": memory, "nvidia.com/gpu": gpu, "berth/ports": ports}) or None,
        "limits": _given({"cpu": cpu_limit, "memory": memory_limit}) or None,
        "time_limit_seconds": None if time_limit is None else math.ceil(time_limit),
    }
    return cast("JobUpdate", _given(values))


def _given(values: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in values.items() if value is not None}


def _change(
    where: "JobFilter",
    changes: "JobUpdate",
    hold: bool | None,
    dry_run: bool,
    reason: str,
    output: str,
    state_dir: StateDir,
) -> None:
    if not where.keys() - {"groups"}:
        raise typer.BadParameter("say which jobs, by id or by a filter such as --label or --state", param_hint="ID")
    with connect(state_dir) as client:
        result = client.change_matching(changes, hold=hold, reason=reason, dry_run=dry_run, **where)
    for warning in result.warnings:
        tell(f"warning: {warning}")
    if output == "json":
        print_json({**vars(result), "dry_run": dry_run})
    elif result.ids:
        print("\n".join(result.ids), flush=True)
    verb, done = {None: ("update", "updated"), True: ("hold", "held"), False: ("release", "released")}[hold]
    if not result.ids:
        hint = "" if hold is not False or where.keys() & {"ids", "groups"} else "; for groups that are, add --groups"
        tell(f"nothing to {verb}: no queued job that you selected {'is held' if hold is False else 'needs it'}{hint}")
    else:
        tell(f"{f'would {verb}' if dry_run else done} {counted(result.count, 'job')}")
