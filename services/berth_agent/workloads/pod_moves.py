"""Moves of workload pods: keeps room on the target, evicts the pod, and follows its replacement."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from berth_agent.cluster import Cluster
from berth_agent.runs import Runs
from berth_agent.servicer import AgentPlugins
from berth_api.v1 import workloads_pb2 as pb
from berth_connectors.durable import write_atomically
from berth_connectors.workloads import Denial, WorkloadPod, Workloads
from berth_core.cache.what_if import Load, without
from berth_core.errors import InputError
from berth_core.model import Hold, Shape
from berth_core.placement.diagnosis import counted
from berth_runtime.plugin_loader import PerPool

log = logging.getLogger(__name__)

_LEASE_SECONDS = 600.0


class _Move(msgspec.Struct):
    plan_id: int
    uid: str
    target: str
    hold_id: int  # Negative, and so no job's.
    name: str = ""
    source: str = ""
    lineage: str = ""
    shape: Shape = Shape(())
    budget: str = ""
    evicted: bool = False
    replacement: str = ""  # Its UID.
    finished: bool = False
    failure: str = ""

    @property
    def is_open(self) -> bool:
        return not (self.finished or self.failure)


class PodMoves:
    """The moves are on disk before any eviction, so that an agent that restarts still sends replacements on."""

    def __init__(
        self, cluster: Cluster, runs: Runs, workloads: Workloads, plugins: PerPool[AgentPlugins], path: Path
    ) -> None:
        self._cluster = cluster
        self._runs = runs
        self._workloads = workloads
        self._plugins = plugins
        self._path = path
        self._moves = {move.uid: move for move in _load(path)}
        self._saved = self._encode()
        self._asked_at = dict.fromkeys(self._moves, time.monotonic())
        self._by_replacement: dict[str, _Move] = {}
        self._reserved: set[str] = set()  # Replacements whose own room has taken the place of their hold.
        self._holds: dict[str, Hold] = {}
        self._turn, self._saving = asyncio.Lock(), asyncio.Lock()
        self._keep_room()

    def __len__(self) -> int:
        return len(self._moves)

    async def advance(self, plan_id: int, wanted: Sequence[pb.PodMove]) -> list[pb.PodMoveStatus]:
        async with self._turn:
            self.follow()
            if new := [each for each in wanted if self._is_new(plan_id, each)]:
                await self._begin(plan_id, new)
            self._asked_at |= {each.uid: time.monotonic() for each in wanted}
            moves = [self._moves[each.uid] for each in wanted]
            await self.save()
            denials = await self._evict([move for move in moves if move.is_open and not move.evicted])
            self.follow()
            await self.save()
            return [self._status(move, denials.get(move.uid)) for move in moves]

    async def release(self, plan_id: int) -> None:
        async with self._turn:
            self._drop([uid for uid, move in self._moves.items() if move.plan_id == plan_id])
            self._keep_room()
            await self.save()

    def follow(self) -> None:
        """Catch up with the pods."""
        if not self._moves or self._cluster.stale:
            return
        self._drop([uid for uid, asked_at in self._asked_at.items() if time.monotonic() - asked_at > _LEASE_SECONDS])
        pods = self._workloads.pods
        taken = {move.replacement for move in self._moves.values()}
        spare: dict[str, list[str]] = {}
        for pod in self._workloads.unbound.values():
            if pod.uid not in taken and not self._cluster.cache.node_of(pod.uid):
                spare.setdefault(pod.lineage, []).append(pod.uid)
        for move in self._moves.values():
            if not move.is_open:
                continue
            # One watch shows both, so a pod is seen to leave before its replacement is seen to come.
            if not move.replacement and (move.uid not in pods or pods[move.uid].leaving):
                move.evicted = True
                move.replacement = spare[move.lineage].pop(0) if spare.get(move.lineage) else ""
            if not move.replacement:
                continue
            new = pods.get(move.replacement)
            if new is None or new.leaving:
                move.failure = f"the replacement of {move.name} ended or was deleted before it was ready"
            elif new.node not in ("", move.target):
                move.failure = f"the replacement {new.name} was bound to {new.node} by someone else"
            else:
                move.finished = new.ready and move.uid not in pods
        self._keep_room()

    def hold_for(self, replacement: str) -> Hold | None:
        move = self._by_replacement.get(replacement)
        return self._holds.get(move.uid) if move else None

    def note_reserved(self, replacement: str) -> None:
        self._reserved.add(replacement)
        self._keep_room()

    def note_refused(self, replacement: str, reason: str) -> None:
        if move := self._by_replacement.get(replacement):
            move.failure = f"the replacement of {move.name} cannot be bound: {reason}"
            self._keep_room()

    def keeps_waiting(self, replacement: WorkloadPod) -> bool:
        """Say whether a replacement may yet get onto its target. If not, its move fails, and it goes anywhere."""
        move = self._by_replacement[replacement.uid]
        move.failure = self._objection(move, replacement.shape)
        self._keep_room()
        return move.is_open

    def _is_new(self, plan_id: int, wanted: pb.PodMove) -> bool:
        known = self._moves.get(wanted.uid)
        return known is None or (known.plan_id, known.target) != (plan_id, wanted.target)

    async def _begin(self, plan_id: int, wanted: Sequence[pb.PodMove]) -> None:
        try:
            budgets, problem = await self._workloads.budgets(), ""
        except InputError as error:
            budgets, problem = [], str(error)
        covering = {uid: budget.name for budget in budgets for uid in budget.uids}
        first_id = min((move.hold_id for move in self._moves.values()), default=0) - 1
        begun = []
        for index, each in enumerate(wanted):
            move = self._moves[each.uid] = _Move(plan_id, each.uid, each.target, first_id - index)
            self._asked_at[each.uid] = time.monotonic()
            pod = self._workloads.pods.get(each.uid)
            if pod is None or pod.leaving or not pod.node:
                move.failure = "the pod has gone since the plan was made"
                continue
            move.name, move.source, move.lineage, move.shape = pod.name, pod.node, pod.lineage, pod.shape
            move.budget = covering.get(pod.uid, "")
            move.failure = problem or (pod.fixed and f"{pod.name} may not be moved: {pod.fixed}")
            begun.append(move)
        self._keep_room()
        for move in begun:
            move.failure = move.failure or self._objection(move, move.shape)
        self._keep_room()

    def _objection(self, move: _Move, shape: Shape) -> str:
        """Return why the target would not do even after all that may be making way has left."""
        cache, pods = self._cluster.cache, self._workloads.pods
        row = int(cache.rows([move.target])[0])
        if row < 0:
            return f"the node {move.target} is gone"
        going = {uid for uid, other in self._moves.items() if other.is_open} | {move.uid}
        going |= {uid for uid, pod in pods.items() if pod.leaving}
        # Which of the runs there a plan is about to stop is known only to the ledger.
        going |= {uid for _, uid, _ in self._runs.started() if cache.node_of(uid) == move.target}
        nodes = self._cluster.view(frozenset([move.hold_id]))
        nodes = without(nodes, Load.of(list(cache.locate(going).values()), nodes.resources))
        rejections = self._plugins[shape.rules.pool].checks.rejections(shape, nodes)
        found = next((each for each in rejections if each.nodes[row]), None)
        return counted(f"the target {move.target}", found.reason, singular=True) if found else ""

    async def _evict(self, moves: Sequence[_Move]) -> dict[str, Denial]:
        """Evict those that the budgets allow, but none whose target is to be left by a pod that cannot go."""
        denials: dict[str, Denial] = {}
        if {move.source for move in moves} & {move.target for move in moves}:
            denials = await self._workloads.evict([move.uid for move in moves], dry_run=True)
            while stuck := _held_up(moves, denials):
                denials |= stuck
        if allowed := [move.uid for move in moves if move.uid not in denials]:
            self._cluster.require_ready()
            denials |= await self._workloads.evict(allowed)
        for move in moves:
            if (denial := denials.get(move.uid)) is None:
                move.evicted = True
            elif not denial.passing:
                move.failure = f"{move.name} cannot be evicted: {denial.message}"
        return denials

    def _status(self, move: _Move, denial: Denial | None) -> pb.PodMoveStatus:
        new = self._workloads.pods.get(move.replacement)
        status = pb.PodMoveStatus(budget=move.budget, replacement=new.name if new else "")
        short = f", and {move.budget} is short of it" if move.budget and move.evicted else ""
        if move.failure:
            status.state, status.message = pb.POD_MOVE_STATE_FAILED, move.failure + short
        elif move.finished:
            status.state = pb.POD_MOVE_STATE_READY
        elif denial and not move.evicted:
            status.state, status.message = pb.POD_MOVE_STATE_WAITING, denial.message
            status.budget = denial.budget or move.budget
        elif new is None:
            status.state, status.message = pb.POD_MOVE_STATE_EVICTED, f"{move.name} has no replacement yet{short}"
        elif not new.node:
            status.state = pb.POD_MOVE_STATE_EVICTED
            status.message = f"the replacement {new.name} waits for room on {move.target}{short}"
        elif not new.ready:
            status.state = pb.POD_MOVE_STATE_BOUND
            status.message = f"the replacement {new.name} is not ready on {move.target}{short}"
        else:
            status.state, status.message = pb.POD_MOVE_STATE_BOUND, f"{move.name} has not left {move.source} yet"
        return status

    def _drop(self, uids: Iterable[str]) -> None:
        for uid in uids:
            self._moves.pop(uid, None)
            del self._asked_at[uid]

    def _keep_room(self) -> None:
        moves = [move for move in self._moves.values() if move.is_open]
        self._by_replacement = {move.replacement: move for move in moves if move.replacement}
        self._reserved &= self._by_replacement.keys()
        holds = {
            move.uid: Hold(move.hold_id, move.hold_id, move.target, move.shape)
            for move in moves
            if move.replacement not in self._reserved and not self._cluster.cache.node_of(move.replacement)
        }
        if holds != self._holds:
            self._holds = holds
            self._cluster.cache.set_pod_holds(holds.values())
            self._cluster.changed()

    def _encode(self) -> bytes:
        return msgspec.json.encode(list(self._moves.values()))

    async def save(self) -> None:
        async with self._saving:
            if (encoded := self._encode()) != self._saved:
                await asyncio.to_thread(write_atomically, self._path, encoded)
                self._saved = encoded


def _held_up(moves: Sequence[_Move], denials: dict[str, Denial]) -> dict[str, Denial]:
    staying = {move.source: denials[move.uid] for move in moves if move.uid in denials}
    return {move.uid: staying[move.target] for move in moves if move.uid not in denials and move.target in staying}


def _load(path: Path) -> list[_Move]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=list[_Move])
    except FileNotFoundError:
        return []
    except msgspec.DecodeError:
        log.warning("%s is damaged, so the pod moves that were under way will fail", path)
        return []
