"""`berth run`: turns its options into a job."""

import math
import os
from typing import Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.jobs.grids import Axes, Each, read_options
from berth.cli.jobs.submit import advice_on_repeating
from berth.cli.options import (
    Cpu,
    CpuLimit,
    Gpu,
    Memory,
    MemoryLimit,
    Output,
    RequestId,
    StateDir,
    Stdin,
    Tty,
    connect,
    parse_duration,
    parse_label,
)
from berth.cli.output import print_json, tell


def run(
    command: Annotated[list[str] | None, typer.Argument(metavar="COMMAND", help="No shell reads it.")] = None,
    name: Annotated[str, typer.Option(metavar="TEXT", help="A name for people. Default: the command's.")] = "",
    cpu: Cpu = None,
    memory: Memory = None,
    cpu_limit: CpuLimit = None,
    memory_limit: MemoryLimit = None,
    gpu: Gpu = None,
    ports: Annotated[int | None, typer.Option(min=1, metavar="N", help="Free ports, named in BERTH_PORTS.")] = None,
    pool: Annotated[str, typer.Option(metavar="NAME", help="The pool to run in.")] = "",
    plan: Annotated[str, typer.Option(metavar="NAME", help="A preset of requests and clusters.")] = "",
    cluster_selector: Annotated[str, typer.Option(metavar="SELECTOR", help="Labels the cluster must match.")] = "",
    node_selector: Annotated[str, typer.Option(metavar="SELECTOR", help="Labels the node must match.")] = "",
    toleration: Annotated[
        list[str] | None, typer.Option(metavar="KEY[=VALUE][:EFFECT]", help="Also allow nodes with this taint.")
    ] = None,
    image: Annotated[str, typer.Option(metavar="NAME", help="Run in this container image.")] = "",
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="KEY[=VALUE]", help="Set a variable, or pass yours on.")
    ] = None,
    workdir: Annotated[str, typer.Option(metavar="DIR", help="The folder to start in. Default: this one.")] = "",
    upload: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Start in a private copy of this folder, less what Git ignores."),
    ] = None,
    keep: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help='Store the files that match, for "berth download".')
    ] = None,
    checkpoint: Annotated[
        bool, typer.Option("--checkpoint", help="Carry $BERTH_CHECKPOINT_DIR from each run to the next.")
    ] = False,
    label: Annotated[list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE", help="Add a label.")] = None,
    retries: Annotated[int, typer.Option(min=0, metavar="N", help="How often to try again after a failure.")] = 0,
    movable: Annotated[bool, typer.Option("--movable", help="Let a plan restart it on another node.")] = False,
    at_most_once: Annotated[bool, typer.Option("--at-most-once", help="Never start it a second time.")] = False,
    time_limit: Annotated[
        float | None, typer.Option(parser=parse_duration, metavar="DURATION", help="Stop a run after this long.")
    ] = None,
    priority: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Higher goes first among your jobs. Default: 50.")
    ] = None,
    count: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run it N times as a group, each with JOB_COMPLETION_INDEX.")
    ] = None,
    grid: Axes = None,
    each: Each = None,
    parallelism: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many of a sweep may run at once. Default: all.")
    ] = None,
    gang: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Run N copies that start together, each with BERTH_RANK.")
    ] = None,
    gang_topology: Annotated[
        str, typer.Option(metavar="LABEL", help="Keep --gang on nodes with one value of this label.")
    ] = "",
    after: Annotated[
        list[str] | None, typer.Option(metavar="ID,...", help="Start once these jobs or groups have all succeeded.")
    ] = None,
    after_failure: Annotated[
        list[str] | None, typer.Option(metavar="ID,...", help="Start once all have ended, if one has failed.")
    ] = None,
    after_any: Annotated[list[str] | None, typer.Option(metavar="ID,...", help="Start once all have ended.")] = None,
    after_each: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Start each member once its like in that sweep succeeded.")
    ] = None,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="NAME=ID", help="Wait for that job, and get its results in inputs/NAME/."),
    ] = None,
    hold: Annotated[bool, typer.Option("--hold", help='Keep it out of the queue until "berth release".')] = False,
    stdin: Stdin = False,
    tty: Tty = False,
    request_id: RequestId = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Print the job's id and return.")] = False,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Run a command as a job. Shows its output and exits with its status; Ctrl-C cancels it."""
    from berth import GroupSpec, JobSpec
    from berth._requests import new_request_id
    from berth.cli.jobs.foreground import run_in_foreground

    if not command and not image:
        raise typer.BadParameter("give one, as in: berth run -- python train.py", param_hint="COMMAND")
    sweep = "--grid" if grid else "--each" if each else "--count"
    is_sweep = bool(grid or each or count)
    if stdin or tty:
        clashes = {"--detach": detach, sweep: is_sweep, "--gang": gang, "--retries": retries, "--movable": movable}
        if clash := next(filter(clashes.get, clashes), None):
            problem = "an interactive job is one command that runs once, while you attend it; leave out this or -it"
            raise typer.BadParameter(problem, param_hint=clash)
        if not command:
            raise typer.BadParameter("give one, as in: berth run -it -- bash", param_hint="COMMAND")
    if output == "json" and not detach:
        raise typer.BadParameter("json needs --detach, as standard output is otherwise the job's", param_hint="-o")
    if parallelism and not is_sweep:
        raise typer.BadParameter("it limits --count, --grid or --each, and none is given", param_hint="--parallelism")
    if (grid or each) and (gang or count):
        problem = f"{sweep} makes a sweep with a member for each of its values; leave out one of the two"
        raise typer.BadParameter(problem, param_hint="--gang" if gang else "--count")
    if gang and count:
        raise typer.BadParameter("it is the number of members itself; leave out --count", param_hint="--gang")
    if gang_topology and not gang:
        raise typer.BadParameter("it places --gang, which is not given", param_hint="--gang-topology")
    if has_own_folder := bool(upload or keep or inputs):
        _check_files(upload or [], keep or [], workdir, command or [])
    group = None
    if grid or each:
        axes, rows = read_options(grid or [], each or [])
        group = GroupSpec(parallelism=parallelism or 0, grid=axes, each=rows)
    elif size := gang or count:
        group = GroupSpec(size, parallelism=parallelism or 0, gang=bool(gang), topology_key=gang_topology)
    requests = {"cpu": cpu, "memory": memory, "nvidia.com/gpu": gpu, "berth/ports": ports}
    limits = {"cpu": cpu_limit, "memory": memory_limit}
    variables = dict(map(_variable, env or ()))
    caller: dict[str, str] = {}
    if not image:
        workdir, caller = _as_the_caller(workdir, sets_path="PATH" in variables, has_own_folder=has_own_folder)
    job = JobSpec(
        command or (),
        name=name,
        image=image,
        env=variables,
        working_dir=workdir,
        keep=keep or (),
        checkpoint=checkpoint,
        after=_ids(after, "--after"),
        after_failure=_ids(after_failure, "--after-failure"),
        after_any=_ids(after_any, "--after-any"),
        after_each=_ids(after_each, "--after-each"),
        inputs=_inputs(inputs or []),
        hold=hold,
        requests={resource: amount for resource, amount in requests.items() if amount is not None},
        limits={resource: amount for resource, amount in limits.items() if amount is not None},
        labels=dict(map(parse_label, label or ())),
        annotations=caller | ({"berth/interactive": "true"} if stdin or tty else {}),
        node_selector=node_selector,
        cluster_selector=cluster_selector,
        tolerations=toleration or (),
        plan=plan,
        pool=pool,
        priority=priority,
        retries=retries,
        movable=movable,
        at_most_once=at_most_once,
        time_limit_seconds=math.ceil(time_limit or 0),
        group=group,
    )
    request_id = request_id or new_request_id()
    with connect(state_dir) as client:
        if has_own_folder:  # Before `submit`, which may be repeated and must then name the same files.
            from berth.cli.files import transfers

            if upload:
                job = transfers.with_upload(client, job, upload[0])
            elif not image:
                transfers.tell_of_absent_files(job, None)
        job_id = ""

        def submit() -> str:
            nonlocal job_id
            with advice_on_repeating():
                submission = client.submit_many([job], request_id=request_id)
            for warning in submission.warnings:
                tell(f"warning: {warning}")
            job_id = submission.ids[0]
            return job_id

        if not detach:
            status = run_in_foreground(client, submit, has_upload=bool(upload), stdin=stdin, tty=tty)
            if keep and status != ExitStatus.INTERRUPTED:
                transfers.tell_of_results(client, job_id, keep, succeeded=not status)
            raise typer.Exit(status)
        if output == "json":
            print_json({"id": submit()})
        else:
            print(submit())


