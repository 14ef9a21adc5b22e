"""The members of a sweep or a gang, a page at a time."""

from typing import NamedTuple

import berth
from berth import _results
from berth_api.v1.job_pb2 import Job, JobFilter, JobState
from berth_api.v1.submit_pb2 import ListJobsRequest
from berth_console.api import RefusalError
from berth_console.pages.job.timeline import Stretch, lanes, lasted, outcome
from berth_console.visit import Visit

PAGE_SIZE = 25
_STATES = {name.removeprefix("JOB_STATE_").lower(): number for name, number in JobState.items() if number}


class Member(NamedTuple):
    job: Job
    ran: str
    ending: str
    lane: list[Stretch]


class Members(NamedTuple):
    rows: list[Member]
    state: str
    earlier: str  # Page tokens. Empty if there is no such page.
    later: str


async def page_of(visit: Visit, group: Job) -> Members | None:
    if not group.HasField("group"):
        return None
    query = visit.request.query
    state, after, before = query.get("state", ""), query.get("after", ""), query.get("before", "")
    if state and state not in _STATES:
        raise RefusalError(400, f"the state in the address must be one of {', '.join(_STATES)}")
    wanted = JobFilter(group_id=group.id, states=[_STATES[state]] if state else [])
    page = await visit.api.call(
        ListJobsRequest(filter=wanted, page_size=PAGE_SIZE, page_token=before or after, newest_first=bool(before))
    )
    jobs = [_results.job(job) for job in page.jobs]
    rows = list(map(_member, page.jobs, jobs, lanes(jobs)))
    back = rows[0].job.id if rows and (before or after) else ""
    if before:
        return Members(rows[::-1], state, page.next_page_token, back)
    return Members(rows, state, back, page.next_page_token)


def _member(message: Job, job: berth.Job, lane: list[Stretch]) -> Member:
    ran, ending = "", message.message
    if job.runs and (run := job.runs[-1]).end_time:
        ran = lasted((run.end_time - run.start_time).total_seconds()) if run.start_time else ""
        ending = ending or (outcome(run) if job.state != "succeeded" else "")
    return Member(message, ran, ending, lane)
