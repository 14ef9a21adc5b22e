"""Reads a service's TLS files, and finds at the start what would otherwise fail every handshake."""

import codecs
import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from berth_core.errors import InputError
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.channel_options import SERVICE_NAME
from berth_runtime.state_dir import StateDir, replace_text

log = logging.getLogger(__name__)

WARN_BEFORE = timedelta(days=30)
_REMEDY = 'Run "berth certs DIR", and use the files as it says.'


@dataclass(frozen=True)
class KeyPair:
    chain: bytes
    key: bytes = field(repr=False)


@dataclass(frozen=True)
class Credentials:
    authority: bytes
    own: KeyPair
    public: KeyPair | None  # Submit alone has one, and asks its callers for no certificate.

    def for_channel(self, roots: bytes | None = None) -> grpc.ChannelCredentials:
        """`roots` are trusted in place of the authority."""
        return grpc.ssl_channel_credentials(roots or self.authority, self.own.key, self.own.chain)


class HeldCredentials:
    """The credentials that a process uses now."""

    def __init__(self, current: Credentials) -> None:
        self.current = current
        self._listeners: list[Callable[[Credentials], None]] = []

    def replace(self, new: Credentials) -> None:
        if new != self.current:
            self.current = new
            for listener in list(self._listeners):
                listener(new)

    def on_change(self, listener: Callable[[Credentials], None]) -> Callable[[], None]:
        """Call `listener` after each change. Return the function that stops this."""
        self._listeners.append(listener)
        return lambda: self._listeners.remove(listener)

    def for_server(self) -> grpc.ServerCredentials:
        """Return credentials for one port, which gives each new connection what is current."""
        shown = self.current

        def fetch() -> grpc.ServerCertificateConfiguration | None:  # gRPC calls it from threads of its own.
            nonlocal shown
            if shown is self.current:
                return None
            shown = self.current
            return _configuration(shown)

        # None means no change, which the stubs do not know.
        return grpc.dynamic_ssl_server_credentials(_configuration(shown), fetch, shown.public is None)  # type: ignore[arg-type]


def _configuration(credentials: Credentials) -> grpc.ServerCertificateConfiguration:
    pair, admitted = (credentials.public, None) if credentials.public else (credentials.own, credentials.authority)
    return grpc.ssl_server_certificate_configuration([(pair.key, pair.chain)], admitted)


def load_credentials(files: Tls, service: str) -> Credentials:
    authority, roots = _read_certificates(files.ca, "tls.ca")
    own, chain = _read_pair(files.cert, "tls.cert", files.key, "tls.key")
    if not _descends(chain, roots):
        raise InputError(f"tls.cert: {files.cert} was not issued by the authority in {files.ca}. {_REMEDY}")
    _check_dates(_root_of(chain, roots), f"tls.ca: {files.ca}")
    if SERVICE_NAME not in hosts_of(chain[0]):
        raise InputError(
            f"tls.cert: {files.cert} is not a service's certificate, since it lacks the name {SERVICE_NAME}. "
            'Use service.crt from "berth certs", or agent.crt for an agent.'
        )
    if service != "agent" and not _may_call(chain[0]):
        raise InputError(f"tls.cert: {files.cert} can only serve, but {service} calls other services. Use service.crt.")
    if service != "submit":
        return Credentials(authority, own, None)
    if not (files.public_cert and files.public_key):
        return Credentials(authority, own, own)
    public, _ = _read_pair(files.public_cert, "tls.publicCert", files.public_key, "tls.publicKey")
    return Credentials(authority, own, public)


def public_identity(credentials: Credentials) -> tuple[str, str]:
    """Return a name that Submit's certificate has, and the authority's certificate if that is who issued it."""
    chain = x509.load_pem_x509_certificates((credentials.public or credentials.own).chain)
    ours = _descends(chain, x509.load_pem_x509_certificates(credentials.authority))
    name = next(iter(hosts_of(chain[0])), "localhost").replace("*", "any")
    return name, credentials.authority.decode(errors="replace") if ours else ""


def write_trust(state: StateDir, credentials: Credentials) -> None:
    """Tell the clients of a state folder how to check Submit's certificate."""
    name, authority = public_identity(credentials)
    replace_text(state.trust, json.dumps({"name": name, "authority": authority}) + "\n")


