"""Wakes the other processes that share a SQLite file, so that none has to poll it quickly."""

import asyncio
import contextlib
import errno
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path


class PipeNotifier:
    """Each listener keeps a named pipe in one folder, with its topic as the suffix."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def notify(self, topic: str) -> None:
        with contextlib.suppress(OSError):
            for entry in os.scandir(self._folder):
                if entry.name.endswith(f".{topic}"):
                    _ring_one(entry.path)

    @contextlib.contextmanager
    def listen(self, topic: str, wake: Callable[[], None]) -> Iterator[None]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        # A pipe with no reader is taken for a dead process's, so it gets its real name only once it is open.
        draft = self._folder / secrets.token_hex(8)
        os.mkfifo(draft, 0o600)
        descriptor = os.open(draft, os.O_RDWR | os.O_NONBLOCK)
        pipe = draft.rename(draft.with_suffix(f".{topic}"))

        def notified() -> None:
            with contextlib.suppress(BlockingIOError):
                os.read(descriptor, 4096)
            wake()

        loop = asyncio.get_running_loop()
        loop.add_reader(descriptor, notified)
        try:
            yield
        finally:
            loop.remove_reader(descriptor)
            pipe.unlink(missing_ok=True)
            os.close(descriptor)


def _ring_one(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError as error:
        if error.errno == errno.ENXIO:
            os.unlink(path)
        return
    with contextlib.suppress(OSError):  # A full pipe has a notification in it already.
        os.write(descriptor, b"!")
    os.close(descriptor)
