"""Says why a job is in its state."""

import asyncio
import math
import time
from collections.abc import Sequence

from berth_api.v1 import submit_pb2 as pb
from berth_core.model import EndReason, JobState
from berth_core.scale_up.template_nodes import is_template_node
from berth_ledger import clusters
from berth_ledger.db.schema import Stopping
from berth_ledger.jobs import groups
from berth_ledger.jobs.dependencies.members import first_blocked, first_cancelled
from berth_ledger.jobs.reads.queries import JobRow, Members, RunRow, StoredJob
from berth_runtime.service import Service
from berth_submit import invited
from berth_submit.agents import Agents
from berth_submit.api.explain.dependencies import explain_blocked, explain_cancelled
from berth_submit.api.explain.pending import explain_wait
from berth_submit.store import Store
from berth_submit.views import write_state


async def explain(service: Service, store: Store, agents: Agents, job: StoredJob) -> pb.ExplainJobResponse:
    if any(job.blocked):
        response = await store.ledger.read(explain_blocked, store.templates, job)
    elif job.row.stopping == Stopping.BY_DEPENDENCY:
        response = await store.ledger.read(explain_cancelled, store.templates, job)
    elif job.row.gated and job.row.group_id and job.row.state == JobState.QUEUED:
        group = await store.job(job.row.group_id)
        if group.members and group.members.group.policy.gang:
            response = await _group(service, store, group, group.members)
            response.summary = f"it starts with its gang {group.row.id}: {response.summary}"
        else:
            response = _held_back(job.row)
    elif job.members is not None:
        response = await _group(service, store, job, job.members)
        if job.row.finished_at is None and (count := await _count_unheard(store, agents, job.members)):
            response.summary += f"; {count:,} member(s) are on a node or a cluster that does not answer"
            response.remedy = (
                response.remedy or '"berth nodes" and "berth clusters" show which. The runs keep their room.'
            )
    elif job.row.state == JobState.QUEUED:
        response = await _queued(service, store, job)
    elif job.row.finished_at is None:
        response = await _live(service, store, agents, job)
    else:
        response = _finished(job)
    response.state = write_state(job.row.state)
    return response


async def _group(service: Service, store: Store, group: StoredJob, members: Members) -> pb.ExplainJobResponse:
    row = group.row
    parts = [", ".join(f"{count:,} {JobState(state).name.lower()}" for state, count in sorted(members.counts.items()))]
    response = pb.ExplainJobResponse()
    if row.stopping:
        parts.append(_who_stopped_it(row))
    elif members.group.policy.gang:
        parts += [row.message] if row.message else []
        if not row.gated and row.state == JobState.QUEUED:
            if (seconds := math.ceil(row.not_before - time.time())) > 0:
                response.reason, response.summary = pb.WAIT_REASON_DELAYED, f"it is tried again in {seconds} s"
            else:
                response = await explain_wait(service, store, group)
            parts.append(response.summary)
    elif waiting := await store.ledger.read(groups.first_released, row.id):
        member = await store.job(waiting)
        response = await _queued(service, store, member)
        parts.append(f"index {member.row.member_index}: {response.summary}")
    elif blocked := await store.ledger.read(first_blocked, row.id):
        member = await store.job(blocked)
        response = await store.ledger.read(explain_blocked, store.templates, member)
        parts.append(f"index {member.row.member_index}: {response.summary}")
    elif JobState.QUEUED in members.counts:
        response.reason = pb.WAIT_REASON_PARALLELISM
        parts.append(f"its parallelism lets {members.group.policy.parallelism:,} be under way at once")
    elif JobState.CANCELLED in members.counts and (lost := await store.ledger.read(first_cancelled, members.group)):
        member = await store.job(lost)
        response = await store.ledger.read(explain_cancelled, store.templates, member)
        parts.append(f"index {member.row.member_index}: {response.summary}")
    if (failure := members.first_failure) and row.state == JobState.FAILED:
        parts.append(f"the first to fail was index {failure.row.member_index}: {_finished(failure).summary}")
        response.remedy = (
            f'"berth logs {failure.row.id}" shows its output, and "berth retry {row.id}" runs the rest again.'
        )
    response.summary = "; ".join(parts)
    return response


async def _count_unheard(store: Store, agents: Agents, members: Members) -> int:
    places = await store.ledger.read(clusters.places_of, *members.group.members)
    names = list({cluster for cluster, _ in places})
    answers = dict(zip(names, await asyncio.gather(*map(agents.silent_nodes, names)), strict=True))
    return sum(
        count for (name, node), count in places.items() if not answers[name][0].ready or node in answers[name][1]
    )


