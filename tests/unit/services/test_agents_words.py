"""What the services make of a scripted agent, "east", that speaks for "west" or gives malformed answers."""

import asyncio
import math
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import msgspec
import numpy as np
import pytest

from berth_api.v1 import attempt_pb2, decision_pb2, fleet_pb2, move_choice_pb2, submit_pb2
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.tunnel_pb2 import Route
from berth_commit.agents import Agents as CommitAgents
from berth_commit.run_ends import record_reports
from berth_core.errors import RefusedError, UnavailableError
from berth_core.model import Node, Phase, RunStatus, Shape
from berth_core.placement.sampling import Sample
from berth_core.simulation.cluster_state import ClusterState
from berth_core.syntax.selectors import parse_selector
from berth_decision.servicer import DecisionServicer
from berth_ledger.idempotency import Request
from berth_ledger.jobs import runs
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_reports, write_sample
from berth_runtime.rpc.agents import AgentChannels
from berth_runtime.rpc.discovery import Discovery
from berth_runtime.telemetry.tracing import JobSpans
from berth_sampler.agents import Agent
from berth_sampler.agents import Agents as SamplersAgents
from berth_sampler.cluster_selection import Chooser
from berth_sampler.gathering import Gatherer
from berth_submit.agents import Agents
from berth_submit.forecasts.snapshots import _read_state
from berth_submit.moves.proposals import Proposer
from berth_submit.pool.dry_run_client import DryRunClient
from berth_submit.views import write_job

SHAPE = Shape((("cpu", 1), ("pods", 1))).encode()
BATCH = attempt_pb2.AttemptBatch(job_ids=[1], demand_indexes=[0], demands=[{"shape": SHAPE, "count": 1, "wide": True}])


def service_with(**answers):
    """Every agent answers each call with what is given under the call's name."""

    def method(path, **_):
        return AsyncMock(return_value=answers.get(path.rpartition("/")[2]))

    channel = Mock(unary_unary=method)
    return SimpleNamespace(
        config=Config(),
        counters=Counter(),
        tracer=Mock(start=lambda *_: JobSpans({}, {})),
        discovery=Mock(decisions=Mock(now=[])),
        agents=Mock(clusters={"east"}, channel=lambda *_, **__: channel),
    )


def sample_of(name, **changes):
    room, message = np.full((2, 1), 10), attempt_pb2.ClusterSample(demand_indexes=[0])
    write_sample(Sample(name, ["n"], ("cpu", "pods"), room, room, np.ones((1, 1), bool), [np.ones(1)], 1, []), message)
    message.MergeFrom(attempt_pb2.ClusterSample(**changes))
    return message


