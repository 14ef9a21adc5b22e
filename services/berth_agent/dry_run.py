"""Answers FindRoom from the node cache."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from berth_agent.cluster import Cluster
from berth_api.v1 import attempt_pb2
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_connectors.interface import Connector
from berth_core.cache.what_if import Load, keeping, with_only, without
from berth_core.errors import InputError
from berth_core.framework.node_table import Nodes
from berth_core.model import Hold, Shape, decode_shape
from berth_core.placement.dry_run import Finder, Room, Seeker, Victims
from berth_core.placement.pipeline import Pipeline

# Returns a shape as the cluster sees it, and what the cluster has against it, if anything.
Admit = Callable[[bytes], tuple[Shape, str]]
_TURN_SECONDS = 0.01  # After this long, the other pools' calls get their turn.


class _Picture(NamedTuple):
    """What all of a request's seekers share, for one version of the cache. Its views have no holds."""

    counter: int
    nodes: Nodes
    emptied: Nodes
    victims: Victims
    grown: Nodes | None  # For EVER, in a cluster that can grow.


def admit(connector: Connector, encoded: bytes) -> tuple[Shape, str]:
    shape = decode_shape(encoded)
    admitted = connector.admit(shape)
    return (shape, admitted) if isinstance(admitted, str) else (admitted, "")


def read_holds(messages: Iterable[attempt_pb2.Hold], admit: Admit) -> list[Hold]:
    return [Hold(each.job_id, each.gang_id or each.job_id, each.node, admit(each.shape)[0]) for each in messages]


async def find_room(cluster: Cluster, pipeline: Pipeline, admit: Admit, request: pb.FindRoomRequest) -> list[Room]:
    if request.question == pb.ROOM_QUESTION_UNSPECIFIED:
        raise InputError("the request asks no question; set one")
    cache, barred, holds = cluster.cache, frozenset(request.barred_nodes), read_holds(request.holds, admit)

    def answer(message: pb.Seeker, picture: _Picture) -> Room:
        admitted = [admit(shape) for shape in message.shapes]
        if not message.shape_indexes or any(objection for _, objection in admitted):
            return Room()
        seeker = Seeker([shape for shape, _ in admitted], message.shape_indexes, message.topology_key)
        if request.question == pb.ROOM_QUESTION_EVER:
            room = Finder(pipeline, seeker, picture.emptied, barred).now()
            if not room.nodes and picture.grown and len(seeker.members) == 1:  # A gang makes no cluster grow.
                return Finder(pipeline, seeker, picture.grown).now()
            return room
        kept = cache.kept(frozenset(message.job_ids), holds)
        finder = Finder(pipeline, seeker, keeping(picture.nodes, kept), barred)
        if request.question == pb.ROOM_QUESTION_SOONEST:
            return finder.soonest(keeping(picture.emptied, kept))
        return finder.preempting(picture.victims)

    rooms = []
    picture, turn_began = _take_picture(cluster, request), time.monotonic()
    for seeker in request.seekers:
        if time.monotonic() - turn_began > _TURN_SECONDS:
            await asyncio.sleep(0)
            if picture.counter != cache.counter:
                picture = _take_picture(cluster, request)
            turn_began = time.monotonic()
        rooms.append(answer(seeker, picture))
    return rooms


def _take_picture(cluster: Cluster, request: pb.FindRoomRequest) -> _Picture:
    cache, now = cluster.cache, time.monotonic()
    nodes = cache.at_best(now) if request.question == pb.ROOM_QUESTION_EVER else cache.actual(now)

    def load(keys: Iterable[str]) -> Load:
        return Load.of(list(cache.locate(keys).values()), nodes.resources)

    leaving = frozenset(request.leaving_uids)
    places = {uid: index for index, victim in enumerate(request.victims) for uid in victim.uids if uid not in leaving}
    runs = cache.locate(places)
    indexes = np.array([places[uid] for uid in runs], dtype=np.int64)
    victims = Victims(Load.of(list(runs.values()), nodes.resources), indexes)
    emptied = nodes if request.question == pb.ROOM_QUESTION_PREEMPT else with_only(nodes, load(cluster.foreign_pods))
    growing = cluster.growing if request.question == pb.ROOM_QUESTION_EVER else None
    grown = growing.at_best(emptied, now) if growing else None
    return _Picture(cache.counter, without(nodes, load(leaving)) if leaving else nodes, emptied, victims, grown)
