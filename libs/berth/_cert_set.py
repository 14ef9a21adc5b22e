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
from berth_runtime.rpc.tls import hosts_of, is_issued_by

_AUTHORITY_LIFE = timedelta(days=3650)
_LIFE = timedelta(days=824)  # With the day allowed for slow clocks, the longest that macOS accepts.
_NEXT_KEY = "ca.next.key"  # The new authority's, from when it is added until it issues.
_LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
_DNS_NAME = re.compile(r"(\*\.)?([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_SERVE, _CALL = ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH


def make_set(folder: Path, hosts: list[str], step: str | None = None) -> x509.Certificate:
    """Issue every certificate anew, with the keys and hosts that the folder has. Return the public one.

    `step` is one of those that replace the authority.
    """
    wanted = [_check_host(host) for host in hosts]
    try:
        if step and not (folder / "ca.crt").exists():
            raise InputError(f'{folder} has no authority to replace. Name the folder that "berth certs" made.')
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        signer, authority = _authority(folder)
        if step:
            {"add": _add, "switch": _switch, "drop": _drop}[step](folder, authority)
            signer, authority = _authority(folder)
        before = _certificates(folder / "public.crt")
        names = list(dict.fromkeys([*_LOCAL_HOSTS, *(hosts_of(before[0]) if before else ()), *wanted]))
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


def authorities_in(folder: Path) -> list[x509.Certificate]:
    """Return those that are trusted, oldest first."""
    return _certificates(folder / "ca.crt")


def _authority(folder: Path) -> tuple[Key, x509.Certificate]:
    """Return the one that issues."""
    file, key_file = folder / "ca.crt", folder / "ca.key"
    trusted = authorities_in(folder)
    if trusted and not key_file.exists():
        raise InputError(f"{key_file} is missing, so nothing can be issued. Put it back, or start in an empty folder.")
    key = _key(key_file)
    existing = _with_key(trusted, key)
    if trusted and not existing:
        raise InputError(f"{key_file} is not the key of {file}. Put the right one back, or start in an empty folder.")
    if existing and existing.not_valid_after_utc > datetime.now(UTC) + _LIFE:
        return key, existing
    certificate = issue_authority(key, _AUTHORITY_LIFE, existing.subject if existing else None)
    _save(file, *([certificate if each == existing else each for each in trusted] or [certificate]))
    return key, certificate


def _add(folder: Path, issuing: x509.Certificate) -> None:
    trusted = authorities_in(folder)
    if trusted[0] != issuing:
        raise InputError("the new authority issues already. Finish with --replace-authority drop.")
    key = _key(folder / _NEXT_KEY)
    if not _with_key(trusted, key):
        _save(folder / "ca.crt", *trusted, issue_authority(key, _AUTHORITY_LIFE))


def _switch(folder: Path, issuing: x509.Certificate) -> None:
    trusted, next_key = authorities_in(folder), folder / _NEXT_KEY
    if next_key.exists() and _with_key(trusted, _key(next_key)):
        os.replace(next_key, folder / "ca.key")
    elif trusted[0] == issuing:
        raise InputError("there is no new authority to switch to. Begin with --replace-authority add.")


def _drop(folder: Path, issuing: x509.Certificate) -> None:
    if (folder / _NEXT_KEY).exists():
        raise InputError("the old authority still issues. Go on with --replace-authority switch.")
    _save(folder / "ca.crt", issuing)


def _with_key(certificates: list[x509.Certificate], key: Key) -> x509.Certificate | None:
    return next((each for each in certificates if each.public_key() == key.public_key()), None)


def _issue(
    folder: Path, role: str, hosts: list[str], uses: list[x509.ObjectIdentifier], signer: Key, by: x509.Certificate
) -> x509.Certificate:
    file, key_file = folder / f"{role}.crt", folder / f"{role}.key"
    before = _certificates(file)
    if before and any(is_issued_by(before[0], other) for other in authorities_in(folder) if other != by):
        key_file.unlink(missing_ok=True)  # Its leak may be why the authority is being replaced.
    certificate = issue(role, _key(key_file).public_key(), hosts, uses, _LIFE, signer=signer, by=by)
    _save(file, certificate)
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


def _certificates(file: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(file.read_bytes())
    except FileNotFoundError:
        return []
    except ValueError:
        raise InputError(f"{file} is not a certificate. Move it away, or choose another folder.") from None


def _save(file: Path, *certificates: x509.Certificate) -> None:
    draft = file.with_name(f".{file.name}.new")
    draft.write_bytes(b"".join(each.public_bytes(serialization.Encoding.PEM) for each in certificates))
    os.replace(draft, file)
