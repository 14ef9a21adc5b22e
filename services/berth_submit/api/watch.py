"""Streams changes of state from the ledger's events."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Awaitable, Callable, Sequence, Set
from typing import NamedTuple

from berth_api.v1.submit_pb2 import WatchJobsRequest, WatchJobsResponse
from berth_core.errors import OutOfRangeError
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.events import event_log
from berth_ledger.events.event_log import Event
from berth_ledger.jobs.reads import queries
from berth_ledger.jobs.reads.queries import JobFilter
from berth_runtime.turns import Turns
from berth_submit.api.authorization import searchable
from berth_submit.store import Store, parse_number
from berth_submit.stream_pieces import PieceSize, if_stalled
from berth_submit.views import read_filter, write_state

_Write = Callable[[WatchJobsResponse], Awaitable[None]]

_EVENTS_AT_ONCE = 20_000
_EVENTS_IN_ALL_PIECES = 100_000
_SMALLEST_PIECE = 50
_FEW_EVENTS = 100
# Such a part of a piece is also built on the event loop, so it too shrinks as watches grow in number.
_BRIEF_PARTS = 20
_USERS_AT_ONCE = 32


class _Place(NamedTuple):
    """After an event of the ledger, and after the first `jobs` of the next one."""

    event: int
    jobs: int = 0

    @property
    def cursor(self) -> str:
        return f"{self.event}.{self.jobs}" if self.jobs else str(self.event)


class _Piece(NamedTuple):
    response: WatchJobsResponse
    end: _Place


class Watches:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._turns = Turns("watches", _USERS_AT_ONCE)  # A watch that waits for its turn holds no events.
        self._piece_size = PieceSize(_EVENTS_IN_ALL_PIECES, _SMALLEST_PIECE, _EVENTS_AT_ONCE)

    async def send(self, request: WatchJobsRequest, write: _Write) -> None:
        with self._piece_size.counting_stream():
            selector, place = await self._begin(request, write)
            while True:
                await self._store.feed.wait_past(place.event)
                if (recent := self._store.feed.recent_after(place.event)) and not selector.concerns(recent):
                    place = _Place(recent[-1].id)
                    continue
                async with self._turns.take():
                    pieces = await selector.select(await self._events_after(place), place.jobs, self._piece_size.now)
                with if_stalled(pieces.clear):
                    while pieces:
                        response, place = pieces.popleft()
                        if response.events:
                            await write(response)
                        del response

    async def _begin(self, request: WatchJobsRequest, write: _Write) -> tuple["_Selector", _Place]:
        store = self._store
        wanted = await store.checked(searchable(await read_filter(store, request.filter)))
        latest, present = await store.ledger.read(_snapshot, wanted.ids or ())
        for job_id in wanted.ids or ():
            if job_id not in present:
                raise await store.missing(job_id)
        selector = _Selector(store, wanted)
        if request.cursor:
            place, first = _resume(request.cursor, latest), WatchJobsResponse(cursor=request.cursor)
        else:
            alike = itertools.groupby(present, present.__getitem__)
            events = [Event(latest, state, tuple(ids)) for state, ids in alike]
            place = _Place(latest)
            first = (await selector.select(events, 0, len(present) + 1))[0].response if events else WatchJobsResponse()
            first.cursor = place.cursor
        await write(first)
        return selector, place

    async def _events_after(self, place: _Place) -> list[Event]:
        found, size = list[Event](), 0
        for event in await self._store.feed.after(place.event):
            if event.id != place.event + len(found) + 1:
                raise _out_of_range(str(place.event + len(found)))
            found.append(event)
            if (size := size + len(event.job_ids)) >= _EVENTS_AT_ONCE:
                break
        return found


class _Selector:
    def __init__(self, store: Store, wanted: JobFilter) -> None:
        self._store = store
        self._states = set(wanted.states or JobState)
        self._ids = None if wanted.ids is None else set(wanted.ids)
        self._rest = dataclasses.replace(wanted, ids=None, states=())

    def concerns(self, events: Sequence[Event]) -> bool:
        return any(event.kind in self._states for event in events)

    async def select(self, events: Sequence[Event], skipped: int, size: int) -> deque[_Piece]:
        """Return the wanted changes in pieces of up to `size`, less the first event's first `skipped` jobs."""
        found, end = [event for event in events if event.kind in self._states], _Place(events[-1].id)
        start = _Place(events[0].id - 1, skipped)

        def of_matching(transaction: Transaction) -> deque[_Piece]:
            named = {job_id for event in found for job_id in event.job_ids if self._ids is None or job_id in self._ids}
            wanted = dataclasses.replace(self._rest, ids=list(named))
            page = queries.find_jobs(transaction, self._store.templates, wanted, 0, len(named) + 1)
            return _pieces(found, set(page.ids), start, end, size)

        if found and self._rest != JobFilter():
            return await self._store.ledger.read(of_matching)
        if sum(len(event.job_ids) for event in found) <= max(_FEW_EVENTS, size // _BRIEF_PARTS):
            return _pieces(found, self._ids, start, end, size)
        return await self._store.ledger.in_turn(lambda: _pieces(found, self._ids, start, end, size))


def _pieces(found: Sequence[Event], keep: Set[int] | None, start: _Place, end: _Place, size: int) -> deque[_Piece]:
    pieces: deque[_Piece] = deque()
    response, room = WatchJobsResponse(), size
    add = response.events.add
    for event in found:
        state, first = write_state(event.kind), start.jobs if event.id == start.event + 1 else 0
        is_first = True
        for position, job_id in enumerate(event.job_ids[first:], first):
            if keep is None or job_id in keep:
                # A piece ends with an event where it can, since an older Submit knows no cursor within one.
                if not room or (is_first and room < len(event.job_ids) <= size):
                    pieces.append(_Piece(response, _Place(event.id - 1, first if is_first else position)))
                    response, room = WatchJobsResponse(), size
                    add = response.events.add
                add(job_id=str(job_id), state=state)
                room, is_first = room - 1, False
    pieces.append(_Piece(response, end))
    for piece in pieces:
        piece.response.cursor = piece.end.cursor
    return pieces


def _snapshot(transaction: Transaction, job_ids: Sequence[int]) -> tuple[int, dict[int, int]]:
    return event_log.latest(transaction), queries.states(transaction, job_ids)


def _resume(text: str, latest: int) -> _Place:
    head, dot, tail = text.partition(".")
    event, jobs = parse_number(head), parse_number(tail) if dot else 0
    if event is None or jobs is None or event + bool(jobs) > latest:
        raise _out_of_range(text)
    return _Place(event, jobs)


def _out_of_range(cursor: str) -> OutOfRangeError:
    message = f'the cursor "{cursor[:40]}" is not among the events that are kept. Watch again without a cursor.'
    return OutOfRangeError("CURSOR_OUT_OF_RANGE", message)
