"""Makes what has been written survive a power cut, and tells a full disk from other faults."""

import errno
import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's list of names. It blocks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_disk_full(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_disk_full, error.exceptions))
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
