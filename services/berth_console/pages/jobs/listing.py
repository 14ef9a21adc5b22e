"""The front page: a table of jobs, whose address holds the view."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlencode

from berth_api.v1.job_pb2 import Job
from berth_api.v1.submit_pb2 import ListJobsRequest, ListJobsResponse
from berth_console.api import Api, RefusalError
from berth_console.pages.jobs.search import STATES, filters_in, is_id, request_for
from berth_console.routing import page
from berth_console.visit import Visit

_ROWS = 50
_MOST_SORTED = 1000  # The ledger keeps jobs in the order of submission, so any other needs all that match.
_CALLS = 4  # A search that has not filled its page by then offers to go on.
_NEWEST = "-submitted"
_KEYS: dict[str, Callable[[Job], Any]] = {
    "name": lambda job: job.name.casefold(),
    "state": lambda job: (job.state, job.held, job.waiting),
    "user": lambda job: job.user,
    "pool": lambda job: job.pool,
    "priority": lambda job: job.priority,
    "submitted": lambda job: int(job.id),
    "ended": lambda job: job.finish_time.ToNanoseconds(),
}
_HIGHEST_FIRST = ("priority", "submitted", "ended")


@page("/jobs", "jobs/list.html")
async def list_jobs(visit: Visit) -> Mapping[str, Any]:
    query = visit.request.query
    filters, sort, after = filters_in(query), query.get("sort") or _NEWEST, query.get("after", "")
    view = filters | ({} if sort == _NEWEST else {"sort": sort})

    def address(**changes: str) -> str:
        return f"/jobs?{urlencode({name: text for name, text in (view | changes).items() if text})}".rstrip("?")

    values = {"filters": filters, "view": view, "address": address, "after": after, "problem": ""}
    try:
        found, shown = await _find(visit.api, await request_for(visit.api, filters), sort, after)
    except RefusalError as refusal:
        if refusal.status not in (400, 403, 404):
            raise
        return values | {"problem": str(refusal)}  # Beside the filters, where it can be mended.
    counts = {name: sum(each.count for each in found.counts if each.state in some) for name, some in STATES.items()}
    return values | {
        "jobs": found.jobs,
        "counts": {"": sum(counts.values())} | counts,
        "more": "+" * found.counts_truncated,
        "next": found.next_page_token and address(after=found.next_page_token, sort="" if shown == _NEWEST else shown),
        "unsorted": shown != sort and _MOST_SORTED,
        "sorts": {key.title(): _heading(key, shown, address) for key in _KEYS},
    }


def _heading(key: str, sort: str, address: Callable[..., str]) -> tuple[str, str]:
    order = {key: "ascending", f"-{key}": "descending"}.get(sort, "")
    descending = order == "ascending" if order else key in _HIGHEST_FIRST
    then = "-" * descending + key
    return address(sort="" if then == _NEWEST else then), order


async def _find(api: Api, request: ListJobsRequest, sort: str, after: str) -> tuple[ListJobsResponse, str]:
    """Return a page, and the order that it is in."""
    if (key := sort.removeprefix("-")) not in _KEYS:
        raise RefusalError(400, f'jobs cannot be sorted by "{key}". Choose one of {", ".join(_KEYS)}.')
    request.newest_first = sort != "submitted"
    if key == "submitted":
        found = await _fill(api, request, _ROWS, after)
    elif (found := await _fill(api, request, _MOST_SORTED, "")).next_page_token:
        return await _find(api, request, _NEWEST, "")
    found.jobs.sort(key=_KEYS[key], reverse=key != sort)
    if key != "submitted":
        start = int(after) if is_id(after) else 0
        found.next_page_token = str(start + _ROWS) if start + _ROWS < len(found.jobs) else ""
        del found.jobs[start + _ROWS :], found.jobs[:start]
    return found, sort


async def _fill(api: Api, request: ListJobsRequest, rows: int, after: str) -> ListJobsResponse:
    found = ListJobsResponse(next_page_token=after)
    for call in range(_CALLS):
        request.count, request.page_size, request.page_token = not call, rows - len(found.jobs), found.next_page_token
        found.next_page_token = ""
        found.MergeFrom(await api.call(request))
        if len(found.jobs) == rows or not found.next_page_token:
            break
    return found
