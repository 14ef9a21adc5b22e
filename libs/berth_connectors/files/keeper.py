"""Stores what ended runs have left on this machine. What the store does not take is kept, and tried again."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from berth_connectors.durable import write_atomically
from berth_connectors.files.chunk_cache import ChunkCache
from berth_connectors.files.rights import Ids
from berth_connectors.files.route import StoreRoute
from berth_connectors.files.transfer import Folder, Transfer
from berth_core.errors import InputError
from berth_core.jobspec.files import FileSettings
from berth_core.model import EndReason, RunStatus
from berth_runtime.disk import sync_path
from berth_runtime.tasks import Background

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 300.0  # With a store that does not answer.
REFUSAL_SECONDS = 5.0  # Until the one repeat that a refusal gets before the run ends.
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 5.0, 600.0
KEPT_DAYS = 7
_QUIET_SECONDS = 2.0  # Most transfers are over by then, and so cost no report.
_LATE_PATIENCE_SECONDS = 10.0
_TRANSFERS_AT_ONCE = 8  # Each holds several chunks in memory.
_LONGEST_PROBLEM = 400

Tell = Callable[[str], None]  # Takes the message of a run's status, which says what the run is waiting for.


class RunFiles(msgspec.Struct, frozen=True, omit_defaults=True):
    """A run's folders on this machine. It is stored, so a new field needs a default."""

    job_id: int
    work: str = ""  # Empty if the job has no upload or inputs, and keeps nothing.
    keep: tuple[str, ...] = ()
    checkpoint: str = ""
    work_seen_at: str = ""  # The paths within its container.
    checkpoint_seen_at: str = ""
    ids: Ids | None = None  # Whose rights to use them with, if not this process's.
    inputs: bool = False


class _Unstored(msgspec.Struct):
    files: RunFiles  # Only what is still to be stored.
    until: float


