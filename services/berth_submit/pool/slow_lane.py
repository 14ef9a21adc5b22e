"""Keeps one user's many different jobs from holding up the jobs that others submit after them."""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Container, Iterable

from berth_core.model import JobState
from berth_ledger.jobs.reads.queue_rows import QueueRows

MANY_TEMPLATES = 500


class SlowLane:
    """The ids of new jobs that the queue takes in by steps. All that their user submits meanwhile follows them."""

    def __init__(self) -> None:
        self.outdated: set[int] = set()  # Of the jobs that are being taken in, those that have changed since.
        self._taking: set[int] = set()
        self._lines: dict[str, list[int]] = {}  # By user, in the order of their turns.
        self._filled = asyncio.Event()

    def divert(self, rows: QueueRows, *known: Container[int]) -> QueueRows:
        """Return the rows that the queue should take at once, which include the jobs that it has `known`."""
        if len(rows.templates) > MANY_TEMPLATES:
            kinds: defaultdict[str, set[int]] = defaultdict(set)
            for job_id, owner, template_id, *_ in rows.jobs:
                kinds[owner].update(gang.template_ids if (gang := rows.gangs.get(job_id)) else (template_id,))
            for owner, template_ids in kinds.items():
                if len(template_ids) > MANY_TEMPLATES:
                    self._lines.setdefault(owner, [])
        if not self._lines:
            return rows
        kept = []
        for row in rows.jobs:
            line = self._lines.get(row[1])
            if line is None or row[3] != JobState.QUEUED or any(row[0] in each for each in known):
                kept.append(row)
            else:
                line.append(row[0])
        self._filled.set()
        gangs = {row[0]: rows.gangs[row[0]] for row in kept if row[0] in rows.gangs}
        used = {row[2] for row in kept}.union(*(gang.template_ids for gang in gangs.values()))
        return rows._replace(jobs=kept, gangs=gangs, templates={each: rows.templates[each] for each in used})

    def note_changes(self, job_ids: Iterable[int]) -> None:
        if self._taking:
            self.outdated |= self._taking.intersection(job_ids)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[list[int]]:
        """Wait for the next user's jobs. Those that are `outdated` at the end come again."""
        while not self._lines:
            self._filled.clear()
            await self._filled.wait()
        user = next(iter(self._lines))
        self._taking, self._lines[user] = set(self._lines[user]), []
        yield list(self._taking)
        if left := [*self._lines.pop(user), *self.outdated]:
            self._lines[user] = left
        self._taking, self.outdated = set(), set()
