"""Holds unfinished jobs to their limits. The ledger keeps the counts, and is asked only when a limit may be near."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator

import grpc

from berth_ledger.db.database import Ledger
from berth_ledger.jobs import writes
from berth_runtime.config.schema import Limits
from berth_runtime.errors import CallError, OverloadError

_ROUTINE_SECONDS = 60.0
_RETRY_SECONDS = 60.0


class JobLimits:
    def __init__(self, limits: Limits, ledger: Ledger) -> None:
        self._limits = limits
        self._ledger = ledger
        self._counted: Counter[str] = Counter()
        self._counted_total = 0
        self._counted_to: int | None = None  # The newest id at the last count.
        self._newest = 0
        self._added: Counter[str] = Counter()  # Here, since that count began.
        self._added_total = 0
        self._storing: Counter[str] = Counter()
        self._counting = asyncio.Lock()
        self._counted_at = float("-inf")  # When the last count began.

    async def run(self) -> None:
        """Follow what other Submits add."""
        while True:
            await self._count()
            await asyncio.sleep(_ROUTINE_SECONDS)

    @contextlib.asynccontextmanager
    async def room_for(self, user: str, count: int) -> AsyncIterator[None]:
        """Keep room while jobs are stored, or refuse them."""
        if self._may_pass_a_limit(user, count):
            await self._count()
            self._check(user, count)
        self._storing[user] += count
        try:
            yield
        finally:
            self._storing -= Counter({user: count})

    def note(self, user: str, count: int, newest_id: int = 0) -> None:
        self._added[user] += count
        self._added_total += count
        self._newest = max(self._newest, newest_id)

    def _may_pass_a_limit(self, user: str, count: int) -> bool:
        if self._counted_to is None:
            return True
        # Ids tell how many jobs all Submits have stored since. At worst they are all this user's, and none has ended.
        growth = max(self._newest - self._counted_to, self._added_total) + self._storing.total() + count
        return (
            self._counted[user] + growth > self._limits.unfinished_jobs_per_user
            or self._counted_total + growth > self._limits.unfinished_jobs
        )

    def _check(self, user: str, count: int) -> None:
        own = self._counted[user] + self._added[user] + self._storing[user]
        everyone = self._counted_total + self._added_total + self._storing.total()
        checks = (
            (user, own, self._limits.unfinished_jobs_per_user, "limits.unfinishedJobsPerUser"),
            ("Berth", everyone, self._limits.unfinished_jobs, "limits.unfinishedJobs"),
        )
        for who, _, limit, key in checks:
            if count > limit:
                message = (
                    f"nothing was queued: these are {count:,} jobs, and {who} may have {limit:,} unfinished. "
                    f"Submit fewer, or have {key} raised."
                )
                raise CallError(grpc.StatusCode.RESOURCE_EXHAUSTED, "TOO_MANY_JOBS", message)
        for who, has, limit, key in checks:
            if has + count > limit:
                message = (
                    f"nothing was queued: {who} has {has:,} unfinished jobs, and may have {limit:,}. "
                    f"Wait for some to end, cancel some, or have {key} raised."
                )
                raise OverloadError("TOO_MANY_JOBS", message, _RETRY_SECONDS)

    async def _count(self) -> None:
        asked = time.monotonic()
        async with self._counting:
            if self._counted_at > asked:
                return
            began, covered = time.monotonic(), self._added.copy()
            # Other users wait for this lock, so it must not wait for one user's turn.
            self._counted, self._counted_to = await self._ledger.read_at_once(writes.unfinished)
            self._added -= covered
            self._counted_total, self._added_total, self._counted_at = self._counted.total(), self._added.total(), began
