"""Cancelling, retrying, holding, releasing and reprioritising jobs.

A confirmation carries the ids that it counted, so that nothing which comes to match later is touched.
"""

import asyncio
import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from berth_api.v1.job_pb2 import Job, JobFilter, JobState, JobUpdate
from berth_api.v1.submit_pb2 import CancelJobsRequest, ChangeJobsRequest, ListJobsRequest, RetryJobRequest
from berth_console.api import Api, RefusalError
from berth_console.pages.jobs.search import STATES, filters_in, is_id, request_for
from berth_console.routing import Done, action, render
from berth_console.visit import Visit
from berth_core.error_text import counted

_DONE = {
    "cancel": "Cancelled",
    "retry": "Retried",
    "hold": "Held",
    "release": "Released",
    "priority": "Changed the priority of",
}
_UNFINISHED = [*STATES["queued"], *STATES["running"]]
_RETRIED = [*STATES["failed"], *STATES["cancelled"]]
_MOST_IDS = 40_000  # They must fit in a page and in a form.
_MOST_RETRIED = 5000  # Each takes a call.
_IDS_PER_CALL, _RETRIES_AT_ONCE = 5000, 16
_HIGHEST_PRIORITY = 16_000_000
_EXAMPLES = 10


@dataclass(frozen=True)
class _Order:
    """What to do. A job that has left `state` by then is passed over."""

    api: Api
    action: str
    state: str
    priority: int | None
    reason: str

    @property
    def most_ids(self) -> int:
        return _MOST_RETRIED if self.action == "retry" else _MOST_IDS

    @property
    def states(self) -> list[JobState.ValueType]:
        """Those of the jobs that it can change."""
        possible = {"cancel": _UNFINISHED, "retry": _RETRIED}.get(self.action, STATES["queued"])
        return [state for state in possible if state in STATES.get(self.state, possible)]

    async def count(self, ids: Sequence[str]) -> tuple[list[str], int]:
        """Return the jobs and groups that it would change, and how many jobs that is."""
        if self.action != "retry":
            return await self._change(ids, dry_run=True)
        jobs = await _load(self.api, ids)
        if other := next((job for job in jobs if job.redacted), None):  # RetryJob has no dry run to say so.
            raise RefusalError(403, f"job {other.id} belongs to {other.user}. Ask them, or keep to your own.")
        gangs = {job.id: job for job in await _load(self.api, [job.group_id for job in jobs]) if job.group.gang}
        wholes = (gangs.get(job.group_id, job) for job in jobs)
        counts = {job.id: self._retries(job) for job in wholes}
        return [job_id for job_id, count in counts.items() if count], sum(counts.values())

    async def carry_out(self, ids: Sequence[str]) -> int:
        if self.action != "retry":
            return (await self._change(ids, dry_run=False))[1]
        total = 0
        for some in _pieces(ids, _RETRIES_AT_ONCE):
            requests = (RetryJobRequest(id=i, failed_only=self.state == "failed", reason=self.reason) for i in some)
            replies = await asyncio.gather(*map(self.api.call, requests), return_exceptions=True)
            total += sum(reply.count for reply in replies if not isinstance(reply, BaseException))
            for reply in replies:
                if isinstance(reply, BaseException):
                    raise _after(reply, total)
        return total

    def _retries(self, job: Job) -> int:
        if job.group.size and not job.group.gang:
            return sum(each.count for each in job.group.counts if each.state in self.states)
        return (job.group.size or 1) * (job.state in self.states)

    async def _change(self, ids: Sequence[str], *, dry_run: bool) -> tuple[list[str], int]:
        changed, total = list[str](), 0
        for some in _pieces(ids, _IDS_PER_CALL):
            request: CancelJobsRequest | ChangeJobsRequest
            if self.action == "cancel":
                request = CancelJobsRequest(filter=JobFilter(ids=some, states=self.states))
            else:  # With a condition, those that have started are passed over. A sweep that runs may have others.
                request = ChangeJobsRequest(
                    filter=JobFilter(ids=some, states=_UNFINISHED),
                    hold={"hold": True, "release": False}.get(self.action),
                    update=JobUpdate(priority=self.priority),
                )
            request.dry_run, request.reason = dry_run, self.reason
            try:
                reply = await self.api.call(request)
            except RefusalError as refusal:
                raise _after(refusal, 0 if dry_run else total) from None
            changed += reply.ids
            total += reply.count
        return changed, total


