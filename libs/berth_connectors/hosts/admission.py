"""Keeps out a worker whose word on a host's runs could not be trusted."""

from collections.abc import Mapping

import grpc

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.hosts.records import RunRecord
from berth_connectors.hosts.registry import Host
from berth_core.model import Phase, RunStatus
from berth_runtime.errors import CallError


def check_hello(hello: pb.HostHello, host: Host | None, cluster: str, cluster_store_id: str) -> None:
    if hello.cluster_store_id not in ("", cluster_store_id):
        raise CallError(
            grpc.StatusCode.FAILED_PRECONDITION,
            "OTHER_CLUSTER_STORE",
            f'this worker has runs from an agent with another state folder than that of cluster "{cluster}". '
            "Give the agent its folder back, or end those runs and give the worker a new one.",
        )
    if host is None or host.record.store_id == hello.store_id:
        return
    if host.link:
        message = f'another worker is connected as "{host.name}". Stop it, or choose another name with --name.'
        raise CallError(grpc.StatusCode.ALREADY_EXISTS, "NAME_IN_USE", message)
    if started := sum(run.status.phase > Phase.INERT for run in host.live.values()):
        raise _runs_unknown(host, started, cluster)


def check_inventory(listed: Mapping[str, RunStatus], host: Host | None, cluster: str) -> None:
    """Notices a state folder that was put back to an earlier day, where a run is missing or could start again."""
    if host and (lost := sum(_is_lost(run, listed.get(uid)) for uid, run in host.live.items())):
        raise _runs_unknown(host, lost, cluster)


def _is_lost(run: RunRecord, listed: RunStatus | None) -> bool:
    if run.status.phase is Phase.RUNNING:
        return listed is None or listed.phase is Phase.INERT
    # A stop that overtook the start has deleted it.
    return run.status.phase is Phase.PLACED and listed is None and not run.stopping


def _runs_unknown(host: Host, count: int, cluster: str) -> CallError:
    return CallError(
        grpc.StatusCode.FAILED_PRECONDITION,
        "RUNS_UNKNOWN_TO_WORKER",
        f'"{host.name}" has {count:,} run{"" if count == 1 else "s"} that this worker\'s state folder does not know. '
        "Start it with the folder that it had, or choose another --name, or have an administrator run "
        f'"berth nodes give-up {cluster}/{host.name}".',
    )
