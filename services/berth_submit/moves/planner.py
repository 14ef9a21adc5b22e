"""Turns a request for a plan into ordered moves in the ledger."""

import asyncio
import hashlib
from collections.abc import Sequence

from berth_api.v1 import moves_pb2 as pb
from berth_api.v1.move_choice_pb2 import ProposeMovesRequest
from berth_core.errors import InputError, RefusedError
from berth_core.moves.ordering.constraints import DEFAULT_MOVES_PER_BATCH
from berth_ledger import audit, clusters, idempotency
from berth_ledger.audit import Author
from berth_ledger.db.database import Transaction
from berth_ledger.moves import plan_control, plans
from berth_ledger.moves.plans import Draft, PlannedMove
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.service import Service
from berth_submit.intake.validation import MAX_REQUEST_ID_LENGTH
from berth_submit.moves import views
from berth_submit.moves.batching import budgets_of, in_batches
from berth_submit.moves.cluster_state import read_pending
from berth_submit.moves.proposals import Proposal, Proposer
from berth_submit.store import Store, parse_id
from berth_submit.views import plain_text

_MAX_NAMED = 10_000
_NODES_SHOWN = 5


class Planner:
    def __init__(self, service: Service, store: Store, plugins: PerPool[Plugins]) -> None:
        self._agents = service.agents
        self._store = store
        self._proposer = Proposer(service, store, plugins)

    async def create(self, request: pb.CreatePlanRequest, by: Author) -> pb.MovePlan:
        user = by.name
        ledger, key, purpose = self._store.ledger, _key(request, user), _purpose(request)
        if earlier := await ledger.read(idempotency.earlier_answer, key):
            return await ledger.read(views.whole, earlier[0])
        proposal = await self._propose(request)
        review = pb.MovePlan(
            gain=proposal.gain,
            fixed=proposal.fixed,
            fixed_count=proposal.fixed_count,
            max_per_workload=request.max_per_workload,
        )
        per_batch = request.max_per_batch or DEFAULT_MOVES_PER_BATCH
        if not proposal.moves:
            review.MergeFrom(pb.MovePlan(cluster=proposal.cluster, purpose=purpose, user=user, max_per_batch=per_batch))
            return review
        budgets = budgets_of(proposal, request.max_per_workload)
        draft = Draft(
            proposal.cluster,
            purpose,
            user,
            moves_per_batch=per_batch,
            budgets=budgets,
            drain=sorted(set(request.drain)),
            room_for=parse_id(request.make_room) if request.make_room else 0,
            room=proposal.room,
            details=review.SerializeToString(),
        )
        moves = await asyncio.to_thread(in_batches, proposal.moves, per_batch, budgets)
        return await ledger.read(views.whole, await ledger.write(_store_once, by, key, draft, moves))

    async def join(self, plan_id: int, request: pb.JoinPlanRequest, by: Author) -> pb.MovePlan:
        ledger, key = self._store.ledger, _key(request, by.name)
        if not request.moves:
            raise InputError("there are no moves to add. Name at least one.")
        _check_names(request.moves, ())
        if not await ledger.read(idempotency.earlier_answer, key):
            plan = await ledger.read(plan_control.joinable, plan_id)
            stream = await ledger.read(plans.moves_of, plan_id)
            proposal = await self._proposer.check(plan.draft.cluster, request.moves, request.force, stream)
            budgets = budgets_of(proposal, views.review_of(plan).max_per_workload)
            per_batch = plan.draft.moves_per_batch or DEFAULT_MOVES_PER_BATCH
            moves = await asyncio.to_thread(in_batches, proposal.moves, per_batch, budgets)
            await ledger.write(_join_once, by, key, plan_id, moves, budgets)
        return await ledger.read(views.whole, plan_id)

    async def _propose(self, request: pb.CreatePlanRequest) -> Proposal:
        if request.make_room:
            return await self._make_room(parse_id(request.make_room), request.cluster)
        cluster = request.cluster or self._only_cluster()
        if request.moves:
            return await self._proposer.check(cluster, request.moves, request.force)
        purpose = ProposeMovesRequest(drain_nodes=dict.fromkeys(request.drain), consolidate=request.consolidate)
        return await self._proposer.choose(cluster, purpose, request.force)

    async def _make_room(self, job_id: int, cluster: str) -> Proposal:
        """Take the cluster that needs the fewest moves."""
        seeker = await self._store.ledger.read(read_pending, self._store.templates, await self._store.job(job_id))
        purpose = ProposeMovesRequest(seeker=seeker)
        names = [cluster] if cluster else sorted(self._agents.clusters)
        if len(names) == 1:
            return await self._proposer.choose(names[0], purpose, force=False)

        async def ask(name: str) -> Proposal:
            try:
                return await self._proposer.choose(name, purpose, force=False)
            except RefusedError as error:
                return Proposal(name, [], str(error))

        answers = await asyncio.gather(*map(ask, names))
        if useful := [answer for answer in answers if answer.moves]:
            return min(useful, key=lambda answer: len(answer.moves))
        return Proposal("", [], "; ".join(f"in {answer.cluster}, {answer.gain}" for answer in answers))

    def _only_cluster(self) -> str:
        names = sorted(self._agents.clusters)
        if len(names) != 1:
            raise InputError(f"a plan stays within one cluster. Name it, as with --cluster: {_some(names)}")
        return names[0]


