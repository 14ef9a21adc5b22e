"""A log that cannot fill the disk."""

import os
from contextlib import suppress
from pathlib import Path

MAX_LOG_BYTES = 8 * 2**20


def append_to_log(file: Path, output: bytes) -> None:
    """Add to the file. A full one becomes FILE.1, in place of the one before."""
    # A full disk must cost log lines, not the supervisor.
    with suppress(OSError), file.open("ab") as stream:
        stream.write(output)
        if stream.tell() >= MAX_LOG_BYTES:
            os.replace(file, f"{file}.1")
            file.touch()
