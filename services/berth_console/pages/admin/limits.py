"""Quotas and shares."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from berth_api.v1 import sharing_pb2 as pb
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import (
    PAGE_SIZE,
    Field,
    FieldError,
    Form,
    Outcome,
    Typed,
    address,
    change,
    query_of,
)
from berth_console.rendering import amounts as written_amounts
from berth_console.routing import Done, page, routes
from berth_console.visit import Visit
from berth_core.error_text import counted
from berth_core.errors import InputError
from berth_core.queue.limit_parsing import read_amounts, require_weights
from berth_core.syntax.quantities import format_amounts

_KINDS = {"quota": pb.LIMIT_KIND_QUOTA, "share": pb.LIMIT_KIND_SHARE}
_MEANINGS = {
    "quota": "A quota caps the jobs that hold room.",
    "share": "A share is a weight in the ranking, not a cap.",
}
_RESOURCES = {
    "cpu": ("CPU", "4 or 500m"),
    "memory": ("Memory", "16Gi"),
    "nvidia.com/gpu": ("GPUs", "2 or 0.5"),
    "count": ("Jobs", "100"),
}


@routes.get("/admin")
async def first_tab(request: web.Request) -> web.Response:
    raise web.HTTPSeeOther("/admin/limits")


@page("/admin/limits", "admin/limits.html")
async def limits(visit: Visit) -> Mapping[str, Any]:
    query, pools = query_of(visit), (await visit.api.call(pb.ListPoolsRequest())).pools
    pool = query["pool"] or next((each.name for each in pools if each.is_default), "")
    request = pb.GetUsageRequest(subject=pb.Subject(pool=pool), all_users=True, page_token=query["page"])
    users: list[pb.UsageReport] = []
    async for found in visit.api.pages(request):
        users += (each for each in found.reports if each.user != "default" and query["user"] in each.user)
        if len(users) > PAGE_SIZE:
            break
    general = [
        (await visit.api.call(pb.GetUsageRequest(subject=subject))).reports[0]
        for subject in (pb.Subject(pool=pool, whole_pool=True), pb.Subject(pool=pool, user="default"))
    ]
    return {
        "pool": pool,
        "pools": pools,
        "reports": general + users[:PAGE_SIZE],
        "following": users[PAGE_SIZE - 1].user if users[PAGE_SIZE:] else "",
        "written": _written,
    }


@change("/admin/limits/set")
async def set_limit(visit: Visit, query: Typed) -> Form:
    """With neither `user` nor `whole_pool` in the address, the form asks for the user."""
    kind, subject = _kind(query), _subject(query)
    is_named = bool(subject.user or subject.whole_pool)
    now = await _limit(visit, query) if is_named else None
    user = Field("user", "User", 'Or "default", for all who have none.', required=True, cue="user's name")
    fields = [] if is_named else [user]
    for resource, (label, example) in _RESOURCES.items():
        if kind == "quota" or resource != "count":
            fields.append(Field(resource, label, f"Such as {example}. {_origin(now, resource) if now else ''}"))
    others = {
        name: amount for name, amount in format_amounts(now.amounts if now else {}).items() if name not in _RESOURCES
    }
    hint = "Such as example.com/fpga=2." + f" Now {', '.join(map('='.join, others.items()))}." * bool(others)
    fields.append(Field("others", "Other resources", hint))

    async def run(typed: Typed) -> Done | Outcome:
        if not (amounts := _amounts(kind, typed)):
            raise RefusalError(400, "nothing was changed: give an amount of at least one resource")
        subject.user = subject.user if is_named else typed["user"]
        request = pb.SetLimitRequest(kind=_KINDS[kind], subject=subject, amounts=amounts, reason=typed["reason"])
        return _done((await visit.api.call(request)).report, f"Set the {kind} of {_whose(subject)}")

    heading = f"Set the {kind} of {_whose(subject)}"
    explanation = f"{_MEANINGS[kind]} A resource that you leave empty keeps its amount."
    return Form(heading, explanation, f"Set the {kind}", address("/admin/limits", pool=query["pool"]), run, fields)


@change("/admin/limits/delete")
async def delete_limit(visit: Visit, query: Typed) -> Form:
    kind, subject, now = _kind(query), _subject(query), await _limit(visit, query)
    own = sorted(format_amounts(now.own))

    async def run(typed: Typed) -> Done | Outcome:
        if not (chosen := [name for name in own if typed[f"delete:{name}"]]):  # On the wire, none means all.
            raise RefusalError(400, "nothing was deleted: choose at least one resource")
        request = pb.DeleteLimitRequest(kind=_KINDS[kind], subject=subject, resources=chosen, reason=typed["reason"])
        notice = f"Deleted {', '.join(chosen)} from the {kind} of {_whose(subject)}"
        return _done((await visit.api.call(request)).report, notice)

    fields = [Field(f"delete:{name}", name, _origin(now, name), "checkbox", "on") for name in own]
    is_general = subject.whole_pool or subject.user == "default"
    explanation = "What you delete " + ("is no longer limited here." if is_general else "falls back on the default.")
    back = address("/admin/limits", pool=query["pool"])
    heading = f"Delete the {kind} of {_whose(subject)}"
    if not own:
        return Form(heading, "There is nothing to delete. What is in force comes from the default.", "", back, run)
    return Form(heading, explanation, "Delete", back, run, fields, danger=True)


def _amounts(kind: str, typed: Typed) -> dict[str, str]:
    """Read the fields one after another, as the API will, so that an error has its field."""
    amounts: dict[str, str] = {}
    for field in filter(typed.get, (*_RESOURCES, "others")):
        more = typed.pairs(field) if field == "others" else {field: typed[field]}
        if twice := more.keys() & amounts.keys():
            raise FieldError(field, f"{min(twice)} is given twice; keep one")
        amounts |= more
        try:
            limit = read_amounts(amounts)
            if kind == "share":
                require_weights(limit)
        except InputError as error:
            raise FieldError(field, str(error).removeprefix(f"{field}: ")) from None
    return amounts


def _kind(query: Typed) -> str:
    if query["kind"] not in _KINDS:
        raise RefusalError(400, "a limit's kind must be share or quota. Choose one on the page of limits.")
    return query["kind"]


def _subject(query: Typed) -> pb.Subject:
    return pb.Subject(user=query["user"], whole_pool=bool(query["whole_pool"]), pool=query["pool"])


def _whose(subject: pb.Subject) -> str:
    who = "all users together" if subject.whole_pool else subject.user or "a user"
    return f'{who} in the pool "{subject.pool}"' if subject.pool else who


async def _limit(visit: Visit, query: Typed) -> pb.Limit:
    request = pb.GetLimitRequest(kind=_KINDS[query["kind"]], subject=_subject(query))
    limit: pb.Limit = (await visit.api.call(request)).report.limit
    return limit


def _origin(limit: pb.Limit, resource: str) -> str:
    if not (amount := format_amounts(limit.amounts).get(resource)):
        return "Now unlimited."
    if resource not in format_amounts(limit.own):
        return f"Now {amount}, from the default."
    made = limit.changes.get(resource)
    who, why = (made.user, made.reason) if made else (limit.changed_by, limit.reason)
    return f"Now {amount}, set by {who}" + (f": {why}" if why else ".")


def _written(amounts: Mapping[str, int]) -> str:
    jobs = counted(amounts["count"], "job") if "count" in amounts else ""
    rest = written_amounts({name: amount for name, amount in amounts.items() if name != "count"})
    return ", ".join(filter(None, (jobs, rest)))


def _done(report: pb.LimitReport, notice: str) -> Done | Outcome:
    if report.warnings:
        return Outcome(notice, warnings=report.warnings)
    return Done(address("/admin/limits", pool=report.limit.pool), f"{notice}.")
