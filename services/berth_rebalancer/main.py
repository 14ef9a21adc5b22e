import asyncio
import contextlib
import functools

from berth_core.errors import UnavailableError
from berth_ledger import lanes, leases
from berth_ledger.db.database import Ledger
from berth_ledger.db.open import open_ledger
from berth_ledger.moves import execution, plan_control
from berth_ledger.moves.plans import MoveState
from berth_runtime.server.grpc_server import serving
from berth_runtime.service import Service
from berth_runtime.tasks import Background, keep_running, until_first_ends, wait_for_event
from berth_runtime.telemetry.metric_names import MOVES_ENDED, MOVES_STARTED

_PRESENCE_SECONDS = 10.0
_LOOK_SECONDS = 5.0  # In case a wake-up is missed.


async def serve(service: Service) -> None:
    # A counter's first increase is lost to rate() unless a zero came before it.
    service.metrics.count(MOVES_STARTED, (), 0)
    for state in (MoveState.DONE, MoveState.SKIPPED, MoveState.FAILED):
        service.metrics.count(MOVES_ENDED, (state.name.lower(),), 0)
    async with contextlib.AsyncExitStack() as stack:
        ledger = open_ledger(service.config, service.state)
        stack.push_async_callback(ledger.close)
        await stack.enter_async_context(
            lanes.following(ledger, lambda now: service.agents.set_routes(now.routes.routes))
        )
        background = Background()
        stack.push_async_callback(background.finish, 5)
        await _note_presence(ledger, service.seat, present=True)  # Before it counts as ready.
        stack.push_async_callback(_note_presence, ledger, service.seat, present=False)
        await stack.enter_async_context(serving(service, [], service.peers))
        await until_first_ends(
            _stay_present(ledger, service.seat),
            keep_running("looking for plans", lambda: _work_when_needed(service, ledger, background)),
        )


async def _note_presence(ledger: Ledger, seat: str, *, present: bool) -> None:
    with contextlib.suppress(UnavailableError, TimeoutError):
        await asyncio.wait_for(ledger.write(plan_control.note_rebalancer, seat, present=present), 2)


async def _stay_present(ledger: Ledger, seat: str) -> None:
    while True:
        await asyncio.sleep(_PRESENCE_SECONDS)
        await _note_presence(ledger, seat, present=True)


async def _work_when_needed(service: Service, ledger: Ledger, background: Background) -> None:
    """Leases are held, and the code that runs plans is loaded, only once some plan needs them."""
    notified = asyncio.Event()
    clusters: list[str] = []

    async def look_until(*, busy: bool) -> None:
        while True:
            clusters[:] = await ledger.read(execution.busy_clusters)
            if bool(clusters) == busy:
                return
            await wait_for_event(notified, _LOOK_SECONDS)

    with ledger.listen("orders", notified.set):
        while True:
            await look_until(busy=True)
            from berth_rebalancer.cluster_plans import run_plans

            work = functools.partial(run_plans, service, ledger, background)
            await until_first_ends(
                look_until(busy=False), leases.hold(ledger, service.seat, execution.LEASE_KIND, lambda: clusters, work)
            )
