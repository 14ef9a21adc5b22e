"""Reads a cluster's map, and draws many nodes and GPUs in few bytes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from berth_api.v1.fleet_pb2 import Cluster, Node, NodeFilter, NodeState
from berth_api.v1.submit_pb2 import MapClusterRequest
from berth_console.api import Api
from berth_core.model import GPU

PAGE_NODES = 200  # A page of the list, and a block of a large map.
STATES = {
    "full": "Every GPU is taken, or 95% of another resource",
    "partial": "In use, with room for more",
    "free": "No GPU is taken, and under 5% of the rest",
    "stranded": "A free GPU lacks the CPU or memory to be used",
    "held": "Room is held for a job that waits",
    "cordoned": "Closed to new jobs",
    "silent": "Out of contact, or not ready",
}
_NAMES = [name.removeprefix("NODE_STATE_").lower() for name in NodeState.keys()]  # noqa: SIM118
_CLOSED = ("held", "cordoned", "silent")


class Cell(NamedTuple):
    node: Node
    state: str
    gpus: list[str]


class Survey(NamedTuple):
    """Every node's state in order of name, how many nodes and GPUs are in each state, and the chosen nodes."""

    states: list[str]
    nodes: Counter[str]
    gpus: Counter[str]
    matches: int
    cells: list[Cell]


async def survey(
    api: Api, cluster: Cluster, limit: int, skip: int = 0, state: str = "", search: str = ""
) -> Survey | None:
    """Return None if the cluster has no map now."""
    if not cluster.node_count:
        return None
    number = NodeState.Value(f"NODE_STATE_{state.upper() or 'UNSPECIFIED'}")
    wanted = NodeFilter(state=number, search=search, skip=skip, limit=limit)
    reply = await api.call(MapClusterRequest(cluster=cluster.name, filter=wanted))
    if not reply.HasField("map"):
        return None
    states = [_NAMES[each] for each in reply.map.states]
    gpus = +Counter(dict(zip(_NAMES, reply.map.gpu_counts, strict=False)))
    return Survey(states, Counter(states), gpus, reply.map.match_count, [cell_of(node) for node in reply.nodes])


def cell_of(node: Node) -> Cell:
    state, count = _NAMES[node.state] if node.state else "", len(node.gpus)
    if state == "silent":
        return Cell(node, state, [state] * count)
    taken = min(node.used.get(GPU, 0), count)
    shared = min(sum(0 < gpu.used_thousandths < 1000 for gpu in node.gpus), taken)
    stranded = min(node.stranded_gpus, count - taken)
    rest = [state if state in _CLOSED else "free"] * (count - taken - stranded)
    return Cell(node, state, ["full"] * (taken - shared) + ["partial"] * shared + ["stranded"] * stranded + rest)


def strokes(states: Iterable[str], width: int) -> dict[str, str]:
    """Return an SVG path for each state, in rows of `width`. A stroke's pattern repeats its state's mark."""
    paths = defaultdict[str, str](str)
    for (row, state), run in itertools.groupby(enumerate(states), lambda each: (each[0] // width, each[1])):
        places = list(run)
        paths[state] += f"M{places[0][0] % width} {row}h{len(places)}"
    return paths
