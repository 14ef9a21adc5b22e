"""The credential that a worker makes for itself, and buys its host's name for with a join token. Blocks."""

from pathlib import Path

import msgspec

from berth_connectors.durable import write_atomically
from berth_core.errors import InputError
from berth_runtime.disk import sync_path
from berth_runtime.rpc.join_tokens import JoinToken, new_secret, secret_digest


class _Stored(msgspec.Struct):
    invitation: bytes  # The digest of the join token's secret.
    secret: str


class OwnCredential:
    """It is on disk before it is offered, so a crash wastes no token. An earlier one stays until it is accepted."""

    def __init__(self, folder: Path, token: JoinToken) -> None:
        self.token = token
        self._accepted, self._offered = folder / "credential.json", folder / "offered-credential.json"
        invitation = secret_digest(token.secret)
        secret = _read(self._accepted, invitation)
        self.is_accepted = bool(secret)
        if not (secret := secret or _read(self._offered, invitation)):
            secret = new_secret()
            try:
                write_atomically(self._offered, msgspec.json.encode(_Stored(invitation, secret)), private=True)
            except OSError as error:
                raise InputError(f"cannot store the host's credential in {folder}: {error.strerror}") from None
        self.secret = secret

    def accept(self) -> None:
        self._offered.replace(self._accepted)
        self.is_accepted = True
        sync_path(self._accepted.parent)


def _read(file: Path, invitation: bytes) -> str:
    """Return the secret, if it is the one for this invitation."""
    try:
        stored = msgspec.json.decode(file.read_bytes(), type=_Stored)
    except FileNotFoundError:
        return ""
    except (OSError, msgspec.DecodeError):
        raise InputError(f'{file} cannot be read. Restore it, or delete it and run "berth hosts invite".') from None
    return stored.secret if stored.invitation == invitation else ""
