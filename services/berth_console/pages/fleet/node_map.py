"""Sorts nodes and GPUs into the map's states, and draws many of them in few bytes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from berth_api.v1.fleet_pb2 import Cluster, Node
from berth_api.v1.submit_pb2 import ListNodesRequest
from berth_console.api import Api
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY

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
_MARGIN = 0.05  # Few nodes are filled to the byte, and on Kubernetes none is quite empty.
_MOST_GPUS = 256  # Of one node, as in Node.gpus.
_CLOSED = ("held", "cordoned", "silent")


class Cell(NamedTuple):
    node: Node
    state: str
    gpus: list[str]


@dataclass
class Survey:
    """A cluster's nodes in order of name, and how many nodes and GPUs are in each state."""

    cells: list[Cell] = field(default_factory=list)
    nodes: Counter[str] = field(default_factory=Counter)
    gpus: Counter[str] = field(default_factory=Counter)
    whole: bool = True


async def survey(api: Api, cluster: Cluster) -> Survey:
    found = Survey()
    if cluster.node_count:
        request = ListNodesRequest(cluster=cluster.name, page_size=2000, brief=cluster.node_count > PAGE_NODES)
        async for page in api.pages(request):
            cells = [cell_of(node, cluster) for node in page.nodes]
            found.cells += cells
            found.nodes.update(cell.state for cell in cells)
            found.gpus.update(itertools.chain.from_iterable(cell.gpus for cell in cells))
            found.whole &= not page.unreachable_clusters
    return found


def cell_of(node: Node, cluster: Cluster) -> Cell:
    state = _state(node, cluster)
    count = min(node.capacity.get(GPU, 0), _MOST_GPUS)
    if not count:
        return Cell(node, state, [])
    if state == "silent":
        return Cell(node, state, [state] * count)
    taken = min(node.used.get(GPU, 0), count)
    shared = min(sum(0 < gpu.used_thousandths < 1000 for gpu in node.gpus), taken)
    stranded = min(node.stranded_gpus, count - taken)
    rest = [state if state in _CLOSED else "free"] * (count - taken - stranded)
    return Cell(node, state, ["full"] * (taken - shared) + ["partial"] * shared + ["stranded"] * stranded + rest)


def _state(node: Node, cluster: Cluster) -> str:
    if not cluster.ready or node.problem not in ("", "disabled for a time"):
        return "silent"
    if cluster.cordoned or node.cordoned or node.problem:
        return "cordoned"
    if node.room_held:
        return "held"
    if node.stranded_gpus:
        return "stranded"
    capacity, used = node.capacity, node.used
    most = max((used.get(name, 0) / has for name in (CPU, MEMORY, "pods") if (has := capacity.get(name))), default=0)
    gpus = used.get(GPU, 0)
    if most >= 1 - _MARGIN or (gpus and not node.free.get(GPU) and not node.free.get(GPU_SHARE)):
        return "full"
    return "partial" if gpus or most >= _MARGIN else "free"


def strokes(states: Iterable[str], width: int) -> dict[str, str]:
    """Return an SVG path for each state, in rows of `width`. A stroke's pattern repeats its state's mark."""
    paths = defaultdict[str, str](str)
    for (row, state), run in itertools.groupby(enumerate(states), lambda each: (each[0] // width, each[1])):
        places = list(run)
        paths[state] += f"M{places[0][0] % width} {row}h{len(places)}"
    return paths
