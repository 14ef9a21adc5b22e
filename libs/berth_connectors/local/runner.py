"""Runs commands as processes that outlive this one. It knows nothing of pods, nodes or the agent."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from berth_api.v1.run_logs_pb2 import LogQuery, RunLog
from berth_connectors.durable import RecordFile
from berth_connectors.exec.on_host import RunExecs
from berth_connectors.exec.session import Session, not_running
from berth_connectors.files.carrier import Carrier, StoreAccess
from berth_connectors.local import shim
from berth_connectors.local.outputs import KEPT_OUTPUTS, UID_PATTERN, Outputs, follow_log
from berth_connectors.local.run_folder import Command, RunFolder, shim_is_at_work
from berth_connectors.local.run_records import KIND, RECORDS_FILE, Run, RunRecord, adopt, pick_up
from berth_connectors.local.run_setup import RunSetup, make_plain_workplaces
from berth_connectors.usage.meter import Meter
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase, RunStatus
from berth_runtime.disk import sync_path

_GONE = RunStatus(Phase.GONE)
_PLACED = RunStatus(Phase.PLACED)
_COMPANY_SECONDS = 0.02
_SHORTEST_PAUSE = 0.01
_LONGEST_RETRY_PAUSE = 5.0
_log = logging.getLogger(__name__)


class ProcessRunner:
    """Its methods mean what those of a Connector do. Only one runner at a time may use a folder.

    A thread does whatever flushes, waits for a process or may take long. The few calls that give a run a spare folder
    and an idle shim are made on the event loop, since passing the interpreter's lock around would cost more.
    """

    def __init__(
        self,
        folder: Path,
        on_change: Callable[[Mapping[str, RunStatus]], None],
        kept_outputs: int = KEPT_OUTPUTS,
        store: StoreAccess | None = None,
    ) -> None:
        self._runs_folder = folder.absolute() / "runs"
        self._outputs = Outputs(folder.absolute() / "output", kept_outputs)
        self._records = RecordFile(folder.absolute() / RECORDS_FILE)
        self._setup = RunSetup(folder.absolute())
        self._carrier = Carrier(folder.absolute(), store or StoreAccess(), self._outputs.folder, self._outputs.retire)
        self.meter = Meter()
        self._on_change = on_change
        self._runs: dict[str, Run] = {}
        self._changing: dict[str, asyncio.Event] = {}  # The runs that a call has to itself, until the event is set.
        self._just_started: set[str] = set()  # Nothing has been heard from their shims yet.
        self._all_heard = asyncio.Event()
        self._ending: list[Run] = []  # Their shims are done, and they wait for one another.
        self._execs: dict[str, RunExecs] = {}  # Of the live runs that have had one.
        self._retiring = asyncio.Lock()
        self._settling: set[asyncio.Task[None]] = set()

    async def open(self) -> dict[str, tuple[Command, RunStatus]]:
        """Pick up and return every run that is not forgotten. No change is told before the caller next yields."""
        records = (await self._records.read({KIND: RunRecord}))[KIND]
        adopted = await asyncio.to_thread(self._adopt_folders, records)
        runs = {uid: Run(self._folder(uid), record) for uid, record in (records | adopted).items()}
        await self._save([runs[uid] for uid in adopted])
        unsettled = [run for run in runs.values() if not run.record.result]
        await self._carrier.open(runs)
        await asyncio.to_thread(self._recover, runs)
        ended = [run for run in unsettled if run.record.result]
        await self._save_results(ended)
        for run in ended:
            run.status = run.record.result or run.status
            _log_unasked_stop(run.folder.uid, run.status)
        self._runs = runs
        for run in runs.values():
            if run.owes_files:
                run.status = RunStatus(Phase.RUNNING, started_at=run.status.started_at)
                self._begin(self._store_files(run))
            elif run.status.phase is Phase.ENDED:
                run.over.set()
            elif run.status.phase is not Phase.INERT:
                self._watch(run)
        return {uid: (run.record.command, run.status) for uid, run in runs.items()}

    async def close(self) -> None:
        while self._changing:
            await next(iter(self._changing.values())).wait()
        for run in self._runs.values():
            self._stop_listening(run)
            run.over.set()
        await asyncio.gather(*(execs.end() for execs in self._execs.values()))
        for task in self._settling:
            task.cancel()
        await asyncio.gather(*self._settling, return_exceptions=True)
        await self._carrier.close()
        for run in self._runs.values():
            if run.shim:
                run.shim.close()
        await self.meter.close()
        await asyncio.to_thread(self._setup.close)
        with contextlib.suppress(UnavailableError):  # Nothing that is still unsaved has been promised.
            await self._records.close()

    def holds_files(self) -> bool:
        """Say whether an ended run has left any that the store has yet to take."""
        return self._carrier.holds_files()

    async def create(self, commands: Mapping[str, Command]) -> None:
        """Record each command under its UID as an inert run: all of them, or on an error none."""
        if malformed := [uid for uid in commands if not UID_PATTERN.fullmatch(uid)]:
            raise ValueError(f"{malformed[0]!r} cannot name a run's folder")
        async with self._alone_with(commands):
            new = [Run(self._folder(uid), RunRecord(each)) for uid, each in commands.items() if uid not in self._runs]
            outcomes = await asyncio.gather(self._save(new), self._setup.make_folders(new), return_exceptions=True)
            if error := next(filter(None, outcomes), None):
                for run in new:
                    self._records.set(KIND, run.folder.uid, None)
                    await asyncio.to_thread(run.folder.remove)
                raise error
            self._runs.update((run.folder.uid, run) for run in new)

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._alone_with(uids):
            if runs := self._in_phase(uids, Phase.INERT):
                await asyncio.gather(self._commit(runs), make_plain_workplaces(runs))
                if others := [run for run in runs if not (run.awaits_files or self._setup.launch_at_once(run))]:
                    await asyncio.to_thread(self._setup.launch, others)
                for run in runs:
                    run.status = _PLACED
                    if not run.awaits_files:
                        self._just_started.add(run.folder.uid)
                        self._all_heard.clear()
                    self._watch(run)
            return self._statuses(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._alone_with(uids):
            await self._remove(self._in_phase(uids, Phase.INERT))
            return self._statuses(uids)

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        async with self._alone_with(uids):
            if started := self._in_phase(uids, Phase.PLACED, Phase.RUNNING):
                for run in started:
                    if not run.record.stopping:
                        _log.info("stopping run %s, as the scheduler has asked", run.folder.uid)
                    run.record.stopping = True
                    if run.fetching:
                        run.fetching.cancel()
                is_saved = False
                with contextlib.suppress(UnavailableError):  # One of them may be what fills the disk.
                    await self._save(started)
                    is_saved = True
                await asyncio.to_thread(_tell_shims_to_stop, started, flush=not is_saved)
            await self._remove(self._in_phase(uids, Phase.INERT))
            return self._statuses(uids)

    async def forget(self, uids: Sequence[str]) -> None:
        async with self._alone_with(uids):
            await self._remove(self._in_phase(uids, Phase.ENDED))

    def unstarted(self, uids: Sequence[str]) -> set[str]:
        """Return those of the runs whose commands have yet to begin."""
        return {run.folder.uid for run in self._in_phase(uids, Phase.INERT, Phase.PLACED)}

    async def exec(self, uid: str, session: Session) -> int:
        run = self._runs.get(uid)
        if run is None or run.events is None or run.status.phase is not Phase.RUNNING:
            raise not_running()
        execs = self._execs.setdefault(uid, RunExecs(run.folder, run.record.command, self.meter.exec_shims_of(uid)))
        return await execs.exec(session)

    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        run = self._runs.get(uid) if follow else None
        return follow_log(self._outputs, uid, offset, run.over if run else None)

    async def collect_logs(self, query: LogQuery) -> list[RunLog]:
        uids, most = query.uids[:], query.most_bytes
        live = {run.folder.uid for run in self._in_phase(uids, Phase.INERT, Phase.PLACED, Phase.RUNNING)}
        return await asyncio.to_thread(
            lambda: [self._outputs.look_at(uid, most, is_growing=uid in live) for uid in uids]
        )

    @contextlib.asynccontextmanager
    async def _alone_with(self, uids: Collection[str]) -> AsyncIterator[None]:
        """Calls about one run take turns. Others overlap, and so share their flushes."""
        while busy := next((self._changing[uid] for uid in uids if uid in self._changing), None):
            await busy.wait()
        mine = dict.fromkeys(uids, done := asyncio.Event())
        self._changing.update(mine)
        try:
            yield
        finally:
            for uid in mine:
                del self._changing[uid]
            done.set()

    def _folder(self, uid: str) -> RunFolder:
        return RunFolder(self._runs_folder, self._outputs.folder, uid)

    def _in_phase(self, uids: Sequence[str], *phases: Phase) -> list[Run]:
        return [run for uid in dict.fromkeys(uids) if (run := self._runs.get(uid)) and run.status.phase in phases]

    def _statuses(self, uids: Sequence[str]) -> list[RunStatus]:
        return [self._runs[uid].status if uid in self._runs else _GONE for uid in uids]

    async def _save(self, runs: Sequence[Run]) -> None:
        if runs:
            for run in runs:
                self._records.set(KIND, run.folder.uid, run.record)
            await self._records.save()

    async def _commit(self, runs: Sequence[Run]) -> None:
        for run in runs:
            run.record.committed_in = shim.boot_id()
        try:
            await self._save(runs)
        except UnavailableError as error:  # They end as refused, and so may go to a node that has room.
            for run in runs:
                run.launch_error = str(error)

    async def _save_results(self, runs: Sequence[Run]) -> None:
        """On a full disk, they are flushed in the runs' folders."""
        for run in runs:
            assert run.record.result is not None
            run.record.result = self.meter.finish(run.folder.uid, run.record.command, run.record.result)
        try:
            await self._save(runs)
        except UnavailableError as error:
            try:
                for run in runs:
                    assert run.record.result is not None
                    await asyncio.to_thread(run.folder.keep_result, run.record.result)
            except OSError:
                raise error from None

    async def _remove(self, runs: Sequence[Run]) -> None:
        if not runs:
            return
        for run in runs:
            self._records.set(KIND, run.folder.uid, None)
        await self._records.save()  # First, since the folder is what shows that the run has started.
        async with self._retiring:
            await asyncio.to_thread(self._remove_files, runs)
        for run in runs:
            del self._runs[run.folder.uid]
            run.over.set()

    def _remove_files(self, runs: Sequence[Run]) -> None:
        for run in runs:
            self._setup.take_folder(run)
            (self._carrier.retire if run.record.command.cargo else self._outputs.retire)(run.folder.uid)

    def _adopt_folders(self, known: Collection[str]) -> dict[str, RunRecord]:
        self._runs_folder.mkdir(mode=0o700, exist_ok=True)
        sync_path(self._runs_folder.parent)
        others = [uid for uid in os.listdir(self._runs_folder) if UID_PATTERN.fullmatch(uid) and uid not in known]
        return {uid: record for uid in others if (record := adopt(self._folder(uid)))}

    def _recover(self, runs: Mapping[str, Run]) -> None:
        self._outputs.load(runs.keys() | self._carrier.spared)
        self._setup.open()
        self._setup.launch([run for run in runs.values() if pick_up(run)])

    def _watch(self, run: Run) -> None:
        if run.status.phase is Phase.RUNNING:
            self.meter.watch(run.folder, run.record.command)
        if run.awaits_files:
            self._begin(self._launch_with_files(run))
        elif run.events is None or run.launch_error:
            self._settle_soon(run)
        else:
            asyncio.get_running_loop().add_reader(run.events, self._hear, run)

    async def _launch_with_files(self, run: Run) -> None:
        folder, record = run.folder, run.record
        assert record.command.cargo is not None
        fetched: RunStatus | str = RunStatus(Phase.ENDED, EndReason.REFUSED, message="its fetch was cut short")
        if not record.stopping:
            tell = functools.partial(self._say, run)
            run.fetching = asyncio.create_task(self._carrier.fetch(folder.uid, record.command.cargo, tell))
            try:
                fetched = await run.fetching
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():  # Otherwise it was stopped.
                    raise
            run.fetching = None
        async with self._alone_with([folder.uid]):
            if record.stopping:
                fetched = RunStatus(Phase.ENDED, EndReason.CANCELLED, ended_at=time.time())
            if isinstance(fetched, RunStatus):
                record.result = fetched
                self._begin(self._settle_alone(run))
                return
            record.has_files = True
            await self._commit([run])
            if fetched:
                folder.begin_log(fetched)
            await asyncio.to_thread(self._setup.launch, [run])
            self._say(run, "")
            self._watch(run)

    async def _store_files(self, run: Run) -> None:
        record = run.record
        assert record.command.cargo is not None
        assert record.result is not None
        if container := record.command.container:
            await asyncio.to_thread(container.open_up, run.folder.uid)
        run.status = RunStatus(Phase.RUNNING, started_at=record.result.started_at)
        tell = functools.partial(self._say, run)
        record.result = await self._carrier.store(run.folder.uid, record.command.cargo, record.result, tell)
        record.files_stored = True
        await self._settle_alone(run)

    def _say(self, run: Run, message: str) -> None:
        if message != run.status.message and run.status.phase < Phase.ENDED:
            run.status = replace(run.status, message=message)
            self._on_change({run.folder.uid: run.status})

    def _hear(self, run: Run) -> None:
        if run.events is None:
            return
        if not shim_is_at_work(run.events):
            self._settle_soon(run)
            return
        self._note_heard(run)
        if (status := run.folder.status_so_far()).phase > run.status.phase:
            run.status = status
            self.meter.watch(run.folder, run.record.command)
            self._on_change({run.folder.uid: status})

    def _note_heard(self, run: Run) -> None:
        self._just_started.discard(run.folder.uid)
        if not self._just_started:
            self._all_heard.set()

    @staticmethod
    def _stop_listening(run: Run) -> None:
        if run.events is not None:
            asyncio.get_running_loop().remove_reader(run.events)
            os.close(run.events)
            run.events = None

    def _settle_soon(self, run: Run) -> None:
        self._stop_listening(run)
        self._note_heard(run)
        if execs := self._execs.pop(run.folder.uid, None):
            self._begin(self._settle_after(execs, run))
            return
        if not self._ending:
            self._begin(self._settle_together())
        self._ending.append(run)

    async def _settle_after(self, execs: RunExecs, run: Run) -> None:
        """What users started inside the run goes before its files are stored and its room is given to another."""
        await execs.end()
        self._settle_soon(run)

    def _begin(self, settling: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(settling)
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)

    async def _settle_together(self) -> None:
        """Runs that have just started may be as short. Ends that go together share a flush, and a batch everywhere."""
        if self._just_started:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_COMPANY_SECONDS):
                    await self._all_heard.wait()
        ending, self._ending, plain = self._ending, [], []
        for run in ending:
            with contextlib.suppress(OSError):
                run.record.result = None if run.record.command.cgroups else run.folder.result()
            if run.record.result:
                plain.append(run)
            else:
                self._begin(self._settle_alone(run))
        try:
            await self._save_results(plain)
        except UnavailableError:
            for run in plain:
                self._begin(self._settle_alone(run))
        else:
            self._tell_ends(plain)

    async def _settle_alone(self, run: Run) -> None:
        pause = _SHORTEST_PAUSE
        while not await self._try_to_settle(run):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_PAUSE)
        self._tell_ends([run])

    async def _try_to_settle(self, run: Run) -> bool:
        folder, record = run.folder, run.record
        try:
            if not record.result:
                if run.shim and not folder.result():  # It may be dying with its socket still open.
                    run.shim.close()
                    run.shim = None
                record.result = await asyncio.to_thread(folder.settle, record.command, run.launch_error)
            if record.result:
                await self._save_results([run])
        except (OSError, UnavailableError) as error:
            _log.warning("could not record the end of the run in %s, and will try again: %s", folder.path, error)
            return False
        return record.result is not None

    def _tell_ends(self, runs: Sequence[Run]) -> None:
        for run in runs:
            if run.owes_files:
                self._begin(self._store_files(run))
        runs = [run for run in runs if not run.owes_files]
        for run in runs:
            assert run.record.result is not None
            _log_unasked_stop(run.folder.uid, run.record.result)
            self._setup.take_shim(run)
            run.status = run.record.result
            run.over.set()
        if runs:
            self._on_change({run.folder.uid: run.status for run in runs})


def _tell_shims_to_stop(runs: Sequence[Run], *, flush: bool) -> None:
    # All before any is woken: one that exits because another did was stopped too. Someone may have removed a folder.
    for tell in (RunFolder.mark_stopped, RunFolder.wake_shim, *([RunFolder.sync_stop] if flush else [])):
        for run in runs:
            with contextlib.suppress(FileNotFoundError):
                tell(run.folder)


def _log_unasked_stop(uid: str, status: RunStatus) -> None:
    if status.reason in (EndReason.TIME_LIMIT, EndReason.OUT_OF_MEMORY, EndReason.NODE_LOST, EndReason.REFUSED):
        _log.warning("run %s ended as %s: %s", uid, status.reason.name.lower(), status.message)
