"""The page that submits a job."""

import contextlib
import hashlib
import secrets
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from berth_api.v1.sharing_pb2 import ListPoolsRequest
from berth_api.v1.submit_pb2 import GetJobRequest, SubmitJobsRequest
from berth_console.api import RefusalError
from berth_console.pages.submitting.copying import copy_of
from berth_console.pages.submitting.form import Form
from berth_console.routing import Done, action, page, render
from berth_console.visit import Visit

_FORM = "submitting/form.html"


@page("/submit", _FORM)
@page("/submit/manifest", _FORM)
async def new_job(visit: Visit) -> dict[str, Any]:
    typed: dict[str, str] = {}
    if source := visit.request.query.get("from"):
        job = (await visit.api.call(GetJobRequest(id=source))).job
        typed, missing = copy_of(job)
        typed |= {"source": job.id, "missing": "\n".join(line.replace("\n", " ") for line in missing)}
    return await _values(visit, typed, {})


@action("/submit")
async def submit_form(visit: Visit, fields: Mapping[str, Any]) -> Done | web.Response:
    form = Form(typed := _typed(fields))
    request = SubmitJobsRequest(jobs=[form.job()])
    if form.errors:
        return await _again(visit, typed, form.errors)
    try:
        return await _submit(visit, request, typed)
    except RefusalError as refusal:
        form.note_refusal(_explained(refusal))
        return await _again(visit, typed, form.errors, refusal.status)


@action("/submit/manifest")
async def submit_manifest(visit: Visit, fields: Mapping[str, Any]) -> Done | web.Response:
    typed, request = _typed(fields), SubmitJobsRequest()
    if not typed.get("manifest", "").strip():
        return await _again(visit, typed, {"manifest": "paste a Pod or a Job, as YAML or JSON"})
    request.manifests.add(filename="manifest", content=typed["manifest"].encode())
    try:
        return await _submit(visit, request, typed)
    except RefusalError as refusal:
        errors = {"manifest" if refusal.status == 400 else "": _explained(refusal)}
        return await _again(visit, typed, errors, refusal.status)


async def _submit(visit: Visit, request: SubmitJobsRequest, typed: dict[str, str]) -> Done | web.Response:
    """The same form with the same content is one submission, however often it is sent."""
    content = typed.setdefault("form_id", secrets.token_hex(12)).encode() + request.SerializeToString(
        deterministic=True
    )
    request.request_id = hashlib.sha256(content).hexdigest()
    reply = await visit.api.call(request)
    if len(reply.ids) == 1 and not reply.warnings:
        return Done(f"/jobs/{reply.ids[0]}", f"Submitted job {reply.ids[0]}.")
    return render(visit, "submitting/done.html", {"ids": reply.ids, "warnings": reply.warnings})


def _typed(fields: Mapping[str, Any]) -> dict[str, str]:
    """A browser ends each line of a text area with CRLF."""
    return {name: text.replace("\r\n", "\n") for name, text in fields.items() if isinstance(text, str)}


def _explained(refusal: RefusalError) -> str:
    unsure = ". It may have been submitted; send it again unchanged, and it runs only once."
    return str(refusal).rstrip(".") + unsure if refusal.status > 500 else str(refusal)


async def _again(visit: Visit, typed: dict[str, str], errors: dict[str, str], status: int = 400) -> web.Response:
    return render(visit, _FORM, await _values(visit, typed, errors), status)


async def _values(visit: Visit, typed: dict[str, str], errors: dict[str, str]) -> dict[str, Any]:
    pools = []
    with contextlib.suppress(RefusalError):  # What was typed must not be lost for want of this list.
        pools = [pool.name for pool in (await visit.api.call(ListPoolsRequest())).pools]
    return {"typed": {"form_id": secrets.token_hex(12)} | typed, "errors": errors, "pools": pools}
