"""The layout of a state folder. The command line imports this, so it imports nothing heavy."""

import os
import secrets
from pathlib import Path

MEMBERSHIP_FILE = "membership.json"  # In the folder of a cluster whose agent dials out.


class StateDir:
    def __init__(self, path: Path | None = None) -> None:
        if path is None:
            xdg = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
            path = Path(os.environ.get("BERTH_STATE_DIR") or xdg / "berth")
        self.path = path.expanduser().absolute()
        self.address = self.path / "address"  # HOST:PORT of Submit, written by `berth up`.
        self.trust = self.path / "trust.json"  # How to check Submit's certificate, if `berth up` gave it one.
        self.metrics_targets = self.path / "metrics"  # For the file-based discovery of Prometheus.
        self.token = self.path / "token"  # The credential of this folder's owner, who is an administrator.
        self.service_token = self.path / "service-token"  # The credential between services, without TLS.
        self.ledger = self.path / "ledger.db"
        self.store = self.path / "store"

    def cluster(self, name: str) -> Path:
        """Return the folder where a cluster's agent keeps its state."""
        return self.path / "clusters" / name

    def prepare(self) -> None:
        """Make the folder and its credentials, readable by this user alone, unless they exist."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for file in (self.token, self.service_token):
            if file.exists():
                continue
            # Services may start together: linking a finished draft lets exactly one of them win.
            draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
            with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
                stream.write(secrets.token_urlsafe(32) + "\n")
                stream.flush()
                os.fsync(stream.fileno())
            try:
                os.link(draft, file)
            except FileExistsError:
                pass
            finally:
                draft.unlink()


def replace_text(file: Path, text: str) -> None:
    """Write so that a reader sees the old text or the new, never a part. It may hold a password, so it is private."""
    draft = file.with_name(f".{file.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(text)
    os.replace(draft, file)
