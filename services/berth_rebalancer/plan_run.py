"""Carries out one plan, a turn at a time. Each turn starts from the ledger, so any process can take the next."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence

from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.moves import execution, plans
from berth_ledger.moves.execution import Lease, Progress
from berth_ledger.moves.plans import MovePlan, MoveState, PlanState, StoredMove
from berth_rebalancer.agent import Agent, AgentError
from berth_rebalancer.next_moves import Situation, Wait, choose, read_situation
from berth_runtime.service import Service
from berth_runtime.tasks import Background
from berth_runtime.telemetry.metric_names import MOVES_ENDED, MOVES_STARTED

log = logging.getLogger(__name__)

_REFUSAL_SECONDS = 3.0  # An agent hears of released holds and lifted cordons a moment after the ledger.


class PlanRun:
    def __init__(self, service: Service, ledger: Ledger, background: Background, lease: Lease, plan_id: int) -> None:
        self._service = service
        self._ledger = ledger
        self._background = background
        self._agent = Agent(service, lease.cluster)
        self._lease = lease
        self._id = plan_id
        self._deadline = service.config.move_deadline_seconds
        # Deadlines count from when this process saw a thing, so that time with no Rebalancer halts no plan.
        self._moving_since: dict[int, float] = {}
        self._stuck_since: dict[bool, float] = {}  # By whether the cause is one that will not pass.
        self._traceparent: str | None = None

    async def take_turn(self) -> None:
        await self._follow()
        now = await self._ledger.read(read_situation, self._id)
        if now.plan.state is PlanState.RUNNING and now.due:
            try:
                await self._start_next(now)
            except AgentError as error:
                await self._wait(now, {now.due[0].number: Wait(str(error), has_deadline=True)})
        else:
            self._stuck_since.clear()

    async def _follow(self) -> None:
        """Record what has become of the moves under way, and skip those that are no longer needed."""
        plan, moves, updates = await self._ledger.read(self._read_progress)
        if self._traceparent is None:
            await self._join_trace(plan)
        under_way = [move for move in moves if move.state is MoveState.MOVING]
        if pods := [move for move in under_way if not move.planned.job_id]:
            try:
                answers = await self._agent.move_pods(self._id, [move.planned for move in pods])
            except AgentError as error:
                answers = [Progress(MoveState.MOVING, str(error))] * len(pods)
            updates |= {move.number: answer for move, answer in zip(pods, answers, strict=True)}
        for move in under_way:
            since = self._moving_since.setdefault(move.number, time.monotonic())
            state, message = updates[move.number]
            if state is MoveState.MOVING and time.monotonic() - since > self._deadline:
                updates[move.number] = Progress(MoveState.FAILED, f"not done after {self._deadline:g} s: {message}")
        await self._record(moves, updates)

    def _read_progress(self, transaction: Transaction) -> tuple[MovePlan, list[StoredMove], dict[int, Progress]]:
        plan, moves = plans.load(transaction, self._id), plans.moves_of(transaction, self._id)
        return plan, moves, execution.job_progress(transaction, plan, moves)

    async def _start_next(self, now: Situation) -> None:
        chosen, waits = choose(now, await self._agent.budgets())
        if not chosen:
            return await self._wait(now, waits)
        planned = [move.planned for move in chosen]
        if any(move.job_id and move.uid not in now.subjects for move in planned):
            return None  # The next turn skips it.
        leaving = [each.move.uid for each in now.under_way if each.cluster == self._lease.cluster]
        verdicts = list(zip(chosen, await self._agent.check(planned, now.subjects, leaving, now.holds), strict=True))
        if gone := {move.number: Progress(MoveState.SKIPPED, said.problem) for move, said in verdicts if said.gone}:
            return await self._record(now.moves, gone)
        if problems := {move.number: Wait(said.problem, has_deadline=True) for move, said in verdicts if said.problem}:
            return await self._wait(now, problems, lasting=True)
        runs = {move.planned.uid: move.number for move in chosen if move.planned.job_id}
        if runs and (denials := await self._agent.denials(list(runs))):
            waits = {runs[uid]: Wait(denial.message, has_deadline=True) for uid, denial in denials.items()}
            return await self._wait(now, waits, lasting=not all(denial.passing for denial in denials.values()))
        numbers = [move.number for move in chosen]
        if obstacle := await self._ledger.write(execution.start, self._lease, self._id, numbers):
            return await self._wait(now, {numbers[0]: Wait(obstacle, has_deadline=True)})
        self._stuck_since.clear()
        self._service.counters["moves_started"] += len(numbers)
        self._service.metrics.count(MOVES_STARTED, (), len(numbers))
        if len(runs) < len(chosen):
            await self._follow()  # At once, so that the pods' targets are kept before the jobs' room is free.
        return None

    async def _wait(self, now: Situation, waits: Mapping[int, Wait], *, lasting: bool = False) -> None:
        """Say what moves wait for. Fail one if the plan has stood still for too long."""
        updates = {number: Progress(MoveState.WAITING, wait.reason) for number, wait in waits.items()}
        timed = [number for number, wait in waits.items() if wait.has_deadline]
        if not lasting:
            self._stuck_since.pop(True, None)
        if not timed or any(move.state is MoveState.MOVING for move in now.moves):
            self._stuck_since.clear()
        else:
            stuck = time.monotonic() - self._stuck_since.setdefault(lasting, time.monotonic())
            reason = waits[timed[0]].reason
            if lasting and stuck > min(_REFUSAL_SECONDS, self._deadline):
                updates[timed[0]] = Progress(MoveState.FAILED, reason)
            elif stuck > self._deadline:
                updates[timed[0]] = Progress(MoveState.FAILED, f"it could not start for {self._deadline:g} s: {reason}")
        await self._record(now.moves, updates)

    async def _record(self, moves: Sequence[StoredMove], updates: Mapping[int, Progress]) -> None:
        known = {move.number: (move.state, move.message) for move in moves}
        changed = {number: progress for number, progress in updates.items() if progress != known[number]}
        if not changed and any(move.state <= MoveState.MOVING for move in moves):
            return
        has_pods = any(move.started_at and not move.planned.job_id for move in moves)
        # The write that ends the last plan also ends the lease, and with it this task.
        await asyncio.shield(self._background.start(self._store(changed, has_pods)))

    async def _store(self, updates: Mapping[int, Progress], has_pods: bool) -> None:
        for move in await self._ledger.write(execution.record, self._lease, self._id, updates):
            self._service.counters[f"moves_{move.state.name.lower()}"] += 1
            self._service.metrics.count(MOVES_ENDED, (move.state.name.lower(),))
            self._trace(move)
        plan = await self._ledger.read(plans.load, self._id)
        if plan.finished_at is not None:
            log.info("plan %d: %s %s", self._id, plan.state.name.lower(), plan.reason)
            if has_pods:
                self._background.start(self._agent.release_pods(self._id))

    async def _join_trace(self, plan: MovePlan) -> None:
        """Each Rebalancer that takes a plan up marks that in the plan's one trace. The first may have to begin it."""
        attributes = {"berth.plan": plan.id, "berth.cluster": plan.draft.cluster, "berth.purpose": plan.draft.purpose}
        spans = self._service.tracer.start("rebalancer.plan", {plan.id: plan.traceparent}, attributes)
        traceparent = plan.traceparent or spans.traceparents.get(plan.id, "")
        if traceparent != plan.traceparent:
            await self._ledger.write(execution.set_trace, self._lease, plan.id, traceparent)
        spans.end()
        self._traceparent = traceparent

    def _trace(self, move: StoredMove) -> None:
        """The span is made at the move's end, so it is whole even if another process began the move."""
        if self._traceparent:
            attributes = {
                "berth.plan": self._id,
                "berth.subject": move.planned.pod,
                "berth.source": move.planned.source,
                "berth.target": move.planned.target,
                "berth.outcome": move.state.name.lower(),
                "berth.message": move.message,
            }
            self._service.tracer.start("rebalancer.move", {0: self._traceparent}, attributes, move.started_at).end()
