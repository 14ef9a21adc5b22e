"""The files that the agent has taken out of pods, and enough of their runs to end those after a restart.

Every method blocks.
"""

import logging
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from berth_connectors.durable import write_atomically
from berth_connectors.kubernetes.runs.results import Result
from berth_connectors.kubernetes.runs.statuses import Cause
from berth_runtime.disk import sync_path
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)


class Taken(msgspec.Struct):
    """One of a pod's folders."""

    path: str = ""  # Empty if nothing of it can be stored.
    problem: str = ""
    is_early: bool = False  # The job was still running.


class Holding(msgspec.Struct):
    run: Result
    taken: dict[str, Taken]  # By the folder's name in the pod.
    finished: bool
    cause: Cause | None


class Holdings:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self, is_needed: Callable[[str], bool]) -> dict[str, Holding]:
        """Also removes the folders that have no record, unless they are needed."""
        found = {}
        for path in self._folder.glob("*.json"):
            try:
                found[path.stem] = msgspec.json.decode(path.read_bytes(), type=Holding)
            except msgspec.DecodeError as error:
                log.warning("ignoring the damaged record %s: %s", path, error)
        for path in self._folder.glob("*/"):
            if path.is_dir() and path.name not in found and not is_needed(path.name):
                self.remove_files(path.name)
        return found

    def make_folder(self, uid: str, name: str) -> Path:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        (self._folder / uid).mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self._folder / uid))

    def flush(self, folder: Path) -> None:
        """The pod has the only other copy."""
        folders = [folder]
        while folders:
            with os.scandir(inner := folders.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry.path))
                    elif entry.is_file(follow_symlinks=False):
                        with open(entry.path, "rb") as file:
                            os.fsync(file.fileno())
            sync_path(inner)
        sync_path(folder.parent)

    def record(self, holding: Holding) -> None:
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            write_atomically(self._folder / f"{holding.run.pod.metadata.uid}.json", msgspec.json.encode(holding))
        except OSError as error:  # Only a restart needs it.
            job_id = holding.run.job_id
            log.warning("the files of job %d have no record on disk: %s", job_id, error, extra=about(job_id))

    def drop_record(self, uid: str) -> None:
        (self._folder / f"{uid}.json").unlink(missing_ok=True)

    def remove_files(self, uid: str) -> None:
        shutil.rmtree(self._folder / uid, ignore_errors=True)
