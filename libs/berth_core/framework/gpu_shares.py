"""Room on GPUs that are shared: the rows that describe it, and how jobs take it and give it back.

Once a cluster has met a share, its resources end with GPU_SHARE and a row for each slot number. `free[GPU]` is then the
untouched devices, `free[GPU_SHARE]` the most that is free on one device, and a slot's row its free thousandths, or
WHOLE_GPU while nothing has that number. So `fits` stays a plain comparison.

Room has the resources along its first axis, once or in the stacked blocks of `lending.room_rows`. Without these rows,
each function here is the plain sum.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth_core.framework.node_table import Floats, Ints
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, WHOLE_GPU, Shape

MOST_SLOTS = 1024  # On one node, further shares each have a device to themselves.
_SLOT = "berth/gpu-slot-"


class ShareRows(NamedTuple):
    gpu: int
    share: int  # The slots' rows follow it, in the order of their numbers.
    size: int  # Of a block.

    @property
    def slots(self) -> int:
        return self.size - self.share - 1

    def blocks(self, room: Ints) -> Ints:
        """Return a view with shape (blocks, resources, ...)."""
        return room.reshape(len(room) // self.size, self.size, *room.shape[1:])


def has_share(shape: Shape) -> bool:
    return GPU_SHARE in dict(shape.requests)


def is_share_row(resource: str) -> bool:
    return resource == GPU_SHARE or resource.startswith(_SLOT)


def share_rows(resources: Sequence[str]) -> ShareRows | None:
    return _share_rows(tuple(resources)) if GPU_SHARE in resources else None


@functools.lru_cache(maxsize=64)
def _share_rows(resources: tuple[str, ...]) -> ShareRows | None:
    has_slots = resources[-1].startswith(_SLOT) and GPU in resources
    return ShareRows(resources.index(GPU), resources.index(GPU_SHARE), len(resources)) if has_slots else None


def real_resources(resources: Sequence[str]) -> tuple[str, ...]:
    """Return those that nodes list, which are the first rows of a table. Totals and reports show only these."""
    rows = share_rows(resources)
    return tuple(resources[: rows.share] if rows else resources)


def with_slots(resources: Sequence[str], slots: int) -> tuple[str, ...]:
    """Return the resources of a table with so many slots' rows. GPU must be among them."""
    return (*real_resources(resources), GPU_SHARE, *(f"{_SLOT}{slot}" for slot in range(slots)))


def widened(resources: Sequence[str], room: Ints, wider: Sequence[str]) -> Ints:
    """Return a copy of room or capacity with the rows of `wider`, which has all of these resources and more."""
    blocks, rows = len(room) // len(resources), share_rows(wider)
    wide = np.zeros((blocks, len(wider), *room.shape[1:]), dtype=np.int64)
    if rows:
        wide[:, rows.share + 1 :] = WHOLE_GPU
    wide[:, [wider.index(name) for name in resources]] = room.reshape(blocks, len(resources), *room.shape[1:])
    return settle(wider, wide.reshape(blocks * len(wider), *room.shape[1:]))


def settle(resources: Sequence[str], room: Ints) -> Ints:
    """Work out the GPU_SHARE rows from the others, in place, and return the room.

    A run keeps its device, so a later block gets the most that one device has free both now and then. Call this on
    blocks that were worked out apart and then stacked.
    """
    rows = share_rows(resources)
    return _settle(rows, room) if rows else room


def _settle(rows: ShareRows, room: Ints) -> Ints:
    blocks = rows.blocks(room)
    whole, slots = blocks[:, rows.gpu], blocks[:, rows.share + 1 :]
    untouched = np.where(whole > 0, WHOLE_GPU, 0)
    usable = np.where(slots < WHOLE_GPU, slots, untouched[:, None])
    most = np.maximum(np.minimum(usable, usable[0]).max(axis=1), np.minimum(untouched, untouched[0]))
    # With more devices in use than there are, any slot may be on one that is lost or is being waited for.
    blocks[:, rows.share] = most * (whole >= 0)
    return room


def in_slots(resources: Sequence[str], requests: Ints, slots: Ints | Sequence[int]) -> Ints:
    """Turn requests of shape (rows, runs) into amounts, which have each share in its slot's row and can be summed.

    A share with NO_SLOT, or whose slot has no row, has a device to itself.
    """
    if not (rows := share_rows(resources)):
        return requests
    amounts, numbers = requests.copy(), np.asarray(slots, dtype=np.int64)
    numbers = np.where(numbers < rows.slots, numbers, NO_SLOT)
    blocks, known = rows.blocks(amounts), np.flatnonzero(numbers != NO_SLOT)
    shares = blocks[:, rows.share].copy()
    blocks[:, rows.share] = 0
    blocks[:, rows.gpu] += (shares > 0) & (numbers == NO_SLOT)
    blocks[:, rows.share + 1 + numbers[known], known] = shares[:, known]
    return amounts


def plus(resources: Sequence[str], room: Ints, amounts: Ints) -> Ints:
    """Return `room + amounts`, for sums of what `in_slots` returns. Negative amounts take room.

    The difference between two rooms is no such sum, since it has the devices that slots took: add that plainly.
    """
    after = room + amounts
    if rows := share_rows(resources):
        old, new = rows.blocks(room)[:, rows.share + 1 :], rows.blocks(after)[:, rows.share + 1 :]
        rows.blocks(after)[:, rows.gpu] += (old < WHOLE_GPU).sum(axis=1) - (new < WHOLE_GPU).sum(axis=1)
        settle(resources, after)
    return after


