"""Works out which jobs those of one submission wait for, from the ids and names that they give."""

import graphlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_api.v1 import job_pb2
from berth_core.error_text import describe, shorten
from berth_core.errors import InputError
from berth_core.jobspec.annotations import AFTER, AFTER_ANY, AFTER_EACH, AFTER_FAILURE, Waits, check_inputs
from berth_core.jobspec.fields import FieldError, did_you_mean
from berth_core.lifecycle.dependencies import Dependency, DependencyKind
from berth_core.model import GroupPolicy
from berth_core.syntax.steps import Steps
from berth_submit.store import parse_number

MAX_AWAITED = 100_000  # By one job.
MAX_AWAITED_IN_ALL = 200_000
MAX_CONDITIONS = 100

_KINDS = {
    AFTER: DependencyKind.SUCCESS,
    AFTER_FAILURE: DependencyKind.FAILURE,
    AFTER_ANY: DependencyKind.ANY,
    AFTER_EACH: DependencyKind.EACH,
}
_TYPED_KINDS = {job_pb2.DependencyKind.Value(f"DEPENDENCY_KIND_{kind.name}"): kind for kind in DependencyKind}
_NAMES_PER_STEP = 2000
_LONGEST_CYCLE_SHOWN = 20
_SEVERAL = -1


class Resolved(NamedTuple):
    """Both are by position."""

    dependencies: dict[int, list[Dependency]]
    inputs: dict[int, dict[str, Dependency]]


class _Waiter(NamedTuple):
    place: str
    conditions: list[tuple[DependencyKind, Sequence[str]]]
    inputs: dict[str, str]


