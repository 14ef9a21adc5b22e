"""Finds a mesh, the credential that belongs to it, and how to check its certificate."""

import json
import os
import random
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from berth._errors import BerthError, UnavailableError
from berth.supervisor.files import MeshDir
from berth_runtime.rpc.addresses import is_loopback

FileName = str | os.PathLike[str]


class Trust(NamedTuple):
    roots: bytes | None  # None leaves it to those that gRPC carries.
    name: str = ""  # What the certificate must say, if not the address's host.


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)
    trust: Trust | None = field(default=None, repr=False)  # None means no TLS.

    def __post_init__(self) -> None:
        _check_address(self.address)
        if not (self.token.isascii() and self.token.isprintable()):
            raise BerthError("the token has characters that no token has; copy it again", "BAD_TOKEN")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),)


class Locator:
    """Arguments come before the environment, and an address comes before a state folder."""

    def __init__(
        self,
        address: str | None,
        token: str | None,
        state_dir: FileName | None,
        ca_file: FileName | None = None,
        allow_unencrypted: bool = False,
    ) -> None:
        if state_dir is None:
            address = address or os.environ.get("BERTH_ADDRESS")
            token = token or os.environ.get("BERTH_TOKEN")
        self.fixed_address = (address or "").strip()
        self._addresses = self.fixed_address.replace(",", " ").split() or [self.fixed_address]
        self._current = random.choice(self._addresses)  # Spreads clients over the copies.
        self._token = (token or "").strip()
        self._folder = MeshDir(None if state_dir is None else Path(state_dir))
        self._ca_file = ca_file or os.environ.get("BERTH_CA_FILE")
        told = os.environ.get("BERTH_ALLOW_UNENCRYPTED_OFF_LOOPBACK", "").lower() in ("1", "true")
        self._allow_unencrypted = allow_unencrypted or told

    def find(self) -> Endpoint:
        if self.fixed_address and self._token:
            for address in self._addresses:  # A slip in any of them shows at once.
                _check_address(address)
            address = self._current
            plain = not self._ca_file and (self._allow_unencrypted or is_loopback(address))
            return Endpoint(address, self._token, None if plain else Trust(_roots(self._ca_file)))
        local_address = _read(self._folder.address) if self.is_supervised() else ""
        if self.fixed_address and self.fixed_address != local_address:
            raise BerthError(f"there is no token for {self.fixed_address}; set BERTH_TOKEN", "NO_TOKEN")
        token = local_address and (self._token or _read(self._folder.token))
        if not token:
            raise UnavailableError(
                f'Berth is not running in {self._folder.path}. Start it with "berth up", '
                "or set BERTH_ADDRESS and BERTH_TOKEN to use a mesh that runs elsewhere.",
                "NO_MESH",
            )
        return local_endpoint(self._folder, local_address, token, self._ca_file)

    def pass_over(self, address: str) -> None:
        """Move on from an address that failed. Calls that fail together move on once."""
        if address == self._current and address in self._addresses:
            distinct = list(dict.fromkeys(self._addresses))
            self._current = distinct[(distinct.index(address) + 1) % len(distinct)]

    def is_supervised(self) -> bool:
        """After a crash the address file stays, while anything may have taken its port."""
        from berth.supervisor import lock  # Needs fcntl, which a client of a remote mesh may lack.

        try:
            return lock.is_held(self._folder.lock)
        except OSError as error:
            raise _unreadable(self._folder.lock, error) from None


def local_endpoint(folder: MeshDir, address: str, token: str, ca_file: FileName | None = None) -> Endpoint:
    """A state folder says by itself whether its mesh has TLS."""
    if not (text := _read(folder.trust)):
        return Endpoint(address, token)
    trust = json.loads(text)
    roots = trust["authority"].encode() or trusted_roots(ca_file)
    return Endpoint(address, token, Trust(roots, trust["name"]))


def trusted_roots(ca_file: FileName | None = None) -> bytes | None:
    return _roots(ca_file or os.environ.get("BERTH_CA_FILE"))


def _check_address(address: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit()):
        raise BerthError(f'"{address}" is not an address; write HOST:PORT', "BAD_ADDRESS")


def _roots(ca_file: FileName | None) -> bytes | None:
    if not ca_file:
        import ssl

        system = ssl.get_default_verify_paths().cafile
        return Path(system).read_bytes() if system and os.access(system, os.R_OK) else None
    remedy = "Set BERTH_CA_FILE to a copy of the mesh's ca.crt."
    try:
        content = Path(ca_file).expanduser().read_bytes()
    except OSError as error:
        raise BerthError(f"cannot read {ca_file}: {error.strerror}. {remedy}", "BAD_CA_FILE") from None
    if b"-----BEGIN CERTIFICATE-----" not in content:
        raise BerthError(f"{ca_file} holds no certificate in PEM form. {remedy}", "BAD_CA_FILE")
    return content


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace").strip()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise _unreadable(file, error) from None


def _unreadable(file: Path, error: OSError) -> BerthError:
    message = f"cannot read {file}: {error.strerror}. For another user's mesh, set BERTH_ADDRESS and BERTH_TOKEN."
    return BerthError(message, "NO_TOKEN")
