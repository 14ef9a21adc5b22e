"""Drains a node with a cordon and plans of moves. It does no I/O itself, so that both clients can share it."""

import math
import numbers
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from berth import _requests
from berth._errors import BerthError, DrainError, InvalidRequestError
from berth._fleet import node_names
from berth._messages import build
from berth._types import Drain, FixedWork
from berth_api.v1 import job_pb2
from berth_api.v1 import moves_pb2 as pb
from berth_api.v1.admin_pb2 import SetCordonRequest

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 3.0
_SETTLING_SECONDS = 120.0  # For what is starting or stopping. That may never end, as on a silent node.
_APPLIED = (pb.PLAN_STATE_RUNNING, pb.PLAN_STATE_PAUSED, pb.PLAN_STATE_STOPPING)
_UNMADE = (pb.MOVE_STATE_WAITING, pb.MOVE_STATE_MOVING)

Step = tuple[str, Any] | float  # A call with its request, or a pause.


class Draining:
    def __init__(self, node: str, cluster: str, wait: bool, timeout: float | None, force: bool, reason: str) -> None:
        if timeout is not None and not (wait and isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidRequestError("a timeout limits the wait: set wait, and give seconds", "INVALID_ARGUMENT")
        self.cluster, self.node = node_names.split(node, cluster)
        self.is_cordoned = False
        self.plans: dict[str, pb.MovePlan] = {}  # Those that were seen to move something off the node.
        self._wait, self._timeout, self._force, self._reason = wait, timeout, force, reason
        self._fixed: list[pb.FixedWork] = []
        self._lists_all = True  # A plan lists only so many of those that stay.
        self._jobs: dict[str, job_pb2.Job] = {}

    def run(self, call: Callable[[str, Any], Any], on_look: Callable[[Drain], None] = lambda _: None) -> Drain:
        steps, answer = self._steps(on_look), None
        with self._noting_the_cordon():
            try:
                while True:
                    if isinstance(step := steps.send(answer), tuple):
                        answer = call(*step)
                    else:
                        time.sleep(step)
            except StopIteration:
                return self._state()

    async def run_async(self, call: Callable[[str, Any], Awaitable[Any]]) -> Drain:
        import asyncio

        steps, answer = self._steps(lambda _: None), None
        with self._noting_the_cordon():
            try:
                while True:
                    step = steps.send(answer)
                    answer = await (call(*step) if isinstance(step, tuple) else asyncio.sleep(step))
            except StopIteration:
                return self._state()

    def applied_plan_ids(self) -> list[str]:
        return [plan.id for plan in self.plans.values() if plan.state in _APPLIED]

    def needs_force(self) -> bool:
        return any(each.reason.startswith("it did not opt in") for each in self._fixed)

    def _steps(self, on_look: Callable[[Drain], None]) -> Generator[Step, Any, None]:
        deadline = math.inf if self._timeout is None else time.monotonic() + self._timeout
        if not self.cluster:
            self.cluster = node_names.cluster_of(self.node, (yield from _pages("ListNodes", node_names.every_node())))
        cordon = build(SetCordonRequest, cluster=self.cluster, node=self.node, cordoned=True, reason=self._reason)
        yield "SetCordon", cordon
        self.is_cordoned = True
        yield from self._plan()
        pause, last_move = _FIRST_PAUSE, time.monotonic()
        while True:
            on_look(state := self._state())
            if state.empty or not self._wait:
                return
            plans, now = self.plans.values(), time.monotonic()
            if any(plan.state in (pb.PLAN_STATE_RUNNING, pb.PLAN_STATE_STOPPING) for plan in plans) and state.moving:
                last_move = now
            elif failed := self._failed_plan():
                raise self._failure(f"plan {failed.id} is {_state_of(failed)} ({failed.message})", "NOT_DRAINED")
            elif self._timeout is None and not (self._is_settling() and now < last_move + _SETTLING_SECONDS):
                raise self._failure("nothing more can move", "NOT_DRAINED")
            if now >= deadline:
                raise self._failure("the time ran out", "TIMED_OUT")
            yield min(pause, deadline - now)
            pause = min(pause * 1.5, _LONGEST_PAUSE)
            for plan_id in self.applied_plan_ids():
                yield from self._read_plan(plan_id)
            if self._state().moving or self._failed_plan():
                yield from self._read_jobs()
            else:
                yield from self._plan()

    def _plan(self) -> Generator[Step, Any, None]:
        """Move what can move by now, and learn why the rest cannot. What another plan is moving is left to that."""
        request = build(
            pb.CreatePlanRequest,
            cluster=self.cluster,
            drain=[self.node],
            force=self._force,
            reason=self._reason,
            request_id=_requests.new_request_id(),
        )
        plan = (yield "CreatePlan", request).plan
        self._fixed = [each for each in plan.fixed if not each.part_of_node]
        self._lists_all = len(plan.fixed) == plan.fixed_count
        if plan.id:
            yield "ApplyPlan", pb.ApplyPlanRequest(id=plan.id, stream=True, reason=self._reason)
            yield from self._read_plan(plan.id)
        for page in (yield from _pages("ListPlans", pb.ListPlansRequest(page_size=5000))):
            for other in page.plans:
                if other.cluster == self.cluster and other.state in _APPLIED and other.id != plan.id:
                    yield from self._read_plan(other.id)
        yield from self._read_jobs()

    def _read_plan(self, plan_id: str) -> Generator[Step, Any, None]:
        plan = (yield "GetPlan", pb.GetPlanRequest(id=plan_id)).plan
        while len(plan.moves) < plan.move_count:
            plan.moves.extend((yield "GetPlan", pb.GetPlanRequest(id=plan_id, skip_moves=len(plan.moves))).plan.moves)
        if any(move.source == self.node for move in plan.moves):
            self.plans[plan_id] = plan

    def _read_jobs(self) -> Generator[Step, Any, None]:
        states = ("committing", "placed", "running")
        (request,) = _requests.list_jobs({"cluster": self.cluster, "node": self.node, "states": states})
        self._jobs = {job.id: job for page in (yield from _pages("ListJobs", request)) for job in page.jobs}

    def _failed_plan(self) -> pb.MovePlan | None:
        """A new plan would undo an administrator's cancel, or stop the same jobs again and again."""
        ended_badly = (pb.PLAN_STATE_HALTED, pb.PLAN_STATE_CANCELLED)
        return next((plan for plan in self.plans.values() if plan.state in ended_badly), None)

    def _is_settling(self) -> bool:
        """Say whether something is about to leave by itself, or to become movable."""
        stays = {each.subject for each in self._state().left}
        moves = {move.subject for plan in self.plans.values() for move in plan.moves if move.state in _UNMADE}
        reasons = {each.subject: each.reason for each in self._fixed}
        return any(
            subject not in reasons or reasons[subject].endswith(("started yet", "just starting", "is moving it"))
            for subject in stays - moves
        )

    def _state(self) -> Drain:
        reasons = dict.fromkeys(self._jobs, "it is being stopped" if self._lists_all else "no plan can move it")
        reasons |= {each.subject: each.reason for each in self._fixed}
        moved, moving = [], []
        for plan in self.plans.values():
            for move in (move for move in plan.moves if move.source == self.node):
                if move.state == pb.MOVE_STATE_DONE:
                    moved.append(move.subject)
                if move.state in (pb.MOVE_STATE_DONE, pb.MOVE_STATE_SKIPPED):
                    if move.subject not in self._jobs:
                        reasons.pop(move.subject, None)
                    continue
                if plan.state in _APPLIED and move.state in _UNMADE:
                    moving.append(move.subject)
                    words = f"plan {plan.id} is {'paused' if plan.state == pb.PLAN_STATE_PAUSED else 'moving it'}"
                else:
                    words = f"plan {plan.id} did not move it"
                reasons[move.subject] = f"{words}: {why}" if (why := move.message or plan.message) else words
        # The ledger has the last word on a job, which may have ended since it was planned for.
        left = tuple(
            FixedWork(subject=subject, node=self.node, reason=reason)
            for subject, reason in reasons.items()
            if subject in self._jobs or subject in moving or not subject.isdecimal()
        )
        return Drain(
            cluster=self.cluster,
            node=self.node,
            empty=not left,
            plan_ids=tuple(self.plans),
            moved=tuple(moved),
            moving=tuple(moving),
            left=left,
        )

    def _failure(self, cause: str, reason: str) -> DrainError:
        state = self._state()
        lines = [f"node {self.cluster}/{self.node} is cordoned, but not empty: {cause}. Left on it:"]
        lines += [f"  {named(each.subject)}: {each.reason}" for each in state.left]
        return DrainError("\n".join(lines), reason, state)

    @contextmanager
    def _noting_the_cordon(self) -> Iterator[None]:
        try:
            yield
        except BerthError as error:
            if not self.is_cordoned or isinstance(error, DrainError):
                raise
            cause = str(error).rpartition("\n")[0] if hasattr(error, "request_id") else error  # Less advice on submits.
            note = f"Node {self.cluster}/{self.node} stays cordoned, and may not be empty. Draining it again is safe."
            error.args = (f"{cause}\n{note}",)
            raise


def named(subject: str) -> str:
    return f"{'job' if subject.isdecimal() else 'pod'} {subject}"


def _state_of(plan: pb.MovePlan) -> str:
    return pb.PlanState.Name(plan.state).removeprefix("PLAN_STATE_").lower()


def _pages(method: str, request: Any) -> Generator[Step, Any, list[Any]]:
    pages = [(yield method, request)]
    while token := pages[-1].next_page_token:
        request.page_token = token
        pages.append((yield method, request))
    return pages
