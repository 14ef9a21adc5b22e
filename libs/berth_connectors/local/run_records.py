"""What a runner must remember across a power cut, and how it brings the runs' folders back in line with that.

A run is on disk as committed before a shim gets it. Whether the shim then claimed it shows only in the run's folder,
which is not flushed: so once the machine has restarted, a committed run counts as having started.
"""

import contextlib
import os
import socket
from asyncio import Event, Task
from dataclasses import dataclass, field
from pathlib import Path

import apsw
import msgspec

from berth_connectors.local import run_folder, shim
from berth_connectors.local.run_folder import Command, RunFolder, shim_is_at_work
from berth_core.model import Phase, RunStatus

RECORDS_FILE = "runs.db"
KIND = "run"


class RunRecord(msgspec.Struct, omit_defaults=True):
    """It is stored as JSON, so a new field needs a default."""

    command: Command
    committed_in: str | None = None  # The machine's boot id at the commit, or "" if that is unknown.
    stopping: bool = False
    result: RunStatus | None = None
    has_files: bool = False  # Its cargo is in place, so it may have been given to a shim.
    files_stored: bool = False  # Or left to the keeper, as `result` then says.


@dataclass
class Run:
    folder: RunFolder
    record: RunRecord
    status: RunStatus = RunStatus(Phase.INERT)  # noqa: RUF009  # It is frozen.
    over: Event = field(default_factory=Event)
    events: int | None = None  # The descriptor on which its shim is heard.
    shim: socket.socket | None = None  # If its shim can be given another run.
    launch_error: str = ""
    has_workplace: bool = False
    leaves_spare: bool = False  # Whether its folder can serve another run.
    fetching: Task[RunStatus | str] | None = None

    @property
    def awaits_files(self) -> bool:
        return bool(self.record.command.cargo) and not (self.record.has_files or self.launch_error)

    @property
    def owes_files(self) -> bool:
        """Whether it has ended, and what its command may have written has yet to be stored."""
        record, end = self.record, self.record.result
        if not (end and record.has_files) or record.files_stored:
            return False
        # With no start time, only the loss of its shim leaves open whether it ran.
        return bool(end.started_at) or end.message == run_folder.SHIM_LOST


def holds_runs(folder: Path) -> bool:
    """Return whether a runner's folder has runs that are not forgotten. Blocks."""
    with contextlib.suppress(FileNotFoundError):
        if os.listdir(folder / "runs"):
            return True
    with (
        contextlib.suppress(apsw.Error),
        contextlib.closing(apsw.Connection(str(folder / RECORDS_FILE), apsw.SQLITE_OPEN_READWRITE)) as database,
    ):
        return bool(database.execute("SELECT 1 FROM records LIMIT 1").fetchall())
    return False


def adopt(folder: RunFolder) -> RunRecord | None:
    """Return the record for a folder that has none: one of format 1, or else a leftover, which is removed. Blocks."""
    has_shim = _has_shim(folder)  # First, since only without one does the stage stay as it is read.
    if (old := folder.read_old_record()) is None:
        if not has_shim:
            folder.remove()
        return None
    if old.stage == run_folder.INERT:
        return RunRecord(old.command)
    if old.stage == run_folder.COMMITTED and not has_shim:
        if not folder.result():
            Path(folder.log).unlink(missing_ok=True)  # Format 1 made it early, so it is no sign of a start.
        folder.create(old.command)
        return RunRecord(old.command, shim.boot_id(), folder.is_stopped())
    return RunRecord(old.command, "", folder.is_stopped())


def pick_up(run: Run) -> bool:
    """Find out where a run stands, and return whether it has yet to be given to a shim. Blocks."""
    folder, record = run.folder, run.record
    if run.awaits_files and os.path.exists(folder.log):  # The record is from a backup.
        record.has_files = record.committed_in is not None
    if record.committed_in is None or run.awaits_files:
        record.result = record.result or folder.result()  # It was refused, since its commit found the disk full.
    if record.result:
        run.status = record.result
        return False
    if record.committed_in is None:
        _make_ready(run)
        return False
    run.status = RunStatus(Phase.PLACED)
    if run.awaits_files:  # No shim has had it, even if the machine has restarted.
        record.stopping = record.stopping or folder.is_stopped()
        _make_ready(run)
        return False
    folder.make_pipes()
    if record.stopping:
        folder.mark_stopped()
    run.events = folder.open_events()
    if shim_is_at_work(run.events):
        run.status = folder.status_so_far()
        if record.stopping:
            folder.wake_shim()
        return False
    os.close(run.events)
    run.events = None
    # The log also gives away a run whose folder was restored from a backup.
    if not record.committed_in or record.committed_in != shim.boot_id() or os.path.exists(folder.log):
        folder.mark_claimed()
    if folder.result():
        record.result = folder.settle(record.command)
    run.status = record.result or folder.status_so_far()
    if record.result or not folder.is_unclaimed():
        return False
    _make_ready(run)
    return True


def _make_ready(run: Run) -> None:
    """Write the order anew, since a power cut may have torn it, or another version written it."""
    run.folder.drop_old_record()
    try:
        run.folder.create(run.record.command)
    except (OSError, ValueError) as error:
        run.launch_error = str(error)


def _has_shim(folder: RunFolder) -> bool:
    try:
        events = folder.open_events()
    except OSError:
        return False
    try:
        return shim_is_at_work(events)
    finally:
        os.close(events)
