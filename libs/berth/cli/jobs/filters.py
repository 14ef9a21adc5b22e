"""The options that select jobs."""

from typing import TYPE_CHECKING, Annotated, cast

import typer

if TYPE_CHECKING:
    from berth._types import JobFilter

SomeJobIds = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Only these jobs or groups.")]
States = Annotated[list[str] | None, typer.Option("--state", metavar="STATE,...", help="Only jobs in these states.")]
User = Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")]
Pool = Annotated[str | None, typer.Option(metavar="NAME", help="Only jobs of this pool.")]
Cluster = Annotated[str | None, typer.Option(metavar="NAME", help="Only jobs whose latest run is in this cluster.")]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="Only jobs whose latest run is on this node.")]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", "--selector", "-l", metavar="SELECTOR", help="Only jobs whose labels match."),
]
Group = Annotated[str | None, typer.Option(metavar="ID", help="Only the members of this group.")]
Groups = Annotated[bool, typer.Option("--groups", help="Groups, in place of jobs.")]


def job_filter(
    ids: list[str] | None,
    states: list[str] | None,
    user: str | None,
    pool: str | None,
    cluster: str | None,
    node: str | None,
    labels: list[str] | None,
    group: str | None,
    groups: bool,
) -> "JobFilter":
    """Return only the keys that were given, so that a cancel can tell a blank option from an absent one."""
    if groups and group is not None:
        raise typer.BadParameter("--group selects members and --groups selects groups; give one of them")
    values = {
        "ids": ids or None,
        "states": [state.strip() for state in ",".join(states).split(",")] if states else None,
        "user": user,
        "pool": pool,
        "cluster": cluster,
        "node": node,
        "label_selector": ",".join(labels) if labels else None,
        "group": group,
        "groups": groups or None,
    }
    return cast("JobFilter", {key: value for key, value in values.items() if value is not None})
