"""Takes room for a batch that may have gangs among its runs."""

import itertools
from collections.abc import Sequence, Set

from berth_core.cache.node_cache import NodeCache
from berth_core.model import Shape
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room, take_room_together


def take_room_for_batch(
    cache: NodeCache,
    pipeline: Pipeline,
    keys: Sequence[str],
    names: Sequence[str],
    shapes: Sequence[Shape],
    now: float,
    holders: Set[int],
    gangs: Sequence[range],
) -> dict[int, str]:
    """Like `take_room`, where each of `gangs` gets all its room or none, and keeps no later run out if it gets none."""
    conflicts = take_room(cache, pipeline, keys, names, shapes, now, holders)
    if not conflicts or all(conflicts.keys().isdisjoint(gang) for gang in gangs):
        return conflicts
    # The rest of the batch was judged with parts of gangs in place, so it is judged again without them.
    cache.remove([key for index, key in enumerate(keys) if index not in conflicts])
    conflicts = {}
    cuts = sorted({0, len(keys), *(gang.start for gang in gangs), *(gang.stop for gang in gangs)})
    firsts = {gang.start for gang in gangs}
    for start, stop in itertools.pairwise(cuts):
        take = take_room_together if start in firsts else take_room
        found = take(cache, pipeline, keys[start:stop], names[start:stop], shapes[start:stop], now, holders)
        conflicts |= {start + index: reason for index, reason in found.items()}
    return conflicts