def expiries(credentials: Credentials) -> dict[str, datetime]:
    """Return when the authority, the service's certificate and Submit's public one stop being good."""
    own = x509.load_pem_x509_certificates(credentials.own.chain)
    chains = {"authority": [_root_of(own, x509.load_pem_x509_certificates(credentials.authority))], "service": own}
    if credentials.public and credentials.public != credentials.own:
        chains["public"] = x509.load_pem_x509_certificates(credentials.public.chain)
    return {name: min(link.not_valid_after_utc for link in chain) for name, chain in chains.items()}


def describe_trust(credentials: Credentials) -> str:
    roots = x509.load_pem_x509_certificates(credentials.authority)
    own = x509.load_pem_x509_certificates(credentials.own.chain)
    text = f"trusts {' and '.join(map(name_of, roots))}"
    return f"{text}, with a certificate from {name_of(_root_of(own, roots))}" if _descends(own, roots) else text


def name_of(authority: x509.Certificate) -> str:
    return f'"{authority.subject.rfc4514_string().removeprefix("CN=")}"'


def hosts_of(certificate: x509.Certificate) -> list[str]:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        return []
    return [*names.get_values_for_type(x509.DNSName), *map(str, names.get_values_for_type(x509.IPAddress))]


def _read(file: Path, setting: str) -> bytes:
    try:
        return file.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise InputError(f"{setting}: cannot read {file}: {error.strerror}. {_REMEDY}") from None


def _read_certificates(file: Path, setting: str) -> tuple[bytes, list[x509.Certificate]]:
    content = _read(file, setting)
    try:
        certificates = x509.load_pem_x509_certificates(content)
    except ValueError:
        raise InputError(f"{setting}: {file} holds no certificate in PEM form. {_REMEDY}") from None
    if content.count(b"-----BEGIN") > content.count(b"-----END"):
        raise InputError(f"{setting}: {file} breaks off within a certificate. Copy it again.")
    return content, certificates


def _read_pair(cert: Path, cert_setting: str, key: Path, key_setting: str) -> tuple[KeyPair, list[x509.Certificate]]:
    content, chain = _read_certificates(cert, cert_setting)
    secret = _read(key, key_setting)
    try:
        public_key = load_pem_private_key(secret, None).public_key()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise InputError(f"{key_setting}: {key} holds no PEM private key without a passphrase. {_REMEDY}") from None
    if public_key != chain[0].public_key():
        raise InputError(f"{key_setting}: {key} is not the key of {cert}. {_REMEDY}")
    _check_dates(chain[0], f"{cert_setting}: {cert}")
    return KeyPair(content, secret), chain


def _check_dates(certificate: x509.Certificate, subject: str) -> None:
    now, start, end = datetime.now(UTC), certificate.not_valid_before_utc, certificate.not_valid_after_utc
    renew = 'Renew it by running "berth certs" on its folder again.'
    if now < start:
        raise InputError(f"{subject} is not valid until {start:%Y-%m-%d %H:%M} UTC. Check this machine's clock.")
    if now > end:
        raise InputError(f"{subject} expired on {end:%Y-%m-%d}. {renew}")
    if now > end - WARN_BEFORE:
        log.warning("%s expires on %s. %s", subject, f"{end:%Y-%m-%d}", renew)


def _descends(chain: list[x509.Certificate], roots: list[x509.Certificate]) -> bool:
    linked = all(is_issued_by(child, parent) for child, parent in itertools.pairwise(chain))
    return linked and any(is_issued_by(link, root) for link in chain for root in roots)


def _root_of(chain: list[x509.Certificate], roots: list[x509.Certificate]) -> x509.Certificate:
    """A file may hold an old authority beside a new one. Only the one that issued the chain keeps it good."""
    issuers = [root for root in roots if _descends(chain, [root])]
    return max(issuers or roots, key=lambda root: root.not_valid_after_utc)


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def _may_call(certificate: x509.Certificate) -> bool:
    try:
        uses = certificate.extensions.get_extension_for_class(x509.ExtendedKeyUsage).value
    except x509.ExtensionNotFound:
        return True
    return ExtendedKeyUsageOID.CLIENT_AUTH in uses
