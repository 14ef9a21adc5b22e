"""Lays out a directed graph in layers from left to right, for the macro `draw` of graphs.html."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from statistics import fmean
from typing import NamedTuple

MAX_NODES = 200
MAX_EDGES = 600
_MAX_LANES = 2000  # Past it, an edge that skips layers runs behind their boxes.
_WIDTH, _HEIGHT, _LANE, _GAP_X, _GAP_Y, _MARGIN = 200, 48, 4, 56, 12, 4


class Node(NamedTuple):
    """`state` is a class of console.css. The second line is `note`, or else the state."""

    id: str
    label: str
    state: str = ""
    link: str = ""
    note: str = ""


class Box(NamedTuple):
    node: Node
    x: int
    y: int
    after: list[str]  # The labels of the nodes that point to it, for those who cannot see the arrows.


class Graph(NamedTuple):
    boxes: list[Box]
    arrows: list[str]  # SVG paths.
    width: int
    height: int
    nodes_left_out: int
    edges_left_out: int
    box_width: int = _WIDTH
    box_height: int = _HEIGHT


def lay_out(nodes: Sequence[Node], edges: Iterable[tuple[str, str]]) -> Graph:
    """Place the first MAX_NODES nodes. An edge is a pair of ids, and is dropped unless it joins two of them."""
    shown = nodes[:MAX_NODES]
    index = {node.id: place for place, node in enumerate(shown)}
    joins = list(dict.fromkeys((index[a], index[b]) for a, b in edges if a != b and a in index and b in index))
    depth = _depths(len(shown), joins[:MAX_EDGES])
    routes = []  # The boxes and lanes of each edge, from its tail. Lanes are numbered after the nodes.
    for tail, head in joins[:MAX_EDGES]:
        skipped = range(depth[tail], depth[head], 1 if depth[tail] < depth[head] else -1)[1:]
        lanes = range(len(depth), len(depth) + len(skipped) * (len(depth) + len(skipped) <= _MAX_LANES))
        depth.extend(skipped[: len(lanes)])
        routes.append([tail, *lanes, head])
    sizes = [_HEIGHT] * len(shown) + [_LANE] * (len(depth) - len(shown))
    middles = _middles(depth, sizes, routes)
    lefts = [_MARGIN + layer * (_WIDTH + _GAP_X) for layer in depth]
    after = defaultdict(list)
    for tail, head in joins[:MAX_EDGES]:
        after[head].append(shown[tail].label)
    return Graph(
        [Box(node, lefts[n], middles[n] - _HEIGHT // 2, after[n]) for n, node in enumerate(shown)],
        [_path([(lefts[n], middles[n]) for n in route]) for route in routes],
        max(lefts, default=0) + _WIDTH + _MARGIN,
        max(middles, default=0) + _HEIGHT // 2 + _MARGIN,
        len(nodes) - len(shown),
        len(joins[MAX_EDGES:]),
    )


def _depths(count: int, edges: list[tuple[int, int]]) -> list[int]:
    """Return each node's layer. In a ring, the edge into its first node points backwards."""
    before: dict[int, set[int]] = {node: set() for node in range(count)}
    for tail, head in edges:
        before[head].add(tail)
    while True:
        try:
            order = list(TopologicalSorter(before).static_order())
            break
        except CycleError as error:
            tail, head = min(itertools.pairwise(error.args[1]), key=lambda edge: edge[1])
            before[head].remove(tail)
            before[tail].add(head)  # This ends, since the edge now leads to a later node.
    depth = [0] * count
    for node in order:
        depth[node] = max((depth[other] + 1 for other in before[node]), default=0)
    return depth


def _middles(depth: list[int], sizes: list[int], routes: list[list[int]]) -> list[int]:
    """Put each box and lane level with what leads to it, as far as there is room, so that few edges cross."""
    sources = defaultdict(list)
    for route in routes:
        for pair in itertools.pairwise(route):
            left, right = sorted(pair, key=depth.__getitem__)
            sources[right].append(left)
    middles = [0] * len(depth)
    for _, layer in itertools.groupby(sorted(range(len(depth)), key=depth.__getitem__), depth.__getitem__):
        top = _MARGIN
        for level, item in sorted((round(fmean([middles[n] for n in sources[item]] or [0])), item) for item in layer):
            middles[item] = max(level, top + sizes[item] // 2)
            top = middles[item] + sizes[item] // 2 + _GAP_Y
    return middles


def _path(points: list[tuple[int, int]]) -> str:
    # A backward edge runs a little lower, to stay apart from its opposite.
    leave, enter, drop = (_WIDTH, 0, 0) if points[0][0] < points[-1][0] else (0, _WIDTH, 10)
    parts = [f"M{points[0][0] + leave} {points[0][1] + drop}"]
    for (x1, y1), (x2, y2) in itertools.pairwise(points):
        bend = (x1 + x2 + _WIDTH) // 2
        parts.append(f"H{x1 + leave}C{bend} {y1 + drop} {bend} {y2 + drop} {x2 + enter} {y2 + drop}")
    return "".join(parts)
