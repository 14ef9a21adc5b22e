"""Files and records that survive a power cut, and the version stamp of a connector's folder. The functions block."""

import asyncio
import os
import secrets
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import apsw
import msgspec

from berth_core.errors import InputError, UnavailableError
from berth_runtime.disk import sync_path

_ROWS_AT_ONCE = 250


class _Stamp(msgspec.Struct):
    version: int
    connector: str = ""
    store_id: str = ""


def write_synced(path: Path, content: bytes, *, private: bool = False) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600 if private else 0o666)) as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    draft = path.with_name(path.name + ".draft")
    write_synced(draft, content, private=private)
    draft.replace(path)
    sync_path(path.parent)


def open_store(folder: Path, connector: str, version: int) -> str:
    """Stamp a new folder or check an old one, and return its store id. A folder that is refused is not touched."""
    path = folder / "format.json"
    if not path.exists():
        write_atomically(path, msgspec.json.encode(_Stamp(version, connector, secrets.token_hex(8))) + b"\n")
        sync_path(folder.parent)
    try:
        stamp = msgspec.json.decode(path.read_bytes(), type=_Stamp)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or move {folder} away to start afresh") from None
    if stamp.version > version:
        raise InputError(
            f"{folder} has format {stamp.version}, and this Berth reads up to {version}. Nothing was changed. "
            "Upgrade Berth, or use another state folder."
        )
    if stamp.connector != connector:
        raise InputError(
            f'{folder} holds the runs of a "{stamp.connector}" cluster, but the configuration says "{connector}". '
            "Nothing was changed. Give the new cluster another name, or use another state folder."
        )
    if stamp.version < version:  # So that the older Berth refuses what it would misread.
        write_atomically(path, msgspec.json.encode(_Stamp(version, connector, stamp.store_id)) + b"\n")
    return stamp.store_id


class RecordFile:
    """JSON records by kind and key, in one SQLite file. Changes that are saved together share one flush.

    `set` notes a change at once. It is durable when a later `save` returns, and kept for the next if one fails.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "records")
        self._database: apsw.Connection | None = None
        self._changes: dict[tuple[str, str], object] = {}
        self._noted = self._saved = 0  # Counts of changes.
        self._saving = asyncio.Lock()

    async def read(self, types: Mapping[str, type]) -> dict[str, dict[str, Any]]:
        """Open the file, and return the records of these kinds."""
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._read, types)
        except (apsw.Error, msgspec.DecodeError) as error:
            raise InputError(f"{self._path} cannot be read ({error}); restore it from a backup") from None

    async def close(self) -> None:
        if self._database is None:
            return
        try:
            await self.save()
        finally:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
            self._database = None
            self._thread.shutdown()

    def set(self, kind: str, key: str, record: object) -> None:
        """None deletes it."""
        self._changes[kind, key] = record
        self._noted += 1

    async def save(self) -> None:
        if (wanted := self._noted) == self._saved:
            return
        async with self._saving:
            if self._saved >= wanted:
                return
            await asyncio.sleep(0)  # Takes along the changes of whatever else is ready to run.
            changes, self._changes, noted = self._changes, {}, self._noted
            rows = [(*key, None if value is None else msgspec.json.encode(value)) for key, value in changes.items()]
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._write, rows)
            except BaseException as error:  # Also if cancelled, since the next caller must not take them for written.
                self._changes = changes | self._changes
                if isinstance(error, apsw.Error):
                    raise UnavailableError(f"cannot write {self._path}: {error}") from None
                raise
            self._saved = noted

    def _read(self, types: Mapping[str, type]) -> dict[str, dict[str, Any]]:
        if not self._path.exists():
            self._path.touch(0o600)  # It may hold jobs' variables.
        database = self._database = apsw.Connection(str(self._path))
        database.pragma("journal_mode", "wal")
        database.pragma("synchronous", "full")
        database.execute(
            "CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key))"
        )
        sync_path(self._path.parent)
        query = "SELECT key, value FROM records WHERE kind = ?"
        return {
            kind: {key: msgspec.json.decode(value, type=of) for key, value in database.execute(query, (kind,))}
            for kind, of in types.items()
        }

    def _write(self, rows: list[tuple[str, str, bytes | None]]) -> None:
        assert self._database is not None
        try:
            _apply(self._database, rows)
        except apsw.FullError:
            self._database.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_RESTART)  # The log's blocks can be used again.
            _apply(self._database, rows)


def _apply(database: apsw.Connection, rows: list[tuple[str, str, bytes | None]]) -> None:
    """In few statements, since each has to win the interpreter's lock back from the event loop."""
    with database:
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            kept: list[str | bytes] = []
            dropped: dict[str, list[str]] = {}
            for kind, key, value in rows[first : first + _ROWS_AT_ONCE]:
                if value is None:
                    dropped.setdefault(kind, []).append(key)
                else:
                    kept += kind, key, value
            for kind, keys in dropped.items():
                marks = ",".join("?" * len(keys))
                database.execute(f"DELETE FROM records WHERE kind = ? AND key IN ({marks})", (kind, *keys))
            if kept:
                marks = ",".join(["(?, ?, ?)"] * (len(kept) // 3))
                database.execute(
                    f"INSERT INTO records VALUES {marks} ON CONFLICT DO UPDATE SET value = excluded.value", kept
                )
