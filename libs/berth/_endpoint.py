"""Finds a mesh, the credential that belongs to it, and how to check its certificate."""

import json
import os
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from berth._errors import BerthError, UnavailableError
from berth._sign_in import sign_ins_folder
from berth.supervisor.files import MeshDir
from berth_runtime.rpc.addresses import is_loopback

if TYPE_CHECKING:
    from berth._sign_in.kept import SignIn
    from berth._sign_in.session import Session

FileName = str | os.PathLike[str]


class Trust(NamedTuple):
    roots: bytes | None  # None leaves it to those that gRPC carries.
    name: str = ""  # What the certificate must say, if not the address's host.


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False, compare=False)  # A refreshed token needs no new channel.
    trust: Trust | None = field(default=None, repr=False)  # None means no TLS.
    team: str = ""

    def __post_init__(self) -> None:
        _check_address(self.address)
        if not (self.token.isascii() and self.token.isprintable()):
            raise BerthError("the token has characters that no token has; copy it again", "BAD_TOKEN")
        if not (self.team.isascii() and self.team.isprintable()):
            raise BerthError("the team has no valid name; write it in plain ASCII", "BAD_TEAM")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        bearer = ("authorization", f"Bearer {self.token}")
        return (bearer, ("berth-team", self.team)) if self.team else (bearer,)


class Locator:
    """Arguments come before the environment, a token before a sign-in, and an address before a state folder."""

    def __init__(
        self,
        address: str | None,
        token: str | None,
        state_dir: FileName | None,
        ca_file: FileName | None = None,
        allow_unencrypted: bool = False,
        team: str | None = None,
    ) -> None:
        self._folder = MeshDir(None if state_dir is None else Path(state_dir))
        self.session: Session | None = None
        self.source = "argument" if token else "environment"
        if state_dir is None:
            team = team or os.environ.get("BERTH_TEAM")
            address = address or os.environ.get("BERTH_ADDRESS")
            token = token or os.environ.get("BERTH_TOKEN")
            if not token and os.path.isdir(sign_ins_folder()):
                self.session = self._find_session(address or "")
                address = self.session.file.address if self.session else address
        if not token:
            self.source = "sign-in" if self.session else "state-folder"
        self._team = (team or "").strip()
        self.fixed_address = (address or "").strip()
        self._addresses = self.fixed_address.replace(",", " ").split() or [self.fixed_address]
        self._current = random.choice(self._addresses)  # Spreads clients over the copies.
        self._token = (token or "").strip()
        self._ca_file = ca_file or os.environ.get("BERTH_CA_FILE")
        told = os.environ.get("BERTH_ALLOW_UNENCRYPTED_OFF_LOOPBACK", "").lower() in ("1", "true")
        self.allow_unencrypted = allow_unencrypted or told

    def find(self) -> Endpoint:
        if self.session:
            self._team = self._team or self.session.team
            return self._remote(self.session.sign_in.id_token, self.session.sign_in)
        if self.fixed_address and self._token:
            return self._remote(self._token)
        local_address = self.local_address()
        if self.fixed_address and self.fixed_address != local_address:
            raise BerthError(
                f'there is no token for {self.fixed_address}; set BERTH_TOKEN, or run "berth login"', "NO_TOKEN"
            )
        token = local_address and (self._token or _read(self._folder.token))
        if not token:
            raise UnavailableError(
                f'Berth is not running in {self._folder.path}. Start it with "berth up", '
                'or set BERTH_ADDRESS and BERTH_TOKEN to use a mesh that runs elsewhere, or run "berth login ADDRESS".',
                "NO_MESH",
            )
        return replace(local_endpoint(self._folder, local_address, token, self._ca_file), team=self._team)

    def local_address(self) -> str:
        return _read(self._folder.address) if self.is_supervised() else ""

    def _find_session(self, address: str) -> "Session | None":
        from berth._sign_in.kept import latest_address
        from berth._sign_in.session import Session

        session = Session(address or latest_address())
        if address:
            return session if os.path.exists(session.file.path) else None
        # A program that names the folder of a mesh must not have its jobs sent to another.
        is_named = os.environ.get("BERTH_STATE_DIR")
        if not session.file.address or (is_named and _read(self._folder.address) != session.file.address):
            return None
        return session

    def _remote(self, token: str, kept: "SignIn | None" = None) -> Endpoint:
        for address in self._addresses:  # A slip in any of them shows at once.
            _check_address(address)
        address, trust = self._current, None
        if kept and (kept.ca_pem or kept.tls_name):
            file = self._ca_file or (kept.ca_file if os.access(kept.ca_file, os.R_OK) else None)
            trust = Trust(_roots(file) if file else kept.ca_pem.encode() or None, kept.tls_name)
        elif self._ca_file or not (self.allow_unencrypted or (kept and kept.allow_unencrypted) or is_loopback(address)):
            trust = Trust(_roots(self._ca_file))
        return Endpoint(address, token, trust, self._team)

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
