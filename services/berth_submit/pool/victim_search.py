"""Finds the best way to make room for a job, showing the agents no more victims than that takes."""

import asyncio
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.preemption import JobUnit, Loss, Round, Victim, VictimOrder
from berth_ledger.jobs.reads.queue_rows import LiveRun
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
    def merit(self) -> tuple[float, float, float, int]:
        unsaved, saved = Loss.of(self.victims)
        return min((each.dru for each in self.victims), default=math.inf), -unsaved, -saved, -len(self.victims)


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
        self._answered: set[str] = set()  # The clusters that have not been silent about the job in hand.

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
            best = await self._lessen_loss(job, best, allowed, question_for)
        elif not spared:
            self._in_vain.add((job.user, key))
        return best

    async def longest_running(self, job: JobUnit, question_for: _QuestionFor) -> list[Option]:
        """Return each cluster's way to make room whose youngest victim has run longest."""
        allowed = self._state.longest_running_first(self._state.victims_for(job))
        return await self._options(job, allowed, allowed, question_for, self._dry_run.clusters)

    async def _lessen_loss(
        self, job: JobUnit, best: Option, allowed: VictimOrder, question_for: _QuestionFor
    ) -> Option:
        """The order has settled whose jobs go, and how many. Several may lose less in all on another node."""
        if len(best.victims) < 2:
            return best
        rivals = self._state.rivals(best.victims, allowed, one_node=len(set(best.nodes)) == 1)
        clusters = [name for name in self._answered if rivals.first(len(rivals), name)]
        options = await self._options(job, rivals, allowed, question_for, clusters)
        fair = [each for each in options if self._state.is_as_fair(each.victims, best.victims)]
        return min([best, *fair], key=lambda each: Loss.of(each.victims))

    async def _options(
        self, job: JobUnit, shown: VictimOrder, allowed: VictimOrder, question_for: _QuestionFor, names: Iterable[str]
    ) -> list[Option]:
        lists = {name: shown.first(len(shown), name) for name in sorted(names)}
        rooms = await asyncio.gather(*(self._ask(name, question_for(name), lists[name]) for name in lists))
        options = (self._option(job, *asked, room, allowed) for asked, room in zip(lists.items(), rooms, strict=True))
        return [each for each in options if each]

    def _option(
        self, job: JobUnit, cluster: str, shown: VictimOrder, room: pb.Room | None, allowed: VictimOrder
    ) -> Option | None:
        if not room or not room.nodes:
            return None
        victims = self._state.within_quotas(job, [shown[index] for index in room.victims], allowed)
        return None if victims is None else Option(cluster, room.nodes, victims)

    async def _search(
        self, job: JobUnit, key: SchedulingKey, allowed: VictimOrder, question_for: _QuestionFor
    ) -> Option | None:
        count, options = self._shown.get(key, _FEWEST_SHOWN), list[Option]()
        unsettled = dict.fromkeys(self._dry_run.clusters, -1)  # With the number of victims that were too few.
        self._answered = set(unsettled)
        while True:
            fronts = {name: allowed.first(count, name) for name in unsettled}
            fronts = {name: front for name, front in fronts.items() if len(front) > unsettled[name]}
            rooms = await asyncio.gather(*(self._ask(name, question_for(name), fronts[name]) for name in fronts))
            for (cluster, front), room in zip(fronts.items(), rooms, strict=True):
                if room and not room.nodes:
                    unsettled[cluster] = len(front)
                    continue
                del unsettled[cluster]
                if not room:
                    self._answered.remove(cluster)
                elif option := self._option(job, cluster, front, room, allowed):
                    options.append(option)
            best = max(sorted(options, key=lambda each: each.cluster), key=lambda each: each.merit, default=None)
            # Any other way needs a victim that has not been shown.
            if (
                not unsettled
                or count >= len(allowed)
                or (best and best.merit >= Option("", (), [allowed[count]]).merit)
            ):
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
