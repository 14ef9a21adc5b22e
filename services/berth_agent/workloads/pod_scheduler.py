"""Places the pods that name Berth as their scheduler, with the filters, scores and room that jobs have."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from berth_agent.cluster import Cluster
from berth_agent.servicer import AgentPlugins
from berth_agent.workloads.pod_moves import PodMoves
from berth_connectors.workloads import WorkloadPod, Workloads
from berth_core.errors import UnavailableError
from berth_core.model import Shape
from berth_core.placement.diagnosis import diagnose, merge, summarise
from berth_core.placement.pipeline import own_fitness, room_scores
from berth_core.placement.reserve import take_room
from berth_core.placement.sampling import TIE_BREAK, eligible_nodes
from berth_runtime.plugin_loader import PerPool
from berth_runtime.tasks import wait_for_event

_ROUND_GAP_SECONDS = 0.05  # A busy cluster changes all the time, and its jobs must not pay for that.
_RETRY_SECONDS = 2.0
_TURN_SECONDS = 0.01


class _Note(NamedTuple):
    message: str
    at: float


class PodScheduler:
    """A pod's room is taken under its UID, so the resident that the watch then shows takes its place."""

    def __init__(
        self,
        cluster: Cluster,
        workloads: Workloads,
        moves: PodMoves,
        plugins: PerPool[AgentPlugins],
        settle: Callable[[], None],
    ) -> None:
        self._cluster = cluster
        self._workloads = workloads
        self._moves = moves
        self._plugins = plugins
        self._settle = settle
        self._random = np.random.default_rng()
        self._reserved: dict[str, str] = {}  # The node, until the pod is seen to be bound or gone.
        self._sent: dict[str, float] = {}
        self._forbidden: dict[str, _Note] = {}
        self._explained: dict[str, float] = {}

    async def run(self) -> None:
        with self._cluster.watching() as changed:
            self._workloads.on_change = changed.set
            while True:
                self._forget_settled()
                self._moves.follow()
                if self._workloads.unbound and not self._cluster.problem:
                    await self._round()
                await asyncio.sleep(_ROUND_GAP_SECONDS)
                await wait_for_event(changed, _RETRY_SECONDS if self._workloads.unbound or self._moves else None)

    def _forget_settled(self) -> None:
        unbound = self._workloads.unbound
        for uid in self._reserved.keys() - unbound.keys():
            self._release(uid)
        for notes in (self._forbidden, self._explained):
            for uid in notes.keys() - unbound.keys():
                del notes[uid]

    def _release(self, uid: str) -> None:
        del self._reserved[uid]
        self._sent.pop(uid, None)
        if uid not in self._cluster.foreign_pods:
            self._cluster.cache.remove([uid])
            self._cluster.changed()

    async def _round(self) -> None:
        unbound = self._workloads.unbound
        reasons: dict[str, str] = {}
        unfitting: dict[Shape, str] = {}
        turn_began = time.monotonic()
        self._settle()
        for uid in sorted(unbound, key=lambda uid: -unbound[uid].priority):
            if time.monotonic() - turn_began > _TURN_SECONDS:
                await asyncio.sleep(0)
                self._moves.follow()
                self._settle()
                turn_began = time.monotonic()
            if self._cluster.problem:
                return
            if uid in unbound and uid not in self._reserved and (reason := self._place(unbound[uid], unfitting)):
                reasons[uid] = reason
        await self._moves.save()  # Once a replacement is bound, nothing else tells it from its siblings.
        now = time.monotonic()
        await asyncio.gather(
            *(self._bind(uid) for uid in self._reserved if now - self._sent.get(uid, -np.inf) > _RETRY_SECONDS),
            *(self._explain(uid, reason) for uid, reason in reasons.items()),
        )

    def _place(self, pod: WorkloadPod, unfitting: dict[Shape, str]) -> str:
        """Take room for a pod, or return why there is none."""
        if pod.obstacle:
            return pod.obstacle
        if (note := self._forbidden.get(pod.uid)) and time.monotonic() - note.at < _RETRY_SECONDS:
            return note.message
        if hold := self._moves.hold_for(pod.uid):
            if not (conflict := self._take(pod, hold.node, frozenset([hold.job_id]))):
                self._moves.note_reserved(pod.uid)
                return ""
            if self._moves.keeps_waiting(pod):
                return f"it waits for {hold.node}, to which a plan moves it: {conflict}"
        if pod.shape not in unfitting and (reason := self._take_best(pod)):
            unfitting[pod.shape] = reason
        return unfitting.get(pod.shape, "")

    def _take_best(self, pod: WorkloadPod) -> str:
        pipeline, nodes = self._plugins[pod.shape.rules.pool].sampling, self._cluster.view()
        (eligible,), request = eligible_nodes(pipeline, [pod.shape], nodes)
        if not eligible.any():
            return summarise(merge(diagnose(pipeline.rejections(pod.shape, nodes), nodes).counts))
        fitness = own_fitness([pod.shape])
        scores = room_scores(pipeline.room_scorers, nodes.resources, request, nodes.capacity, nodes.free, fitness)[0]
        scores = scores[eligible] + pipeline.fixed_scores(pod.shape, nodes, eligible)
        best = np.flatnonzero(eligible)[np.argmax(scores + self._random.random(len(scores)) * TIE_BREAK)]
        return self._take(pod, nodes.catalog.nodes[best].name, frozenset())

    def _take(self, pod: WorkloadPod, node: str, holders: frozenset[int]) -> str:
        checks, cache = self._plugins[pod.shape.rules.pool].checks, self._cluster.cache
        if conflicts := take_room(cache, checks, [pod.uid], [node], [pod.shape], time.monotonic(), holders):
            return conflicts[0]
        self._reserved[pod.uid] = node
        self._cluster.changed()
        return ""

    async def _bind(self, uid: str) -> None:
        self._sent[uid] = time.monotonic()
        with contextlib.suppress(UnavailableError):  # It may be bound all the same, so it keeps its room.
            if refusal := await self._workloads.bind(uid, self._reserved[uid]):
                self._forbidden[uid] = _Note(refusal, time.monotonic())
                self._release(uid)
                self._moves.note_refused(uid, refusal)

    async def _explain(self, uid: str, reason: str) -> None:
        # The figures in a reason change with every job that starts or ends.
        if time.monotonic() - self._explained.get(uid, -np.inf) > _RETRY_SECONDS:
            self._explained[uid] = time.monotonic()
            with contextlib.suppress(UnavailableError):
                await self._workloads.explain(uid, reason)
