"""The agent's calls about holds, room and gangs, over a simulated cluster."""

import asyncio
import itertools
import time
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
from berth_agent.servicer import AgentPlugins, AgentServicer
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.attempt_pb2 import Demand, Hold
from berth_connectors.factory import make_connector
from berth_connectors.interface import FoundRun, Resident
from berth_core.model import Phase, Rules, RunStatus
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.proto_codec import read_sample
from berth_runtime.tasks import Background
from berth_runtime.telemetry.tracing import Tracer
from tests.support.core import make_shape
from tests.support.simulated import simulated


def shape(cpu):
    return make_shape(Rules("main"), cpu=cpu * 1000).encode()


class Agent:
    def __init__(self, runner, folder):
        self.run = runner.run
        self.config = Config.model_validate(
            {"clusters": [simulated(folder, "east", [("a", {"cpu": 8}), ("b", {"cpu": 8})])]},
            context={"folder": folder},
        )
        self.cluster = Cluster(self.config.clusters[0], "main", 1)
        self.cluster.set_refusal("")
        self.connector = make_connector(self.config.clusters[0], folder)
        self.runs = Runs(self.cluster, self.connector, 60)
        plugins = PerPool(self.config, AgentPlugins)
        self.servicer = AgentServicer(
            self.cluster, self.runs, self.connector, plugins, Background(), Tracer("agent"), Mock(ledger_id="")
        )
        self._ids = itertools.count(1)

    def reserve(self, nodes, cpu, first_job=1, pods=None, **more):
        jobs = range(first_job, first_job + len(nodes))
        request = pb.ReserveRequest(
            request_id=next(self._ids),
            templates=[pb.RunTemplate(shape=shape(cpu), pod=pod) for pod in pods or [b'{"spec":{}}'] * len(nodes)],
            template_indexes=range(len(nodes)),
            job_ids=jobs,
            job_names=map(str, jobs),
            nodes=nodes,
            **more,
        )
        return self.run(self.servicer.Reserve(request, None))

    def sample(self, cpu, **more):
        request = pb.SampleRequest(
            demands=[Demand(shape=shape(cpu), count=1)], strategy="random", spare_nodes=9, **more
        )
        return self.run(self.servicer.Sample(request, None)).sample

    def find(self, question, cpu, **more):
        seeker = pb.Seeker(job_ids=[7], shapes=[shape(cpu)], shape_indexes=[0])
        return self.run(self.servicer.FindRoom(pb.FindRoomRequest(question=question, seekers=[seeker], **more), None))

    def stop(self, uids, version, holds):
        holds = pb.Holds(version=version, holds=holds)
        self.run(
            self.servicer.Stop(pb.StopRequest(cluster="east", job_ids=[1] * len(uids), uids=uids, holds=holds), None)
        )


@pytest.fixture
def agent(tmp_path):
    with asyncio.Runner() as runner:
        agent = Agent(runner, tmp_path)
        runner.run(agent.connector.open(agent.runs))
        yield agent
        runner.run(agent.connector.close())


def test_a_victims_room_goes_to_the_holder_alone_and_an_older_list_of_holds_is_ignored(agent):
    uids = agent.reserve(["a", "b"], 8).uids
    victims = [pb.Victim(uids=["unknown"]), pb.Victim(uids=[uids[1]]), pb.Victim(uids=[uids[0]])]
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 6, victims=victims).rooms == [pb.Room(nodes=["b"], victims=[1])]
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 6, victims=victims, leaving_uids=uids[:1]).rooms == [
        pb.Room(nodes=["a"])
    ]
    rival = Hold(job_id=8, node="b", shape=shape(6))
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 6, victims=victims, holds=[rival]).rooms[0].victims == [2]

    agent.stop(uids[1:], 5, [Hold(job_id=7, node="b", shape=shape(6))])
    agent.stop([], 4, [])
    assert "are kept for job 7" in [each.reason for each in agent.sample(3, reasons=True).rejections]
    assert agent.reserve(["b"], 3, first_job=3).refusals[3].message == "the node is kept for job 7"
    assert agent.cluster.summary().cluster.used["cpu"] == 8000
    sample = agent.sample(6, holder_ids=[7])
    assert sample.nodes == sample.held_nodes == ["b"]
    assert all(agent.reserve(["b"], 6, first_job=7, held=True).uids)
    assert agent.sample(2).nodes == ["b"]


def test_ever_leaves_out_runs_holds_and_cordons_but_not_other_peoples_pods(agent):
    agent.reserve(["a"], 8)
    agent.runs.residents_changed([Resident("theirs", "b", make_shape(cpu=1000))])
    assert agent.find(pb.ROOM_QUESTION_SOONEST, 8).rooms == [pb.Room(nodes=["a"], shortfall=1)]
    agent.stop([], 1, [Hold(job_id=8, node="a", shape=shape(8))])
    assert agent.find(pb.ROOM_QUESTION_SOONEST, 8).rooms == [pb.Room()]
    agent.cluster.cache.set_closed(True, frozenset())
    assert agent.find(pb.ROOM_QUESTION_EVER, 8).rooms == [pb.Room(nodes=["a"])]
    assert agent.find(pb.ROOM_QUESTION_EVER, 8, barred_nodes=["a"]).rooms == [pb.Room()]
    details = agent.find(pb.ROOM_QUESTION_EVER, 8, details=True).nodes
    assert read_sample(details, Plugins(agent.config)).nodes().attribute("name").values == ["a", "b"]


