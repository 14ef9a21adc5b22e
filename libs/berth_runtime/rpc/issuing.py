"""Drafts and signs certificates."""

import hashlib
import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from berth_core.errors import InputError
from berth_runtime.rpc.channel_options import cluster_host

Key = ec.EllipticCurvePrivateKey

CLUSTER_LIFE = timedelta(days=30)
_CLOCK_SKEW = timedelta(days=1)


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def issue_authority(key: Key, lifetime: timedelta, subject: x509.Name | None = None) -> x509.Certificate:
    identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key()).digest.hex()[:8]
    subject = subject or _name(f"Berth authority {identifier}")
    return (
        _draft(subject, subject, key.public_key(), lifetime, is_authority=True)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .sign(key, hashes.SHA256())
    )


def issue(
    role: str,
    key: ec.EllipticCurvePublicKey,
    hosts: list[str],
    uses: list[x509.ObjectIdentifier],
    lifetime: timedelta,
    *,
    signer: Key,
    by: x509.Certificate,
) -> x509.Certificate:
    return (
        _draft(_name(f"Berth {role}"), by.subject, key, lifetime, is_authority=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_alternative_name, hosts)), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
        .sign(signer, hashes.SHA256())
    )


def issue_for_cluster(name: str, public_key_der: bytes, lifetime: timedelta = CLUSTER_LIFE) -> bytes:
    """Return a certificate and then its issuer's, in PEM form. The issuer's key is thrown away."""
    try:
        key = serialization.load_der_public_key(public_key_der)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP256R1)):
        raise InputError("a cluster's public key must be an ECDSA P-256 key in DER form")
    signer = new_key()
    issuer = issue_authority(signer, lifetime)
    uses = [ExtendedKeyUsageOID.SERVER_AUTH]
    certificate = issue("cluster", key, [cluster_host(name)], uses, lifetime, signer=signer, by=issuer)
    return certificate.public_bytes(serialization.Encoding.PEM) + issuer.public_bytes(serialization.Encoding.PEM)


def certificate_of(chain: bytes) -> x509.Certificate:
    return x509.load_pem_x509_certificates(chain)[0]


def certificate_digest(chain: bytes) -> bytes:
    """Return the SHA-256 digest of the first certificate in DER form."""
    return hashlib.sha256(certificate_of(chain).public_bytes(serialization.Encoding.DER)).digest()


def issuer_of(chain: bytes) -> bytes:
    """Return the last certificate, in PEM form."""
    return x509.load_pem_x509_certificates(chain)[-1].public_bytes(serialization.Encoding.PEM)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime: timedelta, *, is_authority: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - min(_CLOCK_SKEW, lifetime / 10))
        .not_valid_after(now + lifetime)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
