"""Runs commands as processes that outlive this one. It knows nothing of pods, nodes or the agent."""

import asyncio
import contextlib
import logging
import os
import subprocess
import threading
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from berth_connectors.durable import sync_folder
from berth_connectors.local import shim
from berth_connectors.local.outputs import KEPT_OUTPUTS, UID_PATTERN, Outputs
from berth_connectors.local.run_folder import Command, RunFolder
from berth_core.model import EndReason, Phase, RunStatus

_GONE = RunStatus(Phase.GONE)
_SHORTEST_PAUSE = 0.01
_LONGEST_LOG_PAUSE = 0.25
_LONGEST_RETRY_PAUSE = 5.0
_log = logging.getLogger(__name__)


@dataclass
class _Run:
    folder: RunFolder
    command: Command
    status: RunStatus
    over: asyncio.Event = field(default_factory=asyncio.Event)
    events: int | None = None  # The descriptor on which its shim is heard.
    shim_process: subprocess.Popen[bytes] | None = None  # If this process started it.
    launch_error: str = ""


class ProcessRunner:
    """Its methods mean what those of a Connector do. Only one runner at a time may use a folder."""

    def __init__(
        self, folder: Path, on_change: Callable[[str, RunStatus], None], kept_outputs: int = KEPT_OUTPUTS
    ) -> None:
        self._runs_folder = folder.absolute() / "runs"
        self._outputs = Outputs(folder.absolute() / "output", kept_outputs)
        self._on_change = on_change
        self._runs: dict[str, _Run] = {}
        self._changing = asyncio.Lock()  # Orders the calls that change a folder, which do so in a thread.
        self._settling: set[asyncio.Task[None]] = set()

    async def open(self) -> dict[str, tuple[Command, RunStatus]]:
        """Pick up and return every run that is not forgotten. No change is told before the caller next yields."""
        self._runs = await asyncio.to_thread(self._recover)
        for uid, run in self._runs.items():
            if run.status.phase in (Phase.PLACED, Phase.RUNNING):
                self._watch(uid, run)
        return {uid: (run.command, run.status) for uid, run in self._runs.items()}

    async def close(self) -> None:
        async with self._changing:
            for run in self._runs.values():
                self._stop_listening(run)
                run.over.set()
                if run.shim_process:
                    threading.Thread(target=run.shim_process.wait, daemon=True).start()
            for task in self._settling:
                task.cancel()
            await asyncio.gather(*self._settling, return_exceptions=True)

    async def create(self, commands: Mapping[str, Command]) -> None:
        """Record each command under its UID as an inert run: all of them, or on an error none."""
        if malformed := [uid for uid in commands if not UID_PATTERN.fullmatch(uid)]:
            raise ValueError(f"{malformed[0]!r} cannot name a run's folder")
        async with self._changing:
            inert = RunStatus(Phase.INERT)
            new = {uid: _Run(self._folder(uid), c, inert) for uid, c in commands.items() if uid not in self._runs}
            await asyncio.to_thread(self._create_folders, list(new.values()))
            self._runs.update(new)

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._changing:
            for uid, run in self._in_phase(uids, Phase.INERT).items():
                await asyncio.to_thread(run.folder.commit)
                await asyncio.to_thread(self._launch, run)
                run.status = RunStatus(Phase.PLACED)
                self._watch(uid, run)
            return self._statuses(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._changing:
            await self._remove(self._in_phase(uids, Phase.INERT))
            return self._statuses(uids)

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._changing:
            await self._remove(self._in_phase(uids, Phase.INERT))
            started = self._in_phase(uids, Phase.PLACED, Phase.RUNNING).values()
            for run in started:  # All before any is woken: one that exits because another did was stopped too.
                if await asyncio.to_thread(run.folder.record_stop):
                    _log.info("stopping run %s, as the scheduler has asked", run.folder.path.name)
            for run in started:
                await asyncio.to_thread(run.folder.wake_shim)
            return self._statuses(uids)

    async def forget(self, uids: Sequence[str]) -> None:
        async with self._changing:
            await self._remove(self._in_phase(uids, Phase.ENDED))

    async def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        run = self._runs.get(uid)
        pause = _SHORTEST_PAUSE
        while True:
            # Looked at before the read, so that the last words of a run are never missed.
            more_may_come = follow and run is not None and not run.over.is_set()
            piece, offset = await asyncio.to_thread(self._outputs.read, uid, offset)
            if piece:
                pause = _SHORTEST_PAUSE
                yield piece
            elif run is not None and more_may_come:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(run.over.wait(), pause)
                pause = min(2 * pause, _LONGEST_LOG_PAUSE)
            else:
                return

    def _folder(self, uid: str) -> RunFolder:
        return RunFolder(self._runs_folder / uid, self._outputs.folder / uid)

    def _in_phase(self, uids: Sequence[str], *phases: Phase) -> dict[str, _Run]:
        return {uid: run for uid in uids if (run := self._runs.get(uid)) and run.status.phase in phases}

    def _statuses(self, uids: Sequence[str]) -> list[RunStatus]:
        return [self._runs[uid].status if uid in self._runs else _GONE for uid in uids]

    def _create_folders(self, runs: list[_Run]) -> None:
        try:
            for run in runs:
                run.folder.create(run.command)
            sync_folder(self._runs_folder)
        except OSError:
            for run in runs:
                run.folder.remove()
            raise

    async def _remove(self, runs: Mapping[str, _Run]) -> None:
        for uid, run in runs.items():
            await asyncio.to_thread(self._remove_files, uid, run)
            del self._runs[uid]
            run.over.set()

    def _remove_files(self, uid: str, run: _Run) -> None:
        run.folder.remove()
        self._outputs.retire(uid)

    def _recover(self) -> dict[str, _Run]:
        self._runs_folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(self._runs_folder.parent)
        runs = {}
        for uid in filter(UID_PATTERN.fullmatch, os.listdir(self._runs_folder)):
            folder = self._folder(uid)
            if command := folder.read_command():
                runs[uid] = _Run(folder, command, RunStatus(Phase.INERT))
            else:
                folder.remove()
        self._outputs.load(runs)
        for run in runs.values():
            if run.folder.stage() != shim.INERT:
                self._pick_up(run)
        return runs

    def _pick_up(self, run: _Run) -> None:
        run.events = run.folder.open_events()
        if not _shim_is_at_work(run.events):
            os.close(run.events)
            run.events = None
            if run.folder.result() and (result := run.folder.settle(run.command)):
                _log_unasked_stop(run.folder.path.name, result)
                run.status = result
                run.over.set()
                return
            if run.folder.stage() == shim.COMMITTED:  # The previous process died before it had a shim.
                self._launch(run)
        run.status = run.folder.status_so_far()

    @staticmethod
    def _launch(run: _Run) -> None:
        try:
            run.events = run.folder.open_events()
            run.shim_process = run.folder.spawn_shim(run.command)
        except (OSError, ValueError) as error:
            run.launch_error = str(error)

    def _watch(self, uid: str, run: _Run) -> None:
        if run.events is None or run.launch_error:
            self._settle_soon(uid, run)
        else:
            asyncio.get_running_loop().add_reader(run.events, self._hear, uid, run)

    def _hear(self, uid: str, run: _Run) -> None:
        if run.events is None:
            return
        if not _shim_is_at_work(run.events):
            self._settle_soon(uid, run)
        elif (status := run.folder.status_so_far()).phase > run.status.phase:
            run.status = status
            self._on_change(uid, status)

    @staticmethod
    def _stop_listening(run: _Run) -> None:
        if run.events is not None:
            asyncio.get_running_loop().remove_reader(run.events)
            os.close(run.events)
            run.events = None

    def _settle_soon(self, uid: str, run: _Run) -> None:
        self._stop_listening(run)
        task = asyncio.create_task(self._settle(uid, run))
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)

    async def _settle(self, uid: str, run: _Run) -> None:
        pause = _SHORTEST_PAUSE
        while (status := await asyncio.to_thread(self._try_to_settle, run)) is None:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_PAUSE)
        _log_unasked_stop(uid, status)
        run.status, run.shim_process = status, None
        run.over.set()
        self._on_change(uid, status)

    @staticmethod
    def _try_to_settle(run: _Run) -> RunStatus | None:
        if run.shim_process:
            run.shim_process.wait()
        try:
            return run.folder.settle(run.command, run.launch_error)
        except OSError as error:
            _log.warning("could not record the end of the run in %s, and will try again: %s", run.folder.path, error)
            return None


def _log_unasked_stop(uid: str, status: RunStatus) -> None:
    if status.reason in (EndReason.TIME_LIMIT, EndReason.OUT_OF_MEMORY, EndReason.NODE_LOST, EndReason.REFUSED):
        _log.warning("run %s ended as %s: %s", uid, status.reason.name.lower(), status.message)


def _shim_is_at_work(events: int) -> bool:
    """Empty the pipe, and return whether a shim holds it and has yet to write its result."""
    try:
        while (written := os.read(events, 64)) and shim.ENDED_EVENT not in written:
            pass
    except BlockingIOError:
        return True
    return False