@pytest.mark.parametrize(
    "changes",
    [
        {"cluster": "west"},
        {"growth": sample_of("west")},
        {"demand_indexes": [1]},
        {"free": b"short"},
        {"fixed_weight": math.nan},
        {"topologies": [{"domains": 2**32 - 1}]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_sample_counts_only_for_its_own_cluster_and_the_jobs_that_it_was_asked_about(changes):
    def agent(name, sample):
        found = Agent(name, Mock(), Mock(sample=AsyncMock(return_value=pb.SampleResponse(sample=sample))))
        found.problem = ""
        return found

    agents = Mock(all={"east": agent("east", sample_of("east", **changes)), "west": agent("west", sample_of("west"))})
    choice = Chooser(Config(), agents).choose(BATCH)
    request, silent = asyncio.run(Gatherer(service_with(), agents).gather(BATCH, choice, {}))
    assert (list(request.samples), silent) == ([sample_of("west")], ["east"])


@pytest.mark.parametrize(
    "changes",
    [
        {"details": b"not JSON"},
        {"room_scorers": [{"name": "ResourcesFit", "config": "{"}]},
        {"lending": {"nodes": [7], "seconds": [1]}},
        {"compact_rules": [{"kind": 1, "topology": 3}]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_sample_that_decision_cannot_use_holds_up_no_other_cluster(changes):
    samples = [sample_of("east", **changes), sample_of("west")]
    request = decision_pb2.DecideRequest(batch=BATCH, samples=samples, coverage=[decision_pb2.COVERAGE_ALL])
    binding = DecisionServicer(service_with())._decide_with_usable(request).binding
    assert (binding.batch.job_ids, binding.clusters, binding.nodes) == ([1], ["west"], ["n"])

    del request.samples[1]
    (outcome,) = DecisionServicer(service_with())._decide_with_usable(request).unplaced
    assert outcome.kind == attempt_pb2.OUTCOME_KIND_BACK_OFF


@pytest.mark.parametrize(
    "reply",
    [
        {"uids": ["a"]},
        {"uids": ["a", "a"]},
        {"uids": ["a", "b\0"]},
        {"uids": ["a", ""]},
        {"uids": ["a", ""], "refusals": {2: {"kind": 99}}},
    ],
)
def test_a_malformed_reservation_counts_as_none(reply):
    service = service_with()
    service.agents.exchange.return_value.reserve = AsyncMock(return_value=pb.ReserveResponse(**reply))
    with pytest.raises(UnavailableError, match="malformed"):
        asyncio.run(CommitAgents(service).reserve("east", pb.ReserveRequest(job_ids=[1, 2])))


def test_an_agent_cannot_disown_the_labels_of_its_invitation():
    channels, agent = AgentChannels(Mock(), Discovery(Config(), None)), Agent("east", Mock(), Mock())
    channels.set_routes([Route(cluster="east", labels={"site": "edge"})])
    summary = attempt_pb2.ClusterSummary(cluster={"name": "east", "labels": {"site": "vault", "own": "yes"}})
    SamplersAgents(Mock(agents=channels))._note(agent, summary)
    assert [agent.may_match(parse_selector(each)) for each in ("site=vault", "site=edge,own=yes")] == [False, True]


def test_a_report_changes_no_run_of_another_cluster(books):
    (job,) = books.submit()
    books.record(job, "uid")
    books.write(runs.apply_reports, "west", [(RunStatus(Phase.GONE, node="elsewhere"), [job], ["uid"])])
    assert (books.read(runs.open_runs, "east"), books.job(job).runs[0].node) == ([runs.OpenRun(job, "uid")], "n")


def test_a_late_reply_to_a_start_keeps_the_streams_word_on_why_a_run_waits(books):
    (job,) = books.submit()
    books.record(job, "uid")

    def message_after(words, is_reply):
        reports = [(RunStatus(Phase.PLACED, message=words), [job], ["uid"])]
        books.run(record_reports(books.ledger, Mock(enabled=False), "east", reports, is_reply=is_reply))
        return books.job(job).runs[0].message

    assert message_after("the pod has a gate", is_reply=False) == "the pod has a gate"
    assert message_after("", is_reply=True) == "the pod has a gate"
    assert not message_after("", is_reply=False)


@pytest.mark.parametrize("time", [math.inf, math.nan, 1e18, -1e18])
def test_a_reported_time_that_is_no_date_keeps_nobody_from_listing_jobs(books, time):
    (job,) = books.submit()
    books.record(job, "uid")
    report = pb.RunReport(job_ids=[job], uids=["uid"], phase="RUN_PHASE_ENDED", end_reason=1, node="a\0b")
    report.start_time = report.end_time = time
    books.write(runs.apply_reports, "east", read_reports([report]))
    assert write_job(books.job(job)).runs[0].end_time.ToDatetime().year > 2000


def test_a_cluster_that_repeats_a_uid_can_still_be_given_up(books):
    for job in books.submit(2):
        books.record(job, "same")
    assert books.write(runs.give_up, Request("ops"), "east", "") == 2


@pytest.mark.parametrize(
    "rooms",
    [[], [{"nodes": ["a", "b"]}], [{"nodes": ["a"], "victims": [1]}], [{"nodes": ["a"], "victims": [0, 0]}]],
)
def test_an_answer_on_room_names_only_the_victims_that_were_shown(rooms):
    def ask(rooms):
        client = DryRunClient(service_with(FindRoom=pb.FindRoomResponse(rooms=rooms)), Plugins(Config()), "main")
        question = pb.FindRoomRequest(seekers=[{"shapes": [SHAPE], "shape_indexes": [0]}], victims=[{"uids": ["u"]}])
        return asyncio.run(client.ask(lambda _: question))["east"]

    assert ask(rooms) is None
    assert ask([{"nodes": ["a"], "victims": [0]}]).victims == [0]


def test_an_agent_cannot_propose_to_move_a_job_of_another_cluster(books):
    (job,) = books.submit()
    books.record(job, "uid")
    books.report(job, "uid", Phase.RUNNING)
    answer = move_choice_pb2.ProposeMovesResponse(moves=[{"job_id": job, "uid": "uid", "workload": "sweep 9"}])
    store = SimpleNamespace(ledger=books.ledger, templates=TemplateCache())
    proposer = Proposer(service_with(ProposeMoves=answer), store, {"": Plugins(Config()), "main": Plugins(Config())})

    def choose(cluster):
        return books.run(proposer.choose(cluster, move_choice_pb2.ProposeMovesRequest(consolidate=True), force=True))

    assert [move.workload for move in choose("east").moves] == [f"job {job}"]
    with pytest.raises(RefusedError, match="a job that it may not"):
        choose("west")


def test_an_agent_is_not_listed_as_another_cluster_or_with_anothers_nodes():
    answer = pb.DescribeClusterResponse(nodes=[fleet_pb2.Node(cluster="west", name="n")])
    answer.summary.cluster.name, answer.summary.cluster.ready = "west", True
    agents = Agents(service_with(DescribeCluster=answer))
    cluster = asyncio.run(agents.cluster("east"))
    assert (cluster.name, cluster.ready) == ("east", False)
    listed = asyncio.run(agents.list_nodes(submit_pb2.ListNodesRequest()))
    assert (list(listed.nodes), listed.unreachable_clusters) == ([], ["east"])


def test_a_malformed_state_is_a_doubt_and_fails_no_forecast():
    node = Node("n", {"cpu": 1}, {})
    faulty = [ClusterState(admitted={1: None}), ClusterState(nodes=[node, node]), ClusterState(foreign_slots=[1])]
    for state in (b"{", b"[]", *map(msgspec.json.encode, faulty)):
        assert "malformed" in _read_state(state, 1)
    assert _read_state(msgspec.json.encode(ClusterState(nodes=[node])), 1).nodes == [node]
