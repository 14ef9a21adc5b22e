"""The Rebalancer's calls to one cluster's agent. Each is safe to repeat."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

import grpc

from berth_api.v1 import move_choice_pb2, workloads_pb2
from berth_api.v1.move_choice_pb2_grpc import MoveChoiceServiceStub
from berth_api.v1.workloads_pb2_grpc import WorkloadServiceStub
from berth_core.errors import UnavailableError
from berth_ledger.moves.execution import Progress, Subject
from berth_ledger.moves.plans import MoveState, PlannedMove
from berth_ledger.sharing.holds import ClusterHold
from berth_runtime.errors import describe
from berth_runtime.rpc.channels import with_retries
from berth_runtime.service import Service

T = TypeVar("T")
_RELEASE_RETRY_SECONDS = 30.0
_POD_PROGRESS = {
    workloads_pb2.POD_MOVE_STATE_WAITING: Progress(MoveState.MOVING, "waiting for the pod to be evicted"),
    workloads_pb2.POD_MOVE_STATE_EVICTED: Progress(MoveState.MOVING, "waiting for its replacement"),
    workloads_pb2.POD_MOVE_STATE_BOUND: Progress(MoveState.MOVING, "waiting for its replacement to be ready"),
    workloads_pb2.POD_MOVE_STATE_READY: Progress(MoveState.DONE),
    workloads_pb2.POD_MOVE_STATE_FAILED: Progress(MoveState.FAILED, "the agent gave no cause"),
}


class AgentError(UnavailableError):
    """A call failed, which settles nothing."""


class Agent:
    def __init__(self, service: Service, cluster: str) -> None:
        self._agents = service.agents
        self._cluster = cluster
        self._timeout = service.config.agent_timeout_seconds

    async def check(
        self,
        moves: Sequence[PlannedMove],
        subjects: Mapping[str, Subject],
        leaving: Sequence[str],
        holds: Sequence[ClusterHold],
    ) -> Sequence[move_choice_pb2.MoveVerdict]:
        request = move_choice_pb2.CheckMovesRequest(leaving_uids=leaving)
        for move in moves:
            shape = subjects[move.uid].shape if move.job_id else b""
            request.moves.add(uid=move.uid, job_id=move.job_id, target=move.target, shape=shape)
        for hold in holds:
            request.holds.add(job_id=hold.job_id, gang_id=hold.gang_id, node=hold.node, shape=hold.shape)
        stub = MoveChoiceServiceStub(self._channel())
        return (await self._answer(stub.CheckMoves(request, timeout=self._timeout))).verdicts

    async def budgets(self) -> Sequence[workloads_pb2.DisruptionBudget]:
        call = WorkloadServiceStub(self._channel()).ReadBudgets
        return (await self._answer(call(workloads_pb2.ReadBudgetsRequest(), timeout=self._timeout))).budgets

    async def denials(self, uids: Sequence[str]) -> Mapping[str, workloads_pb2.EvictionDenial]:
        call = WorkloadServiceStub(self._channel()).CheckEvictions
        request = workloads_pb2.CheckEvictionsRequest(uids=uids)
        return (await self._answer(call(request, timeout=self._timeout))).denials

    async def move_pods(self, plan_id: int, moves: Sequence[PlannedMove]) -> list[Progress]:
        request = workloads_pb2.MovePodsRequest(cluster=self._cluster, plan_id=plan_id)
        for move in moves:
            request.moves.add(uid=move.uid, target=move.target)
        reply = await self._answer(WorkloadServiceStub(self._channel()).MovePods(request, timeout=self._timeout))
        return [_progress(status) for status in reply.statuses]

    async def release_pods(self, plan_id: int) -> None:
        """If this fails, the agent forgets the plan's moves by itself after a while."""
        call = WorkloadServiceStub(self._channel()).ReleasePods
        request = workloads_pb2.ReleasePodsRequest(plan_id=plan_id)
        await with_retries(lambda: call(request, timeout=self._timeout), _RELEASE_RETRY_SECONDS)

    def _channel(self) -> grpc.aio.Channel:
        if (channel := self._agents.channel(self._cluster)) is None:
            raise AgentError(f'the cluster "{self._cluster}" is not in the Rebalancer\'s configuration')
        return channel

    async def _answer(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            raise AgentError(f'the agent of cluster "{self._cluster}": {describe(error)}') from None


def _progress(status: workloads_pb2.PodMoveStatus) -> Progress:
    state, message = _POD_PROGRESS[status.state]
    if state is MoveState.DONE:
        return Progress(state, status.replacement and f"replaced by {status.replacement}")
    message = status.message or message
    return Progress(state, message if status.budget in message else f"{message} ({status.budget})")
