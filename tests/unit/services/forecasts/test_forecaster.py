"""What forecasts cost and whom they ask, over a real ledger and a real agent."""

import asyncio
import gc
import time
from types import SimpleNamespace

import grpc
import pytest
from msgspec.structs import replace

from berth_connectors.interface import FoundRun, Resident
from berth_core.model import GPU, GPU_SHARE, NodeTerm, Phase, PodTerm, Requirement, Rules, RunStatus, Template
from berth_core.queue.fair_share import Entry
from berth_core.simulation.forecast import Cause
from berth_core.simulation.model import Cluster, Job
from berth_ledger.db.sqlite import SqliteLedger
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs, writes
from berth_runtime.config.schema import Pool
from berth_submit.forecasts import forecaster
from tests.support.books import Books
from tests.support.core import make_node, make_shape
from tests.unit.services.test_agent_dry_run import Agent


class Pond:
    """The pool "main", with the nodes a and b of 8 CPUs."""

    def __init__(self, runner, folder):
        self.books = Books(runner, lambda: SqliteLedger(folder / "ledger.db"))
        self.agent = Agent(runner, folder)
        self.run, self.reads, self.answers, self.error = runner.run, 0, asyncio.Event(), None
        self.answers.set()
        agents = SimpleNamespace(clusters={"east"}, stub=lambda _: self)
        self.forecaster = forecaster.Forecaster(self.agent.config, self.books.ledger, agents)

    async def ReadState(self, request, timeout):
        self.reads += 1
        await self.answers.wait()
        if self.error:
            raise grpc.aio.AioRpcError(self.error, None, None)
        return await self.agent.servicer.ReadState(request, None)

    def submit(self, cpu, seconds, node=None, more=(), **rules):
        shape = make_shape(Rules("main", **rules), cpu=cpu * 1000, **dict(more))
        template = Template(b"{}", replace(shape, seconds=seconds))
        (job_id,) = self.books.write(writes.submit, writes.Submission(Request("ann", "", b""), ["job"], [template], {}))
        if node:
            self.books.write(runs.record, runs.Reserved("main", 1, "east", 10, [job_id], [node], [str(job_id)]))
        return job_id

    def ask(self, *job_ids):
        async def together():
            return await asyncio.gather(*(self.forecaster.ask(Pool(name="main"), at, thorough=False) for at in job_ids))

        return self.run(together())


@pytest.fixture
def pond(tmp_path, monkeypatch):
    monkeypatch.setattr(forecaster, "_PATIENCE_SECONDS", 600)
    monkeypatch.setattr(forecaster, "_KEPT_IF_UNCHANGED_SECONDS", 600)
    with asyncio.Runner() as runner:
        pond = Pond(runner, tmp_path)
        runner.run(pond.agent.connector.open(pond.agent.runs))
        yield pond
        runner.run(pond.agent.connector.close())
        runner.run(pond.books.ledger.close())


def test_all_who_ask_share_a_forecast_and_a_new_job_gets_a_new_one(pond):
    pond.submit(8, 100, "a"), pond.submit(8, 1000, "b")
    first, second = pond.submit(8, 50), pond.submit(8, 20)
    starts = [each.estimate.start for each in pond.ask(first, second, first) + pond.ask(second)]
    assert ([round(start - starts[0]) for start in starts], pond.reads) == ([0, 50, 0, 50], 1)
    third = pond.submit(8, 20)
    before, new = (each.estimate.start for each in reversed(pond.ask(third) + pond.ask(second)))
    assert (round(new - before), pond.reads) == (20, 2)


def test_a_forecast_that_is_replaced_leaves_no_jobs_or_nodes_to_the_garbage_collector(pond):
    def count():
        return sum(type(each) in (Entry, Job, Cluster) for each in gc.get_objects())

    pond.submit(8, 100, "a")
    first, *_ = (pond.submit(8, 50) for _ in range(30))
    gc.disable()
    try:
        before = count()
        pond.ask(first)
        one = count() - before
        for _ in range(3):
            pond.ask(10**6)  # No forecast has this job, so each question gets a new one.
            pond.ask(first)
        assert pond.reads == 4
        assert count() - before < 1.5 * one
    finally:
        gc.enable()


