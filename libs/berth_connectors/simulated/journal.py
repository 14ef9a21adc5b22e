"""An append-only file of JSON lines, with group commit and rotation."""

import asyncio
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from berth_connectors.durable import write_synced
from berth_connectors.simulated.entries import Entry
from berth_core.errors import InputError
from berth_runtime.disk import sync_path

ROTATE_BYTES = 64 * 2**20
KEPT_SEGMENTS = 4

_log = logging.getLogger(__name__)
_encoder = msgspec.json.Encoder()
_decoder: msgspec.json.Decoder[Entry] = msgspec.json.Decoder(Entry)


class Journal:
    def __init__(self, folder: Path, checkpoint: Callable[[int], Sequence[Entry] | None], rotate_bytes: int) -> None:
        """`checkpoint` is given the file's size, and returns entries that can replace it if most of it is dead."""
        self._path = folder / "journal.jsonl"
        self._checkpoint = checkpoint
        self._rotate_bytes = rotate_bytes
        self._descriptor = -1
        self._size = 0
        self._unsynced: list[bytes] = []
        self._appended_count = 0
        self._synced_count = 0
        self._flushing: asyncio.Task[None] | None = None

    def open(self, apply: Callable[[Entry], None]) -> None:
        """Replay every entry, and get ready to append. Blocks."""
        for number, line in enumerate(self._whole_lines(), start=1):
            try:
                apply(_decoder.decode(line))
            except (msgspec.DecodeError, KeyError) as error:
                raise InputError(
                    f"{self._path}, line {number} is damaged ({error}). Nothing was changed. "
                    f"Restore the file, or move {self._path.parent} away to start with an empty cluster."
                ) from None
            self._size += len(line)
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        os.ftruncate(self._descriptor, self._size)
        os.fsync(self._descriptor)  # The previous agent may have died between its write and its sync.
        for segment in self._segments().values():
            if segment.samefile(self._path):  # A rotation was cut short.
                segment.unlink()
        sync_path(self._path.parent)

    def append(self, entries: Sequence[Entry]) -> None:
        if entries:
            self._unsynced.append(_encoder.encode_lines(entries))
            self._appended_count += 1

    async def sync(self) -> None:
        """Wait until all that was appended is on disk. After a failure, the next call writes it again."""
        wanted = self._appended_count
        while self._synced_count < wanted:
            if self._flushing is None:
                self._flushing = asyncio.create_task(self._flush())
            await asyncio.shield(self._flushing)

    async def close(self) -> None:
        if self._descriptor < 0:
            return
        try:
            await self.sync()
            if self._flushing:
                await self._flushing
        finally:
            os.close(self._descriptor)
            self._descriptor = -1

    def _whole_lines(self) -> Iterator[bytes]:
        if self._path.exists():
            with open(self._path, "rb") as stream:
                # A line with no end was torn by a crash, so it was never acknowledged.
                yield from (line for line in stream if line.endswith(b"\n"))

    async def _flush(self) -> None:
        try:
            count = len(self._unsynced)
            # Taken before any await, so that it holds exactly what the old segment will.
            checkpoint = self._checkpoint(self._size) if self._size >= self._rotate_bytes else None
            await asyncio.to_thread(self._write, b"".join(self._unsynced))
            del self._unsynced[:count]
            self._synced_count += count
            if checkpoint is not None:
                try:
                    await asyncio.to_thread(self._rotate, checkpoint)
                except OSError as error:
                    _log.warning("could not rotate %s: %s", self._path, error)
        finally:
            self._flushing = None

    def _write(self, content: bytes) -> None:
        written = 0
        while written < len(content):
            written += os.pwrite(self._descriptor, content[written:], self._size + written)
        os.fsync(self._descriptor)
        self._size += written

    def _segments(self) -> dict[int, Path]:
        paths = self._path.parent.glob("journal.*.jsonl")
        return {int(number): path for path in paths if (number := path.name.split(".")[1]).isdecimal()}

    def _rotate(self, checkpoint: Sequence[Entry]) -> None:
        content = _encoder.encode_lines(checkpoint)
        draft = self._path.with_suffix(".draft")
        write_synced(draft, content)
        segments = self._segments()
        newest = max(segments, default=0) + 1
        # A link and then a rename, so that a whole journal has the name at every moment.
        os.link(self._path, self._path.with_name(f"journal.{newest:06}.jsonl"))
        descriptor = os.open(draft, os.O_WRONLY)
        draft.replace(self._path)
        os.close(self._descriptor)
        self._descriptor, self._size = descriptor, len(content)
        sync_path(self._path.parent)
        for number, path in segments.items():
            if number <= newest - KEPT_SEGMENTS:
                path.unlink()
