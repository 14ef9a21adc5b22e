"""Writes an archive into a folder. Only the calling thread touches the folder, so only its rights count."""

import contextlib
import itertools
import os
import stat
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from berth_core.errors import InputError
from berth_runtime.archives.index import Chunk, Entry, digest_of, read_index, shown
from berth_runtime.archives.overlap import overlapped
from berth_runtime.archives.tree import Tree

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Listing(NamedTuple):
    """Some entries of an archive, and where their bytes begin in its content."""

    entries: list[Entry]
    offsets: list[int]
    content: list[Chunk]

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    def only(self, wanted: Callable[[bytes], bool]) -> "Listing":
        kept = [wanted(entry.path) for entry in self.entries]
        return Listing(
            list(itertools.compress(self.entries, kept)), list(itertools.compress(self.offsets, kept)), self.content
        )


def list_archive(digest: str, read: Callable[[str], bytes]) -> Listing:
    """`read` returns a chunk whose digest it has checked."""
    parts = list(read_index(digest, read))
    entries = [entry for part in parts for entry in part.entries]
    offsets = list(itertools.accumulate((entry.size for entry in entries), initial=0))
    return Listing(entries, offsets[:-1], [chunk for part in parts for chunk in part.content])


def unpack(
    listing: Listing, root: Path, read: Callable[[str], bytes], progress: Callable[[int], None] | None = None
) -> None:
    """Each file appears whole or not at all. What an earlier try left in the folder is not fetched again."""
    with Tree(root) as tree:
        for entry, pieces in _contents(listing, root, read, progress):
            try:
                _write(tree, entry, pieces)
            except NotADirectoryError:
                raise InputError(
                    f"{shown(entry.path)} cannot be written: a file or a link is in its folder's place"
                ) from None
            except OSError as error:
                raise InputError(f"{shown(entry.path)} cannot be written: {error.strerror}") from error


def compare(listing: Listing, root: Path, read: Callable[[str], bytes]) -> tuple[Listing, list[bytes]]:
    """Return what the folder lacks, and the paths at which it has something else.

    A file with the same size and time, to the nanosecond, is taken to be the same.
    """
    if not root.exists():
        return listing, []
    same: set[bytes] = set()
    unsure: set[bytes] = set()
    other: list[bytes] = []
    with Tree(root) as tree:
        for entry in listing.entries:
            path, _, name = entry.path.rpartition(b"/")
            try:
                status = os.lstat(name, dir_fd=tree.folder(path))
            except (FileNotFoundError, NotADirectoryError):
                continue
            if stat.S_IFMT(status.st_mode) != stat.S_IFMT(entry.mode):
                other.append(entry.path)
            elif stat.S_ISLNK(entry.mode):
                is_same = os.readlink(name, dir_fd=tree.folder(path)) == entry.target
                (same.add if is_same else other.append)(entry.path)
            elif stat.S_ISREG(entry.mode):
                if status.st_size != entry.size:
                    other.append(entry.path)
                else:
                    (same if status.st_mtime_ns == entry.modified else unsure).add(entry.path)
        for entry, pieces in _contents(listing.only(unsure.__contains__), root, read) if unsure else ():
            path, _, name = entry.path.rpartition(b"/")
            with open(os.open(name, _READ, dir_fd=tree.folder(path)), "rb") as file:
                is_same = all(file.read(len(piece)) == bytes(piece) for piece in pieces)
            (same.add if is_same else other.append)(entry.path)
    return listing.only(lambda path: path not in same), other


def _contents(
    listing: Listing, root: Path, read: Callable[[str], bytes], progress: Callable[[int], None] | None = None
) -> Iterator[tuple[Entry, Iterator[memoryview]]]:
    """Yield each entry with its bytes, which are good until the next."""
    starts = list(itertools.accumulate((chunk.size for chunk in listing.content), initial=0))

    def fetch(wanted: tuple[int, bytes | None]) -> tuple[int, bytes]:
        number, data = wanted
        chunk = listing.content[number]
        if data is None or digest_of(data) != chunk.digest:
            data = read(chunk.digest)
        if len(data) != chunk.size:
            raise InputError("the archive is malformed: a chunk is not of the size that its index gives")
        return starts[number], data

    with Tree(root) as earlier:
        chunks = overlapped(fetch, _needed(listing, starts, earlier))
        start, data = 0, b""

        def pieces(offset: int, end: int) -> Iterator[memoryview]:
            nonlocal start, data
            while offset < end:
                while offset >= start + len(data):
                    start, data = next(chunks)
                piece = memoryview(data)[offset - start : end - start]
                yield piece
                offset += len(piece)
                if progress:
                    progress(len(piece))

        for entry, offset in zip(listing.entries, listing.offsets, strict=True):
            yield entry, pieces(offset, offset + entry.size)


def _needed(listing: Listing, starts: Sequence[int], earlier: Tree) -> Iterator[tuple[int, bytes | None]]:
    """Yield the number of each chunk that the entries need, with what the folder may already have of it."""
    done = 0
    for entry, offset in zip(listing.entries, listing.offsets, strict=True):
        if entry.size:
            end = offset + entry.size
            for number in range(max(done, bisect_right(starts, offset) - 1), bisect_left(starts, end)):
                first, last = starts[number], starts[number + 1]
                within = offset <= first and last <= end
                yield number, _left_over(earlier, entry, first - offset, last - first) if within else None
                done = number + 1


def _left_over(tree: Tree, entry: Entry, offset: int, size: int) -> bytes | None:
    folder, _, name = entry.path.rpartition(b"/")
    for candidate in (_partial(name), name):
        with contextlib.suppress(OSError):
            descriptor = os.open(candidate, _READ, dir_fd=tree.folder(folder))
            try:
                if len(data := os.pread(descriptor, size, offset)) == size:
                    return data
            finally:
                os.close(descriptor)
    return None


def _partial(name: bytes) -> bytes:
    return f".berth-{digest_of(name)[:16]}.partial".encode()


def _write(tree: Tree, entry: Entry, pieces: Iterable[memoryview]) -> None:
    if stat.S_ISDIR(entry.mode):
        tree.folder(entry.path, make=True)
        return
    path, _, name = entry.path.rpartition(b"/")
    folder, partial = tree.folder(path, make=True), _partial(name)
    if stat.S_ISLNK(entry.mode):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial, dir_fd=folder)
        os.symlink(entry.target, partial, dir_fd=folder)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(partial, flags, entry.mode & 0o777 | 0o600, dir_fd=folder), "wb") as file:
            file.writelines(pieces)
            file.truncate()
            os.utime(file.fileno(), ns=(entry.modified, entry.modified))
    os.rename(partial, name, src_dir_fd=folder, dst_dir_fd=folder)
