"""`berth health`."""

from typing import Annotated

import typer

from berth._errors import UnavailableError

_TIMEOUT_SECONDS = 3


def health(
    address: Annotated[
        str, typer.Argument(metavar="[HOST:PORT]", help="The service's --health-listen address.")
    ] = "127.0.0.1:7440",
) -> None:
    """Ask one service whether it is serving. Needs no token or certificate."""
    import grpc
    from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
    from grpc_health.v1.health_pb2_grpc import HealthStub

    from berth.supervisor.ports import split_address

    split_address(address, "health")
    # Container engines hand their proxy settings to every container.
    with grpc.insecure_channel(f"dns:///{address}", options=[("grpc.enable_http_proxy", 0)]) as channel:
        try:
            status = HealthStub(channel).Check(HealthCheckRequest(), timeout=_TIMEOUT_SECONDS).status
        except grpc.RpcError:
            raise UnavailableError(
                f'nothing answers health checks at {address}. Start the service with "--health-listen {address}".',
                "NOT_SERVING",
            ) from None
    if status != HealthCheckResponse.SERVING:
        raise UnavailableError(f"the service at {address} is shutting down", "NOT_SERVING")
    print("serving")
