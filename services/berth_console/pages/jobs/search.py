"""The jobs that an address or a form asks for."""

from collections.abc import Mapping

from berth_api.v1.job_pb2 import JobFilter, JobState
from berth_api.v1.submit_pb2 import ListJobsRequest
from berth_console.api import Api, RefusalError

# People tell a job that is starting from one that runs only on its own row.
STATES = {
    "queued": [JobState.JOB_STATE_QUEUED],
    "running": [JobState.JOB_STATE_COMMITTING, JobState.JOB_STATE_PLACED, JobState.JOB_STATE_RUNNING],
    "succeeded": [JobState.JOB_STATE_SUCCEEDED],
    "failed": [JobState.JOB_STATE_FAILED],
    "cancelled": [JobState.JOB_STATE_CANCELLED],
}
_FILTERS = ("q", "state", "user", "pool", "cluster", "node", "labels", "group")


def filters_in(fields: Mapping[str, object]) -> dict[str, str]:
    return {name: text for name in _FILTERS if (text := str(fields.get(name, "")).strip())}


async def request_for(api: Api, filters: Mapping[str, str]) -> ListJobsRequest:
    """The search text is a job's id if there is such a job, and otherwise part of a name or a pattern for one."""
    if (state := filters.get("state")) and state not in STATES:
        raise RefusalError(400, f'there is no state "{state}". Choose one of {", ".join(STATES)}.')
    request = ListJobsRequest(
        filter=JobFilter(
            states=STATES[state] if state else (),
            user=filters.get("user", ""),
            pool=filters.get("pool", ""),
            cluster=filters.get("cluster", ""),
            node=filters.get("node", ""),
            label_selector=filters.get("labels", ""),
            group_id=filters.get("group", ""),
        )
    )
    text = filters.get("q", "")
    job_id = text.removeprefix("#")
    if is_id(job_id) and (await api.call(ListJobsRequest(filter=JobFilter(ids=[job_id])))).jobs:
        request.filter.ids.append(job_id)
    elif text:
        request.name = text if set(text) & set("*?") else f"*{text.replace('[', '[[]')}*"
    request.fold = not (request.filter.ids or request.filter.group_id)
    return request


def is_id(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= 18
