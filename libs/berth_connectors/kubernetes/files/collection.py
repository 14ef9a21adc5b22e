"""Streams what a run keeps out of its pod, into a folder of the agent."""

import asyncio
from collections.abc import AsyncGenerator
from pathlib import Path

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_connectors.kubernetes.files.pipe import Feed, Pipe
from berth_connectors.kubernetes.files.tar_reader import TarReader
from berth_core.errors import InputError
from berth_core.syntax.globs import Choice, Globs
from berth_runtime.archives.index import check_limits

_MAX_LIST_BYTES = 32 * 2**20
_MAX_PATH_BYTES = 4096
# The entries of the folders that it is given. An empty name parts the folders among them from the rest.
_LIST = """xargs -0 sh -c 'one="-mindepth 1 -maxdepth 1"
find "$@" $one -type d -print0; code=$?; printf "\\0"; find "$@" $one ! -type d -print0; printf "\\0"; exit $code' sh"""


async def collect(pipe: Pipe, folder: str, globs: Globs, limits: ArchiveLimits, into: Path) -> str:
    """Return why some files are missing, if any are. Raise InputError if what has arrived is of no use."""
    taken, problem = await _choose(pipe, folder, globs, limits)
    if not taken:
        return problem
    reader = TarReader(into, limits)
    try:
        script = f"cd {folder} && xargs -0 tar -cf -"
        problem = await pipe.run(script, _feed(taken), lambda data: asyncio.to_thread(reader.feed, data)) or problem
        if not reader.is_whole:
            raise InputError(problem or "the pod sent only a part of a file")
    finally:
        await asyncio.to_thread(reader.close)
    return problem


async def _choose(pipe: Pipe, folder: str, globs: Globs, limits: ArchiveLimits) -> tuple[bytearray, str]:
    """Go down one level at a time, and only where a pattern may match, so that a data set is not even listed."""
    chooser, problem = _Chooser(globs, limits), ""
    while folders := chooser.next_level():
        script = f"cd {folder} && {_LIST}"
        problem = await pipe.run(script, _feed(folders), lambda data: asyncio.to_thread(chooser.feed, data)) or problem
    return chooser.taken, problem


class _Chooser:
    """Its lists hold paths that begin with "./" and end with NUL."""

    def __init__(self, globs: Globs, limits: ArchiveLimits) -> None:
        self.taken = bytearray()
        self._globs = globs
        self._limits = limits
        self._folders = bytearray(b".\0")
        self._depth = self._count = 0
        self._rest = b""
        self._in_folders = True

    def next_level(self) -> bytearray:
        folders, self._folders = self._folders, bytearray()
        self._depth += 1
        return folders

    def feed(self, data: bytes) -> None:
        *paths, self._rest = (self._rest + data).split(b"\0")
        for path in paths:
            if not path:
                self._in_folders = not self._in_folders
            elif not path.startswith(b"./") or path.count(b"/") != self._depth or len(path) > _MAX_PATH_BYTES:
                raise InputError("the pod sent a list of files that makes no sense, or a path that is too long")
            elif (choice := self._globs(path[2:])) is Choice.TAKE:
                self.taken += path + b"\0"
                self._count += 1
            elif choice is Choice.LOOK_INSIDE and self._in_folders:
                self._folders += path + b"\0"
        check_limits(self._count, 0, self._limits)
        if len(self._rest) + len(self._folders) + len(self.taken) > _MAX_LIST_BYTES:
            raise InputError('the patterns lead to too many paths; name their folders, as in "out/**"')


def _feed(paths: bytearray) -> Feed:
    async def pieces() -> AsyncGenerator[bytes, None]:
        yield bytes(paths)

    return Feed(len(paths), pieces())
