"""Learns which waiting jobs no node could ever hold, so that they keep no others from a quota or from kept room."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

from berth_core.queue.backoff import KeyQueue
from berth_core.queue.job_queue import JobQueue
from berth_submit.pool.dry_run_client import DryRunClient

_LOOK_SECONDS = 0.25
_VERDICT_SECONDS = 10.0
_KEYS_PER_QUESTION = 256


class _Checked(NamedTuple):
    at: float
    capacity_generation: int


class FeasibilityChecker:
    def __init__(self, queue: JobQueue, dry_run: DryRunClient) -> None:
        self._queue = queue
        self._dry_run = dry_run
        self._judged: dict[KeyQueue, _Checked] = {}

    async def run(self, changed: asyncio.Event) -> None:
        """The fleet is asked only while a quota keeps jobs back, or when new room may make a key feasible."""
        queue = self._queue
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            kept_back = [*queue.over_quota.values(), *filter(None, [queue.over_pool_quota])]
            key_queues = [*kept_back, *queue.backoff.parked] if kept_back else []
            key_queues += [
                key_queue
                for key_queue, checked in self._judged.items()
                if key_queue.infeasible and checked.capacity_generation != queue.backoff.capacity_generation
            ]
            if await self.judge(key_queues):
                changed.set()

    async def judge(self, key_queues: Iterable[KeyQueue]) -> bool:
        """Ask about those keys that have no fresh verdict, and say whether any verdict changed."""
        now, capacity_generation = time.monotonic(), self._queue.backoff.capacity_generation
        self._judged = {each: checked for each, checked in self._judged.items() if each.user_queues}
        stale = (
            key_queue
            for key_queue in dict.fromkeys(key_queues)
            if key_queue.user_queues
            and (key_queue not in self._judged or now - self._judged[key_queue].at > _VERDICT_SECONDS)
        )
        if not (asked := list(itertools.islice(stale, _KEYS_PER_QUESTION))):
            return False
        possible = await self._dry_run.could_ever_fit([key_queue.key for key_queue in asked])
        self._judged |= dict.fromkeys(asked, _Checked(now, capacity_generation))
        changes = [(each, not fits) for each, fits in zip(asked, possible, strict=True) if each.infeasible == fits]
        self._queue.set_infeasible(changes)
        return bool(changes)
