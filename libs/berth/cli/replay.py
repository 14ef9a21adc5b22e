"""`berth replay`: try a list of jobs on a simulated fleet."""

import os
import signal
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.options import Output
from berth.cli.output import harmless, tell
from berth_core.errors import InputError

if TYPE_CHECKING:
    from berth.replay.inputs import ReplayInputs
    from berth.replay.trial import Trial

_DEFAULTS = "defaults"


def replay(
    nodes: Annotated[Path, typer.Option(metavar="FILE", help="The fleet: CSV, or Nodes as YAML or JSON.")],
    jobs: Annotated[Path, typer.Option(metavar="FILE", help="The jobs as CSV, or with --timed a .swf log.")],
    timed: Annotated[
        bool, typer.Option("--timed", help="Let jobs arrive, run and end on a simulated clock, and report their waits.")
    ] = False,
    gangs: Annotated[
        bool, typer.Option("--gangs", help="Make each job of a .swf log a gang, with a member for each processor.")
    ] = False,
    shared_gpus: Annotated[
        bool, typer.Option("--shared-gpus", help="Obey gpu_milli, and do not round it up. --placements gains gpus.")
    ] = False,
    clusters: Annotated[int, typer.Option(min=1, metavar="N", help="Deal the nodes round this many clusters.")] = 1,
    config: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help=f'The scheduler\'s settings, or "{_DEFAULTS}". Repeat it to compare them.'),
    ] = None,
    placements: Annotated[Path | None, typer.Option(metavar="OUT", help="Write job,cluster,node as CSV.")] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an HTML page with plots.")] = None,
    state_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep the ledger, journals and logs in this new folder.")
    ] = None,
    output: Output = "table",
) -> None:
    """Place a list of jobs on simulated nodes, and report what fitted and how fast, or how long jobs waited."""
    files = _named_files(config or [_DEFAULTS])
    if timed:
        if state_dir:
            raise InputError("--state-dir keeps a mesh's files, and a timed replay starts no mesh. Leave it out.")
        _replay_timed(nodes, jobs, clusters, files, placements, report, output, gangs=gangs, shared_gpus=shared_gpus)
    elif gangs:
        raise InputError("--gangs is for a timed replay of a .swf log. Add --timed, or leave it out.")
    else:
        _replay_on_mesh(nodes, jobs, clusters, files, placements, report, output, state_dir, shared_gpus=shared_gpus)


def _replay_timed(
    nodes: Path,
    jobs: Path,
    clusters: int,
    files: dict[str, Path | None],
    placements: Path | None,
    report: Path | None,
    output: str,
    *,
    gangs: bool,
    shared_gpus: bool,
) -> None:
    from berth.replay.destinations import writing
    from berth.replay.report import ProgressBar
    from berth.replay.settings import read_config
    from berth.replay.timed.inputs import read_inputs
    from berth.replay.timed.page import render_page
    from berth.replay.timed.report import print_for_people, print_for_scripts, write_runs
    from berth.replay.timed.trial import run_trial

    inputs = read_inputs(nodes, jobs, clusters, gangs=gangs, shared_gpus=shared_gpus)
    configs = {name: read_config(file) for name, file in files.items()}
    _check_destinations(placements, report, nodes, jobs, *files.values())
    for note in inputs.history.notes:
        tell(f"note: {note}")
    trials, several = [], len(configs) > 1
    for index, (name, config) in enumerate(configs.items()):
        seed = list(files.values())[:index].count(files[name])  # Only a repeat draws other random numbers.
        progress = ProgressBar(len(inputs.history.jobs), f"{index + 1} of {len(configs)}: " if several else "")
        progress.starting()
        with progress.display:
            trials.append(run_trial(name, inputs, config, seed, progress.progressed))
        for warning in trials[-1].warnings:
            tell(f"warning: with {name}, {warning}" if several else f"warning: {warning}")
    if placements:
        write_runs(placements, trials, shared_gpus=shared_gpus)
    if report:
        page = render_page(inputs, nodes, jobs, trials)
        with writing("--report", report) as stream:
            stream.write(page)
    if output == "json":
        print_for_scripts(inputs.history, trials)
    else:
        print_for_people(trials)


