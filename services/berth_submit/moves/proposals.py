"""Asks a cluster's agent to choose moves, or to check those that an administrator names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import grpc

from berth_api.v1 import move_choice_pb2 as choice
from berth_api.v1 import moves_pb2 as pb
from berth_api.v1 import workloads_pb2
from berth_api.v1.move_choice_pb2_grpc import MoveChoiceServiceStub
from berth_api.v1.workloads_pb2_grpc import WorkloadServiceStub
from berth_core.error_text import counted, describe
from berth_core.errors import InputError, RefusedError
from berth_core.model import decode_shape
from berth_ledger.moves.plans import MoveState, PlannedMove, StoredMove
from berth_runtime import errors
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.service import Service
from berth_submit.agents import Agents
from berth_submit.moves.cluster_state import ClusterState, OpenRun, read_cluster_state
from berth_submit.pool.dry_run_client import DryRunClient, too_old_for
from berth_submit.store import Store, parse_number

_CHOOSE_SECONDS = 90.0
_CHECK_SECONDS = 30.0
_PROBLEMS_NAMED = 5


class Proposal(NamedTuple):
    cluster: str
    moves: Sequence[PlannedMove]  # Without batches and rings.
    gain: str
    budgets: Mapping[str, int] = {}
    fixed: Sequence[pb.FixedWork] = ()
    fixed_count: int = 0
    room: Mapping[int, str] = {}


class Proposer:
    def __init__(self, service: Service, store: Store, plugins: PerPool[Plugins]) -> None:
        self._service = service
        self._store = store
        self._plugins = plugins
        self._agents = Agents(service)

    async def choose(self, cluster: str, purpose: choice.ProposeMovesRequest, force: bool) -> Proposal:
        agent = MoveChoiceServiceStub(self._agents.channel(cluster))
        cluster_state = await self._store.ledger.read(read_cluster_state, self._store.templates, cluster, force)
        request = choice.ProposeMovesRequest(
            leaving_uids=cluster_state.leaving_uids, barred_nodes=cluster_state.draining
        )
        request.MergeFrom(purpose)
        shapes: dict[bytes, int] = {}
        for run in cluster_state.runs:
            index = 0 if run.fixed_reason else shapes.setdefault(run.shape, len(shapes))
            request.runs.add(
                uid=run.uid, job_id=run.job_id, workload=run.workload, shape_index=index, fixed_reason=run.fixed_reason
            )
        request.shapes.extend(shapes)
        with _asking(cluster):
            if lacks := await too_old_for(self._agents, cluster, purpose.seeker.shapes):
                return Proposal(cluster, [], f"the cluster's agent is too old for {' and '.join(lacks)}")
            for shape, nodes in (await self._barred(cluster, [*shapes, *purpose.seeker.shapes])).items():
                request.barred_for_shapes.add(shape=shape, nodes=nodes)
            answer = await agent.ProposeMoves(request, timeout=_CHOOSE_SECONDS)
        movable = {(run.job_id, run.uid): run.workload for run in cluster_state.runs if not run.fixed_reason}
        if any(move.job_id and (move.job_id, move.uid) not in movable for move in answer.moves):
            message = f'the agent of cluster "{cluster}" proposes to move a job that it may not. Check that agent.'
            raise RefusedError("MOVE_NOT_POSSIBLE", message)
        return Proposal(
            cluster,
            [
                PlannedMove(
                    move.pod or str(move.job_id),
                    movable.get((move.job_id, move.uid), move.workload),
                    move.source,
                    move.target,
                    move.uid,
                    move.job_id,
                )
                for move in answer.moves
            ],
            answer.gain,
            dict(answer.budgets),
            [
                pb.FixedWork(
                    subject=each.pod or str(each.job_id or each.uid),
                    node=each.node,
                    reason=each.reason,
                    part_of_node=each.part_of_node,
                )
                for each in answer.fixed
            ],
            answer.fixed_count,
            dict(zip(purpose.seeker.job_ids, answer.seeker_nodes, strict=False)),
        )

    async def check(
        self, cluster: str, wanted: Sequence[pb.RequestedMove], force: bool, stream: Sequence[StoredMove] = ()
    ) -> Proposal:
        """Refuse the moves unless all could be made, after those of the stream that they join."""
        channel = self._agents.channel(cluster)
        cluster_state = await self._store.ledger.read(read_cluster_state, self._store.templates, cluster, force)
        runs = {run.uid: run for run in cluster_state.runs}
        with _asking(cluster):
            moves, budgets = await self._resolve(cluster, wanted, cluster_state)
            if not moves:
                return Proposal(cluster, [], "every move is from a node to itself")
            earlier = [each.planned for each in stream if each.state is MoveState.WAITING]
            request = choice.CheckMovesRequest(
                moves=[_to_check(move, runs) for move in (*earlier, *moves) if move.uid in runs or not move.job_id],
                leaving_uids=[each.planned.uid for each in stream if each.state is MoveState.MOVING],
            )
            answer = await MoveChoiceServiceStub(channel).CheckMoves(request, timeout=_CHECK_SECONDS)
            barred = await self._barred(cluster, [runs[move.uid].shape for move in moves if move.job_id])
        problems = []
        for move, verdict in zip(moves, answer.verdicts[-len(moves) :], strict=True):
            problem = verdict.problem
            if move.job_id and move.target in barred.get(runs[move.uid].shape, ()):
                problem = problem or "a filter plugin rules that node out"
            if problem:
                problems.append(f"{_named(move.pod)} cannot go to {describe(move.target)}: {problem}")
        _refuse_if(problems)
        return Proposal(cluster, moves, f"{counted(len(moves), 'move')} as asked", budgets)

    async def _resolve(
        self, cluster: str, wanted: Sequence[pb.RequestedMove], cluster_state: ClusterState
    ) -> tuple[list[PlannedMove], dict[str, int]]:
        """Find the run or the pod that each move names, and their workloads' disruption budgets."""
        agent = WorkloadServiceStub(self._agents.channel(cluster))
        runs = {run.job_id: run for run in cluster_state.runs}
        question = workloads_pb2.FindPodsRequest(names=[move.subject for move in wanted if "/" in move.subject])
        pods = (await agent.FindPods(question, timeout=_CHECK_SECONDS)).pods
        moves, problems, seen = [], [], set()
        for move in wanted:
            name, job_id = _named(move.subject), parse_number(move.subject) or 0
            found = runs.get(job_id) or pods.get(move.subject)
            if found is None:
                problems.append(
                    f'{name} is not running in cluster "{cluster}"'
                    if job_id or "/" in move.subject
                    else f"{describe(move.subject)} is neither a job's id nor a pod's NAMESPACE/NAME"
                )
            elif found.uid in seen:
                problems.append(f"{name} is named in two moves")
            elif found.node != move.source:
                problems.append(f'{name} is on "{found.node}", not on {describe(move.source)}')
            elif move.source == move.target:
                pass
            elif found.uid in cluster_state.moved_by:
                problems.append(f"{name} cannot be moved: plan {cluster_state.moved_by[found.uid]} is moving it")
            elif found.fixed_reason:
                problems.append(f"{name} cannot be moved: {found.fixed_reason}")
            else:
                subject = str(job_id or move.subject)
                moves.append(PlannedMove(subject, found.workload, move.source, move.target, found.uid, job_id))
            if found is not None:
                seen.add(found.uid)
        _refuse_if(problems)
        workloads, budgets = {move.uid: move.workload for move in moves}, dict[str, int]()
        for budget in (await agent.ReadBudgets(workloads_pb2.ReadBudgetsRequest(), timeout=_CHECK_SECONDS)).budgets:
            allowed = max(budget.allowed, budget.expected - budget.desired)
            for workload in {workloads[uid] for uid in budget.uids if uid in workloads}:
                budgets[workload] = min(allowed, budgets.get(workload, allowed))
        return moves, budgets

    async def _barred(self, cluster: str, shapes: Sequence[bytes]) -> dict[bytes, list[str]]:
        by_pool: dict[str, list[bytes]] = {}
        for shape in dict.fromkeys(shapes):
            by_pool.setdefault(decode_shape(shape).rules.pool, []).append(shape)
        barred: dict[bytes, list[str]] = {}
        for pool, own in by_pool.items():
            barred |= await DryRunClient(self._service, self._plugins[pool], pool).barred_by_shape(cluster, own)
        return barred


@contextmanager
def _asking(cluster: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND):
            raise InputError(errors.describe(error)) from None
        message = f'cluster "{cluster}" is out of contact ({errors.describe(error)}). Try again when it is back.'
        raise RefusedError("CLUSTER_OUT_OF_CONTACT", message) from None


def _to_check(move: PlannedMove, runs: Mapping[str, OpenRun]) -> choice.MoveToCheck:
    shape = runs[move.uid].shape if move.job_id else b""
    return choice.MoveToCheck(uid=move.uid, job_id=move.job_id, target=move.target, shape=shape)


def _named(subject: str) -> str:
    return f"job {subject}" if parse_number(subject) else f"pod {describe(subject)}"


def _refuse_if(problems: Sequence[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _PROBLEMS_NAMED:,} more" * (len(problems) > _PROBLEMS_NAMED)
        message = f"nothing was stored: {'; '.join(problems[:_PROBLEMS_NAMED])}{more}. Mend or drop those moves."
        raise RefusedError("MOVE_NOT_POSSIBLE", message)
