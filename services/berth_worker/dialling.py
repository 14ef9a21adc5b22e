"""The worker's way to its agent."""

import contextlib
import socket
from collections.abc import Sequence

import grpc

from berth_connectors.hosts.files import read_token
from berth_core.errors import InputError
from berth_runtime.rpc.addresses import is_loopback
from berth_runtime.rpc.channel_options import CLIENT_OPTIONS, SERVICE_NAME, expecting
from berth_worker.settings import Contact


class Dialler:
    def __init__(self, contact: Contact) -> None:
        self._contact = contact
        self._tls = None
        if contact.ca_file:
            try:
                roots = contact.ca_file.read_bytes()
            except OSError as error:
                raise InputError(f"--ca-file: cannot read {contact.ca_file}: {error.strerror}") from None
            if b"-----BEGIN CERTIFICATE-----" not in roots:
                raise InputError(
                    f'--ca-file: {contact.ca_file} holds no PEM certificate. Use ca.crt from "berth certs".'
                )
            self._tls = grpc.ssl_channel_credentials(roots.removeprefix(b"\xef\xbb\xbf"))
        self.address()
        self.metadata()

    def address(self) -> str:
        address = self._contact.address
        if self._contact.address_file:
            with contextlib.suppress(OSError):
                address = self._contact.address_file.read_text().strip()
        if not (self._tls or self._contact.allow_unencrypted or is_loopback(address)):
            raise InputError(
                f"{address} is not a loopback address, so without TLS the token and every job would cross the network "
                "unencrypted. Give --ca-file or, on a network that you trust, --allow-unencrypted-off-loopback."
            )
        return address

    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Read each time, so that a new token needs no restart."""
        return (("authorization", f"Bearer {read_token(self._contact.token_file)}"),)

    def channel(self, options: Sequence[tuple[str, int]] = ()) -> grpc.aio.Channel:
        if self._tls:
            return grpc.aio.secure_channel(
                self.address(), self._tls, [*CLIENT_OPTIONS, *options, expecting(SERVICE_NAME)]
            )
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
        if not self._tls:
            return " (if the agent has TLS, give --ca-file)"
        if "certificate" in details:
            return " (its certificate is not an agent's from the authority in --ca-file)"
        return " (the TLS handshake failed; is that the cluster's workerListen address, and has it TLS?)"
