"""What `berth up` keeps in a state folder."""

from pathlib import Path

from berth_runtime.state_dir import StateDir
from berth_runtime.state_dir import replace_text as replace_text


class MeshDir(StateDir):
    def __init__(self, path: Path | None = None) -> None:
        super().__init__(path)
        self.config = self.path / "mesh.yaml"
        self.pids = self.path / "pids.json"
        self.lock = self.path / "supervisor.lock"
        self.origin = self.path / "origin.json"  # What the mesh was started from.
        self.applied = self.path / "applied.json"  # The supervisor's answer to a reload: the processes that it left.
        self.reload_lock = self.path / "reload.lock"
        self.logs = self.path / "logs"

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"
