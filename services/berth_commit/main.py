import contextlib
import functools

from berth_api.v1.commit_pb2_grpc import add_CommitServiceServicer_to_server as register
from berth_commit.reports import follow_cluster
from berth_commit.run_ends import count_from_zero
from berth_commit.servicer import CommitServicer
from berth_ledger import lanes, leases
from berth_ledger.db.open import open_ledger
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.service import Service
from berth_runtime.tasks import Background


async def serve(service: Service) -> None:
    count_from_zero(service)
    async with contextlib.AsyncExitStack() as stack:
        ledger = open_ledger(service.config, service.state)
        stack.push_async_callback(ledger.close)
        await stack.enter_async_context(
            lanes.following(ledger, lambda now: service.agents.set_routes(now.routes.routes))
        )
        background = Background()
        stack.push_async_callback(background.finish, 5)
        servicer = CommitServicer(service, ledger, background)
        registration = ServiceRegistration("CommitService", register, servicer)
        await stack.enter_async_context(serving(service, [registration], service.peers))
        await leases.hold(
            ledger,
            service.seat,
            "cluster",
            lambda: service.agents.clusters,
            functools.partial(follow_cluster, service, ledger),
        )
