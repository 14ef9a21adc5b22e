"""The folder where a replay's mesh keeps its state. It belongs on a disk, or the timing leaves out durability."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from berth_core.errors import InputError


def is_in_memory(folder: Path) -> bool:
    path = folder.resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    # Of two mounts at one point, the later hides the earlier.
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype in ("tmpfs", "ramfs")


@contextlib.contextmanager
def work_folder(kept: Path | None) -> Iterator[Path]:
    """Yield `kept`, which must be new or empty, or else a temporary folder."""
    if kept is None:
        with tempfile.TemporaryDirectory(prefix="berth-replay-", dir=_parent_on_disk()) as temporary:
            yield Path(temporary)
        return
    try:
        kept.mkdir(mode=0o700, parents=True, exist_ok=True)
        in_use = any(kept.iterdir())
    except OSError as error:
        raise InputError(f"--state-dir {kept} cannot be used: {error.strerror}. Name a new or empty folder.") from None
    if in_use:
        raise InputError(f"--state-dir {kept} is not empty, and a replay starts afresh. Name a new or empty folder.")
    yield kept.absolute()


def _parent_on_disk() -> Path | None:
    for parent in map(Path, (tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~"))):
        if os.access(parent, os.W_OK) and not is_in_memory(parent):
            return parent
    return None
