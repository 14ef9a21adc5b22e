"""Follows the ledger's events once for a whole process, however many readers it has."""

import asyncio
import contextlib
from collections import deque

from berth_core.errors import OutOfRangeError
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.events import event_log
from berth_ledger.events.event_log import Event

_POLL_SECONDS = 1.0
_BRIEF_PAGE, _PAGE = 8, 56
_KEPT = 64


class EventsPrunedError(OutOfRangeError):
    """Retention has removed events that a reader had yet to see. It must start again from the present state."""

    def __init__(self, cursor: int) -> None:
        message = f'the events after the cursor "{cursor}" are no longer kept. Watch again without a cursor.'
        super().__init__("CURSOR_OUT_OF_RANGE", message)


def _page_after(transaction: Transaction, cursor: int, limit: int = _PAGE) -> list[Event]:
    found = event_log.after(transaction, cursor, limit)
    if (found[0].id if found else event_log.latest(transaction) + 1) > cursor + 1:
        raise EventsPrunedError(cursor)
    return found


class EventFeed:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._recent: deque[Event] = deque(maxlen=_KEPT)
        self._latest = -1
        self._advanced = asyncio.Event()

    @property
    def latest(self) -> int:
        return self._latest

    async def wait_past(self, cursor: int) -> None:
        while self._latest <= cursor:
            await self._advanced.wait()

    def recent_after(self, cursor: int) -> list[Event]:
        """Return all the events that are known after a cursor, or none if some are not in memory."""
        if not self._recent or self._recent[0].id > cursor + 1:
            return []
        return [event for event in self._recent if event.id > cursor]

    async def after(self, cursor: int) -> list[Event]:
        """Wait for the next events after a cursor, and return at least one. Raises EventsPrunedError."""
        await self.wait_past(cursor)
        if found := self.recent_after(cursor) or await self._ledger.read(_page_after, cursor):
            return found
        raise EventsPrunedError(cursor)  # The ledger has been put back to an earlier state.

    async def change_to(self, job_id: int, cursor: int) -> None:
        """Wait for an event after a cursor that names this job, or may have."""
        while True:
            try:
                found = await self.after(cursor)
            except EventsPrunedError:
                return
            if any(job_id in event.job_ids for event in found):
                return
            cursor = found[-1].id

    async def follow(self) -> None:
        """Run until the ledger fails. It can then be called again."""
        announced = asyncio.Event()
        with self._ledger.listen("events", announced.set):
            if self._latest < 0:
                self._advance(await self._ledger.read(event_log.latest))
            while True:
                try:
                    found = await self._ledger.read_briefly(_page_after, self._latest, _BRIEF_PAGE)
                    if len(found) == _BRIEF_PAGE:
                        found += await self._ledger.read(_page_after, found[-1].id)
                except EventsPrunedError:
                    # Each reader that was behind then meets the gap for itself.
                    self._recent.clear()
                    self._advance(await self._ledger.read(event_log.latest))
                    continue
                if found:
                    self._recent.extend(found)
                    self._advance(found[-1].id)
                if len(found) < _BRIEF_PAGE + _PAGE:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_POLL_SECONDS):
                            await announced.wait()
                    announced.clear()

    def _advance(self, latest: int) -> None:
        self._latest = latest
        self._advanced.set()
        self._advanced = asyncio.Event()
