"""Several gangs and single jobs in one batch, from Submit's message to the agent's launches and the ledger."""

import numpy as np

from berth_agent.launches import gangs_among, read_launches, shared_by_gangs
from berth_api.v1 import attempt_pb2
from berth_api.v1.cluster_agent_pb2 import GangRuns, ReserveRequest
from berth_api.v1.decision_pb2 import COVERAGE_ALL, DecideRequest
from berth_core.placement.decision import Source
from berth_core.placement.pipeline import Pipeline
from berth_core.queue.backoff import Outcome, SchedulingKey
from berth_core.queue.job_queue import Batch, KeyDemand
from berth_decision.gangs import gangs_of, without_nodes
from berth_submit.pool.batch_writer import write_jobs
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape, sample_all

SHAPE = make_shape(cpu=1)


def written(wide=False):
    """A gang of two, a single job and a gang of three, all of one shape."""
    shapes, message = (SHAPE.encode(),), attempt_pb2.AttemptBatch()
    keys = [SchedulingKey(shapes, (0, 0), True), SchedulingKey(shapes), SchedulingKey(shapes, (0, 0, 0), True)]
    batch = Batch([1, 2, 3], [0, 1, 2], [KeyDemand(key, 1, wide) for key in keys], 0)
    write_jobs(batch, {1: range(10, 12), 3: range(20, 23)}.get, message)
    return message


def test_members_stand_in_their_gangs_place_and_share_a_demand_that_no_single_job_has():
    batch = written()
    assert (batch.job_ids, batch.demand_indexes) == ([10, 11, 2, 20, 21, 22], [0, 0, 1, 0, 0, 0])
    assert [(demand.count, demand.gang) for demand in batch.demands] == [(5, True), (1, False)]
    assert [gang.places for gang in gangs_of(batch)] == [slice(0, 2), slice(3, 6)]


def test_a_gang_is_parked_only_after_every_agent_has_sent_every_node():
    def outcomes(wide, knows_gangs):
        samples = [attempt_pb2.ClusterSample(knows_gangs=knows_gangs)]
        request = DecideRequest(batch=written(wide), coverage=[COVERAGE_ALL] * 2, samples=samples)
        sources = [Source(sample_all(make_cache([make_node("a", cpu=2)]), REAL_FILTERS, [SHAPE]), [0])]
        gangs, dice = gangs_of(request.batch), np.random.default_rng(0)
        found = without_nodes(request, Pipeline(), [SHAPE] * 2, gangs, sources, np.zeros(6, dtype=bool), dice)
        return [Outcome(kind).name for _, kind in found]

    assert outcomes(wide=False, knows_gangs=True) == ["CROWDED", "CROWDED"]
    assert outcomes(wide=True, knows_gangs=False) == ["BACK_OFF", "BACK_OFF"]
    assert outcomes(wide=True, knows_gangs=True) == ["BACK_OFF", "NO_ROOM"]  # The first would fit but for other jobs.


def test_an_agent_reads_gangs_in_rank_order_and_refuses_each_whole():
    def runs(*ids):
        return {
            "job_ids": ids,
            "job_names": ["n"] * len(ids),
            "nodes": ["a"] * len(ids),
            "template_indexes": [0] * len(ids),
        }

    gangs = [GangRuns(gang_id=1, **runs(10, 11)), GangRuns(gang_id=3, runs_ahead=1, **runs(20, 21))]
    launches, _ = read_launches(ReserveRequest(gangs=gangs, **runs(2, 4)), [None], "stem")
    assert [launch.job_id for launch in launches] == [10, 11, 2, 20, 21, 4]
    assert gangs_among(launches) == [range(2), range(3, 5)]
    assert shared_by_gangs({4: "no", 5: "full"}, launches) == {3: "no", 4: "no", 5: "full"}