class Keeper:
    """`folder` is private to this process, and `place` names the machine for people, as in 'the node "x"'.

    A run's folders must stay while `holds` says so. `release` is given its UID when that ends, and may block.
    """

    def __init__(self, folder: Path, route: StoreRoute, place: str, release: Callable[[str], None]) -> None:
        self._folder = folder / "unstored"
        self._route = route
        self._place = place
        self._release = release
        self._cache = ChunkCache(folder / "chunks")
        self._turns = asyncio.Semaphore(_TRANSFERS_AT_ONCE)
        self._unstored: dict[str, _Unstored] = {}
        self._trying: dict[str, asyncio.Task[None]] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._background = Background()

    async def open(self) -> list[str]:
        """Return the runs that it holds."""
        for uid, unstored in (await asyncio.to_thread(self._read)).items():
            self._hold(uid, unstored)
        return list(self._unstored)

    async def close(self) -> None:
        await self._background.finish(0)

    def holds(self, uid: str) -> bool:
        return uid in self._unstored

    def transfer(self, uid: str, files: RunFiles, on_trouble: Tell | None = None) -> Transfer:
        return Transfer(
            self._route, self._cache, files.job_id, uid, PATIENCE_SECONDS, files.ids, on_trouble, self._turns
        )

    async def store(self, uid: str, files: RunFiles, end: RunStatus, tell: Tell) -> RunStatus:
        """Return the end to report for a run that has started and ended. It is safe to cancel and to repeat."""
        if earlier := self._trying.pop(uid, None):
            earlier.cancel()
            await asyncio.wait([earlier])
        with telling(tell, "its command has ended, and its files are being stored") as on_trouble:
            transfer = self.transfer(uid, files, on_trouble)
            left, notes, problem = await _try(transfer, files)
            if isinstance(problem, InputError):
                on_trouble(str(problem))
                await asyncio.sleep(REFUSAL_SECONDS)
                left, more, problem = await _try(transfer, left)
                notes += more
        if problem:
            unstored = _Unstored(left, time.time() + KEPT_DAYS * 86400)
            await self._save(uid, unstored)
            self._hold(uid, unstored)
            notes.insert(0, self._explain(left, problem))
            log.warning("run %s of job %d: %s", uid, files.job_id, notes[0])
            if end.reason is EndReason.COMPLETED:
                end = replace(end, reason=EndReason.RESULTS_NOT_STORED)
        elif self._unstored.pop(uid, None):
            await self._save(uid, None)
        return replace(end, message="; ".join(filter(None, [end.message, *notes])))

    async def catch_up(self, job_id: int) -> None:
        """Before a job's next run fetches its checkpoint, try once more to store any that is held here."""
        for uid, unstored in list(self._unstored.items()):
            if unstored.files.job_id == job_id and unstored.files.checkpoint:
                async with self._alone_with(uid):
                    if self.holds(uid):
                        left, _, _ = await _try(self.transfer(uid, unstored.files), replace(unstored.files, keep=()))
                        unstored.files = replace(unstored.files, checkpoint=left.checkpoint)

    def _alone_with(self, uid: str) -> asyncio.Lock:
        """A try that read a folder while another's success removed it would store a part in place of the whole."""
        return self._locks.setdefault(uid, asyncio.Lock())

    def _explain(self, left: RunFiles, problem: Exception) -> str:
        parts = {"results": left.keep and left.work, "checkpoint": left.checkpoint}
        what = " and ".join(name for name, path in parts.items() if path)
        where = " and ".join(path for path in parts.values() if path)
        return (
            f"its {what} could not be stored: {str(problem)[:_LONGEST_PROBLEM].rstrip('.')}. The files are in {where} "
            f"on {self._place}, which tries again for {KEPT_DAYS} days"
        )

    def _hold(self, uid: str, unstored: _Unstored) -> None:
        self._unstored[uid] = unstored
        self._trying[uid] = self._background.start(self._keep_trying(uid, unstored))

    async def _keep_trying(self, uid: str, unstored: _Unstored) -> None:
        transfer = self.transfer(uid, unstored.files)._replace(patience=_LATE_PATIENCE_SECONDS)
        pause = FIRST_PAUSE_SECONDS
        while True:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            async with self._alone_with(uid):
                unstored.files, _, problem = await _try(transfer, unstored.files)
                is_over = not problem or time.time() >= unstored.until
                await self._save(uid, None if is_over else unstored)
                if is_over:
                    del self._unstored[uid], self._trying[uid]
                    break
        if problem:
            log.warning("gives up storing the files of run %s of job %d: %s", uid, transfer.job_id, problem)
        else:
            log.info("has now stored the files of run %s of job %d", uid, transfer.job_id)
        await asyncio.to_thread(self._release, uid)

    def _read(self) -> dict[str, _Unstored]:
        found = {}
        for path in self._folder.glob("*.json"):
            try:
                found[path.stem] = msgspec.json.decode(path.read_bytes(), type=_Unstored)
            except (OSError, msgspec.DecodeError) as error:
                raise InputError(f"{path} cannot be read ({error}); remove it to give up that run's files") from None
        return found

    async def _save(self, uid: str, unstored: _Unstored | None) -> None:
        def write(path: Path) -> None:
            if unstored is None:
                path.unlink(missing_ok=True)
            else:
                self._folder.mkdir(mode=0o700, exist_ok=True)
                sync_path(self._folder.parent)
                write_atomically(path, msgspec.json.encode(unstored))

        try:
            await asyncio.to_thread(write, self._folder / f"{uid}.json")
        except OSError as error:  # Each try saves it again.
            log.warning("could not record which files of run %s are still to be stored: %s", uid, error)


@contextlib.contextmanager
def telling(tell: Tell, doing: str) -> Iterator[Tell]:
    """Say what a run is doing if that takes a while. Yield what takes the cause of a hold-up, or "" at its end."""

    def on_trouble(problem: str) -> None:
        timer.cancel()
        tell(f"{doing}, which is held up: {problem[:_LONGEST_PROBLEM]}" if problem else doing)

    timer = asyncio.get_running_loop().call_later(_QUIET_SECONDS, tell, doing)
    try:
        yield on_trouble
    finally:
        timer.cancel()


async def _try(transfer: Transfer, files: RunFiles) -> tuple[RunFiles, list[str], Exception | None]:
    """Return what is left to store, the notes on the rest, and the problem. A refusal of one part spares the other."""
    notes: list[str] = []
    problem: Exception | None = None
    try:
        if files.checkpoint:
            try:
                notes.append(await transfer.store_checkpoint(Folder(Path(files.checkpoint), files.checkpoint_seen_at)))
                files = replace(files, checkpoint="")
            except InputError as error:
                problem = error
        if files.keep:
            work = Folder(Path(files.work), files.work_seen_at)
            notes.append(await transfer.store_results(work, FileSettings(keep=files.keep, inputs=files.inputs)))
            files = replace(files, keep=())
    except Exception as error:  # Even with a fault of Berth's, the run must end and its files be kept.
        problem = error
    return files, notes, problem
