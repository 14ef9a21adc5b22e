"""The `local` connector: the process runner, with this machine as its node and GPUs and ports to hand out."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import msgspec

from berth_connectors.durable import open_store
from berth_connectors.gangs import GANG_PORTS, gang_environment
from berth_connectors.interface import INDEX_VARIABLE, ClusterEvents, Connector, FoundRun, Launch, Refusal, RefusalKind
from berth_connectors.local.machine import inspect_machine
from berth_connectors.local.pods import build_command, clean_environment
from berth_connectors.local.ports import LOOPBACK, free_port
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
    gang_port: int | None = None


class LocalConnector(Connector):
    abilities = frozenset({Ability.PROCESSES})

    def __init__(self, cluster: LocalCluster, state_dir: Path) -> None:
        self._cluster = cluster
        self._state_dir = state_dir
        self._runner = ProcessRunner(state_dir, self._tell)
        self._environment = clean_environment()
        self._gpus_of_run: dict[str, list[str]] = {}
        self._gang_port_of_run: dict[str, int] = {}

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
            if note.gang_port and status.phase < Phase.ENDED:
                self._gang_port_of_run[uid] = note.gang_port
            found.append(FoundRun(uid, note.job_id, self._node.name, note.shape, status))
        events.nodes_changed([self._node])
        events.runs_found(found)

    async def close(self) -> None:
        await self._runner.close()

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        ports = self._choose_ports(launches)
        prepared = [self._prepare(launch, ports) for launch in launches]
        commands = {
            launch.key: item for launch, item in zip(launches, prepared, strict=True) if isinstance(item, Command)
        }
        try:
            await self._runner.create(commands)
        except Exception:
            for uid in commands:
                self._release(uid)
            raise
        # A key is unique for all time, so it serves as the UID.
        return [item if isinstance(item, Refusal) else run.key for run, item in zip(launches, prepared, strict=True)]

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        return await self._runner.start(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        return self._release_ended(uids, await self._runner.abort(uids))

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        return self._release_ended(uids, await self._runner.stop(uids))

    async def forget(self, uids: Sequence[str]) -> None:
        await self._runner.forget(uids)

    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        return self._runner.read_log(uid, offset, follow)

    def _choose_ports(self, launches: Sequence[Launch]) -> dict[int, int]:
        """Return a port by gang id, for as many gangs as there are ports."""
        ports: dict[int, int] = {}
        for gang_id in {launch.gang.gang_id for launch in launches if launch.gang}:
            if port := free_port({*self._gang_port_of_run.values(), *ports.values()}):
                ports[gang_id] = port
        return ports

    def _prepare(self, launch: Launch, gang_ports: dict[int, int]) -> Command | Refusal:
        """Build the command, and take the run's GPUs and its gang's port."""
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
        port = None
        if launch.gang:
            if (port := gang_ports.get(launch.gang.gang_id)) is None:
                return Refusal(RefusalKind.BUSY, f"no port from {GANG_PORTS[0]} to {GANG_PORTS[-1]} is free for rank 0")
            gang_defaults, gang_fixed = gang_environment(launch.gang, LOOPBACK, port)
            defaults |= gang_defaults
            fixed |= gang_fixed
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
        if port:
            self._gang_port_of_run[launch.key] = port
        note = _Note(launch.job_id, shape, gpu_ids, port)
        return msgspec.structs.replace(command, note=msgspec.json.encode(note).decode())

    def _release(self, uid: str) -> None:
        self._gpus_of_run.pop(uid, None)
        self._gang_port_of_run.pop(uid, None)

    def _release_ended(self, uids: Sequence[str], statuses: list[RunStatus]) -> list[RunStatus]:
        for uid, status in zip(uids, statuses, strict=True):
            if status.phase >= Phase.ENDED:
                self._release(uid)
        return statuses

    def _tell(self, uid: str, status: RunStatus) -> None:
        self._release_ended([uid], [status])
        self._events.runs_changed({uid: status})
