"""Commit's handling of a gang, on a real ledger and with an agent whose answers the test sets."""

import asyncio
from collections import Counter
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_api.v1.commit_pb2 import MultiBindRequest, MultiBindResponse
from berth_commit.multi_bind import MultiBind, Tools
from berth_core.model import GroupPolicy, JobState
from berth_ledger.jobs import runs
from berth_ledger.jobs.templates import TemplateCache
from berth_runtime.telemetry.metrics import Metrics
from berth_runtime.telemetry.tracing import JobSpans

GANG, MEMBERS = 1, [2, 3]
HELD = {"held": True, "gang": {"id": GANG}}


def bind(books, refusals, fence=1, stored=True, response=None, released_agent=False, **fields):
    """Offer the assignments a+b and c+d, which are refused in turn. Return the agent's record and the outcomes."""
    if stored:
        books.submit(group=GroupPolicy(2, 2, gang=True))

    async def reserve(_, request):
        reply = pb.ReserveResponse(version=attempt_pb2.CacheVersion(incarnation=10))
        job_ids = [
            *request.job_ids,
            *(job_id for gang in request.gangs if not released_agent for job_id in gang.job_ids),
        ]
        kind = refusals.pop(0) if refusals and job_ids else None
        for job_id in job_ids:
            reply.uids.append("" if kind else f"u{job_id}")
            if kind:
                reply.refusals[job_id].CopyFrom(pb.Refusal(kind=kind, message="no"))
        return reply

    agents = AsyncMock(reserve=AsyncMock(side_effect=reserve), commit=AsyncMock(return_value=pb.CommitResponse()))
    service = SimpleNamespace(counters=Counter(), metrics=Metrics(), tracer=Mock(start=lambda *_: JobSpans({}, {})))
    batch = attempt_pb2.AttemptBatch(pool="main", fence=fence, job_ids=MEMBERS, **fields or HELD)
    request = MultiBindRequest(
        batch=batch,
        clusters=["east"],
        nodes=["a", "b", "c", "d"],
        node_clusters=[0] * 4,
        width=2,
        candidates=[0, 2, 1, 3],
    )
    response = MultiBindResponse() if response is None else response

    async def run():
        async with asyncio.TaskGroup() as tasks:
            tools = Tools(service, books.ledger, TemplateCache(), agents, Mock(start=tasks.create_task))
            await MultiBind(tools, request, Mock(next=lambda: response)).run()

    books.run(run())
    return agents, [(outcome.kind, sorted(outcome.job_ids)) for outcome in response.outcomes]


def test_a_conflict_moves_the_whole_gang_to_its_next_assignment(books):
    agents, outcomes = bind(books, [pb.REFUSAL_KIND_CONFLICT])
    requests = [call.args[1] for call in agents.reserve.call_args_list]
    assert [request.gangs[0].nodes for request in requests] == [["a", "b"], ["c", "d"]]
    assert {(request.gangs[0].gang_id, request.pool, request.held) for request in requests} == {(GANG, "main", True)}
    assert [books.job(member).runs[0].node for member in MEMBERS] == ["c", "d"]
    assert agents.commit.call_args.args[1].job_ids == MEMBERS
    assert outcomes == [(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, MEMBERS)]


def test_a_released_agent_sees_members_only_as_the_one_gang_of_a_request(books):
    agents, outcomes = bind(books, [pb.REFUSAL_KIND_CONFLICT], released_agent=True)
    seen = [(request.gang_id, request.job_ids) for _, request in (call.args for call in agents.reserve.call_args_list)]
    assert [each for each in seen if each[1]] == [(GANG, MEMBERS)] * 2
    assert [books.job(member).runs[0].node for member in MEMBERS] == ["c", "d"]
    assert outcomes == [(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, MEMBERS)]


def test_nothing_is_reserved_for_members_that_a_released_decision_took_for_single_jobs(books):
    agents, outcomes = bind(books, [], gangs=[{"id": GANG, "first_member": 2, "size": 2}])
    assert (agents.reserve.call_count, outcomes) == (0, [(attempt_pb2.OUTCOME_KIND_BACK_OFF, MEMBERS)])


def test_jobs_leave_the_queue_only_on_the_word_of_the_ledger_that_holds_their_lease(books):
    assert bind(books, [], stored=False)[1] == [(attempt_pb2.OUTCOME_KIND_LEFT_QUEUE, MEMBERS)]
    assert bind(books, [], fence=0, stored=False)[1] == [(attempt_pb2.OUTCOME_KIND_BACK_OFF, MEMBERS)]


@pytest.mark.parametrize("refusals", [[pb.REFUSAL_KIND_CONFLICT] * 2, [pb.REFUSAL_KIND_BUSY]], ids=["conflict", "busy"])
def test_the_queue_is_told_why_a_cluster_refused_every_candidate(books, refusals):
    response = MultiBindResponse()
    bind(books, list(refusals), response=response)
    (outcome,) = response.outcomes
    assert outcome.setback.step == attempt_pb2.STEP_RESERVE
    assert outcome.setback.message.startswith('cluster "east"')


def test_a_failed_record_aborts_every_member(books):
    agents, outcomes = bind(books, [], fence=0)
    assert (agents.abort.call_args.args[1].uids, agents.commit.call_count) == (["u2", "u3"], 0)
    assert (outcomes, books.read(runs.open_runs, "east")) == ([(attempt_pb2.OUTCOME_KIND_BACK_OFF, MEMBERS)], [])


@pytest.mark.parametrize(
    ("kind", "state"), [(pb.REFUSAL_KIND_WAIT, JobState.QUEUED), (pb.REFUSAL_KIND_REJECTED, JobState.FAILED)]
)
def test_a_refusal_is_stored_on_the_gang(books, kind, state):
    bind(books, [kind])
    row = books.job(GANG).row
    assert (row.state, row.message, row.not_before > 0) == (state, 'cluster "east": no', state is JobState.QUEUED)
