"""How a pool's queue takes in a submission of many different jobs."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from berth_core.model import GroupPolicy, Shape, Template
from berth_core.plugins.priority_sort import PrioritySort
from berth_core.syntax.selected_labels import NO_LABEL
from berth_ledger.events.feed import EventFeed
from berth_ledger.idempotency import Request
from berth_ledger.jobs import cancels, writes
from berth_ledger.jobs.templates import TemplateCache
from berth_ledger.sharing import pools
from berth_runtime.config.schema import Pool
from berth_runtime.tasks import until_first_ends, wait_for_event
from berth_submit.pool.queue_cache import QueueCache
from berth_submit.pool.slow_lane import MANY_TEMPLATES
from berth_submit.store import Store
from tests.support.core import make_shape

MANY = MANY_TEMPLATES + 1


class Scene:
    """A queue whose slow lane stands still, halfway through its first turn, until `go_on`."""

    def __init__(self, ledger):
        self.ledger, self.feed = ledger, EventFeed(ledger)
        self.cache = QueueCache(Store(ledger, self.feed, TemplateCache()), PrioritySort({}), Pool(name="main"), 1)
        self.cache.report_labels(NO_LABEL)
        self.queue, self.is_halfway, self._may_go_on = self.cache.queue, False, False
        add = self.cache._add

        def add_with_a_halt(rows, *outdated):
            steps = add(rows, *outdated)
            if outdated:
                yield from itertools.islice(steps, len(rows.templates) + len(rows.gangs) + MANY // 2)
                while not self._may_go_on:
                    self.is_halfway = True
                    yield
            yield from steps

        self.cache._add = add_with_a_halt

    async def __aenter__(self):
        await self.cache.load()
        self._tasks = [asyncio.create_task(each) for each in (self.feed.follow(), self.cache.follow())]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def submit(self, owner, count, group=None):
        plain = make_shape(cpu=1)
        shapes = [Shape(plain.requests, replace(plain.rules, labels=(("run", str(n)),))) for n in range(count)]
        templates, groups = (
            [Template(b"{}", each) for each in shapes],
            dict.fromkeys(range(count) if group else (), group),
        )
        return list(
            await self.ledger.write(writes.submit, writes.Submission(Request(owner), ["j"] * count, templates, groups))
        )

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                assert not [task.result() for task in self._tasks if task.done()]
                await asyncio.sleep(0.005)

    def go_on(self):
        self._may_go_on = True


def test_many_different_jobs_hold_up_only_their_own_users_later_ones(books):
    async def scenario():
        async with Scene(books.ledger) as scene:
            many = await scene.submit("bulk", MANY)
            await scene.until(lambda: scene.is_halfway)
            later, other = await scene.submit("bulk", 1), await scene.submit("other", 1)
            await scene.cache.catch_up()
            assert list(scene.queue.ranking.waiting) == other
            scene.go_on()
            await scene.until(lambda: later[0] in scene.queue)
            assert set(scene.queue.ranking.waiting) == {*many, *later, *other}
            assert len(scene.queue.key_queues) == 1

    books.run(scenario())


@pytest.mark.parametrize("group", [None, GroupPolicy(2, 2, gang=True)], ids=["jobs", "gangs"])
def test_jobs_that_change_while_they_are_taken_in_end_up_as_the_ledger_has_them(books, group):
    async def scenario():
        async with Scene(books.ledger) as scene:
            many = await scene.submit("bulk", MANY, group)
            await scene.until(lambda: scene.is_halfway)
            await books.ledger.write(cancels.cancel, many[::2], "bulk", "")
            await books.ledger.write(writes.retry, Request("bulk", "again"), many[0], False)
            await scene.cache.catch_up()
            scene.go_on()
            await scene.until(lambda: many[0] in scene.queue)
            assert set(scene.queue.ranking.waiting) == {many[0], *many[1::2]}
            assert len(scene.cache._label_keys) == len(scene.queue)
            scene.queue.validate_state()

    books.run(scenario())


def test_freed_room_is_not_handed_out_while_its_last_user_still_ranks_as_holding_it(books, monkeypatch):
    monkeypatch.setattr("berth_submit.pool.queue_cache._END_BEHIND_ROOM_SECONDS", 3600)

    async def scenario():
        async with Scene(books.ledger) as scene:
            (ending, _), _ = await scene.submit("ada", 2), await scene.submit("bo", 1)
            await scene.until(lambda: len(scene.queue) == 3)
            backoff, before = scene.queue.backoff, scene.queue.backoff.capacity_generation
            scene.cache.note_room()
            assert backoff.capacity_generation == before
            await books.ledger.write(cancels.cancel, [ending], "ada", "")
            await scene.until(lambda: ending not in scene.queue)
            assert backoff.capacity_generation == before + 1

    books.run(scenario())


def test_a_pool_that_is_started_places_nothing_until_it_has_the_jobs_that_came_before(books):
    async def scenario():
        await books.ledger.write(pools.store, [Pool(name="main")], "main")
        await books.ledger.write(pools.set_state, "main", pools.PoolState.PAUSED)
        scene, sizes = Scene(books.ledger), []
        await scene.cache.load()
        assert not scene.cache.active
        await scene.submit("ada", 300)
        await books.ledger.write(pools.set_state, "main", pools.PoolState.ACTIVE)

        async def dispatch():
            while not scene.cache.active:
                await wait_for_event(scene.cache.changed, None)
            sizes.append(len(scene.queue))

        await until_first_ends(scene.feed.follow(), scene.cache.follow(), dispatch())
        assert sizes == [300]

    books.run(scenario())
