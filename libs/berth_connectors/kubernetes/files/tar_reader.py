"""Writes tar from a pod into a folder of the agent, as it arrives. Nothing in it is trusted. Every method blocks."""

import contextlib
import errno
import os
import tarfile
import threading
from collections.abc import Generator
from pathlib import Path
from typing import BinaryIO

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_core.errors import InputError
from berth_runtime.archives.index import check_limits, shown
from berth_runtime.archives.tree import Tree

_MAX_PATH_BYTES = 4096
_MAX_DEPTH = 128
_BAD_ENTRY = (errno.EEXIST, errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EPERM, errno.ENAMETOOLONG, errno.EMLINK)
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW

_Steps = Generator[None, None, None]  # Pauses whenever it needs more bytes.


class TarReader:
    """Several archives may follow each other. `tarfile` would keep every header, and read a name of any length."""

    def __init__(self, root: Path, limits: ArchiveLimits) -> None:
        self.is_whole = True  # What has been fed ends between two entries.
        self._root = root
        self._limits = limits
        self._count = self._size = 0
        self._bytes = bytearray()
        self._steps = self._read_all()
        self._lock = threading.Lock()  # A caller that is cancelled closes while its last feed goes on.

    def feed(self, data: bytes) -> None:
        with self._lock:
            self._bytes += data
            next(self._steps, None)

    def close(self) -> None:
        with self._lock:
            self._steps.close()

    def _read_all(self) -> _Steps:
        with Tree(self._root) as tree, Tree(self._root) as sources:
            long: dict[bytes, bytes] = {}
            while True:
                self.is_whole = True
                block = yield from self._take(tarfile.BLOCKSIZE)
                if not any(block):
                    continue
                self.is_whole, header = False, _parse(block)
                if header.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
                    if header.size > _MAX_PATH_BYTES or header.type in long:
                        raise InputError(f"a path has over {_MAX_PATH_BYTES:,} bytes")
                    long[header.type] = (yield from self._take(header.size)).partition(b"\0")[0]
                else:
                    path = _inside(long.pop(tarfile.GNUTYPE_LONGNAME, os.fsencode(header.name)))
                    target = long.pop(tarfile.GNUTYPE_LONGLINK, os.fsencode(header.linkname))
                    try:
                        yield from self._write(tree, sources, header, path, target)
                    except OSError as error:
                        if error.errno not in _BAD_ENTRY:
                            raise
                        raise InputError(f"{shown(path)} cannot be written: {error.strerror}") from None
                yield from self._take(-header.size % tarfile.BLOCKSIZE)

    def _write(self, tree: Tree, sources: Tree, header: tarfile.TarInfo, path: bytes, target: bytes) -> _Steps:
        folder, _, name = path.rpartition(b"/")
        self._admit(1, header.size)
        parent = tree.folder(folder, make=True)
        if header.type == tarfile.REGTYPE:
            with open(os.open(name, _NEW_FILE, 0o600, dir_fd=parent), "wb") as file:
                yield from self._copy(header.size, file)
                file.flush()
                os.fchmod(file.fileno(), header.mode & 0o777 | 0o600)
                os.utime(file.fileno(), (0, min(max(0, header.mtime), 2**33)))
        elif header.size:
            raise InputError(f"the pod sent {shown(path)}, which is not a file, a folder or a link")
        elif header.isdir():
            tree.folder(path, make=True)
        elif header.issym():
            os.symlink(target, name, dir_fd=parent)  # Whoever stores the folder passes over one that leads out.
        elif header.islnk():
            folder, _, source = _inside(target).rpartition(b"/")
            os.link(source, name, src_dir_fd=sources.folder(folder), dst_dir_fd=parent, follow_symlinks=False)
            self._admit(0, os.lstat(name, dir_fd=parent).st_size)
        else:
            with contextlib.suppress(PermissionError):
                os.mkfifo(name, 0, dir_fd=parent)  # Passed over too, with the same note as on any node.

    def _admit(self, count: int, size: int) -> None:
        self._count, self._size = self._count + count, self._size + size
        check_limits(self._count, self._size, self._limits)

    def _copy(self, size: int, file: BinaryIO) -> _Steps:
        while size:
            while not self._bytes:
                yield
            size -= (written := file.write(self._bytes[:size]))
            del self._bytes[:written]

    def _take(self, size: int) -> Generator[None, None, bytes]:
        while len(self._bytes) < size:
            yield
        taken = bytes(self._bytes[:size])
        del self._bytes[:size]
        return taken


def _parse(block: bytes) -> tarfile.TarInfo:
    with contextlib.suppress(tarfile.HeaderError):
        if (header := tarfile.TarInfo.frombuf(block, tarfile.ENCODING, "surrogateescape")).size >= 0:
            return header
    raise InputError("the pod sent something that is not tar")


def _inside(path: bytes) -> bytes:
    names = [name for name in path.split(b"/") if name not in (b"", b".")]
    if not names or path.startswith(b"/") or b".." in names:
        raise InputError(f"the pod sent {shown(path)}, which is not a path within its folder")
    if len(names) > _MAX_DEPTH:
        raise InputError(f"{shown(path)} lies over {_MAX_DEPTH} folders deep, which is the limit")
    return b"/".join(names)
