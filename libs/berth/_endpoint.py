"""Finds a mesh, and the credential that belongs to it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from berth._errors import BerthError, UnavailableError
from berth.supervisor.files import MeshDir


@dataclass(frozen=True)
class Endpoint:
    address: str
    token: str = field(repr=False)

    def __post_init__(self) -> None:
        host, _, port = self.address.rpartition(":")
        if not host or "/" in host or not (port.isascii() and port.isdigit()):
            raise BerthError(f'"{self.address}" is not an address; write HOST:PORT', "BAD_ADDRESS")
        if not (self.token.isascii() and self.token.isprintable()):
            raise BerthError("the token has characters that no token has; copy it again", "BAD_TOKEN")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),)


class Locator:
    """Arguments come before the environment, and an address comes before a state folder."""

    def __init__(self, address: str | None, token: str | None, state_dir: str | os.PathLike[str] | None) -> None:
        if state_dir is None:
            address = address or os.environ.get("BERTH_ADDRESS")
            token = token or os.environ.get("BERTH_TOKEN")
        self.fixed_address = (address or "").strip()
        self._token = (token or "").strip()
        self._folder = MeshDir(None if state_dir is None else Path(state_dir))

    def find(self) -> Endpoint:
        if self.fixed_address and self._token:
            return Endpoint(self.fixed_address, self._token)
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
        return Endpoint(local_address, token)

    def is_supervised(self) -> bool:
        """After a crash the address file stays, while anything may have taken its port."""
        from berth.supervisor import lock  # Needs fcntl, which a client of a remote mesh may lack.

        try:
            return lock.is_held(self._folder.lock)
        except OSError as error:
            raise _unreadable(self._folder.lock, error) from None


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
