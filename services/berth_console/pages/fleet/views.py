"""The site, a cluster and a node, and their cordons."""

import asyncio
from collections import Counter
from typing import Any, NamedTuple
from urllib.parse import quote

from berth_api.v1.admin_pb2 import SetCordonRequest
from berth_api.v1.fleet_pb2 import Cluster, Node
from berth_api.v1.job_pb2 import JOB_STATE_COMMITTING, JOB_STATE_PLACED, JOB_STATE_RUNNING, Job, JobFilter
from berth_api.v1.submit_pb2 import ListJobsRequest, ListNodesRequest
from berth_console.api import RefusalError
from berth_console.pages.fleet.node_map import PAGE_NODES, STATES, cell_of, strokes, survey
from berth_console.rendering import templates
from berth_console.routing import Done, action, page
from berth_console.visit import Visit
from berth_core.model import GPU

_PAGE_CLUSTERS = 30
_MOST_TILES, _FEW_NODES = 400, 8  # Of the site, and of a cluster that has tiles in a site of any size.
_MOST_JOBS = 100


class _Page(NamedTuple):
    first: int
    number: int
    last: int


def _address(cluster: str, node: str = "") -> str:
    return "/fleet/" + "/".join(quote(name, safe="") for name in (cluster, node) if name)


templates.filters.update(fleet_address=_address, strokes=strokes)
templates.globals.update(NODE_STATES=STATES, PAGE_NODES=PAGE_NODES, GPU=GPU)


@page("/fleet", "fleet/site.html")
async def site(visit: Visit) -> dict[str, Any]:
    clusters = await visit.api.clusters()
    node_count, shown = sum(cluster.node_count for cluster in clusters), _page(visit, len(clusters), _PAGE_CLUSTERS)
    listed, surveys = clusters[shown.first : shown.first + _PAGE_CLUSTERS], {}

    async def add(cluster: Cluster) -> None:
        has_tiles = cluster in listed and (node_count <= _MOST_TILES or cluster.node_count <= _FEW_NODES)
        surveys[cluster.name] = await survey(visit.api, cluster, _MOST_TILES if has_tiles else 0)

    await asyncio.gather(*map(add, clusters))
    found = [each for each in surveys.values() if each]
    return {
        "clusters": clusters,
        "listed": listed,
        "shown": shown,
        "surveys": surveys,
        "node_count": node_count,
        "nodes": sum((each.nodes for each in found), Counter[str]()),
        "gpus": sum((each.gpus for each in found), Counter[str]()),
        "capacity": sum((Counter(dict(each.capacity)) for each in clusters), Counter[str]()),
        "used": sum((Counter(dict(each.used)) for each in clusters), Counter[str]()),
    }


@page("/fleet/{cluster}", "fleet/cluster.html")
async def one_cluster(visit: Visit) -> dict[str, Any]:
    cluster, query = await _cluster(visit), visit.request.query
    state, text = query.get("state", ""), query.get("q", "").strip()
    if state and state not in STATES:
        raise RefusalError(400, f"a node's state is one of: {', '.join(STATES)}")
    asked = _page(visit, cluster.node_count, PAGE_NODES)
    found = await survey(visit.api, cluster, PAGE_NODES, asked.first, state, text)
    shown = _page(visit, found.matches if found else 0, PAGE_NODES)
    if found and shown.first != asked.first:
        found = await survey(visit.api, cluster, PAGE_NODES, shown.first, state, text)
    return {"cluster": cluster, "survey": found, "shown": shown, "state": state, "text": text}


@page("/fleet/{cluster}/{node:.+}", "fleet/node.html")
async def one_node(visit: Visit) -> dict[str, Any]:
    cluster, name = await _cluster(visit), visit.request.match_info["node"]
    reply = await visit.api.call(ListNodesRequest(cluster=cluster.name, node=name))
    node: Node | None = next((each for each in reply.nodes if each.name == name), None)
    states = [JOB_STATE_COMMITTING, JOB_STATE_PLACED, JOB_STATE_RUNNING]
    request = ListJobsRequest(
        filter=JobFilter(cluster=cluster.name, node=name, states=states), page_size=_MOST_JOBS + 1
    )
    jobs: list[Job] = []
    async for each in visit.api.pages(request):
        jobs += each.jobs
        if len(jobs) > _MOST_JOBS:
            break
    if node is None and cluster.ready and not reply.unreachable_clusters and not jobs:
        raise RefusalError(404, f'cluster "{cluster.name}" has no node "{name}". It may have left.')
    cell = None if node is None else cell_of(node)
    return {"cluster": cluster, "name": name, "cell": cell, "jobs": jobs[:_MOST_JOBS], "more": len(jobs) > _MOST_JOBS}


@action("/fleet/{cluster}")
@action("/fleet/{cluster}/{node:.+}")
async def cordon(visit: Visit, form: Any) -> Done:
    cluster, node = visit.request.match_info["cluster"], visit.request.match_info.get("node", "")
    if form.get("action") not in ("cordon", "uncordon"):
        raise RefusalError(400, "choose Cordon or Uncordon")
    closed, reason = form["action"] == "cordon", str(form.get("reason", ""))
    await visit.api.call(SetCordonRequest(cluster=cluster, node=node, cordoned=closed, reason=reason))
    name = node or cluster
    return Done(_address(cluster, node), f"Cordoned {name}. Its jobs go on." if closed else f"Uncordoned {name}.")


async def _cluster(visit: Visit) -> Cluster:
    name = visit.request.match_info["cluster"]
    for cluster in await visit.api.clusters():
        if cluster.name == name:
            return cluster
    raise RefusalError(404, f'there is no cluster "{name}". The page Fleet shows them all.')


def _page(visit: Visit, count: int, size: int) -> _Page:
    """A page past the end is the last one, since a live list can shrink."""
    text = visit.request.query.get("page", "1")
    if not text.isdecimal() or len(text) > 9:
        raise RefusalError(400, "a page is a number from 1")
    last = max(1, -(-count // size))
    number = min(max(int(text), 1), last)
    return _Page((number - 1) * size, number, last)
