"""An agent cannot read a shape that needs an ability newer than itself, and would fail the whole call that held one."""

import functools
from collections.abc import Container, Iterable

from berth_core.model import Ability, decode_shape
from berth_core.placement.diagnosis import RejectionCount

# Those of the first release, whose agents list none. Never add to these.
_KNOWN_TO_ALL = {"processes", "containers", "pod-features", "unknown-fields", "host-access", "user-accounts"}


@functools.cache
def newer(needs: tuple[Ability, ...]) -> tuple[Ability, ...]:
    """Return those that some agent may not know. Most jobs have none."""
    return tuple(need for need in needs if need not in _KNOWN_TO_ALL)


def newer_in(shapes: Iterable[bytes]) -> set[Ability]:
    return {need for shape in shapes for need in newer(decode_shape(shape).rules.needs)}


def unknown(newer_needs: Iterable[Ability], known: Container[str]) -> list[Ability]:
    return sorted(need for need in newer_needs if need not in known)


def too_old(nodes: int, needs: Iterable[Ability]) -> RejectionCount:
    return RejectionCount(
        nodes,
        f"are in a cluster whose agent is too old for {' and '.join(needs)}",
        'Ask the operator to upgrade that agent; "berth services" shows the versions.',
    )
