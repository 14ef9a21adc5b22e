"""What a process runner does for a job with files: before its command starts, and after it has ended."""

import asyncio
import contextlib
import errno
import os
import shutil
import stat
import threading
import time
from collections.abc import Awaitable, Callable, Collection
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth_connectors.files.keeper import Keeper, RunFiles, Tell, telling
from berth_connectors.files.route import StoreRoute, no_store
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase, RunStatus
from berth_runtime.disk import sync_path

WORK, CHECKPOINT = "work", "checkpoint"  # In a run's output: its folders, or links to them.
_MEET_AGAIN_SECONDS = 0.5


class Cargo(msgspec.Struct, frozen=True, omit_defaults=True):
    """A command's part in this. It is stored, so a new field needs a default."""

    files: RunFiles
    fetches: bool = False  # Whether the store may have anything for it to start with.
    in_gang: bool = False
    for_any_user: bool = False  # Its image decides who it runs as. The folders above still keep others out.

    @property
    def mounts(self) -> dict[str, str]:
        """Each of its folders, and where a container sees it."""
        pairs = (self.files.work, self.files.work_seen_at), (self.files.checkpoint, self.files.checkpoint_seen_at)
        return {folder: seen_at for folder, seen_at in pairs if folder}


async def _no_gang(uid: str) -> int:
    return 0


class StoreAccess(NamedTuple):
    """How a runner's files travel."""

    route: StoreRoute = no_store
    place: str = "its node"
    meet: Callable[[str], Awaitable[int]] = _no_gang  # As `Muster.meet`. It may raise UnavailableError.


class Carrier:
    def __init__(self, folder: Path, access: StoreAccess, outputs: Path, retire: Callable[[str], None]) -> None:
        """`retire` gives up a forgotten run's output, and blocks."""
        self._keeper = Keeper(folder, access.route, access.place, self._release)
        self._meet = access.meet
        self._outputs = outputs
        self._retire = retire
        self._lock = threading.Lock()
        self._held: set[str] = set()  # Runs whose files the store did not take at their end.
        self.spared: set[str] = set()  # Forgotten runs whose output waits for the store.

    async def open(self, live_uids: Collection[str]) -> None:
        self._held = set(await self._keeper.open())
        self.spared = self._held.difference(live_uids)

    async def close(self) -> None:
        await self._keeper.close()

    def holds_files(self) -> bool:
        self._held = set(filter(self._keeper.holds, self._held))
        return bool(self._held)

    async def fetch(self, uid: str, cargo: Cargo, tell: Tell) -> RunStatus | str:
        """Return how the run ends if it cannot start, and otherwise what its log should begin with."""
        files, notice = cargo.files, ""
        try:
            await _to_the_end(self._make_folders, uid, files)
            if cargo.fetches:
                with telling(tell, "its files are being fetched") as on_trouble:
                    await self._keeper.catch_up(files.job_id)
                    transfer = self._keeper.transfer(uid, files, on_trouble)
                    notice = (await transfer.fetch(Path(files.work), Path(files.checkpoint))).notice
            await _to_the_end(_finish_folders, cargo)
        except Exception as error:  # Even a fault of Berth's must end the run, or it would hold its room for ever.
            is_full = isinstance(error.__cause__, OSError) and error.__cause__.errno == errno.ENOSPC
            is_blameless = is_full or isinstance(error, UnavailableError | OSError)
            reason = EndReason.REFUSED if is_blameless else EndReason.START_FAILED
            return RunStatus(Phase.ENDED, reason, None, f"its files could not be fetched: {error}", 0.0, time.time())
        if cargo.fetches and cargo.in_gang:
            await self._wait_for_gang(uid, tell)
        return notice

    async def store(self, uid: str, cargo: Cargo, end: RunStatus, tell: Tell) -> RunStatus:
        end = await self._keeper.store(uid, cargo.files, end, tell)
        if self._keeper.holds(uid):
            self._held.add(uid)
        return end

    def retire(self, uid: str) -> None:
        """Give up a forgotten run's output, as soon as the store has what it should. Blocks."""
        with self._lock:
            if self._keeper.holds(uid):
                self.spared.add(uid)
                return
            self.spared.discard(uid)
        remove_folder(self._outputs / uid, CHECKPOINT)
        self._retire(uid)

    def _release(self, uid: str) -> None:
        with self._lock:
            is_forgotten = uid in self.spared
        if is_forgotten:
            self.retire(uid)

    async def _wait_for_gang(self, uid: str, tell: Tell) -> None:
        while True:
            try:
                if not (missing := await self._meet(uid)):
                    return
                tell(f"it has its files, and waits for {missing:,} more of its gang to have theirs")
            except UnavailableError:
                await asyncio.sleep(_MEET_AGAIN_SECONDS)

    def _make_folders(self, uid: str, files: RunFiles) -> None:
        (output := self._outputs / uid).mkdir(parents=True, exist_ok=True)
        if files.checkpoint:  # An earlier try may have fetched part of an older one.
            shutil.rmtree(files.checkpoint, ignore_errors=True)
        for name, path in ((WORK, files.work), (CHECKPOINT, files.checkpoint)):
            if path:
                if files.ids and not (output / name).is_symlink():
                    (output / name).symlink_to(path)
                Path(path).mkdir(mode=0o700, exist_ok=True)
                if files.ids:
                    os.chown(path, *files.ids[:2], follow_symlinks=False)


def remove_folder(output: Path, name: str) -> None:
    """Remove one of a run's folders. That of a job with an account of its own is elsewhere, and named after the run."""
    folder = output / name
    if folder.is_symlink() and folder.readlink().name in (output.name, f"{output.name}.{name}"):
        folder = folder.readlink()
    shutil.rmtree(folder, ignore_errors=True)


async def _to_the_end(work: Callable[..., None], *arguments: object) -> None:
    """On a thread. A stop waits for it, or the folders could be removed while it works in them."""
    doing = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        await asyncio.shield(doing)
    finally:
        await asyncio.gather(doing, return_exceptions=True)


def _finish_folders(cargo: Cargo) -> None:
    """The checkpoint is flushed, since after a power cut a torn copy would be stored in place of the good one."""
    files = cargo.files
    for root, flush in ((files.work, False), (files.checkpoint, True)):
        if root and (flush or cargo.for_any_user):
            for _, _, names, folder in os.fwalk(root):
                for name in (os.curdir, *names):
                    _finish(folder, name, flush=flush, share=cargo.for_any_user)
    if files.checkpoint:
        sync_path(Path(files.checkpoint).parent)


def _finish(folder: int, name: str, *, flush: bool, share: bool) -> None:
    if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
        return
    with contextlib.ExitStack() as closing:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        closing.callback(os.close, descriptor)
        if share:
            os.fchmod(descriptor, 0o777 if os.fstat(descriptor).st_mode & stat.S_IXUSR else 0o666)
        if flush:
            os.fsync(descriptor)