def values_of(transaction: Transaction, plan_id: int) -> audit.Values:
    """What the audit trail shows of a plan."""
    plan = plans.load(transaction, plan_id)
    values = {"state": plan.state.name.lower(), "moves": str(len(plans.moves_of(transaction, plan_id)))}
    if cordoned := clusters.cordons(transaction, plan.draft.cluster).intersection(plan.draft.drain):
        values["cordoned"] = _some(sorted(cordoned))
    return values


def _purpose(request: pb.CreatePlanRequest) -> str:
    """Check a request, and put it in words."""
    if sum(map(bool, (request.drain, request.make_room, request.consolidate, request.moves))) != 1:
        raise InputError("a plan needs exactly one purpose: drain nodes, make room for a job, consolidate, or moves")
    if request.force and not (request.drain or request.moves):
        raise InputError("only a drain or named moves can be forced. Other plans move only jobs that opted in.")
    _check_names(request.moves, request.drain)
    if request.drain:
        return f"drain {_some(sorted(set(request.drain)))}"
    if request.make_room:
        return f"make room for job {parse_id(request.make_room)}"
    return "consolidate" if request.consolidate else "make the given moves"


def _check_names(moves: Sequence[pb.RequestedMove], nodes: Sequence[str]) -> None:
    if (count := len(moves) + len(nodes)) > _MAX_NAMED:
        raise InputError(f"the call names {count:,} moves or nodes, and the limit is {_MAX_NAMED:,}. Split it.")
    for name in (*nodes, *(name for move in moves for name in (move.subject, move.source, move.target))):
        if not plain_text(name, "the name of a node or a pod", 512):
            raise InputError("the name of a node, a job or a pod is empty. Fill it in.")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_NODES_SHOWN]) + f" and {len(names) - _NODES_SHOWN:,} more" * (len(names) > _NODES_SHOWN)


def _key(request: pb.CreatePlanRequest | pb.JoinPlanRequest, user: str) -> idempotency.Request:
    content = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
    request_id = plain_text(request.request_id, "the request id", MAX_REQUEST_ID_LENGTH)
    return idempotency.Request(user, request_id, hashlib.sha256(content).digest())


def _store_once(
    transaction: Transaction, by: Author, key: idempotency.Request, draft: Draft, moves: Sequence[PlannedMove]
) -> int:
    if earlier := idempotency.earlier_answer(transaction, key):
        return earlier[0]
    plan_id = plans.store(transaction, draft, moves)
    after = {"cluster": draft.cluster, "purpose": draft.purpose, **values_of(transaction, plan_id)}
    audit.note(transaction, by, "plan.create", str(plan_id), None, after)
    idempotency.remember(transaction, key, range(plan_id, plan_id + 1))
    return plan_id


def _join_once(
    transaction: Transaction,
    by: Author,
    key: idempotency.Request,
    plan_id: int,
    moves: Sequence[PlannedMove],
    budgets: dict[str, int],
) -> None:
    if not idempotency.earlier_answer(transaction, key):
        with audit.change(transaction, by, "plan.join", str(plan_id), lambda: values_of(transaction, plan_id)):
            plan_control.add_moves(transaction, plan_id, moves, budgets=budgets)
        idempotency.remember(transaction, key, range(plan_id, plan_id + 1))