class DependencyCollector:
    """A job may name one that comes after it, so nothing is resolved until all have been read."""

    def __init__(self, names: Sequence[str], groups: Mapping[int, GroupPolicy]) -> None:
        self._names = names
        self._groups = groups
        self._waiters: dict[int, _Waiter] = {}
        self._awaited = 0
        self._positions: dict[str, int] = {}
        self._gang_of: Mapping[str, str] = {}

    def add(self, position: int, place: str, waits: Waits | None, spec: job_pb2.JobSpec | None = None) -> None:
        """Note what a job's annotations and typed fields say. Errors begin with `place`."""
        waiter = _Waiter(place, [], {})
        try:
            if waits:
                waiter.conditions.extend((_KINDS[key], jobs) for key, jobs in waits.after.items())
                waiter.inputs.update(waits.inputs)
            if spec is not None:
                waiter.conditions.extend(_typed_conditions(spec))
                waiter.inputs.update(check_inputs([*waiter.inputs.items(), *sorted(spec.inputs.items())], "inputs"))
            self._count(sum(len(jobs) for _, jobs in waiter.conditions) + len(waiter.inputs))
        except InputError as error:
            raise _refusal(place, str(error)) from None
        self._waiters[position] = waiter

    def resolve(self, gang_of: Mapping[str, str]) -> Steps[Resolved]:
        """`gang_of` has the gang's name for that of each of its Pods."""
        resolved = Resolved({}, {})
        if not self._waiters:
            return resolved
        self._gang_of = gang_of
        for position, name in enumerate(self._names):
            self._positions[name] = _SEVERAL if name in self._positions else position
        for position, waiter in self._waiters.items():
            conditions, inputs = [], {}
            try:
                for kind, jobs in waiter.conditions:
                    conditions.append((yield from self._condition(position, kind, jobs)))
                paired = {job for kind, jobs in waiter.conditions if kind is DependencyKind.EACH for job in jobs}
                for name, job in waiter.inputs.items():
                    kind = DependencyKind.EACH if job in paired else DependencyKind.SUCCESS
                    inputs[name] = yield from self._condition(position, kind, [job])
            except InputError as error:
                raise _refusal(waiter.place, str(error)) from None
            if inputs:
                resolved.inputs[position] = inputs
            # Waiting for all of a sweep would undo after-each.
            if whole := [each for each in inputs.values() if each.kind is DependencyKind.SUCCESS]:
                conditions.append(_all_of(whole))
            resolved.dependencies[position] = conditions
        yield from self._refuse_cycles(resolved.dependencies)
        return resolved

    def _count(self, awaited: int) -> None:
        self._awaited += awaited
        advice = "name a group in place of its members"
        if awaited > MAX_AWAITED:
            raise InputError(f"it waits for {awaited:,} jobs, and the limit is {MAX_AWAITED:,}; {advice}")
        if self._awaited > MAX_AWAITED_IN_ALL:
            problem = f"the jobs of one submission may name {MAX_AWAITED_IN_ALL:,} to wait for, in all"
            raise InputError(f"{problem}; {advice}, or submit them in several parts")

    def _condition(self, waiter: int, kind: DependencyKind, jobs: Sequence[str]) -> Steps[Dependency]:
        ids, positions = set(), set()
        for count, job in enumerate(jobs):
            if count % _NAMES_PER_STEP == 0:
                yield
            job_id, position = parse_number(job), self._positions.get(job)
            if position is None:
                if job_id is None:
                    raise InputError(self._unknown(job))
                ids.add(job_id)
            elif job_id is not None:
                raise InputError(f"{describe(job)} is both an id and the name of a job here; rename that job")
            elif position == _SEVERAL:
                raise InputError(f"several jobs here are called {describe(job)}; give the one to wait for its own name")
            elif position == waiter:
                raise InputError(f"it waits for {describe(job)}, which is itself; name another job")
            else:
                positions.add(position)
        if kind is DependencyKind.EACH:
            self._check_sweeps(waiter, sorted(positions))
        return Dependency(kind, tuple(sorted(ids)), tuple(sorted(positions)))

    def _unknown(self, job: str) -> str:
        if job in self._gang_of:
            return f"{describe(job)} is a Pod of the gang {describe(self._gang_of[job])}; wait for the gang"
        advice = did_you_mean(job, self._names[:1000], 'name an earlier job by its id, which "berth list" shows')
        return f"it waits for {describe(job)}, and no job of this submission has that name; {advice}"

    def _check_sweeps(self, waiter: int, awaited: list[int]) -> None:
        """The ledger checks those that are given by id."""
        for position in (waiter, *awaited):
            policy, name = self._groups.get(position), describe(self._names[position])
            if policy is None or policy.gang:
                raise InputError(f"after-each pairs the members of two sweeps, and {name} is not one; use after")
            if policy.size != (own := self._groups[waiter].size):
                raise InputError(f"after-each needs equal sizes, but it has {own:,} members and {name} {policy.size:,}")

    def _refuse_cycles(self, dependencies: Mapping[int, list[Dependency]]) -> Steps[None]:
        sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
        for position, conditions in dependencies.items():
            if awaited := [each for condition in conditions for each in condition.positions if each in dependencies]:
                sorter.add(position, *awaited)
                yield
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]  # Now each waits for the next, and the last is the first again.
            names = [shorten(self._names[position]) for position in cycle]
            if len(names) > _LONGEST_CYCLE_SHOWN:
                names[_LONGEST_CYCLE_SHOWN - 2 : -1] = [f"{len(names) - _LONGEST_CYCLE_SHOWN + 1:,} more"]
            problem = f"each of these waits for the next, so none could start: {' -> '.join(names)}; break the cycle"
            raise _refusal(self._waiters[cycle[0]].place, problem) from None


def _typed_conditions(spec: job_pb2.JobSpec) -> list[tuple[DependencyKind, Sequence[str]]]:
    if len(spec.dependencies) > MAX_CONDITIONS:
        raise FieldError("dependencies", f"the limit is {MAX_CONDITIONS} entries; name several jobs in one")
    for index, each in enumerate(spec.dependencies):
        if each.kind not in _TYPED_KINDS:
            raise FieldError(f"dependencies[{index}].kind", "it is missing or unknown; use a DependencyKind")
        if not each.jobs:
            raise FieldError(f"dependencies[{index}].jobs", "it names no job; add one, or remove the entry")
    return [(_TYPED_KINDS[each.kind], each.jobs) for each in spec.dependencies]


def _all_of(inputs: list[Dependency]) -> Dependency:
    ids = {job_id for each in inputs for job_id in each.job_ids}
    positions = {position for each in inputs for position in each.positions}
    return Dependency(DependencyKind.SUCCESS, tuple(sorted(ids)), tuple(sorted(positions)))


def _refusal(place: str, problem: str) -> InputError:
    return InputError(f"{place}: {problem}" if place else problem)
