"""Rounds of preemption on a real ledger, with an agent to which any one victim is enough."""

import asyncio
from unittest.mock import Mock

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.model import Template
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs, writes
from berth_ledger.jobs.reads import queue_rows
from berth_ledger.sharing import limit_changes
from berth_ledger.sharing.limits import LimitKind
from berth_runtime.config.schema import Preemption
from berth_submit.pool.preemptor import Preemptor
from tests.support.core import make_shape
from tests.unit.services.test_queue_intake import Scene


class Agent:
    clusters = ("east",)

    async def ask_one(self, cluster, question):
        return pb.FindRoomResponse(rooms=[pb.Room(nodes=["n"], victims=[0]) if question.victims else pb.Room()])


def test_a_job_that_comes_during_a_round_evicts_the_latest_run_and_not_an_older_one(books):
    books.write(limit_changes.merge, limit_changes.Change(LimitKind.SHARE, "main", "team", "admin"), {"cpu": 1})
    older, latest = books.submit(2)
    books.record(older, "older")

    async def evicted():
        async with Scene(books.ledger) as scene:
            cache, catch_up = scene.cache, scene.cache.catch_up

            async def catch_up_late():
                """The round has read the runs by now."""
                cache.catch_up = catch_up
                await books.ledger.write(runs.record, runs.Reserved("main", 1, "east", 10, [latest], ["n"], ["latest"]))
                urgent = writes.Submission(Request("other"), ["job"], [Template(b"{}", make_shape(cpu=1))], {})
                await books.ledger.write(writes.submit, urgent)
                await catch_up()

            cache.catch_up = catch_up_late
            preemptor = Preemptor(cache, Agent(), Preemption(), Mock())
            async with asyncio.timeout(60):
                while not cache.holds:
                    await preemptor._go_round()
            live, _ = await books.ledger.read(queue_rows.live_runs, cache.store.templates, "main")
            return [run.job_id for run in live if run.stopping]

    assert books.run(evicted()) == [latest]
