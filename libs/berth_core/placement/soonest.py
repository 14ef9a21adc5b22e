"""The nodes on which a job or a gang could start first, going by the time limits of the runs."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from berth_core.cache.node_cache import NodeCache
from berth_core.cache.what_if import Load, keeping, kept_by, with_only, without
from berth_core.framework.node_table import Nodes
from berth_core.model import Hold
from berth_core.placement.dry_run import DryRun, Outlook, PendingJobs, Room
from berth_core.placement.pipeline import Pipeline

_AS_SOON_SECONDS = 0.1


def soonest_room(
    cache: NodeCache,
    pipeline: Pipeline,
    pending: PendingJobs,
    job_ids: Sequence[int],
    now: float,
    *,
    emptied: Nodes | None = None,
    leaving: Collection[str] = (),
    barred: Collection[str] = (),
    newer: Sequence[Hold] = (),
) -> Room:
    """Answer SOONEST. `emptied` is the cluster with only the pods that never leave, if it has any.

    The cache must have been told to `expect` the shapes.
    """
    nodes, kept = cache.actual(now), cache.kept(set(job_ids), newer)
    if emptied is None:
        emptied = with_only(nodes, Load.of([], nodes.resources))
    if leaving:
        nodes = without(nodes, Load.of(list(cache.locate(leaving).values()), nodes.resources))
    before = view = keeping(nodes, kept)
    first = min(job_ids, default=0)
    # As in the timetable, a younger job's hold does not put this one's start off.
    earlier = [(row, each) for row, each in kept.holds if not each.lends or each.holder_id <= first] if kept else []
    if kept and len(earlier) < len(kept.holds):
        before = keeping(nodes, kept_by(earlier, nodes.resources, len(nodes)))
    held = np.zeros(len(nodes), dtype=bool)
    held[cache.held_rows(job_ids)] = True
    outlook = Outlook(now, before, lambda among: cache.timeline(among, leaving), held)
    return DryRun(pipeline, pending, view, barred).soonest(keeping(emptied, kept), outlook)


def soonest_cluster(rooms: Mapping[str, Room], here: str) -> str | None:
    """Return the cluster whose room is ready first, or else lacks least. `here` has the hold now, and wins a tie."""
    found = {name: room for name, room in rooms.items() if room.nodes}
    if not found:
        return None
    best = min(found, key=lambda name: (found[name].start_in, found[name].shortfall, name != here))
    # Agents answer at slightly different moments, which must not move a hold back and forth.
    is_as_soon = here in found and 0 < found[here].start_in - found[best].start_in < _AS_SOON_SECONDS
    return here if is_as_soon else best
