"""A short-lived process that exits with 0 once the mesh in a state folder can take jobs."""

import sys
import time
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from berth import BerthError, Client
from berth.supervisor.files import MeshDir
from berth.supervisor.plan import Service, read_services
from berth_runtime.channel_options import CLIENT_OPTIONS

_SERVING_SECONDS = 120
_CLUSTER_SECONDS = 15
_POLL_SECONDS = 0.05
_OPTIONS = list((dict(CLIENT_OPTIONS) | {"grpc.max_reconnect_backoff_ms": 100}).items())


def wait_until_serving(service: Service, deadline: float) -> None:
    with grpc.insecure_channel(service.address, _OPTIONS) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        while time.monotonic() < deadline:
            try:
                answer = check(health_pb2.HealthCheckRequest(), timeout=5, wait_for_ready=True)
                if answer.status == health_pb2.HealthCheckResponse.SERVING:
                    return
            except grpc.RpcError:
                pass
            time.sleep(_POLL_SECONDS)
    sys.exit(f"error: {service.name} was not serving at {service.address} after {_SERVING_SECONDS} s")


def wait_for_clusters(client: Client, names: list[str]) -> None:
    deadline = time.monotonic() + _CLUSTER_SECONDS
    while late := [cluster for cluster in client.clusters() if cluster.name in names and not cluster.ready]:
        if time.monotonic() > deadline:
            for cluster in late:
                print(f'warning: cluster "{cluster.name}" takes no jobs yet: {cluster.message}', file=sys.stderr)
            return
        time.sleep(_POLL_SECONDS)


def main(folder: MeshDir) -> None:
    services = read_services(folder)
    deadline = time.monotonic() + _SERVING_SECONDS
    for service in services:
        wait_until_serving(service, deadline)
    try:
        with Client(state_dir=folder.path) as client:
            wait_for_clusters(client, [service.cluster for service in services if service.cluster])
    except BerthError as error:
        sys.exit(f"error: submit is serving, but cannot list the clusters: {error}")


if __name__ == "__main__":
    main(MeshDir(Path(sys.argv[1])))
