"""Reaches the entries of a folder without following any link, even one that is planted meanwhile."""

import contextlib
import os
from pathlib import Path
from typing import Self

_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Tree:
    """It keeps the last path's folders open, so it is quickest when paths come in order."""

    def __init__(self, root: Path) -> None:
        self._descriptors = [os.open(root, _FOLDER)]
        self._names: list[bytes] = []
        self._path = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for descriptor in self._descriptors:
            os.close(descriptor)

    def folder(self, path: bytes, *, make: bool = False) -> int:
        """Return a descriptor that is good until the next call."""
        if path != self._path:
            names = path.split(b"/") if path else []
            while self._names != names[: len(self._names)]:
                self._names.pop()
                os.close(self._descriptors.pop())
            try:
                for name in names[len(self._names) :]:
                    if make:
                        with contextlib.suppress(FileExistsError):
                            os.mkdir(name, dir_fd=self._descriptors[-1])
                    self._descriptors.append(os.open(name, _FOLDER, dir_fd=self._descriptors[-1]))
                    self._names.append(name)
            finally:
                self._path = b"/".join(self._names)
        return self._descriptors[-1]
