"""Finds the best way to make room for a job, showing the agents no more victims than that takes."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.preemption import JobUnit, Round, Victim, VictimOrder
from berth_ledger.jobs.queue_rows import LiveRun
from berth_submit.pool.dry_run_client import DryRunClient

_FEWEST_SHOWN, _GROWTH = 16, 8
_WRITTEN_PER_TURN = 500  # After so many, the rest of the process gets its turn.

_QuestionFor = Callable[[str], pb.FindRoomRequest]  # Given a cluster. It lacks only the victims.


class Option(NamedTuple):
    """A way to make room in one cluster."""

    cluster: str
    nodes: Sequence[str]
    victims: list[Victim]

    @property
    def merit(self) -> tuple[float, int]:
        return min((each.dru for each in self.victims), default=math.inf), -len(self.victims)


class VictimSearch:
    """Lasts for one round. An agent takes victims from the front, so the front of the list gives the same answer."""

    def __init__(self, state: Round, runs: Mapping[int, Sequence[LiveRun]], dry_run: DryRunClient) -> None:
        self._state = state
        self._runs = runs
        self._dry_run = dry_run
        self._written: dict[int, bytes] = {}  # By number, each victim as a part of a request.
        self._shown: dict[SchedulingKey, int] = {}  # How many victims to begin with, going by the key's last job.
        # A user's later job of the same key may evict no more, so it fares no better until something has changed.
        self._in_vain: set[tuple[str, SchedulingKey]] = set()

    async def best(
        self, job: JobUnit, key: SchedulingKey, spared: Collection[int], question_for: _QuestionFor
    ) -> Option | None:
        if (job.user, key) in self._in_vain:
            return None
        allowed = self._state.victims_for(job, spared)
        # Where no victims would bring it within its quotas, the agents need not be asked.
        hopeless = self._state.within_quotas(job, [], allowed) is None
        best = None if hopeless else await self._search(job, key, allowed, question_for)
        if best:
            self._in_vain.clear()
        elif not spared:
            self._in_vain.add((job.user, key))
        return best

    async def _search(
        self, job: JobUnit, key: SchedulingKey, allowed: VictimOrder, question_for: _QuestionFor
    ) -> Option | None:
        count, options = self._shown.get(key, _FEWEST_SHOWN), list[Option]()
        unsettled = dict.fromkeys(self._dry_run.clusters, -1)  # With the number of victims that were too few.
        while True:
            fronts = {name: allowed.first(count, name) for name in unsettled}
            fronts = {name: front for name, front in fronts.items() if len(front) > unsettled[name]}
            rooms = await asyncio.gather(*(self._ask(name, question_for(name), fronts[name]) for name in fronts))
            for (cluster, front), room in zip(fronts.items(), rooms, strict=True):
                if room and not room.nodes:
                    unsettled[cluster] = len(front)
                    continue
                del unsettled[cluster]
                if room:
                    victims = self._state.within_quotas(job, [front[index] for index in room.victims], allowed)
                    options += [] if victims is None else [Option(cluster, room.nodes, victims)]
            best = max(sorted(options, key=lambda each: each.cluster), key=lambda each: each.merit, default=None)
            # Any other way needs a victim that has not been shown.
            if not unsettled or count >= len(allowed) or (best and best.merit >= (allowed[count].dru, -1)):
                break
            count *= _GROWTH
        if best and best.victims:
            last = np.flatnonzero(np.isin(allowed.numbers, [victim.number for victim in best.victims])).max()
            count = max(2 * int(last), _FEWEST_SHOWN)
        self._shown[key] = count
        return best

    async def _ask(self, cluster: str, question: pb.FindRoomRequest, victims: VictimOrder) -> pb.Room | None:
        numbers, written = victims.numbers.tolist(), self._written
        for count, number in enumerate(set(numbers).difference(written), 1):
            victim = pb.Victim(uids=[run.uid for run in self._runs[self._state.units[number].id]])
            written[number] = pb.FindRoomRequest(victims=[victim]).SerializeToString()
            if not count % _WRITTEN_PER_TURN:
                await asyncio.sleep(0)
        question.MergeFromString(b"".join(map(written.__getitem__, numbers)))
        answer = await self._dry_run.ask_one(cluster, question)
        return answer.rooms[0] if answer else None
