"""Keeps secrets on disk, each sealed with a key that only its holder has."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet, InvalidToken

from berth_runtime.state_dir import replace_text

_HANDLE = re.compile(r"([0-9a-f]{16})([\w-]{43})", re.ASCII)  # A digest of the owner's name, and the key.


class Vault:
    """A record's file is dated with its end, so that it can be cleared away unread."""

    def __init__(self, folder: Path, seconds: int, *, most: int = 10_000, most_each: int = 100) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.seconds = seconds
        self._folder, self._most, self._most_each = folder, most, most_each

    def add(self, owner: str, record: dict[str, Any]) -> str:
        """Return its handle. Past a limit the oldest record goes, and the owner's own before any other's."""
        tag = _digest(owner)[:16]
        self._make_room(tag)
        handle = tag + Fernet.generate_key().decode().rstrip("=")
        self._write(handle, record, time.time() + self.seconds)
        return handle

    def read(self, handle: str) -> dict[str, Any] | None:
        with suppress(FileNotFoundError, InvalidToken):
            if _HANDLE.fullmatch(handle) and (file := self._file(handle)).stat().st_mtime > time.time():
                return dict(json.loads(_seal(handle).decrypt(file.read_bytes())))
        return None

    def take(self, handle: str) -> dict[str, Any] | None:
        if (record := self.read(handle)) is not None:
            self._file(handle).unlink(missing_ok=True)
        return record

    def replace(self, handle: str, record: dict[str, Any]) -> None:
        """It ends when it would have, and one that has gone stays gone."""
        with suppress(FileNotFoundError):
            self._write(handle, record, self._file(handle).stat().st_mtime)

    def _file(self, handle: str) -> Path:
        return self._folder / (handle[:16] + _digest(handle))

    def _write(self, handle: str, record: dict[str, Any], end: float) -> None:
        replace_text(file := self._file(handle), _seal(handle).encrypt(json.dumps(record).encode()).decode())
        os.utime(file, (end, end))

    def _make_room(self, tag: str) -> None:
        newest_first = sorted(((each.stat().st_mtime, each.name) for each in os.scandir(self._folder)), reverse=True)
        now = time.time()
        surplus = {name for end, name in newest_first if end <= now}
        surplus.update([name for _, name in newest_first if name.startswith(tag)][self._most_each - 1 :])
        surplus.update([name for _, name in newest_first if name not in surplus][self._most - 1 :])
        for name in surplus:
            (self._folder / name).unlink(missing_ok=True)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _seal(handle: str) -> Fernet:
    return Fernet(handle[16:] + "=")
