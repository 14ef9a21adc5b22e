"""Keeps freed room for the first job of a pool's queue, once it has been passed over for too long."""

import asyncio
import itertools
import time

from berth_api.v1.cluster_agent_pb2 import ROOM_QUESTION_SOONEST, FindRoomRequest
from berth_ledger.jobs import evictions
from berth_ledger.sharing.holds import HoldKind
from berth_submit.pool.dry_run_client import DryRunClient, write_pending
from berth_submit.pool.feasibility import FeasibilityChecker
from berth_submit.pool.queue_cache import QueueCache

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 5.0
_JUDGED_AT_ONCE = 256
_MOST_HOLDERS = 8


class StarvationGuard:
    def __init__(self, queue_cache: QueueCache, dry_run: DryRunClient, feasibility: FeasibilityChecker) -> None:
        self._queue_cache = queue_cache
        self._queue = queue_cache.queue
        self._dry_run = dry_run
        self._feasibility = feasibility
        # When each job was first seen at the head. It need not stay there: ranks shift as other jobs come and go.
        self._first_since: dict[int, float] = {}

    async def run(self, lock: asyncio.Lock) -> None:
        patience = self._queue_cache.pool.keep_room_after_seconds
        while True:
            await asyncio.sleep(min(max(patience / 10, _SHORTEST_INTERVAL), _LONGEST_INTERVAL))
            if self._queue_cache.active:
                async with lock:
                    await self._look(patience)

    async def _look(self, patience: float) -> None:
        queue, holds = self._queue, self._queue_cache.holds
        holders = [holder for holder, rows in holds.items() if rows[0].kind == HoldKind.PASSED_OVER]
        for holder in holders:
            position = queue.ranking.position(holder)
            if position is None or position.excess or not await self._keep(holder):
                await self._queue_cache.withdraw(holder)
        self._first_since = {job_id: since for job_id, since in self._first_since.items() if job_id in queue}
        in_order = (rank.entry for rank in queue.ranking.in_order(within_quota=True))
        first = itertools.islice((each for each in in_order if each.job_id not in queue.not_before), _JUDGED_AT_ONCE)
        if (leader := next(first, None)) is None or (head := leader.job_id) in holds:
            return
        now = time.monotonic()
        since = self._first_since.setdefault(head, now)
        if since == now or await self._feasibility.judge([entry.claim.key_queue for entry in (leader, *first)]):
            return
        position = queue.ranking.position(head) if now - since >= patience and len(holders) < _MOST_HOLDERS else None
        if position and not position.excess:
            await self._keep(head)

    async def _keep(self, job_id: int) -> bool:
        """Hold the nodes that are closest to having room, and say whether the job has a hold that is of use."""
        if (entry := self._queue.ranking.waiting.get(job_id)) is None:
            return False
        job_ids, held = self._queue_cache.job_ids(job_id), self._queue_cache.holds.get(job_id, [])
        here = held[0].cluster if held else ""
        question = FindRoomRequest(
            question=ROOM_QUESTION_SOONEST, seekers=[write_pending(entry.claim.key_queue.key, job_ids)]
        )
        answers = await self._dry_run.ask(lambda _: question)
        rooms = {cluster: room for cluster, room in answers.items() if room and room.nodes}
        if not rooms:
            return here in answers and answers[here] is None
        cluster = min(rooms, key=lambda name: (rooms[name].shortfall, name != here))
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
