"""`berth replay`: try a list of jobs on a simulated fleet."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.options import Output
from berth.cli.output import tell


def replay(
    nodes: Annotated[Path, typer.Option(metavar="FILE", help="The fleet: CSV, or Nodes as YAML or JSON.")],
    jobs: Annotated[Path, typer.Option(metavar="FILE", help="The jobs as CSV, in order of arrival.")],
    clusters: Annotated[int, typer.Option(min=1, metavar="N", help="Deal the nodes round this many clusters.")] = 1,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The scheduler's settings.")] = None,
    placements: Annotated[Path | None, typer.Option(metavar="OUT", help="Write job,cluster,node as CSV.")] = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the ledger, journals and logs in this new folder.")
    ] = None,
    output: Output = "table",
) -> None:
    """Place a list of jobs on simulated nodes, with a mesh of its own, and report what fitted and how fast."""
    from berth.replay import report
    from berth.replay.errors import ReplayError
    from berth.replay.placements import check_destination, fetch_placements, write_placements
    from berth.replay.plan import read_plan
    from berth.replay.playback import play
    from berth.replay.work_folder import is_in_memory, work_folder

    plan = read_plan(nodes, jobs, clusters, config)
    if placements:
        check_destination(placements, inputs=filter(None, (nodes, jobs, config)))
    _tell("note", plan.workload.notes)
    _unwind_on_signals()
    progress = report.ProgressBar(len(plan.workload))
    try:
        with work_folder(state_dir) as folder:
            if is_in_memory(folder):
                _tell("warning", [f"{folder} is in memory, so the time leaves out the cost of writing to a disk."])
            with progress.display, plan.mesh(folder) as mesh:
                outcome = play(mesh, plan.workload, progress)
                rows = fetch_placements(mesh) if placements else []
    except ReplayError as error:
        logs = f"Its logs are in {state_dir}." if state_dir else "To keep its logs, run it again with --state-dir."
        tell(f"error: {error}\n{logs}")
        raise typer.Exit(ExitStatus.ERROR) from None
    _tell("warning", outcome.warnings)
    if placements:
        write_placements(placements, rows)
    if output == "json":
        report.print_for_scripts(outcome)
    else:
        report.print_for_people(outcome)


def _tell(kind: str, messages: list[str]) -> None:
    for message in messages:
        tell(f"{kind}: {message}")


def _unwind_on_signals() -> None:
    """Make the first signal stop the mesh and remove its folder, and keep a second from cutting that short."""
    endings = [
        number
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
        if signal.getsignal(number) is not signal.SIG_IGN  # As under nohup.
    ]

    def unwind(received: int, _: object) -> None:
        for number in endings:
            signal.signal(number, signal.SIG_IGN)
        raise SystemExit(128 + received)

    for number in endings:
        signal.signal(number, unwind)
