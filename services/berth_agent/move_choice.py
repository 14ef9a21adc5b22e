"""The MoveChoice service's calls, which plan on a copy of the node cache."""

import asyncio
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

from berth_agent.admission import admit
from berth_agent.cluster import Cluster
from berth_agent.dry_run import read_holds
from berth_api.v1 import attempt_pb2
from berth_api.v1 import move_choice_pb2 as pb
from berth_connectors.interface import Connector
from berth_connectors.workloads import Budget
from berth_core.cache.what_if import Load, keeping, without
from berth_core.errors import InputError
from berth_core.framework.node_table import Nodes
from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant
from berth_core.moves.planning.proposals import Proposal, consolidate, drain, make_room
from berth_core.moves.planning.validation import check_moves
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.pipeline import Pipeline
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import PerPool
from berth_runtime.server.grpc_server import Context

_FIXED_LISTED = 1000


class MoveChoiceServicer:
    def __init__(self, cluster: Cluster, connector: Connector, config: Config) -> None:
        self._cluster = cluster
        self._connector = connector
        self._config = config
        self._admit = partial(admit, connector)
        self._checks = self._new_pipelines()
        self._planning = asyncio.Lock()

    async def ProposeMoves(self, request: pb.ProposeMovesRequest, context: Context) -> pb.ProposeMovesResponse:
        if bool(request.drain_nodes) + bool(request.seeker.shape_indexes) + request.consolidate != 1:
            raise InputError("set exactly one of drain_nodes, seeker and consolidate")
        admitted = [self._admit(shape) for shape in request.seeker.shapes]
        if objection := next((objection for _, objection in admitted if objection), ""):
            return pb.ProposeMovesResponse(gain=f"the cluster would not take it anyway: {objection}")
        workloads = self._connector.workloads
        async with self._planning:
            covering = _tightest(await workloads.budgets()) if workloads else {}
            self._cluster.require_ready()
            self._cluster.cache.expect([shape for shape, _ in admitted], len(request.seeker.shape_indexes))
            leaving = self._leaving(request.leaving_uids)
            occupants, pod_names = self._occupants(request, covering, leaving)
            budgets: dict[str, int] = {}
            for each in occupants:
                if not each.fixed and (budget := covering.get(each.uid)):
                    budgets[each.workload] = min(_slack(budget), budgets.get(each.workload, _slack(budget)))
            nodes = self._view(leaving, request.seeker.job_ids, request.holds)
            barred_for = {self._admit(each.shape)[0]: each.nodes for each in request.barred_for_shapes}
            # The search runs in a thread, so it shares no plugin with the event loop.
            layout = ClusterSnapshot(nodes, occupants, self._new_pipelines(), request.barred_nodes, barred_for)
            if request.drain_nodes:
                search = partial(drain, layout, request.drain_nodes[:], budgets)
            elif request.consolidate:
                search = partial(consolidate, layout, budgets)
            else:
                shapes = [shape for shape, _ in admitted]
                pending = PendingJobs(shapes, request.seeker.shape_indexes[:], request.seeker.topology_key)
                search = partial(make_room, layout, pending, budgets)
            proposal = await _in_thread(search, layout)
        job_ids = {run.uid: run.job_id for run in request.runs}
        return _write_proposal(proposal, layout.names, job_ids, pod_names, budgets)

    async def CheckMoves(self, request: pb.CheckMovesRequest, context: Context) -> pb.CheckMovesResponse:
        self._cluster.require_ready()
        located = self._cluster.cache.locate(move.uid for move in request.moves)
        pods = self._connector.workloads.pods if self._connector.workloads else {}
        response = pb.CheckMovesResponse()
        moves, verdicts = [], []
        for move in request.moves:
            verdict = response.verdicts.add()
            if move.uid not in located:
                verdict.gone, verdict.problem = True, "it is no longer on its node"
                continue
            row, charged = located[move.uid]
            if pod := pods.get(move.uid):
                shape, verdict.problem = pod.shape, pod.obstacle
            else:
                shape, verdict.problem = self._admit(move.shape) if move.shape else (charged, "")
            if not verdict.problem:
                slot = self._cluster.cache.slot_of(move.uid)
                moves.append((Occupant(move.uid, row, charged, shape, gpu_slot=slot), move.target))
                verdicts.append(verdict)
        leaving = self._leaving(request.leaving_uids) - {occupant.uid for occupant, _ in moves}
        nodes = self._view(leaving, [move.job_id for move in request.moves if move.job_id], request.holds)
        for verdict, problem in zip(
            verdicts, check_moves(ClusterSnapshot(nodes, (), self._checks), moves), strict=True
        ):
            verdict.problem = problem
        return response

    def _new_pipelines(self) -> Callable[[str], Pipeline]:
        return PerPool(self._config, lambda plugins: plugins.sampling()).__getitem__

    def _leaving(self, uids: Iterable[str]) -> set[str]:
        pods = self._connector.workloads.pods.values() if self._connector.workloads else ()
        return {*uids, *(pod.uid for pod in pods if pod.leaving)}

    def _view(self, leaving: Collection[str], holders: Iterable[int], holds: Iterable[attempt_pb2.Hold]) -> Nodes:
        cache, newer = self._cluster.cache, read_holds(holds, self._admit)
        cache.expect_held(newer)
        nodes = cache.actual(time.monotonic())
        nodes = without(nodes, Load.of(list(cache.locate(leaving).values()), nodes.resources))
        return keeping(nodes, cache.kept(frozenset(holders), newer))

    def _occupants(
        self, request: pb.ProposeMovesRequest, covering: Mapping[str, Budget], leaving: Collection[str]
    ) -> tuple[list[Occupant], dict[str, str]]:
        """Return all that holds room, and by UID the names of those that are not Berth's runs."""
        workloads = self._connector.workloads
        pods = workloads.pods if workloads else {}
        fixed_pods = {pod.uid: pod for pod in workloads.fixed()} if workloads else {}
        runs = {run.uid: run for run in request.runs}
        admitted = [self._admit(shape) for shape in request.shapes]
        occupants, names = [], {}
        for uid, (row, charged) in self._cluster.cache.locate_all().items():
            if uid in leaving:
                continue
            shape, workload, part_of_node = charged, "", False
            if run := runs.get(uid):
                workload, fixed = run.workload, run.fixed_reason
                if not fixed:
                    shape, objection = admitted[run.shape_index]
                    fixed = objection and f"the cluster would not start it again: {objection}"
            elif fixed_pod := fixed_pods.get(uid):
                names[uid], fixed, part_of_node = fixed_pod.name, fixed_pod.reason, fixed_pod.part_of_node
            elif pod := pods.get(uid):
                names[uid], shape, workload, fixed = pod.name, pod.shape, pod.workload, pod.fixed or pod.obstacle
            elif charged.rules.terminating:
                fixed, part_of_node = "it is being deleted", True
            else:
                fixed = "Berth did not start it" if uid in self._cluster.foreign_pods else "it is only just starting"
            if not fixed and (budget := covering.get(uid)) and not _slack(budget):
                fixed = f"{budget.name} lets none of its pods be disrupted"
            slot = self._cluster.cache.slot_of(uid)
            occupants.append(Occupant(uid, row, charged, shape, workload, fixed, part_of_node, slot))
        return occupants, names