def _check_files(upload: list[str], keep: list[str], workdir: str, command: list[str]) -> None:
    """What the server would refuse, it would refuse only after the upload."""
    import shutil

    from berth_core.errors import InputError
    from berth_core.syntax.globs import check_glob

    if len(upload) > 1:
        raise typer.BadParameter("a job starts in one folder; name one that holds them all", param_hint="--upload")
    if upload == [""]:
        raise typer.BadParameter('it names no folder; write "." for this one', param_hint="--upload")
    if workdir:
        problem = "a job with --upload, --keep or --input starts in a folder of its own; leave this out"
        raise typer.BadParameter(problem, param_hint="--workdir")
    for option, values in (("--upload", upload), ("--keep", keep)):
        if taken := next((value for value in values if value.startswith("--")), None):
            raise typer.BadParameter(f'it has no value, and took "{taken}" for one', param_hint=option)
    # After `--keep out/* -- train`, the shell's second match would be the program.
    if keep and "--" in command and not shutil.which(first := command[0]) and (os.path.lexists(first) or "*" in first):
        problem = f'it takes one pattern, so "{first}" would be run; quote each pattern, and give each its own --keep'
        raise typer.BadParameter(problem, param_hint="--keep")
    try:
        for glob in keep:
            check_glob(glob)
    except InputError as error:
        raise typer.BadParameter(str(error), param_hint="--keep") from None


