"""Answers FindRoom from the node cache."""

import asyncio
import time
from collections.abc import Callable, Iterable, Set
from typing import NamedTuple

import numpy as np

from berth_agent.admission import Admission, Admit, Previews
from berth_agent.cluster import Cluster
from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_connectors.previews import tolerating_all
from berth_core.cache.what_if import Load, keeping, with_only, without
from berth_core.errors import InputError
from berth_core.framework.node_table import Nodes
from berth_core.model import Hold, decode_shape
from berth_core.placement.dry_run import DryRun, PendingJobs, Room, Victims
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.soonest import soonest_room

ResidentsOf = Callable[[Set[int]], dict[str, int]]
_TURN_SECONDS = 0.01  # After this long, the other pools' calls get their turn.


class _Snapshot(NamedTuple):
    """What all of a request's questions share, for one version of the cache. Its views have no holds."""

    counter: int
    nodes: Nodes
    emptied: Nodes
    victims: Victims
    grown: Nodes | None  # For EVER, in a cluster that can grow.
    arrived: Set[int]  # Jobs whose room is taken already, so that a hold would count it twice.
    leaving: Set[str]


def read_holds(messages: Iterable[attempt_pb2.Hold], admit: Admit) -> list[Hold]:
    return [
        Hold(each.job_id, each.gang_id or each.job_id, each.node, admit(each.shape).shape, each.lends)
        for each in messages
    ]


async def find_room_as_admitted(
    cluster: Cluster, pipeline: Pipeline, previews: Previews, request: pb.FindRoomRequest, residents_of: ResidentsOf
) -> list[Room]:
    """While admission has not answered for a shape, no taint makes it infeasible, and no run makes way for it."""
    expected = {shape: previews.expect(shape) for seeker in request.seekers for shape in seeker.shapes}
    rooms = await find_room(cluster, pipeline, previews.expect, request, residents_of)
    lacking = [
        shape
        for seeker, room in zip(request.seekers, rooms, strict=True)
        if not room.nodes or room.victims or room.shortfall
        for shape in seeker.shapes
    ]
    unanswered = await previews.unanswered(lacking)
    if not unanswered and all(previews.expect(shape) == expected[shape] for shape in lacking):
        return rooms

    def admit(encoded: bytes) -> Admission:
        admitted = previews.expect(encoded)
        if decode_shape(encoded) not in unanswered:
            return admitted
        if request.question == pb.ROOM_QUESTION_EVER:
            return admitted._replace(shape=tolerating_all(admitted.shape))
        may_do_harm = request.victims or request.question == pb.ROOM_QUESTION_SOONEST
        return admitted._replace(objection="admission has not answered") if may_do_harm else admitted

    return await find_room(cluster, pipeline, admit, request, residents_of)


async def find_room(
    cluster: Cluster, pipeline: Pipeline, admit: Admit, request: pb.FindRoomRequest, residents_of: ResidentsOf
) -> list[Room]:
    if request.question == pb.ROOM_QUESTION_UNSPECIFIED:
        raise InputError("the request asks no question; set one")
    cache, barred, holds = cluster.cache, frozenset(request.barred_nodes), read_holds(request.holds, admit)

    def answer(message: pb.Seeker, snapshot: _Snapshot) -> Room:
        admitted = [admit(shape) for shape in message.shapes]
        if not message.shape_indexes or any(objection for _, objection in admitted):
            return Room()
        pending = PendingJobs([shape for shape, _ in admitted], message.shape_indexes, message.topology_key)
        if request.question == pb.ROOM_QUESTION_EVER:
            room = DryRun(pipeline, pending, snapshot.emptied, barred).now()
            if not room.nodes and snapshot.grown and len(pending.members) == 1:  # A gang makes no cluster grow.
                return DryRun(pipeline, pending, snapshot.grown).now()
            return room
        now, holders = time.monotonic(), {*message.job_ids, *snapshot.arrived}
        if request.question == pb.ROOM_QUESTION_SOONEST:
            return soonest_room(
                cache,
                pipeline,
                pending,
                message.job_ids,
                now,
                emptied=snapshot.emptied,
                leaving=snapshot.leaving,
                barred=barred,
                newer=holds,
            )
        kept = cache.kept(holders, holds)
        # Nothing is stopped for a job that can borrow its room. Once runs are stopped, it counts on no loan.
        if kept and any(hold.lends for _, hold in kept.holds):
            borrowing = DryRun(pipeline, pending, cache.view(now, holders, holds, snapshot.leaving), barred)
            if (room := borrowing.now()).nodes:
                return room
        return DryRun(pipeline, pending, keeping(snapshot.nodes, kept), barred).preempting(snapshot.victims)

    shapes = {admit(shape).shape for seeker in request.seekers for shape in seeker.shapes}
    most = max((len(seeker.shape_indexes) for seeker in request.seekers), default=0) + len(holds)
    cache.expect([*shapes, *(hold.shape for hold in holds)], most)
    rooms = []
    snapshot, turn_began = _take_snapshot(cluster, request, residents_of), time.monotonic()
    for message in request.seekers:
        if time.monotonic() - turn_began > _TURN_SECONDS:
            await asyncio.sleep(0)
            if (snapshot.counter, snapshot.nodes.resources) != (cache.counter, cache.resources):
                snapshot = _take_snapshot(cluster, request, residents_of)
            turn_began = time.monotonic()
        rooms.append(answer(message, snapshot))
    return rooms


def _take_snapshot(cluster: Cluster, request: pb.FindRoomRequest, residents_of: ResidentsOf) -> _Snapshot:
    cache, now = cluster.cache, time.monotonic()
    nodes = cache.at_best(now) if request.question == pb.ROOM_QUESTION_EVER else cache.actual(now)

    def load(keys: Iterable[str]) -> Load:
        return Load.of(list(cache.locate(keys).values()), nodes.resources)

    leaving, arrived = set(request.leaving_uids), set()
    if request.question == pb.ROOM_QUESTION_PREEMPT:
        # The caller takes these jobs to be waiting, but any of them may have just been given its room.
        seekers = {job_id for seeker in request.seekers for job_id in seeker.job_ids}
        for key, job_id in residents_of(seekers.union(hold.job_id for hold in request.holds)).items():
            if job_id in seekers:
                leaving.add(key)
            elif key not in leaving:
                arrived.add(job_id)
    places = {uid: index for index, victim in enumerate(request.victims) for uid in victim.uids if uid not in leaving}
    runs = cache.locate(places)
    indexes = np.array([places[uid] for uid in runs], dtype=np.int64)
    victims = Victims(Load.of(list(runs.values()), nodes.resources), indexes)
    emptied = nodes if request.question == pb.ROOM_QUESTION_PREEMPT else with_only(nodes, load(cluster.foreign_pods))
    upcoming = cluster.upcoming if request.question == pb.ROOM_QUESTION_EVER else None
    grown = upcoming.at_best(emptied, now) if upcoming else None
    staying = without(nodes, load(leaving)) if leaving else nodes
    return _Snapshot(cache.counter, staying, emptied, victims, grown, arrived, leaving)
