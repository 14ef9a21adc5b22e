"""`berth quota`, `share` and `usage`."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.options import Output, Reason, StateDir, connect
from berth.cli.output import harmless, print_json, print_json_array, print_table, tell

if TYPE_CHECKING:
    from berth._types import Limit, LimitKind, LimitReport, Usage

EVERYONE = "(all)"  # No user's name has brackets.
_PAST_COLUMNS = ("PAST-DRU", "PAST-USED")


def _not_blank(text: str | None) -> str | None:
    """A variable that was never set would otherwise select the default pool, or the caller."""
    if text is not None and not text.strip():
        raise typer.BadParameter("it is empty; give it a value or leave it out")
    return text


User = Annotated[str | None, typer.Argument(metavar="[USER]", callback=_not_blank, help="Default: you.")]
ShownPool = Annotated[str | None, typer.Option(metavar="NAME", callback=_not_blank, help="Only this pool.")]
ChangedPool = Annotated[
    str | None, typer.Option(metavar="NAME", callback=_not_blank, help="Default: whichever pool is the default.")
]
WholePool = Annotated[bool, typer.Option("--whole-pool", help="In place of USER: all users together. Not for shares.")]


def register(app: typer.Typer) -> None:
    app.add_typer(_commands("quota"), name="quota", help="Show and change the caps on users' running jobs.")
    app.add_typer(_commands("share"), name="share", help="Show and change users' weights in the queue.")
    app.command()(usage)


def _commands(kind: "LimitKind") -> typer.Typer:
    commands = typer.Typer(no_args_is_help=True)

    @commands.command()
    def get(
        user: User = None,
        pool: ShownPool = None,
        whole_pool: WholePool = False,
        output: Output = "table",
        state_dir: StateDir = None,
    ) -> None:
        """Show what is in force. A resource that is not shown is unlimited."""
        with connect(state_dir) as client:
            _show(client.limit(kind, user or "", pool=pool or "", whole_pool=whole_pool), output)

    @commands.command("set")
    def set_limit(
        words: Annotated[
            list[str], typer.Argument(metavar="USER RESOURCE=AMOUNT...", help="Such as: ada cpu=4 memory=16Gi.")
        ],
        reason: Reason = "",
        pool: ChangedPool = None,
        whole_pool: WholePool = False,
        output: Output = "table",
        state_dir: StateDir = None,
    ) -> None:
        """Set some resources and keep the others. Users fall back on the user "default". Only for administrators."""
        user, pairs = _split(words, whole_pool)
        amounts = _amounts(pairs)
        with connect(state_dir) as client:
            report = client.set_limit(
                kind, user, amounts=amounts, reason=reason, pool=pool or "", whole_pool=whole_pool
            )
        _show(report, output)

    @commands.command()
    def delete(
        words: Annotated[list[str] | None, typer.Argument(metavar="USER [RESOURCE]...")] = None,
        reason: Reason = "",
        pool: ChangedPool = None,
        whole_pool: WholePool = False,
        output: Output = "table",
        state_dir: StateDir = None,
    ) -> None:
        """Remove some resources, or else all. Only for administrators."""
        user, names = _split(words or [], whole_pool)
        with connect(state_dir) as client:
            report = client.delete_limit(
                kind, user, resources=names or None, reason=reason, pool=pool or "", whole_pool=whole_pool
            )
        _show(report, output)

    return commands


def usage(
    user: User = None,
    pool: ShownPool = None,
    whole_pool: Annotated[bool, typer.Option("--whole-pool", help="All users together.")] = False,
    all_users: Annotated[bool, typer.Option("--all", help="Each user. Only for administrators.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Show what running jobs request, beside the share and the quota."""
    if bool(user) + whole_pool + all_users > 1:
        raise typer.BadParameter("give only one of USER, --whole-pool and --all")
    with connect(state_dir) as client:
        if all_users:
            reports = client.usage_by_user(pool=pool or "")
        else:
            reports = (client.usage(user or "", pool=pool or "", whole_pool=whole_pool),)
    if output == "table":
        with_past = any(each.past_dru is not None for report in reports for each in report.pools.values())
        print_table(
            ("USER", "POOL", "RUNNING", "QUEUED", "DRU", "USED", "SHARE", "QUOTA", *_PAST_COLUMNS * with_past),
            (
                (
                    *(report.user or EVERYONE, each.pool, each.running, each.queued, f"{each.dru:.2f}"),
                    *map(_written, (each.used, each.share, each.quota)),
                    *_past_cells(each) * with_past,
                )
                for report in reports
                for each in report.pools.values()
            ),
        )
    elif all_users:
        print_json_array(reports)
    else:
        print_json(reports[0])


def _split(words: list[str], whole_pool: bool) -> tuple[str, list[str]]:
    """Return the user, and the words after that."""
    if whole_pool:
        return "", words
    if not words or "=" in words[0]:
        raise typer.BadParameter('name a user first, or "default" for all who have no limit of their own')
    return words[0], words[1:]


def _amounts(pairs: list[str]) -> dict[str, str]:
    amounts: dict[str, str] = {}
    for pair in pairs:
        resource, equals, amount = pair.partition("=")
        if not equals:
            raise typer.BadParameter(f'"{harmless(pair)}" has no amount; write RESOURCE=AMOUNT, such as cpu=4')
        if resource in amounts:
            raise typer.BadParameter(f"{harmless(resource)} is given twice; keep one")
        amounts[resource] = amount
    return amounts


def _show(report: "LimitReport", output: str) -> None:
    for warning in report.warnings:
        tell(f"warning: {warning}")
    if output == "json":
        print_json(report)
        return
    print_table(
        ("USER", "POOL", "RESOURCE", "AMOUNT", "FROM", "CHANGED-BY", "CHANGED", "REASON"),
        ((report.user or EVERYONE, limit.pool, *row) for limit in report.pools.values() for row in _rows(limit)),
    )


def _rows(limit: "Limit") -> Iterator[tuple[object, ...]]:
    from berth_core.syntax.quantities import format_amounts

    if not limit.amounts:
        yield ("any", "unlimited", None, limit.changed_by, limit.change_time, limit.reason)
    for resource, quantity in format_amounts(limit.amounts).items():
        change = limit.changes.get(resource)
        origin = (change.user, change.time, change.reason) if change else (None, None, None)
        yield (resource, quantity, "own" if resource in limit.own else "default", *origin)


def _past_cells(usage: "Usage") -> tuple[str, str]:
    from berth_core.model import CPU
    from berth_core.syntax.quantities import format_measured, is_bytes

    def written(resource: str, mean: float) -> str:
        if is_bytes(resource):
            return format_measured(round(mean))
        return f"{mean / 1000 if resource == CPU else mean:.2f}"

    means = ",".join(f"{resource}={written(resource, mean)}" for resource, mean in usage.past_used.items())
    return "" if usage.past_dru is None else f"{usage.past_dru:.2f}", means


def _written(amounts: Mapping[str, int]) -> str:
    from berth_core.syntax.quantities import format_amounts

    return ",".join(f"{resource}={quantity}" for resource, quantity in format_amounts(amounts).items())
