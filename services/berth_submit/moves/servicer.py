"""The Moves service's calls."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from berth_api.v1 import moves_pb2 as pb
from berth_core.error_text import describe
from berth_core.errors import InputError, NotFoundError
from berth_ledger import audit
from berth_ledger.audit import Author
from berth_ledger.db.database import Transaction
from berth_ledger.moves import plan_control, plans
from berth_runtime.plugin_loader import PerPool, Plugins
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.interceptor import Context
from berth_runtime.service import Service
from berth_runtime.tasks import wait_for_event
from berth_submit.authors import administrator
from berth_submit.moves import views
from berth_submit.moves.planner import Planner, values_of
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
        return pb.CreatePlanResponse(
            plan=await self._planner.create(request, administrator("plan moves", request.reason))
        )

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
        by = administrator("apply plans", request.reason)
        spans = self._tracer.start("plan.apply", {0: ""}, {"berth.plan": _plan_id(request.id)})

        def apply(transaction: Transaction, plan_id: int) -> None:
            plan = plans.load(transaction, plan_id)
            # A repeat whose first answer was lost may find the plan done.
            if plan.state is plans.PlanState.SUCCEEDED and plan.streaming == request.stream:
                return
            traceparent = spans.traceparents.get(0, "")
            plan_control.apply(transaction, plan_id, by.name, streaming=request.stream, traceparent=traceparent)

        try:
            return pb.ApplyPlanResponse(plan=await self._change(request.id, by, "apply", apply))
        finally:
            spans.end()

    async def WatchPlan(self, request: pb.WatchPlanRequest, context: Context) -> None:
        require_admin("see plans")
        plan_id, sent, rung = _plan_id(request.id), request.cursor, asyncio.Event()
        with self._ledger.listen("orders", rung.set):
            while True:
                if response := await self._ledger.read(_news, plan_id, sent):
                    await context.write(response)
                    if response.plan.HasField("finish_time"):
                        return
                    sent = response.cursor
                await asyncio.sleep(_PAUSE_SECONDS)
                await wait_for_event(rung, _POLL_SECONDS)

    async def PausePlan(self, request: pb.PausePlanRequest, context: Context) -> pb.PausePlanResponse:
        by = administrator("pause plans", request.reason)
        return pb.PausePlanResponse(plan=await self._change(request.id, by, "pause", plan_control.pause))

    async def ResumePlan(self, request: pb.ResumePlanRequest, context: Context) -> pb.ResumePlanResponse:
        by = administrator("resume plans", request.reason)
        return pb.ResumePlanResponse(plan=await self._change(request.id, by, "resume", plan_control.resume))

    async def CancelPlan(self, request: pb.CancelPlanRequest, context: Context) -> pb.CancelPlanResponse:
        by = administrator("cancel plans", request.reason)
        plan = await self._change(request.id, by, "cancel", partial(plan_control.cancel, by=by.name))
        return pb.CancelPlanResponse(plan=plan)

    async def JoinPlan(self, request: pb.JoinPlanRequest, context: Context) -> pb.JoinPlanResponse:
        by = administrator("add moves to plans", request.reason)
        return pb.JoinPlanResponse(plan=await self._planner.join(_plan_id(request.id), request, by))

    async def _change(
        self, named: str, by: Author, verb: str, change: Callable[[Transaction, int], None]
    ) -> pb.MovePlan:
        plan_id = _plan_id(named)

        def write(transaction: Transaction) -> None:
            with audit.change(transaction, by, f"plan.{verb}", str(plan_id), partial(values_of, transaction, plan_id)):
                change(transaction, plan_id)

        await self._ledger.write(write)
        log.info("%s asked to %s plan %d", by.name, verb, plan_id)
        return await self._ledger.read(views.whole, plan_id)


def _news(transaction: Transaction, plan_id: int, sent: str) -> pb.WatchPlanResponse | None:
    plan = plans.load(transaction, plan_id)
    if str(plan.version) == sent and plan.finished_at is None:
        return None
    return pb.WatchPlanResponse(plan=views.whole(transaction, plan_id), cursor=str(plan.version))


def _plan_id(text: str) -> int:
    if (plan_id := parse_number(text)) is None:
        message = f'there is no plan {describe(text)}. "berth moves list" shows the plans.'
        raise NotFoundError("NO_SUCH_PLAN", message)
    return plan_id
