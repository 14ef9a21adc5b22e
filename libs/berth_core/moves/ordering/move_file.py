"""Reads the file that `berth moves order` takes."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.moves.model import Constraint, Move
from berth_core.moves.ordering.constraints import DEFAULT_MOVES_PER_BATCH, BatchLimit, DisruptionBudget
from berth_core.syntax.yaml_json import load_documents

MAX_BYTES = 32 * 2**20
MAX_MOVES = 250_000
MAX_NAME_LENGTH = 512

_MOVE_KEYS = ("pod", "workload", "from", "to")
_NO_LIMIT = 10_000  # As many moves as one call may name.


def read_move_file(content: bytes, filename: str) -> tuple[list[Move], list[Constraint]]:
    if len(content) > MAX_BYTES:
        raise InputError(f"{filename} is larger than {MAX_BYTES >> 20} MiB; split it")
    documents = load_documents(content, filename)
    if len(documents) != 1:
        found = f"has {len(documents)} documents" if documents else "is empty"
        raise InputError(f'{filename} {found}; write one mapping, with a list under "moves"')
    try:
        top = _mapping(documents[0], "the file", ("moves", "limits"))
        if "moves" not in top:
            raise InputError('it has no "moves"; list them under that key')
        moves = _moves([] if top["moves"] is None else top["moves"])
        return moves, _constraints({} if top.get("limits") is None else top["limits"])
    except InputError as error:
        raise InputError(f"{filename}: {error}") from None


def read_moves_for_plan(content: bytes, name: str) -> tuple[list[tuple[str, str, str]], int | None]:
    """Return each move's subject, source and target, and the limit per batch unless that is the default."""
    moves, constraints = read_move_file(content, name)
    if not moves:
        raise InputError(f'{name} has no moves. List some under "moves".')
    if any(isinstance(each, DisruptionBudget) and each.per_workload for each in constraints):
        raise InputError(
            f'{name} sets "perWorkload", but a plan takes workloads and their budgets from the cluster. '
            'Remove it. "berth moves plan --max-per-workload N" limits every workload.'
        )
    limit = next((each.moves for each in constraints if isinstance(each, BatchLimit)), _NO_LIMIT)
    return [(move.pod, move.source, move.target) for move in moves], None if limit == DEFAULT_MOVES_PER_BATCH else limit


def doubts(moves: Sequence[Move], constraints: Sequence[Constraint]) -> Iterator[str]:
    """Point out likely slips in names, which would lift a budget or hide a dependency unnoticed."""
    workloads = dict.fromkeys(move.workload for move in moves)
    nodes = dict.fromkeys(node for move in moves for node in (move.source, move.target))
    for kind, names in (("workloads", workloads), ("nodes", nodes)):
        spellings: dict[str, str] = {}
        for name in names:
            first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip(".,;"), name)
            if first != name:
                yield f"{describe(first)} and {describe(name)} look alike, and are taken as two {kind}"
    for constraint in constraints:
        if isinstance(constraint, DisruptionBudget):
            for workload in constraint.per_workload:
                if workload not in workloads:
                    yield f"perWorkload names a workload that has no move: {describe(workload)}"


def _moves(entries: object) -> list[Move]:
    if not isinstance(entries, list):
        raise InputError(f'"moves" must be a list, not {describe(entries)}')
    if len(entries) > MAX_MOVES:
        raise InputError(f"it has {len(entries):,} moves, and the most is {MAX_MOVES:,}; split it")
    moves = []
    for number, entry in enumerate(entries, 1):
        where = f"move {number}"
        fields = _mapping(entry, where, _MOVE_KEYS)
        moves.append(Move(*(_name(fields.get(key), key, where) for key in _MOVE_KEYS)))
    return moves


def _name(value: object, key: str, where: str) -> str:
    if value is None or (isinstance(value, str) and not value.strip()):
        raise InputError(f'{where} has no "{key}"; every move needs {", ".join(_MOVE_KEYS)}')
    # A number is not turned into text: YAML has already read 010 as 8, and 1.10 as 1.1.
    if not isinstance(value, str):
        raise InputError(f'"{key}" of {where} must be a name, not {describe(value)}; put the name in quotes')
    if len(value) > MAX_NAME_LENGTH:
        raise InputError(f'"{key}" of {where} is longer than {MAX_NAME_LENGTH} characters; shorten it')
    # "a " and "a" would look alike and be two nodes, which hides a dependency.
    if value != value.strip() or not value.isprintable():
        raise InputError(f'"{key}" of {where}, {describe(value)}, has a stray space or hidden character; remove it')
    return value


def _constraints(value: object) -> list[Constraint]:
    limits = _mapping(value, '"limits"', ("movesPerBatch", "perWorkload"))
    constraints: list[Constraint] = []
    if (per_batch := limits.get("movesPerBatch", DEFAULT_MOVES_PER_BATCH)) is not None:
        constraints.append(BatchLimit(_count(per_batch, '"movesPerBatch"', 1, "; null means no limit")))
    if (budgets := limits.get("perWorkload")) is not None:
        if not isinstance(budgets, dict):
            raise InputError(f'"perWorkload" must map workloads to numbers, as in {{web: 1}}, not {describe(budgets)}')
        counts = {name: _count(most, f"the budget of {describe(name)}", 0) for name, most in budgets.items()}
        constraints.append(DisruptionBudget(counts))
    return constraints


def _count(value: object, what: str, least: int, hint: str = "") -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and value.isascii() and value.isdigit() and len(value) < 20:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise InputError(f"{what} must be a whole number of moves, {least} or more, not {describe(value)}{hint}")
    return value


def _mapping(value: object, where: str, known: Sequence[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"{where} must be a mapping with the keys {', '.join(known)}, not {describe(value)}")
    for key in value:
        if key not in known:
            guess = nearest(key, known)
            advice = f'did you mean "{guess}"?' if guess else f"the keys are {', '.join(known)}"
            raise InputError(f"{where} has the unknown key {describe(key)}; {advice}")
    return value
