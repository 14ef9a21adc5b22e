"""Makes and renews the files of `berth certs`."""

import ipaddress
import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.x509.oid import ExtendedKeyUsageOID

from berth_core.errors import InputError
from berth_runtime.rpc.channel_options import SERVICE_NAME
from berth_runtime.rpc.issuing import Key, issue, issue_authority, new_key
from berth_runtime.rpc.tls import hosts_of

_AUTHORITY_LIFE = timedelta(days=3650)
_LIFE = timedelta(days=824)  # With the day allowed for slow clocks, the longest that macOS accepts.
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_DNS_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_SERVE, _CALL = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH


def make_set(folder: Path, hosts: list[str]) -> x509.Certificate:
    """Issue every certificate anew, with the keys and hosts that the folder has. Return the public one."""
    wanted = [_check_host(host) for host in hosts]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        signer, authority = _authority(folder)
        before = _certificate(folder / "public.crt")
        names = list(dict.fromkeys([*_LOCAL_HOSTS, *(hosts_of(before) if before else ()), *wanted]))
        # Only a certificate for calling gets past an internal service's handshake.
        _issue(folder, "service", [SERVICE_NAME], [_SERVE, _CALL], signer, authority)
        _issue(folder, "agent", [SERVICE_NAME], [_SERVE], signer, authority)
        return _issue(folder, "public", names, [_SERVE], signer, authority)
    except OSError as error:
        raise InputError(f"cannot use {error.filename or folder}: {error.strerror}. Choose another folder.") from None


def _check_host(host: str) -> str:
    try:
        return str(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        name = host.lower().removesuffix(".")
    if len(name) > 253 or not _DNS_NAME.fullmatch(name):
        raise InputError(f'--host: "{host}" is not a DNS name or an IP address. Leave out any port or scheme.')
    if name in (SERVICE_NAME, "*." + SERVICE_NAME.partition(".")[2]):
        raise InputError(f'--host: "{host}" would let the public certificate pass for a service\'s. Choose another.')
    return name


def _authority(folder: Path) -> tuple[Key, x509.Certificate]:
    file, key_file = folder / "ca.crt", folder / "ca.key"
    existing = _certificate(file)
    if existing and not key_file.exists():
        raise InputError(f"{key_file} is missing, so nothing can be issued. Put it back, or start in an empty folder.")
    key = _key(key_file)
    if existing and existing.public_key() != key.public_key():
        raise InputError(f"{key_file} is not the key of {file}. Put the right one back, or start in an empty folder.")
    if existing and existing.not_valid_after_utc > datetime.now(UTC) + _LIFE:
        return key, existing
    certificate = issue_authority(key, _AUTHORITY_LIFE, existing.subject if existing else None)
    _save(file, certificate)
    return key, certificate


def _issue(
    folder: Path, role: str, hosts: list[str], uses: list[x509.ObjectIdentifier], signer: Key, by: x509.Certificate
) -> x509.Certificate:
    certificate = issue(role, _key(folder / f"{role}.key").public_key(), hosts, uses, _LIFE, signer=signer, by=by)
    _save(folder / f"{role}.crt", certificate)
    return certificate


def _key(file: Path) -> Key:
    if not file.exists():
        content = new_key().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        with open(file, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
            stream.write(content)
    try:
        key = serialization.load_pem_private_key(file.read_bytes(), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Key):
        raise InputError(f'{file} is not a key that "berth certs" made. Move it away, or choose another folder.')
    return key


def _certificate(file: Path) -> x509.Certificate | None:
    try:
        return x509.load_pem_x509_certificate(file.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        raise InputError(f"{file} is not a certificate. Move it away, or choose another folder.") from None


def _save(file: Path, certificate: x509.Certificate) -> None:
    draft = file.with_name(f".{file.name}.new")
    draft.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    os.replace(draft, file)
