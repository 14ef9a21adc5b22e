import asyncio
from types import SimpleNamespace

import pytest

from berth_api.v1.submit_pb2 import WatchJobsRequest
from berth_core.errors import OutOfRangeError
from berth_core.model import JobState
from berth_ledger.events.event_log import Event
from berth_ledger.jobs.reads.queries import JobFilter
from berth_submit import stream_pieces
from berth_submit.api import watch

EVENTS = [Event(1, JobState.QUEUED, tuple(range(1, 251))), Event(2, JobState.RUNNING, tuple(range(251, 301)))]


class Store:
    """A ledger with those events, and no later ones."""

    def __init__(self):
        self.feed = SimpleNamespace(wait_past=self._wait_past, after=self._after, recent_after=lambda at: EVENTS[at:])
        self.ledger = SimpleNamespace(read=self._snapshot, in_turn=asyncio.to_thread)

    async def checked(self, wanted):
        return wanted

    async def _snapshot(self, *_):
        return len(EVENTS), {}

    async def _wait_past(self, cursor):
        if cursor == len(EVENTS):
            raise EOFError

    async def _after(self, cursor):
        return EVENTS[cursor:]


@pytest.fixture
def watched(monkeypatch):
    async def no_filter(*_):
        return JobFilter()

    monkeypatch.setattr(watch, "read_filter", no_filter)
    monkeypatch.setattr(watch, "searchable", lambda wanted: wanted)
    monkeypatch.setattr(watch, "_EVENTS_IN_ALL_PIECES", 70)  # As if very many watches were open.
    monkeypatch.setattr(stream_pieces, "_STALL_SECONDS", 0.001)

    def responses_after(cursor, pause=0):
        responses = []

        async def write(response):
            responses.append(response)
            await asyncio.sleep(pause)

        with pytest.raises(EOFError):
            asyncio.run(watch.Watches(Store()).send(WatchJobsRequest(cursor=cursor), write))
        return responses

    return responses_after


def ids(responses):
    return [int(event.job_id) for response in responses for event in response.events]


@pytest.mark.parametrize("pause", [0, 0.005], ids=["quick", "stalling"])
def test_a_large_event_comes_in_small_pieces_and_each_cursor_resumes_exactly(watched, pause):
    responses = watched("0", pause)
    assert ids(responses) == list(range(1, 301))
    assert max(len(response.events) for response in responses) == 70
    for number, response in enumerate(responses, 1):
        assert ids(watched(response.cursor)) == ids(responses[number:])


@pytest.mark.parametrize("cursor", ["2.1", "1.", "1.x", "1.2.3"])
def test_a_cursor_that_was_never_given_is_out_of_range(watched, cursor):
    with pytest.raises(OutOfRangeError, match="not among the events"):
        watched(cursor)
