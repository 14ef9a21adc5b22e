"""Decides whether an agent that has introduced itself may act for its cluster under this ledger."""

from typing import NamedTuple

from berth_api.v1.cluster_agent_pb2 import WatchRunsResponse
from berth_core.errors import other_ledger
from berth_ledger import clusters, identity
from berth_ledger.db.database import Transaction
from berth_ledger.jobs import strays


class Verdict(NamedTuple):
    ledger_id: str
    refusal: str | None
    adopter: str = ""  # Who is taking the agent from another ledger.


def judge_agent(transaction: Transaction, fence: int, hello: WatchRunsResponse) -> Verdict:
    """A refusal leaves no trace in the ledger, which would otherwise know the agent's store the next time."""
    agent, ledger_id, adopter = hello.identity, identity.ledger_id(transaction), ""
    has_runs = agent.may_have_runs or bool(hello.reports)  # An agent from before identities sends only reports.
    if has_runs and not identity.owns(transaction, agent.cluster, agent.ledger_id, agent.store_id):
        adopter = identity.adopter(transaction, agent.cluster)
        if not adopter:
            return Verdict(ledger_id, other_ledger(agent.cluster))
    listed = [run for report in hello.reports for run in zip(report.job_ids, report.uids, strict=True)]
    for run in strays.look_up(transaction, listed).values():
        if run.is_open and run.cluster != agent.cluster:
            remedy = f'Give the cluster its old name, or run "berth clusters give-up {run.cluster}"'
            return Verdict(ledger_id, f'its agent holds runs that are open in the cluster "{run.cluster}". {remedy}')
    refusal = clusters.accept_agent(
        transaction, agent.cluster, fence, agent.incarnation, agent.store_id, agent.abilities[:]
    )
    return Verdict(ledger_id, refusal, adopter)
