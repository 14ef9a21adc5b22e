"""Streams changes of state from the ledger's events."""

import dataclasses
import itertools
from collections.abc import AsyncIterator, Sequence, Set

import grpc

from berth_api.v1.submit_pb2 import WatchJobsRequest, WatchJobsResponse
from berth_core.model import JobState
from berth_ledger.db.database import Transaction
from berth_ledger.events import event_log
from berth_ledger.events.event_log import Event
from berth_ledger.jobs import queries
from berth_ledger.jobs.queries import JobFilter
from berth_runtime.errors import CallError
from berth_submit.api.authorization import searchable
from berth_submit.store import Store, parse_number
from berth_submit.views import read_filter, write_state

_EVENTS_PER_RESPONSE = 20_000
_FEW_EVENTS = 100


async def watch_jobs(store: Store, request: WatchJobsRequest) -> AsyncIterator[WatchJobsResponse]:
    wanted = await store.checked(searchable(await read_filter(store, request.filter)))
    cursor, present = await store.ledger.read(_snapshot, wanted.ids or ())
    for job_id in wanted.ids or ():
        if job_id not in present:
            raise await store.missing(job_id)
    selector = _Selector(store, wanted)
    if request.cursor:
        cursor = _resume(request.cursor, cursor)
        yield WatchJobsResponse(cursor=request.cursor)
    else:
        alike = itertools.groupby(present, present.__getitem__)
        yield await selector.respond([Event(cursor, state, tuple(ids)) for state, ids in alike], cursor)
    while True:
        found, size = [], 0
        for event in await store.feed.after(cursor):
            if event.id != cursor + 1:
                raise _out_of_range(str(cursor))
            found.append(event)
            cursor, size = event.id, size + len(event.job_ids)
            if size >= _EVENTS_PER_RESPONSE:
                break
        response = await selector.respond(found, cursor)
        if response.events:
            yield response


class _Selector:
    def __init__(self, store: Store, wanted: JobFilter) -> None:
        self._store = store
        self._states = set(wanted.states or JobState)
        self._ids = None if wanted.ids is None else set(wanted.ids)
        self._rest = dataclasses.replace(wanted, ids=None, states=())

    async def respond(self, found: Sequence[Event], cursor: int) -> WatchJobsResponse:
        found = [event for event in found if event.kind in self._states]
        if found and self._rest != JobFilter():
            return await self._store.ledger.read(self._of_matching, found, cursor)
        if sum(len(event.job_ids) for event in found) <= _FEW_EVENTS:
            return _response(found, self._ids, cursor)
        return await self._store.ledger.in_turn(lambda: _response(found, self._ids, cursor))

    def _of_matching(self, transaction: Transaction, found: Sequence[Event], cursor: int) -> WatchJobsResponse:
        named = {job_id for event in found for job_id in event.job_ids if self._ids is None or job_id in self._ids}
        wanted = dataclasses.replace(self._rest, ids=list(named))
        page = queries.find_jobs(transaction, self._store.templates, wanted, 0, len(named) + 1)
        return _response(found, set(page.ids), cursor)


def _response(found: Sequence[Event], keep: Set[int] | None, cursor: int) -> WatchJobsResponse:
    response = WatchJobsResponse(cursor=str(cursor))
    add = response.events.add
    for event in found:
        state = write_state(event.kind)
        for job_id in event.job_ids if keep is None else filter(keep.__contains__, event.job_ids):
            add(job_id=str(job_id), state=state)
    return response


def _snapshot(transaction: Transaction, job_ids: Sequence[int]) -> tuple[int, dict[int, int]]:
    return event_log.latest(transaction), queries.states(transaction, job_ids)


def _resume(text: str, latest: int) -> int:
    cursor = parse_number(text)
    if cursor is None or cursor > latest:
        raise _out_of_range(text)
    return cursor


def _out_of_range(cursor: str) -> CallError:
    message = f'the cursor "{cursor[:40]}" is not among the events that are kept. Watch again without a cursor.'
    return CallError(grpc.StatusCode.OUT_OF_RANGE, "CURSOR_OUT_OF_RANGE", message)
