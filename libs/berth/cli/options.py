"""Options that several commands share."""

import re
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from berth import Client

_DURATION_PART = r"([0-9]{1,10}(?:\.[0-9]+)?|\.[0-9]+)(ms|[smhd]|$)"
_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str) -> float:
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise typer.BadParameter(f'"{text}" is not a duration; write seconds, or a form such as 90s, 15m or 1h30m')
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_DURATION_PART, text))


def parse_label(entry: str) -> tuple[str, str]:
    key, equals, value = entry.partition("=")
    if not equals:
        raise typer.BadParameter(f'"{entry}" has no value; write {entry}=VALUE', param_hint="--label")
    return key, value


def _parse_gpus(text: str) -> str:
    from berth_core.errors import InputError
    from berth_core.syntax.quantities import format_gpus, parse_gpus

    try:
        return format_gpus(parse_gpus(text.strip()))
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def connect(state_dir: Path | None) -> "Client":
    from berth import Client

    return Client(state_dir=state_dir)


def call(proto: str, method: str, state_dir: Path | None, **fields: Any) -> Any:
    """Make one call that the client has no method for. `proto` names the file that defines its request."""
    from berth._messages import build

    request = build(getattr(import_module(f"berth_api.v1.{proto}_pb2"), f"{method}Request"), **fields)
    with connect(state_dir) as client:
        return client._transport.call(method, request)


Output = Annotated[Literal["table", "json"], typer.Option("--output", "-o", help="How to report.")]
CsvOutput = Annotated[Literal["table", "json", "csv"], typer.Option("--output", "-o", help="How to report.")]
GraphOutput = Annotated[
    Literal["table", "json", "mermaid", "dot"], typer.Option("--output", "-o", help="How to report.")
]
StateDir = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The mesh's state folder. Default: BERTH_STATE_DIR.")
]
JobId = Annotated[str, typer.Argument(metavar="ID")]
JobIds = Annotated[list[str], typer.Argument(metavar="ID...")]
Cpu = Annotated[str | None, typer.Option(metavar="QUANTITY", help="CPUs to ask for, such as 2 or 500m.")]
Memory = Annotated[str | None, typer.Option(metavar="QUANTITY", help="Memory to ask for, such as 4Gi.")]
CpuLimit = Annotated[str | None, typer.Option(metavar="QUANTITY", help="Slow it down at this many CPUs.")]
MemoryLimit = Annotated[str | None, typer.Option(metavar="QUANTITY", help="Stop it if it takes more.")]
Gpu = Annotated[
    str | None, typer.Option(parser=_parse_gpus, metavar="N", help="GPUs to ask for, or a part of one, such as 0.25.")
]
Stdin = Annotated[bool, typer.Option("--interactive", "-i", help="Pass your input on to the command.")]
Tty = Annotated[bool, typer.Option("--tty", "-t", help="Give the command a terminal.")]
Reason = Annotated[str, typer.Option(metavar="TEXT", help="Why, for the record. Up to 1,000 characters.")]
RequestId = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Makes a repeat safe: the same id gives the same jobs back.")
]
JoinLifetime = Annotated[
    float | None,
    typer.Option(parser=parse_duration, metavar="DURATION", help="How long the token can be used. Default: 1d."),
]
Timeout = Annotated[
    float | None, typer.Option(parser=parse_duration, metavar="DURATION", help="Stop waiting after this long.")
]