def take_one(resources: Sequence[str], room: Ints, asked: Ints) -> int:
    """Take one job's requests off one node's column, in place. Return its slot, or NO_SLOT.

    A share gets the open slot with the least room that is enough, else a new one, even where that overbooks the node.
    If every slot's row is in use it gets a device to itself: `NodeCache.expect` and `widened` add rows beforehand.
    """
    if not (rows := share_rows(resources)):
        room -= asked
        return NO_SLOT
    column = room.tolist()
    slot = take_listed(rows, column, asked.tolist())
    room[:] = column
    return slot


def take_each(resources: Sequence[str], room: Ints, nodes: Ints, requests: Ints) -> Ints:
    """Do `take_one` for each column of `requests` in turn, on these columns of the room. Return the slots."""
    slots = np.full(len(nodes), NO_SLOT, dtype=np.int64)
    rows = share_rows(resources)
    if not rows:
        for left, amounts in zip(room, requests, strict=True):
            np.subtract.at(left, nodes, amounts)
    elif len(nodes):
        touched, places = np.unique(nodes, return_inverse=True)
        columns, jobs = room[:, touched].T.tolist(), zip(places.tolist(), requests.T.tolist(), strict=True)
        slots[:] = [take_listed(rows, columns[place], asked) for place, asked in jobs]
        room.T[touched] = columns
    return slots


def take_listed(rows: ShareRows, room: list[int], asked: Sequence[int]) -> int:
    """Do `take_one` on lists, which for one node is many times quicker than on arrays."""
    gpu, share, size = rows
    starts, slot = range(0, len(room), size), NO_SLOT
    if asked[share]:
        slot = _pick(rows, room, asked)
    for start in starts:
        for row in range(start, start + share):
            room[row] -= asked[row]
        if part := asked[start + share]:
            row = start + share + 1 + slot
            if slot == NO_SLOT or room[row] == WHOLE_GPU:
                room[start + gpu] -= 1
            if slot != NO_SLOT:
                room[row] -= part
    if len(starts) > 1:
        room[:] = _settle(rows, np.array(room)).tolist()
    elif room[gpu]:
        room[share] = WHOLE_GPU if room[gpu] > 0 else 0
    else:
        room[share] = max([0, *(left for left in room[share + 1 :] if left < WHOLE_GPU)])
    return slot


def _pick(rows: ShareRows, room: list[int], asked: Sequence[int]) -> int:
    gpu, share, size = rows
    if len(room) == size:
        slots, part = room[share + 1 :], asked[share]
        enough = [left for left in slots if left >= part]
        return slots.index(min(enough)) if enough else NO_SLOT
    starts = range(0, len(room), size)
    parts, untouched = asked[share::size], room[gpu::size]
    ranked = []
    for slot, lefts in enumerate(zip(*(room[start + share + 1 : start + size] for start in starts), strict=True)):
        blocks = [each for each in zip(parts, lefts, untouched, strict=True) if each[0]]
        if all(left >= part for part, left, _ in blocks):
            lacks_device = any(left == WHOLE_GPU and whole <= 0 for _, left, whole in blocks)
            ranked.append((lacks_device, lefts, slot))
    if not ranked or (min(ranked)[0] and all(whole > 0 for part, whole in zip(parts, untouched, strict=True) if part)):
        return NO_SLOT
    return min(ranked)[2]


def remainders(resources: Sequence[str], free: Ints) -> Ints:
    """Return the free thousandths of the first block's open slots, with shape (slots, ...) and 0 for the others."""
    rows = share_rows(resources)
    slots = free[rows.share + 1 : rows.size] if rows else free[:0]
    return np.where(slots < WHOLE_GPU, np.maximum(slots, 0), 0)


def count_shares(rows: ShareRows, requests: Ints, free: Ints) -> Ints:
    """Return how many of each job's share the devices would hold, with shape (blocks, jobs, nodes)."""
    blocks, parts = rows.blocks(free), np.maximum(requests[rows.share :: rows.size], 1)[:, :, None]
    counts: Ints = blocks[:, None, rows.gpu] * (WHOLE_GPU // parts)
    for slot in range(rows.share + 1, rows.size):
        left = blocks[:, None, slot]
        counts += np.where(left < WHOLE_GPU, np.maximum(left, 0), 0) // parts
    return counts * (blocks[:, None, rows.share] >= parts)


def fractional_room(resources: Sequence[str], free: Ints) -> Floats:
    """Return the real resources' rows of room or capacity, with what is left of shared devices as parts of a GPU."""
    rows = share_rows(resources)
    room = free[: rows.share if rows else len(resources)].astype(np.float64)
    if rows:
        room[rows.gpu] += remainders(resources, free).sum(axis=0) / WHOLE_GPU
    return room


def fractional_requests(resources: Sequence[str], requests: Ints) -> Floats:
    """Likewise for requests, or for the amounts of `in_slots`."""
    rows = share_rows(resources)
    asked = requests[: rows.share if rows else len(resources)].astype(np.float64)
    if rows:
        asked[rows.gpu] += requests[rows.share : rows.size].sum(axis=0) / WHOLE_GPU
    return asked