def _held_back(row: JobRow) -> pb.ExplainJobResponse:
    summary = f"as many members of group {row.group_id} are under way as its parallelism allows"
    remedy = "It starts when the members before it have ended."
    return pb.ExplainJobResponse(reason=pb.WAIT_REASON_PARALLELISM, summary=summary, remedy=remedy)


async def _queued(service: Service, store: Store, job: StoredJob) -> pb.ExplainJobResponse:
    if job.row.message:
        remedy = "Berth tries again every few seconds. Free or raise that limit, or cancel the job."
        return pb.ExplainJobResponse(
            reason=pb.WAIT_REASON_DELAYED, summary=f"told to wait by {job.row.message}", remedy=remedy
        )
    if job.runs and (seconds := math.ceil(job.row.not_before - time.time())) > 0:
        summary = f"it is tried again in {seconds} s; its last run {_how_it_ended(job.runs[-1])}"
        return pb.ExplainJobResponse(reason=pb.WAIT_REASON_DELAYED, summary=summary)
    response = await explain_wait(service, store, job)
    response.summary += _withdrawal(job.runs[-1:])
    return response


async def _live(service: Service, store: Store, agents: Agents, job: StoredJob) -> pb.ExplainJobResponse:
    run = job.runs[-1]
    doing = {JobState.COMMITTING: "being started", JobState.PLACED: "waiting to start"}.get(
        JobState(job.row.state), "running"
    )
    if job.row.stopping:
        doing = "being stopped"
    response = pb.ExplainJobResponse(summary=f"it is {doing} on {run.cluster}/{run.node}")
    if is_template_node(run.node) and not job.row.stopping:
        details = run.message.partition(": ")[2] if run.message else ""
        response.summary = f'no node has room for it, so it waits for the cluster "{run.cluster}" to add one'
        response.summary += f"; that cluster's scheduler says: {details}" if details else ""
        response.remedy = "If none comes within the cluster's schedulingDeadlineSeconds, Berth tries elsewhere."
    elif run.message:
        response.summary += f": {run.message}"
    response.summary += _withdrawal(job.runs[-2:-1])
    cluster, silent = await agents.silent_nodes(run.cluster)
    if absence := (await invited.absences(service, store.ledger, [run.cluster])).get(run.cluster):
        response.summary += f"; that is the last word from its cluster, which is {absence.problem}"
        response.remedy = f"The run keeps its room until the cluster answers. {absence.remedy}"
    elif not cluster.ready:
        response.summary += f"; that is the last word from its cluster: {cluster.message}"
        response.remedy = "The run keeps its room until the cluster answers. Check its agent."
        if run.cluster not in agents.clusters:
            response.remedy = f'An administrator can list it again, or run "berth clusters give-up {run.cluster}".'
    elif run.node in silent:
        response.summary += f"; that is the last word from its node, which is {silent[run.node]}"
        response.remedy = (
            "The run keeps its room until the node is back. If it is known to be dead, an administrator can run "
            f'"berth nodes give-up {run.cluster}/{run.node}".'
        )
    return response


def _withdrawal(runs: Sequence[RunRow]) -> str:
    """Tell of a wait for a new node that was in vain, to follow a summary."""
    return "".join(
        f'; before that it waited for the cluster "{run.cluster}" to grow, at no cost in retries, but {run.message}'
        for run in runs
        if run.end_reason == EndReason.NOT_BOUND and is_template_node(run.node)
    )


def _finished(job: StoredJob) -> pb.ExplainJobResponse:
    row = job.row
    if row.state == JobState.CANCELLED and row.stopping:
        return pb.ExplainJobResponse(summary=_who_stopped_it(row))
    if row.message and not row.stopping:
        return pb.ExplainJobResponse(
            summary=f"it was refused by {row.message}", remedy="Mend that, and submit it again."
        )
    remedy = f'"berth logs {row.id}" shows its output.' if row.state == JobState.FAILED else ""
    return pb.ExplainJobResponse(summary=f"its last run {_how_it_ended(job.runs[-1])}", remedy=remedy)


def _who_stopped_it(row: JobRow) -> str:
    if row.stopping == Stopping.ON_SUCCESS:
        return f"{row.message}, which stops the rest"
    if row.stopping in (Stopping.BY_BERTH, Stopping.BY_DEPENDENCY):
        return f"Berth stopped it, since {row.message}"
    who = row.cancelled_person or row.cancelled_by
    return f"{who} cancelled it{f': {row.cancel_reason}' if row.cancel_reason else ''}"


def _how_it_ended(run: RunRow) -> str:
    reason = EndReason(run.end_reason or EndReason.FAILED).name.lower().replace("_", " ")
    code = "" if run.exit_code is None else f", exit code {run.exit_code}"
    return f"ended on {run.cluster}/{run.node} ({reason}{code}){f': {run.message}' if run.message else ''}"
