"""Each user's chunks: their bytes in the store, and their rows in the ledger."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Sequence

import grpc

from berth_core.error_text import describe
from berth_core.errors import InputError, NotFoundError, UnavailableError
from berth_ledger.db.database import Ledger
from berth_ledger.files import chunks
from berth_ledger.files.archives import MissingChunkError
from berth_runtime.archives.index import DIGEST, MAX_CHUNK_BYTES, digest_of
from berth_runtime.errors import CallError
from berth_runtime.service import Service
from berth_runtime.turns import finish
from berth_submit.files.own_store import OwnStore

log = logging.getLogger(__name__)

_MAX_DIGESTS = 1000
_FEW_BYTES = 2**16  # These are hashed sooner than a thread is reached.


class Chunks:
    def __init__(self, service: Service, ledger: Ledger, blobs: OwnStore) -> None:
        self._ledger = ledger
        self._blobs = blobs
        self._quota = service.config.store.quota_per_user

    async def missing(self, owner: str, digests: Sequence[str]) -> list[str]:
        """Return those that are to be sent, and promise the others."""
        if len(digests) > _MAX_DIGESTS:
            raise InputError(f"the call names {len(digests):,} chunks; name up to {_MAX_DIGESTS:,} at once")
        wanted = [checked_digest(digest) for digest in dict.fromkeys(digests)]
        few = len(wanted) <= 16
        read, write = (
            (self._ledger.read_briefly, self._ledger.write) if few else (self._ledger.read, self._ledger.write_piece)
        )
        if not wanted or not await read(chunks.any_trusted, owner, wanted):
            return wanted
        await self._blobs.require()
        present = await write(chunks.promise, owner, wanted)
        return [digest for digest in wanted if digest not in present]

    async def write(self, owner: str, digest: str, data: bytes) -> None:
        if len(data) > MAX_CHUNK_BYTES:
            raise InputError(f"the chunk has {len(data):,} bytes; cut files into chunks of up to {MAX_CHUNK_BYTES:,}")
        if checked_digest(digest) != await _digest_of(data):
            message = f"the chunk {digest[:12]} arrived with another digest. Send it again."
            raise CallError(grpc.StatusCode.DATA_LOSS, "WRONG_DIGEST", message)
        # Otherwise a caller who hangs up would leave blobs that count against no quota.
        writing = asyncio.create_task(self._write(owner, digest, data))
        try:
            await asyncio.shield(writing)
        finally:
            await finish(writing)

    async def _write(self, owner: str, digest: str, data: bytes) -> None:
        await self._blobs.require()
        blob = f"chunks/{digest[:2]}/{digest}-{secrets.token_hex(8)}"
        if not await self._ledger.write(chunks.begin_write, owner, digest, len(data), blob, self._quota):
            return
        try:
            await self._blobs.put(blob, data)
            await self._ledger.write(chunks.end_write, owner, digest, len(data), blob, self._quota)
        except Exception:
            with contextlib.suppress(UnavailableError):
                await self._ledger.write(chunks.abandon_write, owner, digest, blob)
            raise

    async def read(self, owner: str, digest: str) -> bytes:
        """The caller has checked that whoever asks may have it."""
        tried = None
        # It may be written anew, and its blob deleted, between the two reads.
        while (blob := await self._ledger.read_briefly(chunks.blob_of, owner, digest)) not in (None, tried):
            assert blob
            with contextlib.suppress(NotFoundError):
                if await _digest_of(data := await self._blobs.get(blob, 0, MAX_CHUNK_BYTES)) == digest:
                    return data
            tried = blob
        if blob is None:
            raise MissingChunkError(digest)
        log.error("the store %s has lost or damaged %s, a chunk of %s", self._blobs.place, blob, owner)
        await self._ledger.write(chunks.note_loss, owner, digest, blob)
        raise CallError(
            grpc.StatusCode.DATA_LOSS,
            "CHUNK_LOST",
            f"the store has lost or damaged the chunk {digest[:12]}. Uploading or storing the same files again "
            "mends it, and so does a backup of the store.",
        )


def checked_digest(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise InputError(f"{describe(digest)} is not a digest; write a SHA-256 as 64 lower-case hex digits")
    return digest


async def _digest_of(data: bytes) -> str:
    return digest_of(data) if len(data) <= _FEW_BYTES else await asyncio.to_thread(digest_of, data)
