"""What `berth up` keeps in a state folder."""

import os
from pathlib import Path

from berth_runtime.state_dir import StateDir


class MeshDir(StateDir):
    def __init__(self, path: Path | None = None) -> None:
        super().__init__(path)
        self.config = self.path / "mesh.yaml"
        self.pids = self.path / "pids.json"
        self.lock = self.path / "supervisor.lock"
        self.origin = self.path / "origin.json"  # What the mesh was started from.
        self.trust = self.path / "trust.json"  # How to check Submit's certificate, if it has one.
        self.applied = self.path / "applied.json"  # The supervisor's answer to a reload: the processes that it left.
        self.reload_lock = self.path / "reload.lock"
        self.logs = self.path / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def replace_text(file: Path, text: str) -> None:
    """Write so that a reader sees the old text or the new, never a part. It may hold a password, so it is private."""
    draft = file.with_name(f".{file.name}.new")
    draft.unlink(missing_ok=True)
    with open(draft, "x", encoding="utf-8", opener=lambda name, flags: os.open(name, flags, 0o600)) as stream:
        stream.write(text)
    os.replace(draft, file)
