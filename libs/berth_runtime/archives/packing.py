"""Turns a folder into an archive. Only the calling thread touches the folder, so only its rights count."""

import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from berth_api.v1.files_pb2 import Archive, ArchiveIndex, ArchiveLimits
from berth_core.errors import InputError
from berth_core.syntax.globs import Choice
from berth_runtime.archives.index import MAX_CHUNK_BYTES, Chunk, Entry, check_limits, digest_of, shown, stays_inside
from berth_runtime.archives.overlap import overlapped
from berth_runtime.archives.tree import Tree

# A large file has chunks of its own, and small ones share a chunk that ends at a path which its hash picks. So a change
# to one file leaves most chunks as they were.
_LARGE_BYTES = 2**19
_SHARED_BYTES = 2**20
_FILES_BETWEEN_ENDS = 64
_INDEX_BYTES = 2**19
_ROW_BYTES = 80  # More than a chunk takes in an index, or an entry without its path and target.
_NAMES = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Scan(NamedTuple):
    entries: list[Entry]
    size: int
    passed_over: list[tuple[bytes, str]]  # What was chosen and cannot travel, and what it is.


class OverLimitError(InputError):
    def __init__(self, message: str, entries: list[Entry]) -> None:
        super().__init__(message)
        self.entries = entries  # Those that were found up to there.


def scan(
    root: Path, limits: ArchiveLimits, choose: Callable[[bytes, bool], Choice] | None = None, seen_at: str = ""
) -> Scan:
    """`choose` is given each path, and whether it is a folder. `seen_at` is the root's path in a container."""
    entries: list[Entry] = []
    passed_over: list[tuple[bytes, str]] = []
    size, folders, most_entries = 0, [b""], limits.max_entries
    take = Choice.TAKE  # A member is slow to look up.
    with Tree(root) as tree:
        while folders:
            folder, inner = folders.pop(), []
            prefix = folder + b"/" if folder else b""
            try:
                descriptor = tree.folder(folder)
                with os.scandir(descriptor) as listing:
                    found = [(each.name.encode(*_NAMES), each.is_dir(follow_symlinks=False)) for each in listing]
                for name, is_folder in sorted(found, key=itemgetter(0)):
                    if len(entries) > most_entries:
                        break
                    path = prefix + name
                    choice = choose(path, is_folder) if choose else take
                    if is_folder and choice is not Choice.LEAVE:
                        inner.append(path)
                    if choice is not take:
                        continue
                    status = os.lstat(name, dir_fd=descriptor)
                    if stat.S_ISREG(status.st_mode):
                        entries.append(Entry(path, status.st_mode, status.st_size, status.st_mtime_ns))
                        size += status.st_size
                    elif stat.S_ISDIR(status.st_mode):
                        entries.append(Entry(path, status.st_mode))
                    elif not stat.S_ISLNK(status.st_mode):
                        passed_over.append((path, "a pipe, a socket or a device"))
                    elif target := _target_inside(root, seen_at, path, os.readlink(name, dir_fd=descriptor)):
                        entries.append(Entry(path, status.st_mode, target=target))
                    else:
                        passed_over.append((path, "a link that leads out of the folder"))
            except OSError as error:
                raise InputError(f"the folder {shown(folder or b'.')} cannot be read: {error.strerror}") from None
            try:
                check_limits(len(entries), size, limits)
            except InputError as error:
                raise OverLimitError(str(error), entries) from None
            folders += reversed(inner)
    return Scan(entries, size, passed_over)


def pack(
    root: Path,
    entries: Sequence[Entry],
    send: Callable[[str, bytes], None],
    progress: Callable[[int], None] | None = None,
) -> str:
    """Give each chunk and its digest to `send`, on several threads, and return the archive's digest."""
    return pack_together([(root, entries)], send, progress)


def pack_together(
    folders: Iterable[tuple[Path, Sequence[Entry]]],
    send: Callable[[str, bytes], None],
    progress: Callable[[int], None] | None = None,
) -> str:
    """Make one archive of several folders' entries, whose paths differ. No chunk spans two of the folders."""

    def send_one(data: bytes) -> Chunk:
        digest = digest_of(data)
        send(digest, data)
        return Chunk(digest, len(data))

    index: list[str] = []
    for root, entries in folders:
        content = []
        with Tree(root) as tree:
            for chunk in overlapped(send_one, _cut(tree, entries)):
                content.append(chunk)
                if progress:
                    progress(chunk.size)
        index += [chunk.digest for chunk in overlapped(send_one, _write_index(entries, content))]
    return send_one(Archive(index_digests=index).SerializeToString()).digest


def _target_inside(root: Path, seen_at: str, path: bytes, target: bytes) -> bytes:
    """Return the target in the form that an archive allows, or nothing if it is outside."""
    if stays_inside(path, target):
        return target
    base = os.fsencode(root.resolve())
    if seen_at and (target + b"/").startswith(os.fsencode(seen_at) + b"/"):
        target = base + target.removeprefix(os.fsencode(seen_at))
    folder = os.path.join(base, os.path.dirname(path))
    try:
        target = os.path.relpath(os.path.realpath(os.path.join(folder, target)), folder)
    except RecursionError:  # A chain of more links than any system follows.
        return b""
    return target if stays_inside(path, target) else b""


def _cut(tree: Tree, entries: Sequence[Entry]) -> Iterator[bytes]:
    """A file is read up to the size that it had when it was listed, since a log may grow meanwhile."""
    shared: list[bytes] = []
    held = 0
    for path, _, size, _, _ in entries:
        if not size:
            continue
        if held and (
            size >= _LARGE_BYTES
            or held + size > MAX_CHUNK_BYTES
            or (held >= _SHARED_BYTES and zlib.crc32(path) % _FILES_BETWEEN_ENDS == 0)
        ):
            yield b"".join(shared)
            shared, held = [], 0
        folder, _, name = path.rpartition(b"/")
        try:
            descriptor = os.open(name, _READ, dir_fd=tree.folder(folder))
            try:
                if size < _LARGE_BYTES:
                    shared.append(_read(descriptor, path, size, 0))
                    held += size
                    continue
                for offset in range(0, size, MAX_CHUNK_BYTES):
                    yield _read(descriptor, path, min(MAX_CHUNK_BYTES, size - offset), offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise InputError(f"{shown(path)} cannot be read: {error.strerror}") from None
    if held:
        yield b"".join(shared)


def _read(descriptor: int, path: bytes, size: int, offset: int) -> bytes:
    if len(piece := os.pread(descriptor, size, offset)) < size:
        raise InputError(f"{shown(path)} changed while it was read; try again")
    return piece


def _write_index(entries: Sequence[Entry], content: Sequence[Chunk]) -> Iterator[bytes]:
    for rows in _in_parts(entries):
        paths, modes, sizes, times, targets = zip(*rows, strict=True)
        yield ArchiveIndex(
            paths=paths, modes=modes, sizes=sizes, modify_times=times, targets=targets
        ).SerializeToString()
    step = _INDEX_BYTES // _ROW_BYTES
    for first in range(0, len(content), step):
        digests, sizes = zip(*content[first : first + step], strict=True)
        yield ArchiveIndex(chunk_digests=digests, chunk_sizes=sizes).SerializeToString()


def _in_parts(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    part, size = [], 0
    for entry in entries:
        part.append(entry)
        size += _ROW_BYTES + len(entry.path) + len(entry.target)
        if size >= _INDEX_BYTES:
            yield part
            part, size = [], 0
    if part:
        yield part
