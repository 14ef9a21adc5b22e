"""Each run's log and fresh working folder, which outlive the run. Every method blocks."""

import asyncio
import contextlib
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import AsyncIterator, Container
from pathlib import Path

from berth_api.v1.run_logs_pb2 import RunLog
from berth_connectors.files.carrier import WORK, remove_folder
from berth_connectors.local.log_pipe import LOG_HEAD_BYTES
from berth_connectors.run_logs import MISSING, look_at

KEPT_OUTPUTS = 10_000
KEPT_BYTES = 16 * 2**30
PIECE_BYTES = 256 * 1024
UID_PATTERN = re.compile(r"[a-z0-9-]{1,64}")
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.25
_WORK_SIZE = "work-size"  # Saves walking every kept working folder at each start.


class Outputs:
    def __init__(self, folder: Path, kept: int, kept_bytes: int = KEPT_BYTES) -> None:
        self.folder = folder
        self._kept = kept
        self._kept_bytes = kept_bytes
        self._retired: deque[tuple[str, int]] = deque()  # With their sizes, oldest first.
        self._retired_bytes = 0
        self._retiring = threading.Lock()

    def load(self, live_uids: Container[str]) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        with os.scandir(self.folder) as entries:
            ages = sorted((entry.stat().st_mtime_ns, entry.name) for entry in entries if entry.name not in live_uids)
        for _, uid in ages:
            work_bytes = 0
            with contextlib.suppress(OSError, ValueError):
                work_bytes = int((self.folder / uid / _WORK_SIZE).read_bytes())
            self._count(uid, work_bytes)

    def retire(self, uid: str) -> None:
        """Keep a forgotten run's output in place of the oldest. The newest stays, whatever its size."""
        with self._retiring:
            self._retire(uid)

    def _retire(self, uid: str) -> None:
        output, work_bytes = f"{self.folder}/{uid}", 0
        if not _remove_if_empty(f"{output}/work"):
            for parent, folders, files in os.walk(f"{output}/work"):
                work_bytes += sum(_bytes_on_disk(os.path.join(parent, name)) for name in folders + files)
        if work_bytes:
            with contextlib.suppress(OSError):
                Path(output, _WORK_SIZE).write_text(str(work_bytes))
        with contextlib.suppress(FileNotFoundError):
            os.utime(output)
            self._count(uid, work_bytes)
        while len(self._retired) > self._kept or (self._retired_bytes > self._kept_bytes and len(self._retired) > 1):
            oldest, size = self._retired.popleft()
            self._retired_bytes -= size
            self._remove(oldest)

    def _remove(self, uid: str) -> None:
        try:  # Most have only a log.
            os.unlink(f"{self.folder}/{uid}/log")
            os.rmdir(f"{self.folder}/{uid}")
        except OSError:
            remove_folder(self.folder / uid, WORK)
            shutil.rmtree(self.folder / uid, ignore_errors=True)

    def read(self, uid: str, offset: int) -> tuple[bytes, int]:
        """Return the log's next piece, and the offset of the one after. A note stands for what has been trimmed."""
        if not UID_PATTERN.fullmatch(uid):
            return b"", offset
        try:
            with open(self.folder / uid / "log", "rb", buffering=0) as log:
                return _read_piece(log.fileno(), offset)
        except FileNotFoundError:
            return b"", offset

    def look_at(self, uid: str, most_bytes: int, *, is_growing: bool) -> RunLog:
        if not UID_PATTERN.fullmatch(uid):
            return MISSING
        return look_at(f"{self.folder}/{uid}/log", most_bytes, is_growing=is_growing)

    def _count(self, uid: str, work_bytes: int) -> None:
        size = work_bytes + _bytes_on_disk(f"{self.folder}/{uid}/log")
        self._retired.append((uid, size))
        self._retired_bytes += size


async def follow_log(outputs: Outputs, uid: str, offset: int, over: asyncio.Event | None) -> AsyncIterator[bytes]:
    """Yield the log from this offset, and if there is an event, what is added until that is set."""
    pause = _SHORTEST_PAUSE
    while True:
        # Looked at before the read, so that the last words of a run are never missed.
        more_may_come = over is not None and not over.is_set()
        piece, offset = await asyncio.to_thread(outputs.read, uid, offset)
        if piece:
            pause = _SHORTEST_PAUSE
            yield piece
        elif over is not None and more_may_come:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(over.wait(), pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        else:
            return


def _remove_if_empty(work: str) -> bool:
    try:
        os.rmdir(os.path.realpath(work) if os.path.islink(work) else work)
    except OSError:
        return False
    return True


def _bytes_on_disk(path: str) -> int:
    try:
        return os.lstat(path).st_blocks * 512
    except OSError:
        return 0


def _read_piece(log: int, offset: int) -> tuple[bytes, int]:
    if offset >= os.fstat(log).st_size:
        return b"", offset
    piece = os.pread(log, PIECE_BYTES, offset)
    if offset + len(piece) > LOG_HEAD_BYTES and b"\0" in piece:
        # Asked after the read, since the shim may trim at any moment. It fails if the log has been shortened.
        with contextlib.suppress(OSError):
            if (data := os.lseek(log, offset, os.SEEK_DATA)) > offset:
                return f"\n[berth: {data - offset:,} bytes of this log were not kept]\n".encode(), data
            piece = piece[: os.lseek(log, offset, os.SEEK_HOLE) - offset]
    return piece, offset + len(piece)
