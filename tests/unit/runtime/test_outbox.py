"""Messages that share a write, and work that is spaced out."""

import asyncio
import itertools
import random

import pytest

from berth_runtime.rpc import batch_streams
from berth_runtime.rpc.batch_streams import Outbox
from berth_runtime.tasks import Pace


def test_a_pace_lets_a_burst_through_and_then_spaces_the_turns():
    pace = Pace(2, 3)
    assert [pace.book(100) for _ in range(5)] == [0, 0, 0, 2, 4]
    assert [pace.book(1000) for _ in range(4)] == [0, 0, 0, 2]


@pytest.mark.parametrize("seed", range(5))
def test_no_stretch_of_time_has_more_turns_than_the_pace_allows_and_none_waits_longer_than_one(seed):
    draw, pace, now, turns = random.Random(seed), Pace(4, 3), 0, []
    for _ in range(100):
        wait = pace.book(now := now + draw.choice([0, 0, 1, 3, 20]))
        assert wait <= 4
        turns.append(now := now + wait)
    assert all(j - i + 1 <= 3 + (turns[j] - turns[i]) / 4 for i, j in itertools.combinations(range(100), 2))


async def _first_message(fill):
    outbox, written = Outbox(list), asyncio.Queue()
    draining = asyncio.create_task(outbox.drain(written.put))
    try:
        await fill(outbox)
        return await asyncio.wait_for(written.get(), 60)
    finally:
        draining.cancel()


def test_news_that_can_wait_goes_with_the_next_message(monkeypatch):
    monkeypatch.setattr(batch_streams, "_COMPANY_SECONDS", 3600)

    async def fill(outbox):
        outbox.soon().append("reserved")
        for _ in range(10):
            await asyncio.sleep(0)
        outbox.next().append("ended")

    assert asyncio.run(_first_message(fill)) == ["reserved", "ended"]


def test_news_that_can_wait_goes_alone_if_no_other_comes():
    async def fill(outbox):
        outbox.soon().append("reserved")

    assert asyncio.run(_first_message(fill)) == ["reserved"]