def test_a_gang_that_is_refused_in_part_keeps_nothing(agent):
    bad = b'{"metadata":{"annotations":{"simulated.berth/duration":"long"}},"spec":{}}'
    for nodes, pods, kind in (
        (["a", "b", "b"], None, pb.REFUSAL_KIND_CONFLICT),
        (["a", "b"], [b'{"spec":{}}', bad], pb.REFUSAL_KIND_REJECTED),
    ):
        reply = agent.reserve(nodes, 5, pods=pods, gang_id=99)
        assert not any(reply.uids)
        assert [refusal.kind for refusal in reply.refusals.values()] == [kind] * len(nodes)
        assert (agent.cluster.summary().cluster.used["cpu"], agent.runs.reservation_count) == (0, 0)
    assert all(agent.reserve(["a", "b"], 5, gang_id=99).uids)


def test_a_job_that_has_just_taken_its_room_is_not_counted_twice_in_choosing_victims(agent):
    victims = [pb.Victim(uids=[uid]) for uid in agent.reserve(["a"] * 3 + ["b"] * 4, 2, first_job=11).uids]
    agent.reserve(["a"], 2, first_job=8)
    stale = Hold(job_id=8, node="a", shape=shape(2))
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 2, victims=victims, holds=[stale]).rooms[0].victims == [0]


def test_nobody_is_evicted_for_a_job_whose_own_reservation_fills_the_node(agent, monkeypatch):
    victims = [pb.Victim(uids=agent.reserve(["a"], 8).uids)]
    create, answers = agent.connector.create, []

    async def slow_create(launches):
        seeker = pb.Seeker(job_ids=[7], shapes=[shape(8)], shape_indexes=[0])
        question = pb.FindRoomRequest(question=pb.ROOM_QUESTION_PREEMPT, seekers=[seeker], victims=victims)
        answers.append(await agent.servicer.FindRoom(question, None))
        return await create(launches)

    monkeypatch.setattr(agent.connector, "create", slow_create)
    agent.reserve(["b"], 8, first_job=7)
    answers.append(agent.find(pb.ROOM_QUESTION_PREEMPT, 8, victims=victims))
    assert [answer.rooms for answer in answers] == [[pb.Room(nodes=["b"])]] * 2


def test_a_hold_with_no_node_voids_the_one_that_the_agent_knows(agent):
    agent.reserve(["a"], 8)
    agent.stop([], 1, [Hold(job_id=8, node="b", shape=shape(8))])
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 8).rooms == [pb.Room()]
    assert agent.find(pb.ROOM_QUESTION_PREEMPT, 8, holds=[Hold(job_id=8, shape=shape(8))]).rooms[0].nodes == ["b"]


def limited(cpu, seconds):
    return replace(make_shape(Rules("main"), cpu=cpu * 1000), seconds=seconds)


def find_for(agent, question, job, **more):
    seeker = pb.Seeker(job_ids=[9], shapes=[job.encode()], shape_indexes=[0])
    request = pb.FindRoomRequest(question=question, seekers=[seeker], **more)
    return agent.run(agent.servicer.FindRoom(request, None)).rooms[0]


def test_a_runs_end_counts_from_its_real_start_also_when_it_is_found_or_reshaped(agent):
    def start_in():
        return find_for(agent, pb.ROOM_QUESTION_SOONEST, limited(8, 0), barred_nodes=["b"]).start_in

    def running(ago):
        return RunStatus(Phase.RUNNING, started_at=time.time() - ago)

    agent.runs.runs_found([FoundRun("old", 1, "a", limited(4, 9000), running(5000))])
    assert start_in() == pytest.approx(4000, abs=300)
    agent.runs.residents_changed([Resident("old", "a", limited(5, 9000))])
    assert start_in() == pytest.approx(4000, abs=300)
    agent.runs.runs_found([FoundRun("late", 2, "a", limited(1, 9000), RunStatus(Phase.PLACED))])
    assert start_in() == pytest.approx(9000, abs=300)
    agent.runs.runs_changed({"late": running(2000)})
    assert start_in() == pytest.approx(7000, abs=300)


def test_nobody_is_evicted_for_a_job_that_can_borrow_held_room(agent):
    running = RunStatus(Phase.RUNNING, started_at=time.time())
    runs = [FoundRun("ends", 1, "a", limited(4, 9000), running), FoundRun("victim", 2, "b", limited(8, 0), running)]
    agent.runs.runs_found(runs)
    agent.stop([], 1, [Hold(job_id=7, node="a", shape=shape(8), lends=True)])

    def room(seconds, **more):
        victims = [pb.Victim(uids=["victim"])]
        return find_for(agent, pb.ROOM_QUESTION_PREEMPT, limited(4, seconds), victims=victims, **more)

    assert room(5000) == pb.Room(nodes=["a"])
    assert room(10_000) == room(10_000, leaving_uids=["ends"]) == pb.Room(nodes=["b"], victims=[0])
    assert room(5000, holds=[Hold(job_id=8, node="a", shape=shape(1))]).victims == [0]
