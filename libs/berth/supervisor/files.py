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
        self.logs = self.path / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


def replace_text(file: Path, text: str) -> None:
    """Write so that a reader sees the old text or the new, never a part."""
    draft = file.with_name(f".{file.name}.new")
    draft.write_text(text, encoding="utf-8")
    os.replace(draft, file)
