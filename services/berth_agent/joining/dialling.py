"""Opens connections to the mesh's public address, and says why one fails."""

import os

import grpc

from berth_runtime.errors import describe
from berth_runtime.rpc.addresses import is_loopback
from berth_runtime.rpc.channel_options import FILE_OPTIONS, expecting
from berth_runtime.rpc.join_tokens import JoinToken
from berth_runtime.service import Join

_REFUSALS = {
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.ALREADY_EXISTS,
}
_OPTIONS = dict[str, int | str](FILE_OPTIONS) | {
    # The window is fixed, since gRPC's probes for the best one are pings, which would time out behind a slow transfer.
    "grpc.http2.bdp_probe": 0,
    "grpc.http2.lookahead_bytes": 16 * 2**20,
    "grpc.service_config": '{"loadBalancingConfig": [{"pick_first": {"shuffleAddressList": true}}]}',
    "grpc.min_reconnect_backoff_ms": 10_000,  # Despite its name, how long a silent address may take to connect.
}
# gRPC tells why it could not connect only in words.
_ADVICE = (
    (
        ("hostname verification", "not in peer certificate"),
        "its certificate lacks the name that it had at the invitation. Check the address, or give it the name back",
    ),
    (("certificate has expired",), "its certificate has expired. Renew it, or check this machine's clock"),
    (("not yet valid",), "its certificate is not valid yet. Check this machine's clock"),
    (
        ("certificate_verify_failed",),
        "its certificate is not trusted here. Check the address, or set BERTH_CA_FILE to a copy of its ca.crt",
    ),
    (("timed out",), "it does not answer. Check the address and the network"),
    (
        ("handshake",),
        "the TLS handshake failed. If the mesh has no TLS, unset BERTH_CA_FILE; off loopback, also set "
        '"allowUnencryptedOffLoopback: true" in the agent\'s configuration',
    ),
    (
        ("socket closed", "connection reset", "end of tcp stream"),
        "it hung up. Check that Submit is running. If the mesh has taken up TLS, set BERTH_CA_FILE to its ca.crt",
    ),
    (("refused",), "the connection was refused. Check the address, and that Submit is running"),
)


def dial(join: Join, address: str, token: JoinToken, authorities: bytes, *, may_be_plain: bool) -> grpc.aio.Channel:
    """Return a channel with a connection of its own. `authorities` are the mesh's, if it has sent any."""
    # Container engines hand http_proxy to every container. Nobody sets this one by accident.
    options = _OPTIONS | {"grpc.enable_http_proxy": int(bool(os.environ.get("grpc_proxy")))}  # noqa: SIM112
    has_tls = token.server_name or token.authorities or authorities or join.roots_are_chosen
    if not has_tls and (may_be_plain or is_loopback(address)):
        return grpc.aio.insecure_channel(f"dns:///{address}", list(options.items()))
    roots = join.roots
    if token.authorities:
        roots = b"\n".join([authorities or token.authorities, (join.roots_are_chosen and roots) or b""])
    elif roots:
        roots = b"\n".join([roots, authorities])
    named = [expecting(token.server_name)] if token.server_name else []
    return grpc.aio.secure_channel(f"dns:///{address}", grpc.ssl_channel_credentials(roots), [*options.items(), *named])


def is_refusal(error: BaseException) -> bool:
    """Whether the mesh has answered, and would say the same again."""
    return isinstance(error, grpc.aio.AioRpcError) and error.code() in _REFUSALS


def explain(error: BaseException) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        details = (error.details() or "").lower()
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return "what answers there takes no tunnels. Give --join the address of Submit, or upgrade the mesh"
        if details.startswith("failed to connect"):
            advice = (text for signs, text in _ADVICE if any(sign in details for sign in signs))
            return next(advice, details.rpartition("last error: ")[2])
    return describe(error).rstrip(".")
