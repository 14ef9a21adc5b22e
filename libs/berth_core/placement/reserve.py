"""The agent's commit pipeline: takes room for runs, one after another, unless they are in conflict."""

from collections.abc import Sequence, Set

import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.framework.fit import fits, request_matrix
from berth_core.framework.node_table import Ints, Mask, Nodes
from berth_core.model import Shape
from berth_core.placement.diagnosis import counted
from berth_core.placement.pipeline import Pipeline


def take_room(
    cache: NodeCache,
    pipeline: Pipeline,
    keys: Sequence[str],
    names: Sequence[str],
    shapes: Sequence[Shape],
    now: float,
    holders: Set[int] = frozenset(),
) -> dict[int, str]:
    """Charge each run to its node under its key. Return the conflicts by index; those take nothing.

    The runs may use the room that is kept for the jobs in `holders`.
    """
    rows = cache.rows(names)
    clear = _clear_together(pipeline, cache.view(now, holders), rows, shapes)
    if clear.all():
        cache.add(keys, names, shapes, now)
        return {}
    taken = np.flatnonzero(clear).tolist()
    cache.add([keys[i] for i in taken], [names[i] for i in taken], [shapes[i] for i in taken], now)

    conflicts = {}
    rest = np.flatnonzero(~clear).tolist()
    # The view's residents follow the cache. Its room is a copy, which is kept up here, so that one view serves all.
    nodes = cache.view(now, holders)
    requests, unlisted = request_matrix([shapes[index] for index in rest], nodes.resources)
    unfit = {rest[place] for place in unlisted}
    for index, row, asked in zip(rest, rows[rest].tolist(), requests.T, strict=True):
        if row < 0:
            conflicts[index] = "the node is gone"
            continue
        shape = shapes[index]
        if index in unfit or not fits(asked, nodes.free[:, row]) or not pipeline.allows(shape, nodes, row):
            found = next((found for found in pipeline.rejections(shape, nodes) if found.nodes[row]), None)
            if found is not None:
                conflicts[index] = counted("the node", found.reason, singular=True)
                continue
        cache.add_one(keys[index], names[index], shape, asked, now)
        nodes.free[:, row] -= asked
        nodes.idle_seconds[row] = 0
    return conflicts


def take_room_together(
    cache: NodeCache,
    pipeline: Pipeline,
    keys: Sequence[str],
    names: Sequence[str],
    shapes: Sequence[Shape],
    now: float,
    holders: Set[int] = frozenset(),
) -> dict[int, str]:
    """Like `take_room`, for a gang: if one member is in conflict then all are, and nothing is taken."""
    waiting = list(range(len(keys)))
    while waiting:  # A rule between members may let one in only after another.
        some = [keys[i] for i in waiting], [names[i] for i in waiting], [shapes[i] for i in waiting]
        conflicts = take_room(cache, pipeline, *some, now, holders)
        if len(conflicts) == len(waiting):
            cache.remove(keys)
            rank = waiting[0]
            return dict.fromkeys(range(len(keys)), f"for rank {rank} on {names[rank]}, {conflicts[0]}")
        waiting = [waiting[index] for index in conflicts]
    return {}


def _clear_together(pipeline: Pipeline, nodes: Nodes, rows: Ints, shapes: Sequence[Shape]) -> Mask:
    """Find the runs that pass in any order, which is nearly all, so that only the rest go one by one."""
    clear = rows >= 0
    if not clear.any():
        return clear
    distinct: dict[Shape, int] = {}
    columns = np.array([distinct.setdefault(shape, len(distinct)) for shape in shapes])
    listed = list(distinct)
    requests, unlisted = request_matrix(listed, nodes.resources)
    in_turn = np.zeros(len(listed), dtype=bool)
    in_turn[unlisted] = True
    for group in pipeline.alike(listed):
        shape = listed[group[0]]
        if pipeline.looks_at_load(shape, nodes):
            in_turn[group] = True
        elif (allowed := pipeline.allowed(shape, nodes)) is not None:
            clear &= ~np.isin(columns, group) | allowed[rows]
    clear &= ~in_turn[columns]
    if not clear.any():
        return clear
    asked = requests[:, columns]
    clear &= fits(asked, nodes.free[:, rows])

    touched, places = np.unique(rows, return_inverse=True)
    totals = np.zeros((len(nodes.resources), len(touched)), dtype=np.int64)
    for total, amounts in zip(totals, asked, strict=True):
        np.add.at(total, places[clear], amounts[clear])
    roomy = fits(totals, nodes.free[:, touched])
    roomy[places[~clear]] = False  # Keep the order among all the runs of a node.
    return roomy[places]
