import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any

from berth_agent.checks import check_cluster
from berth_agent.cluster import Cluster
from berth_agent.execs import ExecServicer
from berth_agent.incarnation import new_incarnation
from berth_agent.ledger_binding import LedgerBinding
from berth_agent.metrics import read_cluster
from berth_agent.move_choice import MoveChoiceServicer
from berth_agent.runs import Runs
from berth_agent.servicer import AgentPlugins, AgentServicer
from berth_agent.store_relay import StoreRelay
from berth_agent.workloads.pod_moves import PodMoves
from berth_agent.workloads.pod_scheduler import PodScheduler
from berth_agent.workloads.servicer import WorkloadServicer
from berth_api.v1.cluster_agent_pb2_grpc import add_ClusterAgentServiceServicer_to_server as register
from berth_api.v1.move_choice_pb2_grpc import add_MoveChoiceServiceServicer_to_server as register_choice
from berth_api.v1.run_exec_pb2_grpc import add_RunExecServiceServicer_to_server as register_execs
from berth_api.v1.store_relay_pb2_grpc import add_StoreRelayServiceServicer_to_server as register_relay
from berth_api.v1.workloads_pb2_grpc import add_WorkloadServiceServicer_to_server as register_workloads
from berth_connectors.factory import make_connector
from berth_connectors.previews import PreviewingConnector
from berth_core.model import Ability
from berth_core.scale_up.upcoming_capacity import UpcomingCapacity
from berth_runtime.plugin_loader import PerPool, may_read_labels
from berth_runtime.server.grpc_server import ServiceRegistration, serving
from berth_runtime.service import Service
from berth_runtime.tasks import Background, keep_running, until_first_ends


async def serve(service: Service) -> None:
    with new_incarnation(service.state.cluster(service.cluster)) as incarnation:
        await serve_cluster(service, incarnation, asyncio.Event().wait)


async def serve_cluster(service: Service, incarnation: int, until: Callable[[], Coroutine[Any, Any, Any]]) -> None:
    """`until` is called once the server is up, and the server stops when it returns."""
    settings = next(cluster for cluster in service.config.clusters if cluster.name == service.cluster)
    folder = service.state.cluster(settings.name)
    plugins = PerPool(service.config, lambda each: AgentPlugins(each, offers=settings.takes_offers))
    async with contextlib.AsyncExitStack() as stack:
        pool = settings.pool or service.config.default_pool_name
        connector = make_connector(settings.model_copy(update={"pool": pool}), folder)
        cluster = Cluster(settings, pool, incarnation)
        cluster.gpus_of = connector.gpus_of
        configs = [service.config, *map(service.config.for_pool, service.config.pool_names)]
        cluster.reads_any_label = isinstance(connector, PreviewingConnector) or any(map(may_read_labels, configs))
        if scale_up := cluster.scale_up:
            cluster.upcoming = UpcomingCapacity(cluster.cache, scale_up.total, scale_up.groups, connector.abilities)
        runs = Runs(cluster, connector, service.config.reservation_seconds)
        background = Background()
        binding = LedgerBinding(folder)
        servicer = AgentServicer(cluster, runs, connector, plugins, background, service.tracer, binding)
        relay = StoreRelay(binding)
        connector.store_route = relay.call
        await connector.open(runs)
        stack.push_async_callback(connector.close)
        service.examiners.append(lambda: check_cluster(cluster, connector))
        stack.enter_context(service.metrics.reporting(lambda: read_cluster(cluster, runs)))
        stack.push_async_callback(background.finish, 5)
        registrations = [ServiceRegistration("ClusterAgentService", register, servicer)]
        if Ability.FILES in connector.abilities:
            registrations.append(ServiceRegistration("StoreRelayService", register_relay, relay))
        execs = ExecServicer(settings, runs, connector, background)
        registrations.append(ServiceRegistration("RunExecService", register_execs, execs))
        workloads, pod_moves = connector.workloads, None
        if workloads is not None:
            pod_moves = PodMoves(cluster, runs, workloads, plugins, folder / "pod-moves.json")
            pod_scheduler = PodScheduler(cluster, workloads, pod_moves, plugins, servicer.settle_waiting_pods)
            pod_binding = Background()
            pod_binding.start(keep_running("binding workload pods", pod_scheduler.run))
            stack.push_async_callback(pod_binding.finish, 0)
        registrations.append(
            ServiceRegistration(
                "WorkloadService", register_workloads, WorkloadServicer(cluster, workloads, pod_moves, background)
            )
        )
        registrations.append(
            ServiceRegistration(
                "MoveChoiceService", register_choice, MoveChoiceServicer(cluster, connector, service.config)
            )
        )
        if settings.takes_offers:
            from berth_agent.hosts import serving_hosts

            registrations += await stack.enter_async_context(serving_hosts(service, cluster, connector))
        await stack.enter_async_context(serving(service, registrations, service.peers))
        await until_first_ends(
            keep_running("expiring reservations", runs.expire_reservations),
            keep_running("stopping unattended jobs", execs.stop_unattended),
            until(),
        )
