"""`berth moves`."""

from typing import TYPE_CHECKING, Annotated

import typer

from berth.cli.exit_status import ExitStatus
from berth.cli.moves import order
from berth.cli.options import GraphOutput, Output, Reason, StateDir, connect
from berth.cli.output import print_json, print_json_array, tell

if TYPE_CHECKING:
    from berth import Client, MovePlan

PlanId = Annotated[str, typer.Argument(metavar="PLAN")]
Force = Annotated[bool, typer.Option("--force", help="Also move jobs that did not opt in with berth/movable.")]
RequestId = Annotated[str | None, typer.Option(metavar="TEXT", help="Makes a repeat safe: nothing is stored twice.")]

commands = typer.Typer(no_args_is_help=True, help="Plan moves between nodes, review them and carry them out.")


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="moves")


@commands.command()
def plan(
    drain: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="Empty this node. Repeat it, or use commas.")
    ] = None,
    make_room: Annotated[str, typer.Option(metavar="JOB", help="Make room for this waiting job.")] = "",
    consolidate: Annotated[bool, typer.Option("--consolidate", help="Empty as many nodes as possible.")] = False,
    file: Annotated[
        str, typer.Option("--file", "-f", metavar="FILE", help='Make these moves, written as for "order".')
    ] = "",
    cluster: Annotated[str, typer.Option(metavar="NAME", help="Needed if there are several.")] = "",
    force: Force = False,
    max_per_batch: Annotated[int | None, typer.Option(min=1, metavar="N", help="Moves at once. Default: 4.")] = None,
    max_per_workload: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Moves of one workload at once.")
    ] = None,
    request_id: RequestId = None,
    reason: Reason = "",
    output: GraphOutput = "table",
    state_dir: StateDir = None,
) -> None:
    """Choose moves for one purpose, and store them as a plan. Nothing moves until it is applied."""
    from berth.cli.moves.plan_views import print_plan

    if sum(map(bool, (drain, make_room, consolidate, file))) != 1:
        raise typer.BadParameter("give exactly one of --drain, --make-room, --consolidate and --file")
    named = [node.strip().rpartition("/") for nodes in drain or () for node in nodes.split(",")]
    if len(clusters := {cluster, *(prefix for prefix, _, _ in named)} - {""}) > 1:
        raise typer.BadParameter("a plan stays within one cluster; make one for each")
    moves, file_limit = _read_moves(file) if file else ([], None)
    with connect(state_dir) as client:
        made = client.plan_moves(
            drain=[node for _, _, node in named],
            make_room=make_room,
            consolidate=consolidate,
            moves=moves,
            cluster=min(clusters, default=""),
            force=force,
            max_per_batch=max_per_batch or file_limit,
            max_per_workload=max_per_workload,
            request_id=request_id,
            reason=reason,
        )
    print_plan(made, output)


@commands.command("list")
def list_plans(output: Output = "table", state_dir: StateDir = None) -> None:
    """List the plans, newest first."""
    from berth.cli.moves.plan_views import print_plans

    with connect(state_dir) as client:
        (print_json_array if output == "json" else print_plans)(client.plans())


@commands.command()
def show(plan_id: PlanId, output: GraphOutput = "table", state_dir: StateDir = None) -> None:
    """Show a plan's moves, its gain and what it leaves in place."""
    from berth.cli.moves.plan_views import print_plan

    with connect(state_dir) as client:
        print_plan(client.get_plan(plan_id), output)


@commands.command()
def apply(
    plan_id: PlanId,
    stream: Annotated[bool, typer.Option("--stream", help="Start each move as soon as it may.")] = False,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Do not wait for the end.")] = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Carry a plan out, batch by batch or as a stream, and show its progress."""
    with connect(state_dir) as client:
        started = client.apply_plan(plan_id, stream=stream, reason=reason)
        if detach:
            _report(started, output)
        else:
            _follow(client, plan_id, output)


@commands.command()
def watch(plan_id: PlanId, output: Output = "table", state_dir: StateDir = None) -> None:
    """Show a plan's progress until it ends."""
    with connect(state_dir) as client:
        _follow(client, plan_id, output)


@commands.command()
def pause(plan_id: PlanId, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Start no further move. Those under way go on."""
    with connect(state_dir) as client:
        _report(client.pause_plan(plan_id, reason=reason), output)


@commands.command()
def resume(plan_id: PlanId, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Let a paused plan go on."""
    with connect(state_dir) as client:
        _report(client.resume_plan(plan_id, reason=reason), output)


@commands.command()
def cancel(plan_id: PlanId, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """End a plan once the moves under way have ended. Moves that were made stay made."""
    with connect(state_dir) as client:
        _report(client.cancel_plan(plan_id, reason=reason), output)


@commands.command()
def join(
    plan_id: PlanId,
    file: Annotated[str, typer.Argument(metavar="FILE", help='Moves, written as for "order".')],
    force: Force = False,
    request_id: RequestId = None,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Add moves to a plan that runs as a stream. They come under that plan's limits."""
    moves, file_limit = _read_moves(file)
    if file_limit:
        tell("warning: the file's movesPerBatch is not used, since the plan keeps its own limits")
    with connect(state_dir) as client:
        _report(client.join_plan(plan_id, moves, force=force, request_id=request_id, reason=reason), output)


commands.command()(order.order)


def _read_moves(file: str) -> tuple[list[tuple[str, str, str]], int | None]:
    from berth_core.moves.ordering.move_file import read_moves_for_plan

    return read_moves_for_plan(*order.read_file(file))


def _report(changed: "MovePlan", output: str) -> None:
    from berth.cli.moves.plan_views import status_line

    if output == "json":
        print_json(changed)
    else:
        print(status_line(changed))


def _follow(client: "Client", plan_id: str, output: str) -> None:
    from berth.cli.moves.plan_views import follow

    try:
        last = follow(client.watch_plan(plan_id), output)
    except KeyboardInterrupt:
        tell(f'The plan goes on. "berth moves cancel {plan_id}" ends it.')
        raise
    if last.state != "succeeded":
        raise typer.Exit(ExitStatus.JOB_CANCELLED if last.state == "cancelled" else ExitStatus.JOB_FAILED)
