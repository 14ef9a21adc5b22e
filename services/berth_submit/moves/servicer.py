"""The Moves service's calls."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

import grpc

from berth_api.v1 import moves_pb2 as pb
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_ledger.db.database import Transaction
from berth_ledger.moves import plan_control, plans
from berth_runtime.errors import CallError
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.interceptor import Context
from berth_runtime.service import Service
from berth_submit.moves import views
from berth_submit.moves.planner import Planner
from berth_submit.store import Store, parse_number
from berth_submit.views import page_size

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_PAUSE_SECONDS = 0.1  # Between a watch's looks, since every placement rings the same bell.


class MovesServicer:
    def __init__(self, service: Service, store: Store, plugins: PerPool[Plugins]) -> None:
        self._config = service.config
        self._tracer = service.tracer
        self._ledger = store.ledger
        self._planner = Planner(service, store, plugins)

    async def CreatePlan(self, request: pb.CreatePlanRequest, context: Context) -> pb.CreatePlanResponse:
        return pb.CreatePlanResponse(plan=await self._planner.create(request, require_admin("plan moves").name))

    async def GetPlan(self, request: pb.GetPlanRequest, context: Context) -> pb.GetPlanResponse:
        require_admin("see plans")
        plan = await self._ledger.read(views.whole, _plan_id(request.id), request.skip_moves)
        plan.trace_url = self._config.trace_url(plan.trace_id)
        return pb.GetPlanResponse(plan=plan)

    async def ListPlans(self, request: pb.ListPlansRequest, context: Context) -> pb.ListPlansResponse:
        require_admin("see plans")
        if (before := parse_number(request.page_token or "0")) is None:
            raise InputError("the page token is not one that this call returned. Start again without one.")
        return await self._ledger.read(views.page, page_size(request.page_size), before)

    async def ApplyPlan(self, request: pb.ApplyPlanRequest, context: Context) -> pb.ApplyPlanResponse:
        user = require_admin("apply plans").name
        spans = self._tracer.start("plan.apply", {0: ""}, {"berth.plan": _plan_id(request.id)})

        def apply(transaction: Transaction, plan_id: int) -> None:
            plan = plans.load(transaction, plan_id)
            # A repeat whose first answer was lost may find the plan done.
            if plan.state is plans.PlanState.SUCCEEDED and plan.streaming == request.stream:
                return
            traceparent = spans.traceparents.get(0, "")
            plan_control.apply(transaction, plan_id, user, streaming=request.stream, traceparent=traceparent)

        try:
            return pb.ApplyPlanResponse(plan=await self._change(request.id, f"{user} applied", apply))
        finally:
            spans.end()

    async def WatchPlan(self, request: pb.WatchPlanRequest, context: Context) -> None:
        require_admin("see plans")
        plan_id, sent, rung = _plan_id(request.id), request.cursor, asyncio.Event()
        with self._ledger.listen("orders", rung.set):
            while True:
                rung.clear()
                if response := await self._ledger.read(_news, plan_id, sent):
                    await context.write(response)
                    if response.plan.HasField("finish_time"):
                        return
                    sent = response.cursor
                await asyncio.sleep(_PAUSE_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(rung.wait(), _POLL_SECONDS)

    async def PausePlan(self, request: pb.PausePlanRequest, context: Context) -> pb.PausePlanResponse:
        user = require_admin("pause plans").name
        return pb.PausePlanResponse(plan=await self._change(request.id, f"{user} paused", plan_control.pause))

    async def ResumePlan(self, request: pb.ResumePlanRequest, context: Context) -> pb.ResumePlanResponse:
        user = require_admin("resume plans").name
        return pb.ResumePlanResponse(plan=await self._change(request.id, f"{user} resumed", plan_control.resume))

    async def CancelPlan(self, request: pb.CancelPlanRequest, context: Context) -> pb.CancelPlanResponse:
        user = require_admin("cancel plans").name
        plan = await self._change(
            request.id,
            f"{user} cancelled",
            lambda transaction, plan_id: plan_control.cancel(transaction, plan_id, user),
        )
        return pb.CancelPlanResponse(plan=plan)

    async def JoinPlan(self, request: pb.JoinPlanRequest, context: Context) -> pb.JoinPlanResponse:
        user = require_admin("add moves to plans").name
        return pb.JoinPlanResponse(plan=await self._planner.join(_plan_id(request.id), request, user))

    async def _change(self, named: str, deed: str, change: Callable[[Transaction, int], object]) -> pb.MovePlan:
        plan_id = _plan_id(named)
        await self._ledger.write(change, plan_id)
        log.info("%s plan %d", deed, plan_id)
        return await self._ledger.read(views.whole, plan_id)


def _news(transaction: Transaction, plan_id: int, sent: str) -> pb.WatchPlanResponse | None:
    plan = plans.load(transaction, plan_id)
    if str(plan.version) == sent and plan.finished_at is None:
        return None
    return pb.WatchPlanResponse(plan=views.whole(transaction, plan_id), cursor=str(plan.version))


def _plan_id(text: str) -> int:
    if (plan_id := parse_number(text)) is None:
        message = f'there is no plan {describe(text)}. "berth moves list" shows the plans.'
        raise CallError(grpc.StatusCode.NOT_FOUND, "NO_SUCH_PLAN", message)
    return plan_id
