"""Which agents a ledger accepts."""

import pytest

from berth_api.v1.cluster_agent_pb2 import AgentIdentity, RunReport, WatchRunsResponse
from berth_commit.acceptance import judge_agent
from berth_core.errors import UnavailableError
from berth_ledger import identity, leases
from berth_ledger.jobs import runs


def judge(books, reports=(), **facts):
    agent = AgentIdentity(**{"cluster": "east", "incarnation": 11, "store_id": "store"} | facts)
    return books.write(judge_agent, 1, WatchRunsResponse(identity=agent, reports=reports))


def test_an_agent_with_runs_is_accepted_only_by_their_ledger(books):
    assert judge(books, ledger_id=books.read(identity.ledger_id), may_have_runs=True).refusal is None
    assert "another ledger" in judge(books, ledger_id="other", may_have_runs=True).refusal
    assert judge(books, ledger_id="other").refusal is None


def test_a_released_agent_with_runs_is_known_by_its_store_and_a_refusal_does_not_make_it_known(books):
    reports = [RunReport(job_ids=[7], uids=["u"])]
    assert judge(books, reports).refusal is None
    for _ in range(2):
        assert "another ledger" in judge(books, reports, store_id="strange").refusal
    assert judge(books, store_id="strange").refusal is None


def test_an_adoption_counts_only_until_it_expires(books):
    books.write(identity.begin_adoption, "east", "admin", 600)
    assert judge(books, ledger_id="other", may_have_runs=True)[1:] == (None, "admin")
    books.write(identity.begin_adoption, "east", "admin", -1)
    assert judge(books, ledger_id="other", may_have_runs=True).refusal


def test_a_renamed_cluster_is_refused_while_its_runs_are_open_under_the_old_name(books):
    (job_id,) = books.submit()
    books.record(job_id, "u")
    books.write(leases.acquire, ["cluster/north"], "seat", "holder")
    own = {"cluster": "north", "ledger_id": books.read(identity.ledger_id)}
    assert 'open in the cluster "east"' in judge(books, [RunReport(job_ids=[job_id], uids=["u"])], **own).refusal


def test_reports_are_not_judged_by_a_ledger_that_has_taken_the_address_of_another(books):
    with pytest.raises(UnavailableError, match="another ledger"):
        books.write(runs.apply_reports, "east", [], "other")
