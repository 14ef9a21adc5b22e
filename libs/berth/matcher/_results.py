"""What a round returns."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from berth.matcher._constraints import Constraint, from_core
from berth.matcher._inputs import Offer, Task
from berth.matcher._values import public_name
from berth_core.offers import matching


@dataclass(frozen=True, slots=True)
class AssignedTask:
    task: Task
    ports: tuple[int, ...]  # Lowest first.


@dataclass(frozen=True, slots=True)
class Assignment:
    """Tasks for one host. The matcher no longer holds the offers: launch, or reject them or offer them again."""

    tasks: tuple[AssignedTask, ...]
    offers: tuple[Offer, ...]


@dataclass(frozen=True, slots=True)
class Shortage:
    """CPU is in millicores. On a host, `used` went to earlier tasks of the round. A group's cap is its `offered`."""

    resource: str
    asked: int
    used: int
    offered: int


@dataclass(frozen=True, slots=True)
class HostFailure:
    constraint: Constraint | None  # The first hard one that failed, or the ExclusiveHost of a task that is there.
    shortages: tuple[Shortage, ...]  # Empty if a constraint failed.


@dataclass(frozen=True, slots=True)
class Failure:
    task: Task
    hosts: Mapping[str, HostFailure]  # For each host that had offers. Empty if a cap held the task back.
    over_cap: tuple[Shortage, ...]


@dataclass(frozen=True, slots=True)
class Result:
    assignments: Mapping[str, Assignment]  # By host.
    failures: Mapping[str, Failure]  # By task id, in the order given.
    rejected: tuple[Offer, ...]  # Those that went to the reject callback.


def describe_failure(task: Task, failure: matching.Failure) -> Failure:
    return Failure(task, _HostFailures(failure), _shortages(failure.over_cap))


class _HostFailures(Mapping[str, HostFailure]):
    """Worked out when read, since there is one for each pair of a host and an unplaced task."""

    def __init__(self, failure: matching.Failure) -> None:
        self._failure = failure

    def __len__(self) -> int:
        return len(self._failure)

    def __iter__(self) -> Iterator[str]:
        return iter(self._failure)

    def __getitem__(self, host: str) -> HostFailure:
        found = self._failure[host]
        return HostFailure(from_core(found.constraint) if found.constraint else None, _shortages(found.shortages))

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 20 else f"<reasons of {len(self):,} hosts>"


def _shortages(found: Iterable[matching.Shortage]) -> tuple[Shortage, ...]:
    return tuple(Shortage(public_name(each.resource), each.asked, each.used, each.offered) for each in found)
