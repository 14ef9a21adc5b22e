"""One supervisor to a state folder. The kernel drops the lock with its holder, so it is never stale."""

import fcntl
import os
import time
from pathlib import Path

# `is_held` takes the lock for an instant, which must not be mistaken for a supervisor.
_PATIENCE_SECONDS = 0.5


def acquire(file: Path) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if another process holds it."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        if time.monotonic() > deadline:
            os.close(descriptor)
            return None
        time.sleep(0.02)
    sign(descriptor)
    return descriptor


def sign(descriptor: int) -> None:
    """Name this process as the holder."""
    os.pwrite(descriptor, f"{os.getpid():<10}\n".encode(), 0)


def is_held(file: Path) -> bool:
    try:
        with file.open("rb") as stream:
            return not _try_lock(stream.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def signer(file: Path) -> int | None:
    """Return the process that last held the lock."""
    try:
        return int(file.read_text())
    except (FileNotFoundError, ValueError):
        return None


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
