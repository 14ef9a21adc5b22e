"""The `local` connector: the process runner, with this machine as its node and its GPUs to hand out."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import msgspec

from berth_connectors.durable import open_store
from berth_connectors.interface import INDEX_VARIABLE, ClusterEvents, Connector, FoundRun, Launch, Refusal, RefusalKind
from berth_connectors.local.machine import inspect_machine
from berth_connectors.local.pods import build_command, clean_environment
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import InputError
from berth_core.model import GPU, Ability, Phase, RunStatus, Shape
from berth_runtime.config import LocalCluster

FORMAT_VERSION = 1


class _Note(msgspec.Struct):
    job_id: int
    shape: Shape
    gpu_ids: list[str]


class LocalConnector(Connector):
    abilities = frozenset({Ability.PROCESSES})

    def __init__(self, cluster: LocalCluster, state_dir: Path) -> None:
        self._cluster = cluster
        self._state_dir = state_dir
        self._runner = ProcessRunner(state_dir, self._tell)
        self._environment = clean_environment()
        self._gpus_of_run: dict[str, list[str]] = {}

    async def open(self, events: ClusterEvents) -> None:
        self._events = events
        self.store_id = await asyncio.to_thread(open_store, self._state_dir, "local", FORMAT_VERSION)
        try:
            self._node, self._gpu_ids = await asyncio.to_thread(
                inspect_machine, self._cluster.capacity, self._cluster.node_labels, self._state_dir
            )
        except InputError as error:
            raise InputError(f'cluster "{self._cluster.name}" in the configuration: {error}') from None
        found = []
        for uid, (command, status) in (await self._runner.open()).items():
            note = msgspec.json.decode(command.note, type=_Note)
            if note.gpu_ids and status.phase < Phase.ENDED:
                self._gpus_of_run[uid] = note.gpu_ids
            found.append(FoundRun(uid, note.job_id, self._node.name, note.shape, status))
        events.nodes_changed([self._node])
        events.runs_found(found)

    async def close(self) -> None:
        await self._runner.close()

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        prepared = [self._prepare(launch) for launch in launches]
        commands = {
            launch.key: item for launch, item in zip(launches, prepared, strict=True) if isinstance(item, Command)
        }
        try:
            await self._runner.create(commands)
        except Exception:
            for uid in commands:
                self._gpus_of_run.pop(uid, None)
            raise
        # A key is unique for all time, so it serves as the UID.
        return [item if isinstance(item, Refusal) else run.key for run, item in zip(launches, prepared, strict=True)]

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        return await self._runner.start(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        return self._release_gpus(uids, await self._runner.abort(uids))

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        return self._release_gpus(uids, await self._runner.stop(uids))

    async def forget(self, uids: Sequence[str]) -> None:
        await self._runner.forget(uids)

    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        return self._runner.read_log(uid, offset, follow)

    def _prepare(self, launch: Launch) -> Command | Refusal:
        """Build the command, and take the run's GPUs."""
        shape = launch.template.shape
        wanted = dict(shape.requests).get(GPU, 0)
        taken = {gpu for gpus in self._gpus_of_run.values() for gpu in gpus}
        gpu_ids = [gpu for gpu in self._gpu_ids if gpu not in taken][:wanted]
        if len(gpu_ids) < wanted:
            return Refusal(RefusalKind.CONFLICT, f"{wanted} GPUs were asked for, and {len(gpu_ids)} are free")
        defaults = dict(self._environment)
        if launch.completion_index >= 0:
            defaults[INDEX_VARIABLE] = str(launch.completion_index)
        fixed = {"BERTH_JOB_ID": str(launch.job_id), "BERTH_JOB_NAME": launch.job_name, "BERTH_RUN_ID": launch.key}
        if self._gpu_ids:
            # A job that asks for none sees none. The order is the one in which nvidia-smi counts.
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
            (fixed if wanted else defaults).update(devices)
        try:
            command = build_command(launch.template.pod, self._node.name, defaults, fixed)
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))
        if gpu_ids:
            self._gpus_of_run[launch.key] = gpu_ids
        return msgspec.structs.replace(command, note=msgspec.json.encode(_Note(launch.job_id, shape, gpu_ids)).decode())

    def _release_gpus(self, uids: Sequence[str], statuses: list[RunStatus]) -> list[RunStatus]:
        for uid, status in zip(uids, statuses, strict=True):
            if status.phase >= Phase.ENDED:
                self._gpus_of_run.pop(uid, None)
        return statuses

    def _tell(self, uid: str, status: RunStatus) -> None:
        self._release_gpus([uid], [status])
        self._events.runs_changed({uid: status})
