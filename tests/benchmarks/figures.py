"""What a benchmark returns or raises."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """One measurement of one run, with its target if it has one."""

    name: str
    value: float
    unit: str
    decimals: int = 0
    at_least: float | None = None
    under: float | None = None
    at_most: float | None = None


class UnavailableError(Exception):
    """The benchmark cannot run here. The message says why."""


class WrongResultError(Exception):
    """Berth's answer was wrong, so its speed means nothing."""
