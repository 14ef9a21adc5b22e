"""What a job may wait for, and what the ends of other jobs make of that."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple


class DependencyKind(IntEnum):
    """Numbered as in job.proto, and stored by number."""

    SUCCESS = 1
    FAILURE = 2
    ANY = 3
    EACH = 4


class Dependency(NamedTuple):
    kind: DependencyKind
    job_ids: Sequence[int] = ()  # Of jobs that exist.
    positions: Sequence[int] = ()  # Of jobs in the same submission.


class Verdict(IntEnum):
    """That of several conditions is the highest."""

    MET = 0
    PENDING = 1
    IMPOSSIBLE = 2  # Until a job is retried.


def verdict(kind: int, unfinished: int, failed: int, cancelled: int) -> Verdict:
    """The numbers count the jobs that a condition names. For EACH, that is one member."""
    if (failed or cancelled) and kind in (DependencyKind.SUCCESS, DependencyKind.EACH):
        return Verdict.IMPOSSIBLE
    if unfinished:
        return Verdict.PENDING
    return Verdict.IMPOSSIBLE if kind == DependencyKind.FAILURE and not failed else Verdict.MET
