"""Streams a run's upload, inputs and checkpoint from the store into its pod, as tar."""

import asyncio
import contextlib
import os
import stat
import tarfile
from collections import deque
from collections.abc import AsyncGenerator, Iterator

from berth_api.v1.store_relay_pb2 import CallStoreResponse
from berth_connectors.files.transfer import Transfer
from berth_connectors.kubernetes.files.pipe import Feed, Pipe
from berth_connectors.kubernetes.pods.file_containers import CHECKPOINT, WORK
from berth_core.errors import InputError
from berth_runtime.archives.index import Chunk, Entry
from berth_runtime.archives.unpacking import Listing

_CHUNKS_AHEAD = 2
_PIECE_BYTES = 2**19
_END = bytes(2 * tarfile.BLOCKSIZE)
_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


async def deliver(pipe: Pipe, transfer: Transfer, described: CallStoreResponse, *, same_user: bool) -> None:
    """Safe to repeat. Unless they get the job's own user, the files are opened to every user."""
    async for listing, reader, is_checkpoint in transfer.loads(described):
        feed = Feed(await asyncio.to_thread(_tar_size, listing), _tar(listing, reader, same_user))
        script = f"cd {CHECKPOINT if is_checkpoint else WORK} && umask {'022' if same_user else '0'} && tar -xof -"
        if problem := await pipe.run(script, feed):
            raise InputError(problem)


def _header(entry: Entry, same_user: bool) -> bytes:
    header = tarfile.TarInfo(os.fsdecode(entry.path))
    header.type, header.size = _TYPES[stat.S_IFMT(entry.mode)], entry.size
    header.linkname, header.mtime = os.fsdecode(entry.target), max(0, entry.modified // 10**9)
    own = 0o700 if stat.S_ISDIR(entry.mode) else entry.mode & 0o100 | 0o600
    header.mode = entry.mode & 0o777 | own if same_user else own | own >> 3 | own >> 6
    return header.tobuf(tarfile.GNU_FORMAT)


def _padding(entry: Entry) -> int:
    return -entry.size % tarfile.BLOCKSIZE


def _tar_size(listing: Listing) -> int:
    return sum(len(_header(entry, True)) + entry.size + _padding(entry) for entry in listing.entries) + len(_END)


async def _tar(listing: Listing, transfer: Transfer, same_user: bool) -> AsyncGenerator[bytes, None]:
    arrived: deque[bytes] = deque()
    pieces = _pieces(listing, arrived, same_user)
    async with contextlib.aclosing(_read_ahead(listing.content, transfer)) as chunks:
        while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
            if piece:
                yield piece
            else:
                arrived.append(await anext(chunks))


def _pieces(listing: Listing, arrived: deque[bytes], same_user: bool) -> Iterator[bytes]:
    """An empty piece asks for the next chunk to be put into `arrived`."""
    piece, content, start = bytearray(), memoryview(b""), 0
    for entry, offset in zip(listing.entries, listing.offsets, strict=True):
        piece += _header(entry, same_user)
        end = offset + entry.size
        while True:
            if len(piece) >= _PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
            if offset == end:
                break
            while offset >= start + len(content):
                yield b""
                start, content = start + len(content), memoryview(arrived.popleft())
            piece += (taken := content[offset - start : end - start])
            offset += len(taken)
        piece += bytes(_padding(entry))
    yield bytes(piece + _END)


async def _read_ahead(chunks: list[Chunk], transfer: Transfer) -> AsyncGenerator[bytes, None]:
    reads: deque[asyncio.Task[bytes]] = deque()
    try:
        for number, chunk in enumerate(chunks):
            for later in chunks[number + len(reads) : number + 1 + _CHUNKS_AHEAD]:
                reads.append(asyncio.create_task(transfer.read(later.digest)))
            if len(data := await reads.popleft()) != chunk.size:
                raise InputError("the archive is malformed: a chunk is not of the size that its index gives")
            yield data
    finally:
        for read in reads:
            read.cancel()
        await asyncio.gather(*reads, return_exceptions=True)