def _as_the_caller(workdir: str, sets_path: bool, has_own_folder: bool) -> tuple[str, dict[str, str]]:
    """Return the folder and annotations with which a node that is this very host starts the job as a shell would."""
    import socket

    from berth._messages import is_utf8, with_escapes

    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise typer.BadParameter("the current folder has been removed; change to another") from None
    workdir = workdir and os.path.abspath(workdir)
    if not has_own_folder and not is_utf8(workdir or here):
        raise typer.BadParameter(
            f'the job would start in "{with_escapes(workdir or here)}", whose name is not valid UTF-8; '
            "rename the folder, or give --workdir another, such as a link to it"
        )
    path = os.environ.get("PATH", os.defpath)
    if not sets_path and (odd := next((each for each in path.split(os.pathsep) if not is_utf8(each)), None)):
        raise typer.BadParameter(
            f'your PATH has "{with_escapes(odd)}", whose name is not valid UTF-8; '
            "take it out, or give the job its own with --env PATH=..."
        )
    caller = {"berth/caller-host": socket.gethostname(), "berth/caller-dir": here, "berth/caller-path": path}
    if has_own_folder:
        del caller["berth/caller-dir"]
    return workdir, {key: value for key, value in caller.items() if is_utf8(value)}


def _ids(values: list[str] | None, option: str) -> list[str] | None:
    """Commas, spaces and line ends all separate. An empty place is a variable that was never set."""
    ids = []
    for part in (part for value in values or () for part in value.split(",")):
        if not part.split():
            raise typer.BadParameter("an id is empty; was the job before it submitted?", param_hint=option)
        if part.startswith("--"):
            raise typer.BadParameter(f'it has no value, and took "{part}" for one', param_hint=option)
        ids += part.split()
    return ids or None


def _inputs(entries: list[str]) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for entry in entries:
        name, _, job_id = entry.partition("=")
        if not job_id.strip():
            raise typer.BadParameter(f'"{entry}" names no job; write NAME=ID, such as data=12', param_hint="--input")
        if name in inputs:
            raise typer.BadParameter(f'two inputs are called "{name}"; rename one', param_hint="--input")
        inputs[name] = job_id.strip()
    return inputs


def _variable(entry: str) -> tuple[str, str]:
    key, equals, value = entry.partition("=")
    if not equals and key not in os.environ:
        raise typer.BadParameter(f'"{key}" is not set here; write {key}=VALUE', param_hint="--env")
    return key, value if equals else os.environ[key]