def _replay_on_mesh(
    nodes: Path,
    jobs: Path,
    clusters: int,
    files: dict[str, Path | None],
    placements: Path | None,
    report: Path | None,
    output: str,
    state_dir: Path | None,
    *,
    shared_gpus: bool,
) -> None:
    from berth.replay.destinations import writing
    from berth.replay.inputs import read_inputs
    from berth.replay.page import render_page
    from berth.replay.report import print_for_people, print_for_scripts
    from berth.replay.settings import read_settings

    inputs = read_inputs(nodes, jobs, clusters, None, shared_gpus=shared_gpus)
    variants = {name: replace(inputs, settings=read_settings(file)) for name, file in files.items()}
    _check_destinations(placements, report, nodes, jobs, *files.values())
    for note in inputs.workload.notes:
        tell(f"note: {note}")
    _unwind_on_signals()
    trials = _run_trials(variants, state_dir, in_detail=bool(placements or report or len(variants) > 1))
    if placements:
        _write_placements(placements, trials)
    if output == "json":
        print_for_scripts(trials)
    else:
        print_for_people(trials)
    if report:
        page = render_page(inputs, nodes, jobs, trials)
        with writing("--report", report) as stream:
            stream.write(page)


def _check_destinations(placements: Path | None, report: Path | None, *inputs: Path | None) -> None:
    from berth.replay.destinations import check_destination

    for option, path in (("--placements", placements), ("--report", report)):
        if path:
            check_destination(option, path, inputs=filter(None, inputs))
    if placements and report and os.path.realpath(placements) == os.path.realpath(report):
        raise InputError(f"--placements and --report both name {report}. Give each a file of its own.")


def _named_files(configs: list[str]) -> dict[str, Path | None]:
    """Name each configuration as it was typed. One that is repeated, to see how much is chance, gets a number."""
    files: dict[str, Path | None] = {}
    for config in configs:
        name, count = harmless(config), 1
        while name in files:
            count += 1
            name = f"{harmless(config)}#{count}"
        files[name] = None if config == _DEFAULTS else Path(config)
    return files


def _run_trials(variants: dict[str, "ReplayInputs"], state_dir: Path | None, *, in_detail: bool) -> list["Trial"]:
    from berth.replay.errors import ReplayError
    from berth.replay.report import ProgressBar
    from berth.replay.trial import run_trial
    from berth.replay.work_folder import is_in_memory, work_folder

    trials = []
    several = len(variants) > 1
    with work_folder(state_dir) as top:
        if is_in_memory(top):
            tell(f"warning: {top} is in memory, so the time leaves out the cost of writing to a disk.")
        for number, (name, inputs) in enumerate(variants.items(), start=1):
            folder, whose = (top / str(number), f"with {name}, ") if several else (top, "")
            folder.mkdir(mode=0o700, exist_ok=True)
            progress = ProgressBar(len(inputs.workload), f"{number} of {len(variants)}: " if several else "")
            try:
                with progress.display:
                    trials.append(run_trial(name, inputs, folder, progress, in_detail=in_detail))
            except ReplayError as error:
                tell(f"error: {whose}{error}")
                tell(
                    f"Its logs are in {state_dir}." if state_dir else "To keep its logs, run it again with --state-dir."
                )
                raise typer.Exit(ExitStatus.ERROR) from None
            for warning in trials[-1].outcome.warnings:
                tell(f"warning: {whose}{warning}")
    return trials


def _write_placements(path: Path, trials: list["Trial"]) -> None:
    from berth.replay.placements import COLUMNS, devices_cell, write_placements

    first, shared_gpus = 0 if len(trials) > 1 else 1, trials[0].shared_gpus
    rows = (
        (trial.name, *placement)[first:] + ((devices_cell(trial.devices[index]),) if shared_gpus else ())
        for trial in trials
        for index, placement in enumerate(trial.placements)
    )
    write_placements(path, rows, ("config", *COLUMNS)[first:] + ("gpus",) * shared_gpus)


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
