"""The simulated runs in memory, and how the journal rebuilds them."""

import math

import msgspec

from berth_connectors.interface import GangPlace
from berth_connectors.simulated import entries
from berth_connectors.simulated.devices import Devices, Numbers
from berth_connectors.simulated.script import Script
from berth_core.model import GPU_SHARE, NO_SLOT, EndReason, Phase, RunStatus

INERT = RunStatus(Phase.INERT)
_JOURNAL_BYTES_PER_RUN = 400
_TERMINATED = 143  # What a process that dies of SIGTERM reports.


class Run(msgspec.Struct, gc=False):
    job: int
    name: str
    node: str
    script: Script
    status: RunStatus = INERT
    stop_asked_at: float = 0.0
    index: int = -1
    gang: GangPlace | None = None
    gpu_slot: int = NO_SLOT
    gpus: Numbers = ()  # Only while it runs.

    @property
    def gpu_ids(self) -> list[str]:
        return list(map(str, self.gpus))

    @property
    def gpu_share(self) -> int:
        return dict(self.script.shape.requests).get(GPU_SHARE, 0)

    def next_end(self) -> tuple[float, EndReason]:
        """Return when and why this started run will end; the time is infinite if it never does."""
        script, started_at = self.script, self.status.started_at
        if self.stop_asked_at:
            return self.stop_asked_at + script.stop_seconds, EndReason.CANCELLED
        duration = math.inf if script.duration is None else script.duration
        if script.time_limit is not None and script.time_limit < duration:
            return started_at + script.time_limit, EndReason.TIME_LIMIT
        return started_at + duration, EndReason.FAILED if script.exit_code else EndReason.COMPLETED

    def end(self, reason: EndReason, time: float) -> None:
        exit_code: int | None = self.script.exit_code
        message = ""
        if reason is EndReason.CANCELLED:
            exit_code = _TERMINATED
        elif reason is EndReason.TIME_LIMIT:
            exit_code, message = _TERMINATED, f"passed its time limit of {self.script.time_limit:.12g} s"
        elif reason is EndReason.NODE_LOST:
            exit_code, message = None, f'the node "{self.node}" is no longer in the node file'
        self.status = RunStatus(Phase.ENDED, reason, exit_code, message, self.status.started_at, time)

    def refuse(self, message: str, time: float) -> None:
        self.status = RunStatus(Phase.ENDED, EndReason.REFUSED, message=message, ended_at=time)


class RunTable:
    def __init__(self) -> None:
        self.runs: dict[str, Run] = {}
        self.template_ids: dict[Script, int] = {}
        self._scripts: dict[int, Script] = {}
        self._last_template_id = 0
        self._devices = Devices()
        self._gpu_holders: dict[str, list[Run]] | None = None  # By node. Made for a listing, and good until a change.

    def gpu_holders(self, node: str) -> list[Run]:
        if self._gpu_holders is None:
            self._gpu_holders = {}
            for run in self.runs.values():
                if run.gpus:
                    self._gpu_holders.setdefault(run.node, []).append(run)
        return self._gpu_holders.get(node, [])

    def start(self, run: Run, status: RunStatus, recorded: Numbers = ()) -> None:
        run.status, self._gpu_holders = status, None
        run.gpus = self._devices.take(run.node, run.script.shape, run.gpu_slot, recorded)

    def end(self, run: Run, reason: EndReason, time: float) -> None:
        run.end(reason, time)
        if run.gpus:
            self._devices.give_back(run.node, run.gpu_slot, run.gpus)
            run.gpus, self._gpu_holders = (), None

    def add_template(self, script: Script) -> entries.Template:
        entry = entries.Template(self._last_template_id + 1, script)
        self.replay(entry)
        return entry

    def replay(self, entry: entries.Entry) -> None:
        match entry:
            case entries.Start():
                self.start(self.runs[entry.uid], RunStatus(Phase.RUNNING, started_at=entry.time), entry.gpus)
            case entries.End():
                self.end(self.runs[entry.uid], EndReason[entry.reason.upper()], entry.time)
            case entries.Reserve():
                for uid, job, name, node, template in entry.runs:
                    index, gang = entry.indexes.get(uid, -1), entry.gangs.get(uid)
                    slot = entry.gpu_slots.get(uid, NO_SLOT)
                    self.runs[uid] = Run(job, name, node, self._scripts[template], INERT, 0.0, index, gang, slot)
            case entries.Abort() | entries.Forget():
                for uid in entry.uids:
                    del self.runs[uid]
            case entries.Template():
                self._scripts[entry.id] = entry.script
                self.template_ids[entry.script] = entry.id
                self._last_template_id = max(self._last_template_id, entry.id)
            case entries.Checkpoint():
                script = self._scripts[entry.template]
                run = self.runs[entry.uid] = Run(
                    entry.job,
                    entry.name,
                    entry.node,
                    script,
                    entry.status,
                    entry.stop_asked_at,
                    entry.index,
                    entry.gang,
                    entry.gpu_slot,
                )
                if run.status.phase is Phase.RUNNING:
                    self.start(run, run.status, entry.gpus)
            case entries.Refuse():
                self.runs[entry.uid].refuse(entry.message, entry.time)
            case entries.Stop():
                self.runs[entry.uid].stop_asked_at = entry.time

    def checkpoint(self, journal_bytes: int) -> list[entries.Entry] | None:
        """Return entries that rebuild this table, unless most of the journal is still needed."""
        if journal_bytes < 2 * _JOURNAL_BYTES_PER_RUN * len(self.runs):
            return None
        ids = self.template_ids = {run.script: self.template_ids[run.script] for run in self.runs.values()}
        self._scripts = {number: script for script, number in ids.items()}
        return [
            *(entries.Template(number, script) for script, number in ids.items()),
            *(
                entries.Checkpoint(
                    uid,
                    run.job,
                    run.name,
                    run.node,
                    ids[run.script],
                    run.status,
                    run.stop_asked_at,
                    run.index,
                    run.gang,
                    run.gpu_slot,
                    run.gpus,
                )
                for uid, run in self.runs.items()
            ),
        ]
