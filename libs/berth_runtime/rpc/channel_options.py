"""gRPC settings that clients and servers must agree on."""

import hashlib

MAX_MESSAGE_BYTES = 256 * 2**20
# Services dial bare IP addresses, so they check this name instead. No public authority may issue it.
SERVICE_NAME = "service.berth.internal"

_BOTH_SIDES: list[tuple[str, int]] = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Without pings, a peer that vanished goes unnoticed for hours.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
CLIENT_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]
# Logs get a connection of their own, on which gRPC does not widen its windows and so takes in only what is being read.
LOG_OPTIONS = [*CLIENT_OPTIONS, ("grpc.http2.bdp_probe", 0)]
# So do files, or a commit would wait behind their chunks. gRPC shares a connection among channels unless told not to.
FILE_OPTIONS = [*CLIENT_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
# For both ends of a connection inside a tunnel. gRPC's probes for the best window would be a third of the frames there,
# and each frame passes through Python twice.
FIXED_WINDOW = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 4 * 2**20)]
# For a connection inside a lane, whose pings may wait behind megabytes on a slow link. The lane notices a cut.
PATIENT_PINGS = [("grpc.keepalive_timeout_ms", 300_000), ("grpc.http2.ping_timeout_ms", 300_000)]
# Each end of a bulk lane sends an empty message this often. gRPC pings only a peer that has been silent, so no ping
# waits behind a transfer. Once a ping is out, only its answer will do, however much else arrives.
HEARTBEAT_SECONDS = 4.0
SERVER_OPTIONS = [
    *_BOTH_SIDES,
    ("grpc.so_reuseport", 0),  # Or a second server would silently share the port.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]


def expecting(name: str) -> tuple[str, str]:
    """Return the option that checks a server's certificate for this name, whatever address was dialled."""
    return ("grpc.ssl_target_name_override", name)


def bearing(token: str) -> tuple[tuple[str, str], ...]:
    """Return the metadata of a call that shows this token."""
    return (("authorization", f"Bearer {token}"),)


def cluster_host(cluster: str) -> str:
    """Return the name in a joined cluster's certificate. It is a digest, since not every cluster's name suits DNS."""
    return f"{hashlib.sha256(cluster.encode()).hexdigest()[:40]}.cluster.berth.internal"
