"""Asks the agents for the nodes of the jobs that the RoomKeeper chooses, and stores their holds."""

import asyncio
import itertools
import math
import time

from berth_api.v1.cluster_agent_pb2 import ROOM_QUESTION_SOONEST, FindRoomRequest
from berth_core.placement.dry_run import Room
from berth_core.placement.soonest import soonest_cluster
from berth_core.queue.room_keeper import RoomKeeper
from berth_ledger.jobs import evictions
from berth_ledger.sharing.holds import HoldKind
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.feasibility import FeasibilityChecker
from berth_submit.pool.queue_cache import QueueCache

_JUDGED_AT_ONCE = 256


class StarvationGuard:
    def __init__(self, queue_cache: QueueCache, dry_run: DryRunClient, feasibility: FeasibilityChecker) -> None:
        self._queue_cache = queue_cache
        self._queue = queue_cache.queue
        self._dry_run = dry_run
        self._feasibility = feasibility
        self._keeper = RoomKeeper(self._queue, queue_cache.pool.keep_room_after_seconds)

    async def run(self, lock: asyncio.Lock) -> None:
        while True:
            await asyncio.sleep(self._keeper.interval)
            if self._queue_cache.active:
                async with lock:
                    await self._look()

    async def _look(self) -> None:
        keeper = self._keeper
        for holder in self._holders():
            if not (keeper.may_hold(holder) and await self._keep(holder)):
                await self._queue_cache.withdraw(holder)
        # Jobs that start at once cost no question to the agents.
        if lasting := [each for each in keeper.firsts if each.job_id in self._queue]:
            in_order = (rank.entry for rank in self._queue.ranking.in_order(within_quota=True))
            entries = (*lasting, *itertools.islice(in_order, _JUDGED_AT_ONCE))
            await self._feasibility.judge([entry.claim.key_queue for entry in entries])
        now = time.monotonic()
        keeper.look(now, self._holders())
        for job_id in keeper.due(now):
            if await self._keep(job_id):
                keeper.note_hold(job_id)
                return

    def _holders(self) -> list[int]:
        return [holder for holder, rows in self._queue_cache.holds.items() if rows[0].kind == HoldKind.PASSED_OVER]

    async def _keep(self, job_id: int) -> bool:
        """Hold the nodes that will have room first, and say whether the job has a hold that is of use."""
        if (entry := self._queue.ranking.waiting.get(job_id)) is None:
            return False
        job_ids, held = self._queue_cache.job_ids(job_id), self._queue_cache.holds.get(job_id, [])
        here = held[0].cluster if held else ""
        question = FindRoomRequest(
            question=ROOM_QUESTION_SOONEST, seekers=[write_pending(entry.claim.key_queue.key, job_ids)]
        )
        answers = await self._dry_run.ask(lambda _: question)
        rooms = {
            name: Room(room.nodes, (), room.shortfall, room.start_in if room.HasField("start_in") else math.inf)
            for name, room in answers.items()
            if room
        }
        if (cluster := soonest_cluster(rooms, here)) is None:
            return here in answers and answers[here] is None
        nodes = dict(zip(job_ids, rooms[cluster].nodes, strict=True))
        # A new hold would hide the room that is being freed for another job. That job soon starts, so this can wait.
        being_freed = {
            hold.node
            for holds in self._queue_cache.holds.values()
            for hold in holds
            if hold.cluster == cluster and hold.kind != HoldKind.PASSED_OVER
        }
        is_new = cluster != here or nodes != {hold.job_id: hold.node for hold in held}
        if is_new and being_freed.isdisjoint(nodes.values()):
            await self._queue_cache.grant(evictions.Grant(job_id, HoldKind.PASSED_OVER, cluster, nodes))
        return True