@action("/jobs/act")
async def act(visit: Visit, form: Any) -> Done | web.StreamResponse:
    name, filters = str(form.get("action", "")), filters_in(form)
    if name not in _DONE:
        raise RefusalError(400, f"choose an action: one of {', '.join(_DONE)}.")
    ids = list(dict.fromkeys(word for text in form.getall("id", ()) for word in str(text).split()))
    everything, confirmed = form.get("scope") == "all", str(form.get("counted", ""))
    view = urlencode(filters | ({"sort": str(form["sort"])} if form.get("sort") else {}))
    back = f"/jobs?{view}".rstrip("?")
    if len(ids) == 1 and is_id(ids[0]) and "from" not in form:
        back = f"/jobs/{ids[0]}"
    values = {"action": name, "form": form, "filters": filters, "ids": ids, "back": back, "everything": everything}

    text = str(form.get("priority", "")).strip()
    priority = int(text) if name == "priority" and is_id(text) and int(text) <= _HIGHEST_PRIORITY else None
    if name == "priority" and priority is None and (ids or everything):
        error = text and f"give a whole number from 0 to {_HIGHEST_PRIORITY:,}."
        return render(visit, "jobs/priority.html", values | {"error": error}, 400 if error else 200)

    # A selected row is a whole sweep, whichever of its members brought it into the list.
    state = filters.get("state", "") if everything else ""
    order = _Order(visit.api, name, state, priority, str(form.get("reason", "")))
    more = False
    if everything and not confirmed:
        ids, more = await _matching(visit, order, filters)
    if len(ids) > order.most_ids:
        raise RefusalError(400, f"one action takes up to {order.most_ids:,} jobs or groups. Select fewer.")
    ids, count = await order.count(ids) if order.states else ([], 0)
    if is_id(confirmed) and count <= int(confirmed):  # Members of a sweep can have joined those that were counted.
        done = await order.carry_out(ids)
        return Done(back, f"{_DONE[name]} {counted(done, 'job')}." if done else "No job was left to change.")
    examples = await _load(visit.api, ids[:_EXAMPLES])
    values |= {"ids": ids, "jobs": counted(count, "job"), "count": count, "examples": examples, "priority": priority}
    return render(visit, "jobs/confirm.html", values | {"more": more, "grown": bool(confirmed)})


async def _matching(visit: Visit, order: _Order, filters: Mapping[str, str]) -> tuple[list[str], bool]:
    """Return the oldest matches that the order may change, and whether there are more. A group saves many ids."""
    request, ids = await request_for(visit.api, filters), list[str]()
    wanted = request.filter
    if not order.states:
        return [], False
    if wanted.ids:
        return [job.id for job in (await visit.api.call(request)).jobs], False
    if not visit.me.admin:
        wanted.user = wanted.user or visit.me.user
    wanted.states[:] = order.states
    request.page_size = _IDS_PER_CALL
    request.fold = request.fold and not (wanted.cluster or wanted.node)

    async def add(request: ListJobsRequest) -> bool:
        async for found in visit.api.pages(request):
            for job in found.jobs:
                if job.group.size and not _matches_whole(job, order, request):
                    members = ListJobsRequest(filter=wanted, name=request.name, page_size=_IDS_PER_CALL)
                    members.filter.group_id = job.id
                    if await add(members):
                        return True
                elif job.group.size or not _is_as_asked(job, order):
                    ids.append(job.id)
                    if len(ids) > order.most_ids:
                        return True
        return False

    more = await add(request)
    return ids[: order.most_ids], more


def _matches_whole(group: Job, order: _Order, request: ListJobsRequest) -> bool:
    """Say whether naming a group would change only members that match."""
    if request.name and not (request.name.endswith("*") and fnmatch.fnmatchcase(group.name, request.name)):
        return False  # Otherwise it matches each member's name, which begins with the group's.
    if request.filter.pool or request.filter.label_selector:
        return False  # Members can differ in these.
    if order.action == "cancel":
        unfinished = {group.state, *(each.state for each in group.group.counts)} & set(_UNFINISHED)
        return unfinished <= set(order.states)
    return order.action != "retry" or order.state != "cancelled"


def _is_as_asked(job: Job, order: _Order) -> bool:
    return {"hold": job.held, "release": not job.held, "priority": job.priority == order.priority}.get(
        order.action, False
    )


async def _load(api: Api, ids: Sequence[str]) -> list[Job]:
    jobs = list[Job]()
    for some in _pieces(sorted(set(filter(None, ids))), _IDS_PER_CALL):
        async for found in api.pages(ListJobsRequest(filter=JobFilter(ids=some), page_size=_IDS_PER_CALL)):
            jobs += found.jobs
    return jobs


def _pieces(ids: Sequence[str], size: int) -> list[Sequence[str]]:
    return [ids[start : start + size] for start in range(0, len(ids), size)]


def _after(error: BaseException, changed: int) -> BaseException:
    if changed and isinstance(error, RefusalError):
        return RefusalError(409, f"it changed {counted(changed, 'job')}, and then stopped at this: {error}")
    return error
