"""Makes what has been written survive a power cut."""

import os
from pathlib import Path


def sync_path(path: Path) -> None:
    """Flush a file, or a folder's list of names. It blocks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
