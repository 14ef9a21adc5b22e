"""What the agent of a hosts cluster must remember, in one SQLite file."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import apsw
import msgspec

from berth_connectors.durable import sync_folder
from berth_connectors.hosts.resources import Room
from berth_core.errors import InputError, UnavailableError
from berth_core.model import Ability, Phase, RunStatus, Shape


class HostRecord(msgspec.Struct, frozen=True):
    """A host's last accepted hello. Records are stored as JSON, so a new field needs a default."""

    name: str
    store_id: str
    vm_id: str
    address: str
    attributes: dict[str, str]
    total: Room
    abilities: frozenset[Ability]
    users: frozenset[str] | None


class RunRecord(msgspec.Struct):
    """A run that its host has prepared. The agent alone moves it on from INERT, and the host from there."""

    uid: str
    job_id: int
    host: str
    shape: Shape
    gang_port: int = 0
    status: RunStatus = RunStatus(Phase.INERT)
    stopping: bool = False


class Contents(NamedTuple):
    hosts: list[HostRecord]
    runs: list[RunRecord]
    disabled_until: dict[str, float]


class Records:
    """`set_*` notes a change at once. It is durable when a later `save` returns, and kept for the next if one fails."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._thread = ThreadPoolExecutor(1, "hosts-records")
        self._changes: dict[tuple[str, str], object] = {}
        self._saving = asyncio.Lock()

    async def open(self) -> Contents:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, self._read)
        except (apsw.Error, msgspec.DecodeError) as error:
            raise InputError(f"{self._path} cannot be read ({error}); restore it from a backup") from None

    async def close(self) -> None:
        try:
            await self.save()
        finally:
            await asyncio.get_running_loop().run_in_executor(self._thread, self._database.close)
            self._thread.shutdown()

    def set_host(self, name: str, record: HostRecord | None) -> None:
        self._changes["host", name] = record

    def set_run(self, uid: str, record: RunRecord | None) -> None:
        self._changes["run", uid] = record

    def set_disabled(self, name: str, until: float | None) -> None:
        self._changes["disabled", name] = until

    async def save(self) -> None:
        async with self._saving:
            if not self._changes:
                return
            changes, self._changes = self._changes, {}
            rows = [(*key, None if value is None else msgspec.json.encode(value)) for key, value in changes.items()]
            try:
                await asyncio.get_running_loop().run_in_executor(self._thread, self._write, rows)
            except BaseException as error:  # Also if cancelled, since the next caller must not take them for written.
                self._changes = changes | self._changes
                if isinstance(error, apsw.Error):
                    raise UnavailableError(f"the agent cannot write {self._path}: {error}") from None
                raise

    def _read(self) -> Contents:
        self._database = apsw.Connection(str(self._path))
        self._database.pragma("journal_mode", "wal")
        self._database.pragma("synchronous", "full")
        self._database.execute(
            "CREATE TABLE IF NOT EXISTS records (kind TEXT, key TEXT, value BLOB, PRIMARY KEY (kind, key))"
        )
        sync_folder(self._path.parent)

        def rows(kind: str) -> list[tuple[str, bytes]]:
            return list(self._database.execute("SELECT key, value FROM records WHERE kind = ?", (kind,)))

        return Contents(
            [msgspec.json.decode(value, type=HostRecord) for _, value in rows("host")],
            [msgspec.json.decode(value, type=RunRecord) for _, value in rows("run")],
            {name: msgspec.json.decode(value, type=float) for name, value in rows("disabled")},
        )

    def _write(self, rows: list[tuple[str, str, bytes | None]]) -> None:
        with self._database:
            for kind, key, value in rows:
                if value is None:
                    self._database.execute("DELETE FROM records WHERE kind = ? AND key = ?", (kind, key))
                else:
                    self._database.execute("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", (kind, key, value))
