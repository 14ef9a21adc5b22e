"""`berth pools`."""

from pathlib import Path
from typing import Annotated

import typer

from berth.cli.fleet.listing import hands_over
from berth.cli.options import Output, Reason, StateDir, connect
from berth.cli.output import duration, print_json, print_json_array, print_table

PoolName = Annotated[str, typer.Argument(metavar="NAME")]

commands = typer.Typer()


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="pools")


@commands.callback(invoke_without_command=True)
def pools(context: typer.Context, output: Output = "table", state_dir: StateDir = None) -> None:
    """List the pools, with their states, jobs and time limits."""
    if hands_over(context):
        return
    with connect(state_dir) as client:
        found = client.pools()
    if output == "json":
        print_json_array(found)
        return
    titles = ("TIME-LIMIT", "MAX-TIME") if any(pool.default_time_limit_seconds for pool in found) else ()
    rows = []
    for pool in found:
        limits = (pool.default_time_limit_seconds, pool.max_time_limit_seconds) if titles else ()
        rows.append(
            (
                *(pool.name, pool.state, "yes" if pool.is_default else "no", pool.running, pool.queued),
                *(pool.dru_mode, "yes" if pool.preempts else "no"),
                *(seconds and duration(seconds) for seconds in limits),
                pool.purpose,
            )
        )
    print_table(("NAME", "STATE", "DEFAULT", "RUNNING", "QUEUED", "DRU-MODE", "PREEMPTS", *titles, "PURPOSE"), rows)


@commands.command()
def start(name: PoolName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Accept and place jobs again."""
    _set_state(name, "active", reason, output, state_dir)


@commands.command()
def pause(name: PoolName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Accept jobs, but place none. Running ones go on."""
    _set_state(name, "paused", reason, output, state_dir)


@commands.command()
def stop(name: PoolName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Refuse new jobs and place none. Queued ones are kept, and running ones go on."""
    _set_state(name, "stopped", reason, output, state_dir)


def _set_state(name: str, state: str, reason: str, output: str, state_dir: Path | None) -> None:
    with connect(state_dir) as client:
        pool = client.set_pool_state(name, state, reason=reason)
    if output == "json":
        print_json(pool)
    else:
        print(f"pool {pool.name} is {pool.state}, with {pool.running:,} running and {pool.queued:,} queued")
