"""Opens a client's channel, and explains a handshake that fails."""

import importlib
from collections.abc import Callable
from typing import Any, TypeVar

import grpc

from berth._endpoint import Endpoint
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, expecting

T = TypeVar("T")

_OPTIONS: list[tuple[str, int | str]] = [
    *CLIENT_OPTIONS,
    # Spreads clients over the addresses of one name. gRPC fails over between those by itself.
    ("grpc.service_config", '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}'),
    # Despite its name, this is how long a silent address may take to connect.
    ("grpc.min_reconnect_backoff_ms", 10_000),
]


def dial(endpoint: Endpoint, plain: Callable[..., T], secure: Callable[..., T]) -> T:
    if (trust := endpoint.trust) is None:
        return plain(endpoint.address, _OPTIONS)
    options = [*_OPTIONS, expecting(trust.name)] if trust.name else _OPTIONS
    return secure(endpoint.address, grpc.ssl_channel_credentials(trust.roots), options)


def stub_type(request: Any) -> type:
    """Each service at Submit's address has a proto file of its own, which also defines its requests."""
    file = request.DESCRIPTOR.file
    (service,) = file.services_by_name
    module = importlib.import_module(f"berth_api.v1.{file.name.rpartition('/')[2].removesuffix('.proto')}_pb2_grpc")
    stub: type = getattr(module, f"{service}Stub")
    return stub


def handshake_advice(endpoint: Endpoint, details: str) -> str | None:
    """gRPC tells why it could not connect only in words."""
    details = details.lower()
    if not details.startswith("failed to connect"):
        return None
    if endpoint.trust is None:
        hung_up = any(sign in details for sign in ("socket closed", "connection reset", "end of tcp stream"))
        return "it hung up. If it has TLS, set BERTH_CA_FILE to a copy of its ca.crt." if hung_up else None
    if "hostname verification" in details or "not in peer certificate" in details:
        host = endpoint.address.rpartition(":")[0]
        return (
            f'its certificate is not for "{host}". Use a name that it has in BERTH_ADDRESS, '
            f'or add this one with "berth certs DIR --host {host}".'
        )
    if "certificate has expired" in details:
        return 'its certificate has expired. Renew it with "berth certs DIR", and give Submit the files.'
    if "certificate_verify_failed" in details:
        return "its certificate is not trusted here. Set BERTH_CA_FILE to a copy of its ca.crt."
    if "handshake" in details and "timed out" not in details:
        return (
            "the TLS handshake failed. If it has no TLS, unset BERTH_CA_FILE; off loopback, also set "
            "BERTH_ALLOW_UNENCRYPTED_OFF_LOOPBACK=true, which sends your token unencrypted."
        )
    return None
