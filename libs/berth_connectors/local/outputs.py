"""Each run's log and fresh working folder, which outlive the run. Every method blocks."""

import contextlib
import os
import re
import shutil
from collections import deque
from collections.abc import Container
from pathlib import Path

KEPT_OUTPUTS = 10_000
PIECE_BYTES = 256 * 1024
UID_PATTERN = re.compile(r"[a-z0-9-]{1,64}")


class Outputs:
    def __init__(self, folder: Path, kept: int) -> None:
        self.folder = folder
        self._kept = kept
        self._retired: deque[str] = deque()  # Oldest first.

    def load(self, live_uids: Container[str]) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with os.scandir(self.folder) as entries:
            ages = sorted((entry.stat().st_mtime_ns, entry.name) for entry in entries if entry.name not in live_uids)
        self._retired.extend(uid for _, uid in ages)

    def retire(self, uid: str) -> None:
        """Keep a forgotten run's output in place of the oldest."""
        with contextlib.suppress(OSError):
            (self.folder / uid / "work").rmdir()  # Only if the job left nothing in it.
        with contextlib.suppress(FileNotFoundError):
            os.utime(self.folder / uid)
            self._retired.append(uid)
        while len(self._retired) > self._kept:
            shutil.rmtree(self.folder / self._retired.popleft(), ignore_errors=True)

    def read(self, uid: str, offset: int) -> bytes:
        if not UID_PATTERN.fullmatch(uid):
            return b""
        try:
            with open(self.folder / uid / "log", "rb", buffering=0) as log:
                if offset >= os.fstat(log.fileno()).st_size:
                    return b""
                return os.pread(log.fileno(), PIECE_BYTES, offset)
        except FileNotFoundError:
            return b""
