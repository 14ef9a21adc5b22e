"""Takes the jobs that need a far cluster out of their batch, so that the others do not wait with them."""

import random
from collections import Counter
from collections.abc import Callable, Set
from dataclasses import dataclass

from berth_api.v1.attempt_pb2 import OUTCOME_KIND_BACK_OFF, AttemptBatch, Outcome
from berth_sampler.cluster_selection import Choice


@dataclass(slots=True)
class _Detour:
    origin: int  # The batch that the queue's owner sent.
    owed: int


@dataclass(slots=True)
class _TriedNearby:
    batch: AttemptBatch
    owed: set[int]  # The jobs for which far clusters are still to be asked if they find no node.


class Detours:
    """A detour is a batch of its own to the later services. The queue's owner hears of it under its origin's id.

    `start` is given the origin's id, the detour, and the clusters to ask if they are already chosen.
    """

    def __init__(self, start: Callable[[int, AttemptBatch, Choice | None], None]) -> None:
        self._start = start
        self._detours: dict[int, _Detour] = {}
        self._tried_nearby: dict[int, _TriedNearby] = {}

    def divide(self, batch: AttemptBatch, choice: Choice) -> tuple[AttemptBatch, Choice]:
        """Return what is left for the near clusters, which may have no jobs."""
        if choice.far:
            far = _with_gangs(batch, {index for name in choice.far for index in choice.asked[name]})
            near = set(range(len(batch.demands))) - far
            # A detour is the last try, so nothing may be withheld from it.
            self._send_off(batch, _jobs_of(batch, far), None if far & choice.withheld else choice.only(far))
            batch, choice = _part(batch, _jobs_of(batch, near)), choice.only(near)
        if choice.withheld:
            self._tried_nearby[batch.id] = _TriedNearby(batch, _jobs_of(batch, _with_gangs(batch, choice.withheld)))
        return batch, choice

    def hear(self, outcome: Outcome) -> bool:
        """Rewrite an outcome for the queue's owner, and say whether anything is left of it."""
        if detour := self._detours.get(outcome.batch_id):
            detour.owed -= len(outcome.job_ids)
            if not detour.owed:
                del self._detours[outcome.batch_id]
            outcome.batch_id = detour.origin
        elif (tried := self._tried_nearby.get(outcome.batch_id)) and (ended := tried.owed & set(outcome.job_ids)):
            tried.owed -= ended
            if not tried.owed:
                del self._tried_nearby[outcome.batch_id]
            found_no_node = outcome.kind == OUTCOME_KIND_BACK_OFF and not outcome.HasField("setback")
            if found_no_node and all(gang <= ended or not gang & ended for gang in _gangs(tried.batch)):
                self._send_off(tried.batch, ended, None)
                outcome.job_ids[:] = [job_id for job_id in outcome.job_ids if job_id not in ended]
                return bool(outcome.job_ids)
        return True

    def _send_off(self, batch: AttemptBatch, job_ids: Set[int], choice: Choice | None) -> None:
        detour = _part(batch, job_ids)
        detour.id = random.getrandbits(63)
        detour.jobs_ahead += len(batch.job_ids) - len(job_ids)
        self._detours[detour.id] = _Detour(batch.id, len(job_ids))
        self._start(batch.id, detour, choice)


def _gangs(batch: AttemptBatch) -> list[set[int]]:
    if batch.HasField("gang"):
        return [set(batch.job_ids)]
    return [set(range(gang.first_member, gang.first_member + gang.size)) for gang in batch.gangs]


def _with_gangs(batch: AttemptBatch, demands: Set[int]) -> Set[int]:
    """Add the demands that cannot be parted from these without splitting a gang."""
    demand_of = dict(zip(batch.job_ids, batch.demand_indexes, strict=True))
    of_gangs = {frozenset(demand_of[member] for member in gang) for gang in _gangs(batch)}
    while tied := [each for each in of_gangs if each & demands and each - demands]:
        demands = frozenset(demands).union(*tied)
    return demands


def _jobs_of(batch: AttemptBatch, demands: Set[int]) -> set[int]:
    return {job_id for job_id, index in zip(batch.job_ids, batch.demand_indexes, strict=True) if index in demands}


def _part(batch: AttemptBatch, job_ids: Set[int]) -> AttemptBatch:
    """Every demand keeps its index, even if none of its jobs is left."""
    part = AttemptBatch()
    part.CopyFrom(batch)
    kept = [pair for pair in zip(batch.job_ids, batch.demand_indexes, strict=True) if pair[0] in job_ids]
    part.job_ids[:] = [job_id for job_id, _ in kept]
    part.demand_indexes[:] = [index for _, index in kept]
    counts = Counter(index for _, index in kept)
    for index, demand in enumerate(part.demands):
        demand.count = counts[index]
    del part.gangs[:]
    part.gangs.extend(gang for gang in batch.gangs if gang.first_member in job_ids)
    for job_id in batch.traceparents.keys() - job_ids:
        del part.traceparents[job_id]
    return part
