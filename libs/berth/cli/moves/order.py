"""`berth moves order`."""

import sys
from typing import Annotated

import typer

from berth.cli.options import Output
from berth.cli.output import print_json, print_table, tell
from berth_core.errors import InputError

_MAX_WARNINGS = 5


def order(
    file: Annotated[str, typer.Argument(metavar="FILE", help='Moves in YAML or JSON, or "-" for standard input.')],
    output: Output = "table",
) -> None:
    """Order the moves in a file into batches. It needs no server, and moves nothing."""
    from berth import moves
    from berth_core.moves.ordering.move_file import doubts, read_move_file

    content, name = read_file(file)
    try:
        given, constraints = read_move_file(content, name)
        ordered = moves.order(given, constraints)
    except (moves.InvalidMovesError, moves.NoOrderError) as error:
        raise InputError(f"{name}: {error}") from None
    warnings = list(doubts(given, constraints))
    for warning in warnings[:_MAX_WARNINGS]:
        tell(f"warning: {warning}")
    if len(warnings) > _MAX_WARNINGS:
        tell(f"and {len(warnings) - _MAX_WARNINGS:,} more warnings")
    if output == "json":
        print_json({"batches": [[move.pod for move in batch] for batch in ordered.batches]}, one_line=True)
        return
    ring_of = {move.pod: number for number, ring in enumerate(ordered.rings, 1) for move in ring}
    print_table(
        ("BATCH", "POD", "WORKLOAD", "FROM", "TO", "RING"),
        (
            (number, move.pod, move.workload, move.source, move.target, ring_of.get(move.pod))
            for number, batch in enumerate(ordered.batches, 1)
            for move in batch
        ),
    )


def read_file(file: str) -> tuple[bytes, str]:
    """Return enough of a file of moves to tell if it is too large, and what errors should call it."""
    from berth_core.moves.ordering.move_file import MAX_BYTES

    name = "standard input" if file == "-" else file
    try:
        if file == "-":
            return sys.stdin.buffer.read(MAX_BYTES + 1), name
        with open(file, "rb") as stream:
            return stream.read(MAX_BYTES + 1), name
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
