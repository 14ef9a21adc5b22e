"""Saved logs. A file only ever grows, so an offset into it holds for good. Every method blocks."""

import os
import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

import msgspec

from berth_api.v1.run_logs_pb2 import RunLog
from berth_connectors.run_logs import MISSING, look_at

KEPT_LOGS = 10_000
KEPT_BYTES = 4 * 2**30
_PIECE_BYTES = 256 * 1024
_UID = re.compile(r"[a-z0-9-]{1,64}")

Line = tuple[str, bytes]  # The kubelet's timestamp, and the text.


class _Cursor(msgspec.Struct):
    """How much of a container's log is saved. The kubelet has no offsets, and serves only its newest file."""

    first: str = ""  # The timestamp that this file begins with.
    lines: int = 0
    last: str = ""


class LogFiles:
    def __init__(self, folder: Path, limit: int) -> None:
        self.limit = limit
        self._folder = folder
        self._lock = threading.Lock()
        self._retired: OrderedDict[str, int] = OrderedDict()  # Sizes, oldest first.
        self._retired_bytes = 0

    def load(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for path in sorted(self._folder.glob("*.log"), key=os.path.getmtime):
            self._count(path.stem)

    def append(self, uid: str, container: str, first: str, number: int, lines: Sequence[Line]) -> bool:
        """Save those that are new of these lines, and say whether there is room for more.

        They begin at line `number` of the kubelet's file that begins at `first`. So readings may overlap or repeat.
        """
        with self._lock, open(self._folder / f"{uid}.log", "ab") as file:
            room = self.limit - file.tell()
            if room < 0:
                return False
            cursors = self._cursors(uid)
            cursor = cursors.get(container, _Cursor())
            if cursor.first == first:
                new = lines[max(0, cursor.lines - number) :]
            else:
                new = [line for line in lines if line[0] > cursor.last]
            if not new:
                return True
            text = b"".join([text for _, text in new])
            file.write(text[:room])
            if len(text) > room:
                file.write(f"\n[berth: the log is cut here, at its limit of {self.limit:,} bytes]\n".encode())
            file.flush()
            cursors[container] = _Cursor(first, number + len(lines), max(cursor.last, *(time for time, _ in new)))
            (self._folder / f"{uid}.cursors").write_bytes(msgspec.json.encode(cursors))
            return len(text) <= room

    def read(self, uid: str, offset: int) -> bytes:
        if not _UID.fullmatch(uid):
            return b""
        try:
            with open(self._folder / f"{uid}.log", "rb", buffering=0) as file:
                is_past_end = offset >= os.fstat(file.fileno()).st_size
                return b"" if is_past_end else os.pread(file.fileno(), _PIECE_BYTES, offset)
        except FileNotFoundError:
            return b""

    def look_at(self, uid: str, most_bytes: int, *, is_growing: bool) -> RunLog:
        if not _UID.fullmatch(uid):
            return MISSING
        return look_at(f"{self._folder}/{uid}.log", most_bytes, is_growing=is_growing)

    def touch(self, uid: str) -> None:
        """An empty file tells a run that wrote nothing from one whose log is lost."""
        (self._folder / f"{uid}.log").touch()

    def sync(self, uid: str) -> None:
        if (path := self._folder / f"{uid}.log").exists():
            with open(path, "rb") as file:
                os.fsync(file.fileno())

    def retire(self, uid: str) -> None:
        """Keep a forgotten run's log in place of the oldest."""
        with self._lock:
            (self._folder / f"{uid}.cursors").unlink(missing_ok=True)
            self._retired_bytes -= self._retired.pop(uid, 0)
            if (self._folder / f"{uid}.log").exists():
                self._count(uid)
            while len(self._retired) > KEPT_LOGS or self._retired_bytes > KEPT_BYTES:
                oldest, size = self._retired.popitem(last=False)
                self._retired_bytes -= size
                for suffix in ("log", "cursors"):
                    (self._folder / f"{oldest}.{suffix}").unlink(missing_ok=True)

    def _count(self, uid: str) -> None:
        self._retired[uid] = (self._folder / f"{uid}.log").stat().st_size
        self._retired_bytes += self._retired[uid]

    def _cursors(self, uid: str) -> dict[str, _Cursor]:
        try:
            return msgspec.json.decode((self._folder / f"{uid}.cursors").read_bytes(), type=dict[str, _Cursor])
        except (FileNotFoundError, msgspec.DecodeError):
            return {}