async def _in_thread(search: Callable[[], Proposal], layout: ClusterSnapshot) -> Proposal:
    abandoned = threading.Event()

    def give_way() -> None:
        if abandoned.is_set():
            raise TimeoutError
        time.sleep(0)  # Lets the event loop have the interpreter at once.

    layout.on_look = give_way
    try:
        return await asyncio.to_thread(search)
    finally:
        abandoned.set()


def _slack(budget: Budget) -> int:
    """Return how many of its pods may be down when all are well, which a pod that is starting does not lower."""
    return max(budget.allowed, budget.expected - budget.desired, 0)


def _tightest(budgets: Iterable[Budget]) -> dict[str, Budget]:
    return {uid: budget for budget in sorted(budgets, key=_slack, reverse=True) for uid in budget.uids}


def _write_proposal(
    proposal: Proposal,
    nodes: Sequence[str],
    job_ids: Mapping[str, int],
    pod_names: Mapping[str, str],
    budgets: Mapping[str, int],
) -> pb.ProposeMovesResponse:
    response = pb.ProposeMovesResponse(
        gain=proposal.gain,
        emptied_nodes=proposal.emptied,
        seeker_nodes=proposal.seeker_nodes,
        fixed_count=len(proposal.unmoved),
    )
    for each, target in proposal.steps:
        move = response.moves.add(uid=each.uid, workload=each.workload, source=nodes[each.row], target=nodes[target])
        move.job_id, move.pod = job_ids.get(each.uid, 0), pod_names.get(each.uid, "")
        if each.workload in budgets:
            response.budgets[each.workload] = budgets[each.workload]
    for each, reason in proposal.unmoved[:_FIXED_LISTED]:
        unmoved = response.fixed.add(uid=each.uid, node=nodes[each.row], reason=reason, part_of_node=each.part_of_node)
        unmoved.job_id, unmoved.pod = job_ids.get(each.uid, 0), pod_names.get(each.uid, "")
    return response
