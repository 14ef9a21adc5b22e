"""Reads host constraints and fitness as jobs and pools write them: `UniqueHostAttr(set=db), ExclusiveHost`."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.model import CPU, MEMORY, NETWORK, ConstraintKind, Fitness, HostConstraint
from berth_core.syntax.labels import check_label_key

MAX_CONSTRAINTS = 16
_MAX_LENGTH = 4096
_MAX_EXPECTED = 1_000_000
_CALL = re.compile(r"([\w-]+)\s*(?:\(([^()]*)\)\s*)?(?:,\s*|$)")
# Each constraint's arguments, the required one first.
_ARGUMENTS: dict[ConstraintKind, tuple[str, ...]] = {
    "HostAttrValue": ("value", "attribute"),
    "UniqueHostAttr": ("set", "attribute"),
    "ExclusiveHost": (),
    "BalancedHostAttr": ("set", "attribute", "expected"),
}
_RESOURCES = {"cpu": CPU, "memory": MEMORY, "network": NETWORK}


class HostRules(NamedTuple):
    """What a job or a pool asks for."""

    constraints: tuple[HostConstraint, ...] = ()
    fitness: Fitness | None = None

    def within(self, pool: "HostRules | None") -> "HostRules":
        """Return a job's rules in a pool, whose constraints it cannot shed and whose fitness is its default."""
        if pool is None:
            return self
        return HostRules(tuple(dict.fromkeys(pool.constraints + self.constraints)), self.fitness or pool.fitness)


def parse_constraints(text: str, *, soft: bool = False) -> tuple[HostConstraint, ...]:
    calls = _calls(text, "UniqueHostAttr(set=db, attribute=zone), ExclusiveHost")
    found = tuple(dict.fromkeys(_constraint(name, arguments, soft) for name, arguments in calls))
    if len(found) > MAX_CONSTRAINTS:
        raise InputError(f"there are {len(found)} constraints, and the limit is {MAX_CONSTRAINTS}; remove some")
    return found


def parse_fitness(text: str) -> Fitness:
    calls = list(_calls(text, "bin-pack(cpu, memory)"))
    if len(calls) != 1 or calls[0][0] not in ("bin-pack", "spread"):
        raise InputError(f"{describe(text)} is not a fitness; write bin-pack or spread, as in bin-pack(cpu, memory)")
    name, resources = calls[0]
    for resource in resources:
        if resource not in _RESOURCES:
            raise InputError(f"{name} cannot weigh {describe(resource)}; use any of: {', '.join(_RESOURCES)}")
    return Fitness(tuple(sorted({_RESOURCES[each] for each in resources})) or (CPU, MEMORY), name == "spread")


def _calls(text: str, example: str) -> Iterator[tuple[str, list[str]]]:
    if len(text) > _MAX_LENGTH:
        raise InputError(f"it has {len(text):,} characters, and the limit is {_MAX_LENGTH:,}; shorten it")
    rest = " ".join(text.split())
    while rest:
        call = _CALL.match(rest)
        if call is None:
            raise InputError(f"cannot read {describe(rest)}; write it like this: {example}")
        yield call[1], [part.strip() for part in (call[2] or "").split(",") if part.strip()]
        rest = rest[call.end() :]


def _constraint(name: str, arguments: list[str], soft: bool) -> HostConstraint:
    kind = next((kind for kind in _ARGUMENTS if kind == name), None)
    if kind is None:
        guess = nearest(name, _ARGUMENTS)
        advice = f'did you mean "{guess}"?' if guess else f"use one of: {', '.join(_ARGUMENTS)}"
        raise InputError(f"there is no host constraint {describe(name)}; {advice}")
    known = _ARGUMENTS[kind]
    given: dict[str, str] = {}
    for argument in arguments:
        key, _, value = (part.strip() for part in argument.partition("="))
        if key not in known or not value:
            takes = ", ".join(f"{each}=..." for each in known) or "no arguments"
            raise InputError(f"{kind} cannot take {describe(argument)}; it takes {takes}")
        if key in given:
            raise InputError(f"{kind} is given {key} twice; remove one")
        if '"' in value or "'" in value:
            raise InputError(f"{kind} has quotes in its {key}; write it without them")
        given[key] = value
    if known and known[0] not in given:
        raise InputError(f"{kind} needs a {known[0]}; write {kind}({known[0]}=...)")
    expected = given.get("expected", "0")
    if not (expected.isascii() and expected.isdigit() and int(expected) <= _MAX_EXPECTED):
        raise InputError(f"expected is {describe(expected)}; give the number of values, at most {_MAX_EXPECTED:,}")
    attribute = check_label_key(given["attribute"]) if "attribute" in given else ""
    return HostConstraint(kind, attribute, given.get("value", ""), given.get("set", ""), int(expected), soft)
