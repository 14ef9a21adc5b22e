"""An archive's entries and chunks, and the checks that keep its entries within their folder."""

import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from google.protobuf.message import DecodeError

from berth_api.v1.files_pb2 import Archive, ArchiveIndex, ArchiveLimits
from berth_core.error_text import describe
from berth_core.errors import InputError, UnavailableError

MAX_CHUNK_BYTES = 2 * 2**20
DIGEST = re.compile(r"[0-9a-f]{64}")
_MAX_PATH_BYTES = 4096
_NOT_NAMES = frozenset({b"", b".", b".."})


class Entry(NamedTuple):
    path: bytes
    mode: int
    size: int = 0
    modified: int = 0  # Nanoseconds since 1970.
    target: bytes = b""


class Chunk(NamedTuple):
    digest: str
    size: int


class Part(NamedTuple):
    """One ArchiveIndex, and the chunk that holds it."""

    chunk: Chunk
    entries: list[Entry]
    content: list[Chunk]


def digest_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def verified(digest: str, data: bytes) -> bytes:
    if digest_of(data) != digest:
        raise UnavailableError(f"the chunk {digest[:12]} is damaged")
    return data


def shown(path: bytes) -> str:
    return describe(path.decode(errors="replace"))


def stays_inside(path: bytes, target: bytes) -> bool:
    """A ".." after a name is ruled out, since that name may be a link too."""
    names = [name for name in target.split(b"/") if name not in (b"", b".")]
    ups = names.count(b"..")
    return not os.path.isabs(target) and ups <= path.count(b"/") and b".." not in names[ups:]


def check_limits(entries: int, size: int, limits: ArchiveLimits) -> None:
    if entries > limits.max_entries:
        raise InputError(f"there are over {limits.max_entries:,} files and folders, which is the limit")
    if size > limits.max_bytes:
        raise InputError(f"the files take over {limits.max_bytes:,} bytes, which is the limit")


def read_index(digest: str, read: Callable[[str], bytes]) -> Iterator[Part]:
    """Yield an archive's parts. Raise InputError for one that is malformed, or that would reach out of its folder."""
    balance = 0
    try:
        for each in Archive.FromString(read(digest)).index_digests:
            data = read(_check_digest(each))
            index = ArchiveIndex.FromString(data)
            columns = index.paths, index.modes, index.sizes, index.modify_times, index.targets
            lengths = {len(index.modes), len(index.sizes), len(index.modify_times), len(index.targets)}
            if lengths != {len(index.paths)} or len(index.chunk_digests) != len(index.chunk_sizes):
                raise InputError("the archive is malformed: the lists of its index differ in length")
            entries = [_check_entry(entry) for entry in map(Entry, *columns)]
            content = list(map(Chunk, map(_check_digest, index.chunk_digests), index.chunk_sizes))
            balance += sum(index.sizes) - sum(index.chunk_sizes)
            yield Part(Chunk(each, len(data)), entries, content)
    except DecodeError:
        raise InputError(f"{digest[:12]} is not the digest of an archive") from None
    if balance:
        raise InputError("the archive is malformed: its chunks do not add up to the size of its files")


def _check_digest(digest: str) -> str:
    if not DIGEST.fullmatch(digest):
        raise InputError(f"the archive is malformed: {describe(digest)} is not a digest")
    return digest


def _check_entry(entry: Entry) -> Entry:
    path, mode, size, _, target = entry
    if not _NOT_NAMES.isdisjoint(path.split(b"/")) or b"\0" in path or len(path) > _MAX_PATH_BYTES:
        raise InputError(f"the archive holds {shown(path)}, which is not a path within its folder")
    kind = mode & 0o170000
    if kind == stat.S_IFLNK and not (target and b"\0" not in target and stays_inside(path, target)):
        raise InputError(f"the archive holds the link {shown(path)}, which leads out of its folder")
    if mode > 0o177777 or (kind != stat.S_IFREG and (size or kind not in (stat.S_IFDIR, stat.S_IFLNK))):
        raise InputError(f"the archive holds {shown(path)}, which is not a file, a folder or a link")
    return entry
