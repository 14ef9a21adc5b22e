"""`berth apply`."""

import sys
from typing import Annotated

import typer

from berth.cli.options import Output, Reason, StateDir, connect
from berth.cli.output import print_json, print_table, tell
from berth.cli.sharing.limits import EVERYONE
from berth_core.error_text import counted


def apply(
    files: Annotated[
        list[str], typer.Option("--file", "-f", metavar="FILE", help='YAML or JSON, or "-" for standard input.')
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the difference, and change nothing.")] = False,
    prune: Annotated[
        bool, typer.Option("--prune", help="Allow removing the limits that the file leaves out of its pools.")
    ] = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Make quotas, shares and pool states match a file, and show the difference. Only for administrators."""
    from berth import Manifest
    from berth._sharing import MAX_FILE_BYTES

    if len(files) > 1:  # The parser would otherwise keep the last, and say nothing.
        raise typer.BadParameter("give one file, and apply the others in turn", param_hint="--file")
    file = Manifest(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "standard input") if files == ["-"] else files[0]
    with connect(state_dir) as client:
        result = client.apply_state(file, dry_run=dry_run, prune=prune, reason=reason)
    for warning in result.warnings:
        tell(f"warning: {warning}")
    if output == "json":
        print_json(result)
    elif not result.differences:
        print("nothing to change: the pools match the file")
    else:
        print_table(
            ("POOL", "WHAT", "USER", "RESOURCE", "BEFORE", "AFTER"),
            (
                (
                    each.pool,
                    each.kind,
                    each.user or (each.resource and EVERYONE),
                    each.resource,
                    each.before,
                    each.after,
                )
                for each in result.differences
            ),
        )
        count = counted(len(result.differences), "change")
        tell(f"{count} would be made; this was a dry run" if dry_run else f"made {count}")
