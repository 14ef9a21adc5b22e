"""Runs one cluster's plans, for as long as this process holds the cluster's lease."""

import asyncio

from berth_ledger.db.database import Ledger
from berth_ledger.moves import plans
from berth_ledger.moves.execution import Lease
from berth_rebalancer.plan_run import PlanRun
from berth_runtime.service import Service
from berth_runtime.tasks import Background, keep_running, wait_for_event

_POLL_SECONDS = 0.25  # Agents say how pods fare only when they are asked.
_REST_SECONDS = 0.02  # A busy queue wakes this loop without end.


async def run_plans(service: Service, ledger: Ledger, background: Background, cluster: str, fence: int) -> None:
    lease = Lease(cluster, fence)
    runs: dict[int, PlanRun] = {}

    async def take_turns() -> None:
        """One plan at a time, so that each one's check sees the holds of the one before."""
        notified = asyncio.Event()
        with ledger.listen("orders", notified.set), ledger.listen("events", notified.set):
            while True:
                active = [plan.id for plan in await ledger.read(plans.active) if plan.draft.cluster == cluster]
                for plan_id in runs.keys() - active:
                    del runs[plan_id]
                for plan_id in active:
                    if plan_id not in runs:
                        runs[plan_id] = PlanRun(service, ledger, background, lease, plan_id)
                    await runs[plan_id].take_turn()
                await asyncio.sleep(_REST_SECONDS)
                await wait_for_event(notified, _POLL_SECONDS)

    await keep_running(f"running the plans of cluster {cluster}", take_turns)
