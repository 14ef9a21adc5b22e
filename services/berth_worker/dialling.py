"""The worker's way to its agent."""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

import grpc

from berth_api.v1.host_agent_pb2 import RedeemHostInvitationRequest
from berth_api.v1.host_agent_pb2_grpc import HostJoinServiceStub
from berth_connectors.hosts.files import read_token
from berth_core.errors import InputError
from berth_runtime.rpc.addresses import is_loopback
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, bearing, expecting
from berth_worker.credential import OwnCredential
from berth_worker.settings import Contact

_REDEEM_SECONDS = 30.0


class Dialler:
    def __init__(self, contact: Contact, own: OwnCredential | None) -> None:
        self._contact = contact
        self._own = own
        self._tls = bool(own.token.server_name if own else contact.ca_file)
        self.authorities()
        self.address()
        self.metadata()

    def authorities(self) -> bytes:
        """Read each time, so that a new authority needs no restart."""
        if self._own or not (file := self._contact.ca_file):
            return self._own.token.authorities if self._own else b""
        try:
            roots = file.read_bytes()
        except OSError as error:
            raise InputError(f"--ca-file: cannot read {file}: {error.strerror}") from None
        if b"-----BEGIN CERTIFICATE-----" not in roots:
            raise InputError(f'--ca-file: {file} holds no PEM certificate. Use ca.crt from "berth certs".')
        return roots.removeprefix(b"\xef\xbb\xbf")

    async def redeem(self, channel: grpc.aio.Channel) -> None:
        """Spend the join token, if there is one and that is yet to do."""
        if (own := self._own) and not own.is_accepted:
            request = RedeemHostInvitationRequest(credential=own.secret)
            call = HostJoinServiceStub(channel).RedeemHostInvitation
            await call(request, metadata=bearing(own.token.secret), timeout=_REDEEM_SECONDS)
            await asyncio.to_thread(own.accept)

    def refusal(self) -> str:
        """Say what it means that the agent does not know this worker's token."""
        if self._own is None:
            return (
                "the agent refused the token. Give --token-file that cluster's worker token or, if it allows none, "
                'give --join-token-file one from "berth hosts invite".'
            )
        remedy = 'Make a new join token with "berth hosts invite".'
        if self._own.is_accepted:
            return f"the agent refused this host's credential, which is revoked or replaced. {remedy}"
        return f"the agent refused the join token, which is used, has expired or is another cluster's. {remedy}"

    def address(self) -> str:
        address = self._contact.address
        if self._contact.address_file:
            with contextlib.suppress(OSError):
                address = self._contact.address_file.read_text().strip()
        if not (self._tls or self._contact.allow_unencrypted or is_loopback(address)):
            remedy = "Invite the host once its agent's workerListen is off loopback" if self._own else "Give --ca-file"
            raise InputError(
                f"{address} is not a loopback address, so without TLS the token and every job would cross the network "
                f"unencrypted. {remedy} or, on a network that you trust, give --allow-unencrypted-off-loopback."
            )
        return address

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Read each time, so that a new token needs no restart."""
        return bearing(self._own.secret if self._own else read_token(self._contact.token_file))

    def channel(self, options: Sequence[tuple[str, int]] = ()) -> grpc.aio.Channel:
        if self._tls:
            name = expecting(self._own.token.server_name if self._own else SERVICE_NAME)
            tls = grpc.ssl_channel_credentials(self.authorities())
            return grpc.aio.secure_channel(self.address(), tls, [*CLIENT_OPTIONS, *options, name])
        return grpc.aio.insecure_channel(self.address(), options=[*CLIENT_OPTIONS, *options])

    def own_address(self) -> str:
        """Return the address from which this machine reaches the agent. Nothing is sent. Blocks."""
        host, _, port = self.address().rpartition(":")
        try:
            family, kind, _, _, target = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0]).partition("%")[0]
        except (OSError, UnicodeError):
            return socket.gethostname()

    def advice(self, error: grpc.aio.AioRpcError) -> str:
        """gRPC tells why it could not connect only in words."""
        details = (error.details() or "").lower()
        if not details.startswith("failed to connect") or "refused" in details or "timed out" in details:
            return ""
        if self._own:
            return " (is that the cluster's workerListen address? If its TLS has changed, invite the host again)"
        if not self._tls:
            return " (if the agent has TLS, give --ca-file)"
        if "certificate" in details:
            return " (its certificate is not an agent's from the authority in --ca-file)"
        return " (the TLS handshake failed; is that the cluster's workerListen address, and has it TLS?)"
