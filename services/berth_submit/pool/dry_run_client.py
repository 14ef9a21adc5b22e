"""Asks the agents where a job that cannot start now would fit."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterable, Sequence

import grpc
import numpy as np

from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.model import Ability, decode_shape
from berth_core.placement.older_agents import newer_in, unknown
from berth_core.queue.backoff import SchedulingKey
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_sample
from berth_runtime.service import Service
from berth_submit.agents import Agents

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0


def write_pending(key: SchedulingKey, job_ids: Sequence[int]) -> pb.Seeker:
    return pb.Seeker(job_ids=job_ids, shapes=key.shapes, shape_indexes=key.shape_indexes, topology_key=key.topology_key)


async def too_old_for(agents: Agents, cluster: str, shapes: Iterable[bytes]) -> list[Ability]:
    """Return the needs that a cluster's agent cannot read. It is asked only if there may be one. Raises AioRpcError."""
    if not (needs := newer_in(shapes)):
        return []
    answer = await agents.stub(cluster).DescribeCluster(pb.DescribeClusterRequest(), timeout=_ANSWER_SECONDS)
    return unknown(needs, answer.summary.known_abilities)


class DryRunClient:
    def __init__(self, service: Service, plugins: Plugins, pool: str) -> None:
        self._agents = Agents(service)
        self._plugins = plugins
        self._filters = plugins.decision()
        self._pool = pool

    async def could_ever_fit(self, keys: Sequence[SchedulingKey]) -> list[bool]:
        """A cluster that does not answer might hold anything."""
        if self._filters.reads_nodes and len(keys) > 1:  # Each has barred nodes of its own.
            return [(await self.could_ever_fit([key]))[0] for key in keys]
        seekers = [write_pending(key, [0] * len(key.shape_indexes)) for key in keys]
        question = pb.FindRoomRequest(question=pb.ROOM_QUESTION_EVER, seekers=seekers)
        answers = await asyncio.gather(*(self.ask_one(name, question) for name in self.clusters))
        return [any(each is None or each.rooms[index].nodes for each in answers) for index in range(len(keys))]

    @property
    def clusters(self) -> list[str]:
        return sorted(self._agents.clusters)

    async def ask(self, question_for: Callable[[str], pb.FindRoomRequest]) -> dict[str, pb.Room | None]:
        """Ask every cluster about one job or gang. None stands for no answer."""
        names = self.clusters
        answers = await asyncio.gather(*(self.ask_one(name, question_for(name)) for name in names))
        return {name: answer.rooms[0] if answer else None for name, answer in zip(names, answers, strict=True)}

    async def barred_by_shape(self, cluster: str, shapes: Sequence[bytes]) -> dict[bytes, list[str]]:
        """Return the nodes that the scheduler's own filters rule out. Raises AioRpcError."""
        if not self._filters.reads_nodes:
            return {}
        listing = pb.FindRoomRequest(question=pb.ROOM_QUESTION_EVER, pool=self._pool, details=True)
        details = await self._agents.stub(cluster).FindRoom(listing, timeout=_ANSWER_SECONDS)
        return {shape: self._barred(details, pb.Seeker(shapes=[shape])) for shape in shapes}

    async def ask_one(self, cluster: str, question: pb.FindRoomRequest) -> pb.FindRoomResponse | None:
        agent = self._agents.stub(cluster)
        request = pb.FindRoomRequest(pool=self._pool)
        request.MergeFrom(question)
        try:
            shapes = (shape for seeker in request.seekers for shape in seeker.shapes)
            if lacks := await too_old_for(self._agents, cluster, shapes):
                return await self._ask_without(cluster, request, set(lacks))
            if self._filters.reads_nodes:
                listing = pb.FindRoomRequest(question=request.question, pool=self._pool, details=True)
                details = await agent.FindRoom(listing, timeout=_ANSWER_SECONDS)
                try:
                    request.barred_nodes.extend(self._barred(details, request.seekers[0]))
                except Exception as error:
                    log.warning("cannot use the nodes that cluster %s lists: %r", cluster, error)
                    return None
            response: pb.FindRoomResponse = await agent.FindRoom(request, timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError:
            return None
        if not _answers(request, response):
            log.warning("cluster %s gave a malformed answer on room", cluster)
            return None
        return response

    async def _ask_without(
        self, cluster: str, request: pb.FindRoomRequest, lacks: set[Ability]
    ) -> pb.FindRoomResponse | None:
        """A seeker that needs one of these has no room there. The agent is asked about the others."""
        readable = [lacks.isdisjoint(newer_in(seeker.shapes)) for seeker in request.seekers]
        for index in reversed(range(len(readable))):
            if not readable[index]:
                del request.seekers[index]
        answer = await self.ask_one(cluster, request) if request.seekers else pb.FindRoomResponse()
        if answer is None:
            return None
        rooms = iter(answer.rooms)
        return pb.FindRoomResponse(rooms=[next(rooms) if asked else pb.Room() for asked in readable])

    def _barred(self, details: pb.FindRoomResponse, seeker: pb.Seeker) -> list[str]:
        sample = read_sample(details.nodes, self._plugins)
        if sample.details is None:
            return []
        nodes = sample.nodes()
        barred = np.zeros(len(nodes), dtype=bool)
        for shape in seeker.shapes:
            if (allowed := self._filters.allowed(decode_shape(shape), nodes)) is not None:
                barred |= ~allowed
        return [sample.names[row] for row in np.flatnonzero(barred).tolist()]


def _answers(request: pb.FindRoomRequest, response: pb.FindRoomResponse) -> bool:
    """Say whether each seeker has a room, with a node for each job or none, and only victims that were shown."""
    return len(response.rooms) == len(request.seekers) and all(
        len(room.nodes) in (0, len(seeker.shape_indexes))
        and "".join(room.nodes).isprintable()
        and len(set(room.victims)) == len(room.victims)
        and max(room.victims, default=-1) < len(request.victims)
        and not math.isnan(room.shortfall + room.start_in)
        for seeker, room in zip(request.seekers, response.rooms, strict=True)
    )
