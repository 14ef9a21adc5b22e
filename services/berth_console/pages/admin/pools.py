"""Starting, pausing and stopping pools."""

from collections.abc import Mapping
from typing import Any

from berth_api.v1 import sharing_pb2 as pb
from berth_console.api import RefusalError
from berth_console.pages.admin.forms import Form, Typed, change
from berth_console.routing import Done, page
from berth_console.visit import Visit
from berth_core.error_text import counted

_VERBS = {
    "start": ("active", "It will accept and place jobs."),
    "pause": ("paused", "It will accept jobs, but place and preempt none."),
    "stop": ("stopped", "It will refuse new jobs, keep its queue, and place and preempt none."),
}


@page("/admin/pools", "admin/pools.html")
async def pools(visit: Visit) -> Mapping[str, Any]:
    found = (await visit.api.call(pb.ListPoolsRequest())).pools
    states = [pb.PoolState.Name(each.state).removeprefix("POOL_STATE_").lower() for each in found]
    return {"pools": list(zip(found, states, strict=True)), "verbs": _VERBS}


@change("/admin/pools/{verb:start|pause|stop}")
async def set_state(visit: Visit, query: Typed) -> Form:
    verb, found = visit.request.match_info["verb"], (await visit.api.call(pb.ListPoolsRequest())).pools
    if not (pool := next((each for each in found if each.name == query["pool"]), None)):
        raise RefusalError(404, f"there is no such pool; use one of: {', '.join(each.name for each in found)}")
    state, effect = _VERBS[verb]

    async def run(typed: Typed) -> Done:
        wanted = pb.PoolState.Value(f"POOL_STATE_{state.upper()}")
        await visit.api.call(pb.SetPoolStateRequest(pool=query["pool"], state=wanted, reason=typed["reason"]))
        return Done("/admin/pools", f'The pool "{query["pool"]}" is {state}.')

    explanation = f"{effect} It has {counted(pool.queued, 'queued job')}, and {pool.running:,} running, which go on."
    heading, button = f'{verb.title()} the pool "{pool.name}"', f"{verb.title()} the pool"
    return Form(heading, explanation, button, "/admin/pools", run, danger=verb == "stop")
