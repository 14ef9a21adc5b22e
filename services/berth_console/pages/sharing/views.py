"""Each pool's queue, each team's use against its limits, and hours over time."""

import asyncio
from collections import defaultdict
from dataclasses import replace
from typing import Any

from berth_api.v1.sharing_pb2 import GetUsageRequest, ListPoolsRequest, PoolState, Subject, Usage
from berth_api.v1.submit_pb2 import ExplainPoolRequest, ExplainPoolResponse
from berth_console.api import Api, RefusalError
from berth_console.loading import if_quick
from berth_console.pages.sharing.hours import format_hours, read_hours
from berth_console.rendering import templates
from berth_console.routing import page
from berth_console.visit import Visit

_LONG_QUEUE = 2000
_MOST_TEAMS = 100  # On the page, divided among its pools.
_CHOICES = {
    "resource": {"cpu": "CPU", "gpu": "GPU", "memory": "Memory"},
    "days": {"7": "7 days", "30": "30 days", "90": "90 days"},
    "by": {"user": "By team", "pool": "By pool", "cluster": "By cluster"},
}
_DEFAULTS = {"resource": "cpu", "days": "30", "by": "user"}


templates.filters.update(
    hours=format_hours,
    pool_state_name=lambda number: PoolState.Name(number).removeprefix("POOL_STATE_").lower(),
)


@page("/sharing", "sharing/sharing.html")
async def sharing(visit: Visit) -> dict[str, Any]:
    api, query = visit.api, visit.request.query
    chosen = {name: query.get(name, default) for name, default in _DEFAULTS.items()}
    for name, choice in chosen.items():
        if choice not in _CHOICES[name]:
            raise RefusalError(400, f'"{name}" in the address is one of: {", ".join(_CHOICES[name])}')
    only, every = query.get("pool", ""), (await api.call(ListPoolsRequest())).pools
    pools = [pool for pool in every if only in ("", pool.name)]
    if not pools:
        raise RefusalError(404, f'there is no pool "{only}"; use one of: {", ".join(pool.name for pool in every)}')
    # The API shows a person one of their teams at a time.
    apis = [api] if visit.me.admin or len(visit.me.teams) < 2 else [replace(api, team=team) for team in visit.me.teams]

    async def explain() -> dict[str, ExplainPoolResponse | str]:
        return {pool.name: await _causes(api, pool.name) for pool in pools if pool.queued}

    queues, usage, plot = await asyncio.gather(
        if_quick(visit, explain, large=sum(pool.queued for pool in pools) > _LONG_QUEUE),
        if_quick(visit, lambda: _usage(apis, only, every_team=visit.me.admin)),
        if_quick(visit, lambda: read_hours(apis, int(chosen["days"]), chosen["resource"], chosen["by"], only)),
    )
    return {
        "every": every,
        "only": only,
        "pools": pools,
        "queues": queues,
        "usage": usage,
        "most_teams": max(_MOST_TEAMS // len(pools), 3),
        "plot": plot,
        "choices": _CHOICES,
        "chosen": chosen,
    }


async def _causes(api: Api, pool: str) -> ExplainPoolResponse | str:
    """Return a refusal as text, since the rest of the page needs fewer services than this does."""
    try:
        causes: ExplainPoolResponse = await api.call(ExplainPoolRequest(pool=pool))
    except RefusalError as refusal:
        return str(refusal)
    return causes


async def _usage(apis: list[Api], pool: str, every_team: bool) -> dict[str, list[tuple[str, Usage]]]:
    """Return each pool's rows: the whole pool, which has no name, and then the teams, heaviest first."""
    questions = [(apis[0], GetUsageRequest(subject=Subject(pool=pool, whole_pool=True)))]
    questions += [(api, GetUsageRequest(subject=Subject(pool=pool), all_users=every_team)) for api in apis]
    rows = defaultdict[str, list[tuple[str, Usage]]](list)
    for api, question in questions:
        async for reply in api.pages(question):
            for report in (each for each in reply.reports if each.user != "default"):  # That is no team.
                for usage in report.pools:
                    if not question.all_users or usage.running or usage.queued or usage.share or usage.quota:
                        rows[usage.pool].append((report.user, usage))
    for each in rows.values():
        each.sort(key=lambda row: (bool(row[0]), -row[1].dru, -row[1].running, -row[1].queued, row[0]))
    return rows
