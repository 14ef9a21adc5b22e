"""The Workload service's calls. A cluster with no pods of its own has no budgets, and refuses no eviction."""

import asyncio

from berth_agent.cluster import Cluster
from berth_agent.workloads.pod_moves import PodMoves
from berth_api.v1 import workloads_pb2 as pb
from berth_connectors.workloads import Workloads
from berth_core.errors import InputError
from berth_runtime.server.grpc_server import Context
from berth_runtime.tasks import Background


class WorkloadServicer:
    def __init__(
        self, cluster: Cluster, workloads: Workloads | None, moves: PodMoves | None, background: Background
    ) -> None:
        self._cluster = cluster
        self._workloads = workloads
        self._moves = moves
        self._background = background

    async def MovePods(self, request: pb.MovePodsRequest, context: Context) -> pb.MovePodsResponse:
        self._cluster.require_name(request.cluster)
        if self._moves is None:
            raise InputError("only a Kubernetes cluster has pods of its own to move")
        self._cluster.require_ready()
        work = self._background.start(self._moves.advance(request.plan_id, request.moves[:]))
        return pb.MovePodsResponse(statuses=await asyncio.shield(work))

    async def ReleasePods(self, request: pb.ReleasePodsRequest, context: Context) -> pb.ReleasePodsResponse:
        if self._moves is not None:
            await asyncio.shield(self._background.start(self._moves.release(request.plan_id)))
        return pb.ReleasePodsResponse()

    async def ReadBudgets(self, request: pb.ReadBudgetsRequest, context: Context) -> pb.ReadBudgetsResponse:
        if self._workloads is None:
            return pb.ReadBudgetsResponse()
        self._cluster.require_ready()
        budgets = await self._workloads.budgets()
        return pb.ReadBudgetsResponse(budgets=[pb.DisruptionBudget(**each._asdict()) for each in budgets])

    async def FindPods(self, request: pb.FindPodsRequest, context: Context) -> pb.FindPodsResponse:
        if self._workloads is None or not request.names:
            return pb.FindPodsResponse()
        self._cluster.require_ready()
        names = set(request.names)
        found = {
            pod.name: pb.FoundPod(uid=pod.uid, node=pod.node, workload=pod.workload, fixed_reason=pod.fixed)
            for pod in self._workloads.pods.values()
            if pod.name in names and pod.node and not pod.leaving
        }
        for fixed in self._workloads.fixed():
            if fixed.name in names:
                found[fixed.name] = pb.FoundPod(uid=fixed.uid, node=fixed.node, fixed_reason=fixed.reason)
        return pb.FindPodsResponse(pods=found)

    async def CheckEvictions(self, request: pb.CheckEvictionsRequest, context: Context) -> pb.CheckEvictionsResponse:
        if self._workloads is None:
            return pb.CheckEvictionsResponse()
        self._cluster.require_ready()
        denials = await self._workloads.evict(request.uids[:], dry_run=True)
        return pb.CheckEvictionsResponse(
            denials={uid: pb.EvictionDenial(**denial._asdict()) for uid, denial in denials.items()}
        )
