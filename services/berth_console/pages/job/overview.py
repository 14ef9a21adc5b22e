"""The page of one job, sweep or gang."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf.message import Message

from berth import Job, JobState, _results
from berth.cli.jobs.views.details import CONDITIONS, detail_facts, shell_words
from berth.cli.jobs.views.groups import describe_counts
from berth.cli.jobs.views.jobs import describe_end, describe_first_failure
from berth.cli.output import harmless
from berth_api.v1 import job_pb2
from berth_api.v1 import submit_pb2 as pb
from berth_console import graphs
from berth_console.api import RefusalError
from berth_console.loading import if_quick
from berth_console.pages.job import files, members
from berth_console.pages.job.timeline import timeline
from berth_console.pages.job.use import gauges
from berth_console.routing import page
from berth_console.visit import Visit


@page("/jobs/{id:[0-9]+}", "job/overview.html")
async def overview(visit: Visit) -> dict[str, Any]:
    message = await visit.job()
    job, is_update = _results.job(message), visit.is_update
    waits = job.state == "queued" or bool(job.group and job.group.counts[JobState.QUEUED])

    async def ask(request: Message, wanted: bool) -> Any:
        """Return the answer, the refusal or None."""
        try:
            return await if_quick(visit, partial(visit.api.call, request)) if wanted else None
        except RefusalError as refusal:
            return refusal

    own = not job.redacted
    measures = own and job.state == "running" and not job.group
    *answers, kept, listed = await asyncio.gather(
        ask(pb.ExplainJobRequest(id=job.id, estimate=is_update and waits and own), not job.state.is_final),
        ask(pb.MeasureJobsRequest(filter=job_pb2.JobFilter(ids=[job.id])), measures),
        ask(pb.GetJobGraphRequest(id=job.id), own),
        files.preview(visit.api, message),
        members.page_of(visit, message),
    )
    problems = dict.fromkeys(str(each) for each in answers if isinstance(each, RefusalError))
    why, measured, graph = (None if isinstance(each, RefusalError) else each for each in answers)
    return {
        "job": message,
        "noun": "job" if not job.group else "gang" if job.group.gang else "sweep",
        "ended": job.state.is_final,
        "ending": ending(job),
        "failure": describe_first_failure(job),
        "waits": waits,
        "can_retry": job.state in ("failed", "cancelled") or bool(job.group and job.group.counts[JobState.FAILED]),
        "why": why,
        "held": job.held or bool(why and why.reason == pb.WAIT_REASON_HELD),  # Of a sweep that runs, only members are.
        "problems": list(problems),
        "facts": facts(job),
        "conditions": [(CONDITIONS.get(each.kind, each.kind), each.jobs) for each in job.details.dependencies]
        if job.details
        else [],
        "timeline": None if job.group else timeline(job),
        "gauges": gauges(message, measured.jobs[0].use if measured and measured.jobs else None),
        "use_problem": measured.jobs[0].use.problem if measured and measured.jobs else "",
        "pipeline": pipeline(graph, job.group_id or job.id) if graph and len(graph.jobs) > 1 else None,
        "pipeline_truncated": bool(graph and graph.truncated),
        "files": kept,
        "members": listed,
    }


def ending(job: Job) -> str:
    alone = replace(job, group=job.group and replace(job.group, first_failure=None))  # That has a line of its own.
    return describe_end(alone) if job.state in ("failed", "cancelled") else ""


def facts(job: Job) -> list[tuple[str, object]]:
    """A script is shown as it was written, since quoting it as one word makes it unreadable."""
    found = [(name, value) for name, value in detail_facts(job) if value and name not in ("Waits", "Inputs")]
    match [[*each.command, *each.args] for each in job.details.containers] if job.details else []:
        case [[program, "-c", script]] if set(script) & set("'\n"):
            lines = "\n".join(map(harmless, script.expandtabs().split("\n")))
            others = [fact for fact in found if fact[0] not in ("Command", "Arguments")]
            return [("Command", shell_words([program, "-c"])), ("Script", lines), *others]
    return found


def pipeline(response: pb.GetJobGraphResponse, here: str) -> graphs.Graph:
    jobs = {job.id: job for job in _results.graph(response).jobs}
    edges = [(before, job.id) for job in jobs.values() for each in job.dependencies for before in each.jobs]
    neighbours = defaultdict(list)
    for before, after in edges:
        neighbours[before].append(after)
        neighbours[after].append(before)
    nearest, seen = [here], {here}
    for job_id in nearest:  # A drawing has room for only so many.
        found = [each for each in dict.fromkeys(neighbours[job_id]) if each not in seen]
        seen.update(found)
        nearest += found
    drawn = set(nearest[: graphs.MAX_NODES])
    nodes = []
    for job in sorted(jobs.values(), key=lambda job: job.id not in drawn):
        state = "held" if job.held else "waiting" if job.waiting else job.state
        notes = [describe_counts(job.group.counts) if job.group else state]
        notes += [CONDITIONS.get(each.kind, each.kind) for each in job.dependencies if each.kind != "success"]
        tone = f"{state} here" if job.id == here else state
        nodes.append(graphs.Node(job.id, f"{job.id} {job.name}", tone, f"/jobs/{job.id}", ", ".join(notes)))
    return graphs.lay_out(nodes, edges)
