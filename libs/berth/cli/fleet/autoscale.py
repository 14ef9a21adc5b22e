"""`berth autoscale`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from berth._errors import BerthError
from berth.cli.fleet.listing import hands_over
from berth.cli.options import Output, Reason, StateDir, call
from berth.cli.output import harmless, print_json, print_json_array, print_table

GroupName = Annotated[str, typer.Argument(metavar="GROUP")]

commands = typer.Typer()


def register(app: typer.Typer) -> None:
    app.add_typer(commands, name="autoscale")


@commands.callback(invoke_without_command=True)
def autoscale(context: typer.Context, output: Output = "table", state_dir: StateDir = None) -> None:
    """Show the advice for each host group, and its reason."""
    if hands_over(context):
        return
    groups = [_read(group) for group in _call("ListScaleGroups", state_dir).groups]
    if output == "json":
        print_json_array(groups)
        return
    print_table(
        ("GROUP", "CLUSTER", "POOL", "HOSTS", "IDLE", "PROMISED", "ADVICE", "LAST-ACTION", "REASON"),
        (
            (
                *(group[key] for key in ("name", "cluster", "pool", "size", "idle", "promised")),
                f"{group['change']:+d}" if group["change"] else "none",
                (action := group["last_action"]) and f"{action['change']:+d}/{action['outcome']}",
                group["reason"],
            )
            for group in groups
        ),
    )
    for group in groups:
        if (action := group["last_action"]) and action["message"]:
            print(harmless(f"{group['name']}: its last action: {action['message']}"))
        if group["failed_request"]:
            print(harmless(f"{group['name']}: {group['failed_request']}"))


@commands.command("set")
def set_rule(
    name: GroupName,
    settings: Annotated[list[str], typer.Argument(metavar="KEY=VALUE...", help="As maxIdle=4 or machine.cpu=8.")],
    reason: Reason = "",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Change a group's rule, or make one. It overrides the configuration until it is reset."""
    if plain := [setting for setting in settings if "=" not in setting]:
        raise typer.BadParameter(f'"{plain[0]}" has no value; write KEY=VALUE, such as maxIdle=4')
    changes = dict(setting.split("=", 1) for setting in settings)
    group = _read(_call("SetScaleRule", state_dir, name=name, reason=reason, settings=changes).group)
    if output == "json":
        print_json(group)
    else:
        print_table(None, ((key, json.dumps(value)) for key, value in group["rule"].items()))


@commands.command()
def delete(name: GroupName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Stop scaling a group. Its hosts stay."""
    _call("DeleteScaleRule", state_dir, name=name, reason=reason)
    _confirm(name, "is no longer scaled", output)


@commands.command()
def reset(name: GroupName, reason: Reason = "", output: Output = "table", state_dir: StateDir = None) -> None:
    """Undo "set" and "delete", so that only the configuration applies to a group."""
    _call("DeleteScaleRule", state_dir, name=name, reason=reason, changes_only=True)
    _confirm(name, "is as the configuration has it", output)


def _confirm(name: str, state: str, output: str) -> None:
    if output == "json":
        print_json({"name": name})
    else:
        print(f"group {name} {state}")


def _call(method: str, state_dir: Path | None, **fields: Any) -> Any:
    try:
        return call("autoscaling", method, state_dir, **fields)
    except BerthError as error:
        if error.reason != "UNIMPLEMENTED":
            raise
        message = 'autoscaling is off. Add an "autoscaling" section to the configuration, and restart Berth.'
        raise BerthError(message, "AUTOSCALING_OFF") from None


def _read(group: Any) -> dict[str, Any]:
    from berth._results import read_time

    action = group.last_action
    last_action = {key: getattr(action, key) for key in ("id", "change", "reason", "outcome", "message")}
    last_action |= {"hosts": list(action.hosts), "start_time": read_time(action.start_time)}
    plain = ("name", "cluster", "pool", "size", "idle", "promised", "shortfall", "change", "reason")
    return {key: getattr(group, key) for key in plain} | {
        "advice_time": read_time(group.advice_time),
        "last_action": last_action if group.HasField("last_action") else None,
        "failed_request": group.failed_request or None,
        "rule": json.loads(group.rule),
        "changed_by": group.changed_by or None,
    }