def test_no_agent_is_asked_about_a_pool_whose_runs_have_no_limit(pond):
    running = pond.submit(8, 0, "a")
    (answer,) = pond.ask(pond.submit(9, 50))
    assert (answer.estimate, answer.endless, pond.reads) == (None, {"ann": running}, 0)


def test_a_slow_forecast_keeps_nobody_waiting_and_is_there_later(pond, monkeypatch):
    pond.submit(8, 100, "a")
    waiting = pond.submit(8, 50)
    pond.answers.clear()
    with monkeypatch.context() as hurried:
        hurried.setattr(forecaster, "_PATIENCE_SECONDS", 0.01)
        assert pond.ask(waiting) == [None]
    pond.answers.set()
    assert pond.ask(waiting)[0].estimate.start
    assert pond.reads == 1


def test_work_stops_at_its_budget(pond, monkeypatch):
    monkeypatch.setattr(forecaster, "_TURN_SECONDS", -1)
    monkeypatch.setattr(forecaster, "_CPU_SECONDS", 1e-9)
    pond.submit(8, 100, "a")
    assert pond.ask(pond.submit(8, 50))[0].estimate.cause is Cause.TOO_FAR


def test_a_silent_cluster_is_a_doubt_only_for_jobs_that_it_might_take(pond):
    pond.submit(8, 100, "a")
    pond.error = grpc.StatusCode.UNAVAILABLE
    ((doubt,),) = (each.doubts for each in pond.ask(pond.submit(8, 50)))
    assert '"east" might take it, and does not answer' in doubt.words
    assert doubt.concerns(make_shape(cpu=1))
    assert not doubt.concerns(make_shape(Rules(cluster_selector=(Requirement("far", "Exists"),)), cpu=1))


def test_an_estimate_knows_which_runs_share_a_gpu(pond):
    """Any other way to pair these halves frees a device at another time. The share fits beside another pool's runs."""
    pond.agent.cluster.cache.set_nodes([make_node("g", **{GPU: 3})])
    half, found = {GPU_SHARE: 500}, []
    for seconds, slot in ((1000, 0), (2000, 1), (5000, 0), (9000, 1)):
        job_id, status = pond.submit(0, seconds, "g", half), RunStatus(Phase.RUNNING)
        found.append(FoundRun(str(job_id), job_id, "g", make_shape(**half), status, slot))
    theirs = make_shape(Rules("other"), **{GPU_SHARE: 400})
    pond.agent.runs.runs_found([*found, *(FoundRun(uid, 99, "g", theirs, status, 2) for uid in "xy")])
    waiting = pond.submit(0, 50, more={GPU: 1}), pond.submit(0, 50, more={GPU_SHARE: 200})
    waits = [each.estimate.start - time.time() for each in pond.ask(*waiting)]
    assert waits == pytest.approx([5000, 0], abs=400)


def test_cordons_and_foreign_pods_with_their_rules_come_from_the_agent(pond):
    cache, shy = pond.agent.cluster.cache, (PodTerm("kubernetes.io/hostname", (Requirement("loud", "Exists"),)),)
    pond.agent.runs.residents_changed([Resident("theirs", "b", make_shape(Rules(pod_anti_affinity=shy), cpu=2000))])
    cache.set_closed(False, frozenset("a"))
    cache.volumes = {("default", "data"): (NodeTerm(),)}
    pond.submit(1, 100, "a")
    fitting, large, loud = pond.submit(6, 50), pond.submit(7, 50), pond.submit(1, 50, labels=(("loud", "yes"),))
    assert [each.estimate.cause for each in pond.ask(fitting, large, loud)] == [None, Cause.NO_NODE, Cause.NO_NODE]
