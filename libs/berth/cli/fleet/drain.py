"""`berth drain`."""

import shlex
from typing import TYPE_CHECKING, Annotated

import typer

from berth._errors import DrainError
from berth.cli.exit_status import ExitStatus
from berth.cli.fleet.admin import InCluster, NodeName
from berth.cli.moves.plans import Force
from berth.cli.options import Output, Reason, StateDir, Timeout, connect
from berth.cli.output import harmless, print_json, tell

if TYPE_CHECKING:
    from berth import Drain
    from berth._fleet.draining import Draining


def drain(
    node: NodeName,
    cluster: InCluster = "",
    wait: Annotated[bool, typer.Option("--wait", help="Wait for the moves, and fail if anything is left.")] = False,
    timeout: Timeout = None,
    force: Force = False,
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Cordon a node, and move what runs there to others.

    With --timeout, --wait also waits for what cannot move to end, or to find room.
    """
    from berth._fleet.draining import Draining, named

    if timeout is not None and not wait:
        raise typer.BadParameter("it limits --wait, which is not given", param_hint="--timeout")
    draining, said = Draining(node, cluster, wait, timeout, force, reason), set[str]()

    def show(state: "Drain") -> None:
        lines = [f"cordoned node {state.cluster}/{state.node}", *(f"{named(each)}: moved" for each in state.moved)]
        fails_at_once = wait and timeout is None  # Its error names what stays.
        shown = [each for each in state.left if each.subject in state.moving or not fails_at_once]
        lines += [f"{named(each.subject)}: {each.reason}" for each in shown]
        for line in lines if output == "table" else ():
            if line not in said:
                said.add(line)
                print(harmless(line), flush=True)

    try:
        with connect(state_dir) as client:
            state = draining.run(client._transport.call, show)
    except DrainError as error:
        if output == "json":
            print_json(error.drain)
        tell(f"error: {error}\n{_ways_on(draining, force)}")
        raise typer.Exit(ExitStatus.TIMED_OUT if error.reason == "TIMED_OUT" else ExitStatus.JOB_FAILED) from None
    except KeyboardInterrupt:
        if draining.is_cordoned:
            tell(f"Node {draining.cluster}/{draining.node} stays cordoned, and may not be empty.")
            tell(_ways_on(draining, force))
        else:
            tell("Nothing was moved. The node may be cordoned already; draining it again is safe.")
        raise
    if output == "json":
        print_json(state)
    elif state.empty:
        print(harmless(f"node {state.cluster}/{state.node} is empty"))
    else:
        tell(_ways_on(draining, force))


def _ways_on(draining: "Draining", force: bool) -> str:
    name = shlex.quote(f"{draining.cluster}/{draining.node}")
    again = f"berth drain {name}{' --force' * force} --wait"
    lines = [
        f'Plan {plan_id} has not ended: "berth moves watch {plan_id}" follows it, and "berth moves cancel {plan_id}" '
        "ends it."
        for plan_id in draining.applied_plan_ids()
    ]
    lines.append(f'"{again}" waits for the moves, and with --timeout also for what cannot move to end.')
    if not force and draining.needs_force():
        lines.append("--force also moves jobs that did not opt in.")
    return "\n".join([*lines, f'"berth nodes uncordon {name}" opens the node again.'])
