"""Learns which waiting jobs no node could ever hold, so that they keep no others from a quota or from kept room."""

import asyncio
import itertools
import time
from collections.abc import Iterable

from berth_core.queue.backoff import KeyQueue
from berth_core.queue.job_queue import JobQueue
from berth_submit.pool.dry_run_client import DryRunClient

_LOOK_SECONDS = 0.25
_VERDICT_SECONDS = 10.0
_NEEDS_PER_QUESTION = 256


class FeasibilityChecker:
    def __init__(self, queue: JobQueue, dry_run: DryRunClient) -> None:
        self._queue = queue
        self._dry_run = dry_run
        self._judged: dict[KeyQueue, tuple[float, int]] = {}  # When, and after which news of room.

    async def run(self, changed: asyncio.Event) -> None:
        """The fleet is asked only while a quota keeps jobs back, or after news that may end an infeasible case."""
        queue = self._queue
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            kept_back = [*queue.over_quota.values(), *filter(None, [queue.over_pool_quota])]
            lines = [*kept_back, *queue.backoff.parked] if kept_back else []
            lines += [
                line for line, (_, news) in self._judged.items() if line.infeasible and news != queue.backoff.news
            ]
            if await self.judge(lines):
                changed.set()

    async def judge(self, lines: Iterable[KeyQueue]) -> bool:
        """Ask about those lines that have no fresh verdict, and say whether any verdict changed."""
        now, news = time.monotonic(), self._queue.backoff.news
        self._judged = {line: when for line, when in self._judged.items() if line.lanes}
        stale = (
            line
            for line in dict.fromkeys(lines)
            if line.lanes and (line not in self._judged or now - self._judged[line][0] > _VERDICT_SECONDS)
        )
        if not (asked := list(itertools.islice(stale, _NEEDS_PER_QUESTION))):
            return False
        possible = await self._dry_run.could_ever_fit([line.need for line in asked])
        self._judged |= dict.fromkeys(asked, (now, news))
        changes = [(line, not fits) for line, fits in zip(asked, possible, strict=True) if line.infeasible == fits]
        self._queue.set_infeasible(changes)
        return bool(changes)
