"""The agent's commit pipeline: takes room for runs, one after another, unless they are in conflict."""

from collections.abc import Sequence, Set
from typing import NamedTuple

import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.framework.fit import fits, request_matrix
from berth_core.framework.gpu_shares import settle, share_rows, take_each
from berth_core.framework.lending import room_rows, start_times
from berth_core.framework.node_table import Ints, Mask, Nodes
from berth_core.model import NO_SLOT, Shape
from berth_core.placement.diagnosis import counted
from berth_core.placement.pipeline import Pipeline


class _Runs(NamedTuple):
    shapes: list[Shape]  # The distinct ones.
    unlisted: list[int]  # Those of them that ask for a resource that no node has.
    columns: Ints  # Each run's index in `shapes`.
    requests: Ints  # A column for each run.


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

    The runs may use the room that is kept for the jobs in `holders`. The cache has each share's slot.
    """
    cache.expect_on(names, shapes)
    return _take(cache, pipeline, keys, names, shapes, now, cache.view(now, holders))


def _take(
    cache: NodeCache,
    pipeline: Pipeline,
    keys: Sequence[str],
    names: Sequence[str],
    shapes: Sequence[Shape],
    now: float,
    nodes: Nodes,
) -> dict[int, str]:
    """Unless all runs are taken, the view is kept up. A new one would count a holder's runs beside its hold."""
    rows, lending, times = cache.rows(names), nodes.lending, start_times(nodes.lending)
    distinct: dict[Shape, int] = {}
    columns = np.array([distinct.setdefault(shape, len(distinct)) for shape in shapes], dtype=np.int64)
    requests, unlisted = request_matrix(list(distinct), nodes.resources, times)
    requests = requests[:, columns]
    clear = _clear_together(pipeline, nodes, rows, _Runs(list(distinct), unlisted, columns, requests), times)
    shares, slots = share_rows(nodes.resources), list[int]()
    if shares:
        clear, slots = _clear_devices(nodes, rows, requests, clear, times)
    if clear.all():
        cache.add(keys, names, shapes, now, slots)
        return {}
    taken = np.flatnonzero(clear).tolist()
    cache.add([keys[i] for i in taken], [names[i] for i in taken], [shapes[i] for i in taken], now, slots)

    conflicts = {}
    rest = np.flatnonzero(~clear).tolist()
    # The view's residents follow the cache. Its room is a copy, which is kept up here, so that one view serves all.
    amounts, unfit = requests[: len(nodes.resources)], np.isin(columns, unlisted).tolist()
    nodes.idle_seconds[rows[taken]] = 0
    if shares:
        _take_devices(nodes, rows[taken], requests[:, taken], times)
    else:
        np.subtract.at(nodes.free.T, rows[taken], amounts.T[taken])
        if lending:
            lending.charge(rows[taken], amounts[:, taken], [shapes[i].seconds for i in taken])
    for index, row in zip(rest, rows[rest].tolist(), strict=True):
        if row < 0:
            conflicts[index] = "the node is gone"
            continue
        shape, asked, slot = shapes[index], amounts[:, index], NO_SLOT
        room = _room(nodes, rows[index : index + 1], times)[:, 0] if lending else nodes.free[:, row]
        roomy = not unfit[index] and fits(requests[:, index], room)
        if not roomy or not pipeline.allows(shape, nodes, row):
            found = next((found for found in pipeline.rejections(shape, nodes) if found.nodes[row]), None)
            if found is not None or not roomy:
                conflicts[index] = counted("the node", found.reason if found else "have too little room", singular=True)
                continue
        if shares:
            slot = _take_devices(nodes, rows[index : index + 1], requests[:, index : index + 1], times).item()
            if slot == NO_SLOT and asked[shares.share]:  # Runs and holds have every number that has a row.
                slot = cache.slot_beyond_rows(names[index])
        else:
            nodes.free[:, row] -= asked
            if lending:
                lending.charge(rows[index : index + 1], asked[:, None], [shape.seconds])
        cache.add_one(keys[index], names[index], shape, asked, now, slot)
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
    cache.expect_on(names, shapes)
    waiting, nodes = list(range(len(keys))), cache.view(now, holders)
    while waiting:  # A rule between members may let one in only after another.
        some = [keys[i] for i in waiting], [names[i] for i in waiting], [shapes[i] for i in waiting]
        conflicts = _take(cache, pipeline, *some, now, nodes)
        if len(conflicts) == len(waiting):
            cache.remove(keys)
            rank = waiting[0]
            return dict.fromkeys(range(len(keys)), f"for rank {rank} on {names[rank]}, {conflicts[0]}")
        waiting = [waiting[index] for index in conflicts]
    return {}


def _room(nodes: Nodes, rows: Ints, times: Sequence[float]) -> Ints:
    if nodes.lending is None:
        return nodes.free[:, rows]
    return settle(nodes.resources, room_rows(nodes.free[:, rows], nodes.lending.on(rows), times))


def _take_devices(nodes: Nodes, rows: Ints, requests: Ints, times: Sequence[float]) -> Ints:
    """Take runs off a view that has the rows of shares, and return their slots."""
    touched, places = np.unique(rows, return_inverse=True)
    room = _room(nodes, touched, times)
    slots = take_each(nodes.resources, room, places, requests)
    if lending := nodes.lending:
        room, left = lending.on(touched).split(room, times)
        lending.spare[:, touched] = left.spare
    nodes.free[:, touched] = room
    return slots


def _clear_devices(
    nodes: Nodes, rows: Ints, requests: Ints, clear: Mask, times: Sequence[float]
) -> tuple[Mask, list[int]]:
    """Leave out the runs of nodes that have too few devices for them all. Return the others, and their slots."""
    shares = share_rows(nodes.resources)
    assert shares is not None
    touched, places = np.unique(rows[clear], return_inverse=True)
    room, asked = _room(nodes, touched, times), requests[:, clear]
    slots = take_each(nodes.resources, room, places, asked)
    short: Mask = shares.blocks(room)[:, shares.gpu].min(axis=0) < 0
    short[places[(slots == NO_SLOT) & (asked[shares.share] > 0)]] = True
    still = clear.copy()
    still[clear] = ~short[places]
    return still, slots[~short[places]].tolist()


def _clear_together(pipeline: Pipeline, nodes: Nodes, rows: Ints, runs: _Runs, times: Sequence[float]) -> Mask:
    """Find the runs that pass in any order, which is nearly all, so that only the rest go one by one."""
    clear = rows >= 0
    if not clear.any():
        return clear
    listed, unlisted, columns, asked = runs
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
    clear &= fits(asked, _room(nodes, rows, times))

    touched, places = np.unique(rows, return_inverse=True)
    totals = np.zeros((len(asked), len(touched)), dtype=np.int64)
    for total, amounts in zip(totals, asked, strict=True):
        np.add.at(total, places[clear], amounts[clear])
    if shares := share_rows(nodes.resources):  # These are no sum.
        shares.blocks(totals)[:, shares.share] = 0
    roomy = fits(totals, _room(nodes, touched, times))
    roomy[places[~clear]] = False  # Keep the order among all the runs of a node.
    return roomy[places]
