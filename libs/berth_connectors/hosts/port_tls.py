"""The certificates of the worker port. A worker shows none, since one that passed here would pass at a service."""

from datetime import timedelta
from pathlib import Path

import grpc
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from berth_connectors.durable import write_atomically
from berth_connectors.hosts.files import AUTHORITY_FILE
from berth_core.errors import InputError
from berth_runtime.rpc import issuing
from berth_runtime.rpc.channel_options import SERVICE_NAME
from berth_runtime.rpc.tls import HeldCredentials, KeyPair

_LIFE = timedelta(days=36_500)
_FILE = "worker-port.pem"
_END_OF_KEY = b"-----END PRIVATE KEY-----\n"


class PortTls:
    """An invited worker asks for `name`, and gets a lasting certificate that its token pins, whatever becomes of the
    mesh's authority. Any other gets the agent's, if the agent has one.
    """

    name = "workers.berth.internal"

    def __init__(self, folder: Path, agents: HeldCredentials | None) -> None:
        self._agents = agents
        file = folder / _FILE
        if not file.exists():
            write_atomically(file, self._issue(), private=True)
        key, end, chain = file.read_bytes().partition(_END_OF_KEY)
        self._lasting = KeyPair(chain, key + end)
        try:
            load_pem_private_key(self._lasting.key, None)
            self.authority = issuing.issuer_of(chain)
        except ValueError:
            raise InputError(f"{file} is damaged. Restore it, or delete it and invite each host again.") from None
        if agents is None:
            write_atomically(folder / AUTHORITY_FILE, self.authority)

    def for_server(self) -> grpc.ServerCredentials:
        shown = self._pairs()

        def fetch() -> grpc.ServerCertificateConfiguration | None:  # Before each handshake, from a thread of gRPC's.
            nonlocal shown
            before, shown = shown, self._pairs()
            return None if shown == before else grpc.ssl_server_certificate_configuration(shown)

        first = grpc.ssl_server_certificate_configuration(shown)
        return grpc.dynamic_ssl_server_credentials(first, fetch)  # type: ignore[arg-type]

    def _pairs(self) -> list[tuple[bytes, bytes]]:
        """gRPC shows the first that has the name that the client asks for."""
        pairs = [self._agents.current.own, self._lasting] if self._agents else [self._lasting]
        return [(pair.key, pair.chain) for pair in pairs]

    def _issue(self) -> bytes:
        key, signer = issuing.new_key(), issuing.new_key()  # The signer is thrown away.
        issuer, uses = issuing.issue_authority(signer, _LIFE), [ExtendedKeyUsageOID.SERVER_AUTH]
        names = [self.name, SERVICE_NAME]
        certificate = issuing.issue("worker port", key.public_key(), names, uses, _LIFE, signer=signer, by=issuer)
        chain = certificate.public_bytes(Encoding.PEM) + issuer.public_bytes(Encoding.PEM)
        return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + chain
