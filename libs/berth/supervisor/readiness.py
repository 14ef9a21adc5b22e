"""Waits for services and clusters. As a process, it exits with 0 once the mesh in a state folder can take jobs."""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from berth import BerthError, Client
from berth._endpoint import local_endpoint
from berth.supervisor.files import MeshDir
from berth.supervisor.services import Service, read_services
from berth_core.errors import InputError
from berth_runtime.rpc.addresses import dialable
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, expecting

_SERVING_SECONDS = 120
_CLUSTER_SECONDS = 15
_POLL_SECONDS = 0.05
_OPTIONS = list((dict(CLIENT_OPTIONS) | {"grpc.max_reconnect_backoff_ms": 100}).items())


def _connect(folder: MeshDir, service: Service) -> grpc.Channel:
    address, files = dialable(service.address), json.loads(folder.config.read_bytes()).get("tls")
    if not files:
        return grpc.insecure_channel(address, _OPTIONS)
    if service.name == "submit":
        trust = local_endpoint(folder, address, "").trust
        assert trust
        credentials, name = grpc.ssl_channel_credentials(trust.roots), trust.name
    else:
        contents = (Path(files[key]).read_bytes() for key in ("ca", "key", "cert"))
        credentials, name = grpc.ssl_channel_credentials(*contents), SERVICE_NAME
    return grpc.secure_channel(address, credentials, [*_OPTIONS, expecting(name)])


def wait_until_serving(folder: MeshDir, service: Service, check_alive: Callable[[], None] = lambda: None) -> None:
    deadline = time.monotonic() + _SERVING_SECONDS
    with _connect(folder, service) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        while time.monotonic() < deadline:
            check_alive()
            try:
                if check(health_pb2.HealthCheckRequest(), timeout=5).status == health_pb2.HealthCheckResponse.SERVING:
                    return
            except grpc.RpcError as error:
                if "CERTIFICATE_VERIFY_FAILED" in (error.details() or ""):
                    raise InputError(
                        f"the certificate of {service.name} is not trusted here. Set BERTH_CA_FILE to its authority's."
                    ) from None
            time.sleep(_POLL_SECONDS)
    raise InputError(f"{service.name} was not serving at {service.address} after {_SERVING_SECONDS} s")


def wait_for_clusters(client: Client, names: Sequence[str], gone: Sequence[str] = ()) -> None:
    """A cluster that is late only earns a warning, since its machines may be down."""
    deadline = time.monotonic() + _CLUSTER_SECONDS
    while True:
        listed = {cluster.name: cluster for cluster in client.clusters()}
        late = {name: "takes no jobs yet: the scheduler does not list it" for name in names if name not in listed}
        for name, cluster in listed.items():
            if name in names and not cluster.ready:
                late[name] = f"takes no jobs yet: {cluster.message}"
            elif name in gone and cluster.ready:
                late[name] = "is still in use by the scheduler"
        if not late or time.monotonic() > deadline:
            break
        time.sleep(_POLL_SECONDS)
    for name, problem in late.items():
        print(f'warning: cluster "{name}" {problem}', file=sys.stderr)


def main(folder: MeshDir) -> None:
    services = [service for service in read_services(folder) if service.name != "console"]
    try:
        for service in services:
            wait_until_serving(folder, service)
        with Client(state_dir=folder.path) as client:
            wait_for_clusters(client, [service.cluster for service in services if service.cluster])
    except InputError as error:
        sys.exit(f"error: {error}")
    except BerthError as error:
        sys.exit(f"error: submit is serving, but cannot list the clusters: {error}")


if __name__ == "__main__":
    main(MeshDir(Path(sys.argv[1])))
