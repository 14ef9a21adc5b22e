"""The `local` connector: the process runner, with this machine as its node and GPUs and ports to hand out."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import msgspec

from berth_api.v1.run_logs_pb2 import LogQuery, RunLog
from berth_connectors.durable import open_store
from berth_connectors.exec.session import Session
from berth_connectors.files.carrier import StoreAccess
from berth_connectors.files.muster import Muster
from berth_connectors.gangs import GANG_PORTS
from berth_connectors.held_gpus import gpu_uses, has_room, in_slot
from berth_connectors.interface import ClusterEvents, Connector, FoundRun, GpuUse, Launch, Refusal, RefusalKind
from berth_connectors.local.launcher import Grant, Launcher
from berth_connectors.local.machine import inspect_machine
from berth_connectors.local.mps import mps_check
from berth_connectors.local.ports import LOOPBACK, free_ports
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import InputError
from berth_core.model import GPU, GPU_SHARE, NO_SLOT, PORTS, Ability, LiveUse, Phase, RunStatus, Shape
from berth_runtime.config.schema import LocalCluster
from berth_runtime.doctor.report import Check
from berth_runtime.tasks import Background

FORMAT_VERSION = 2


class _Note(msgspec.Struct):
    job_id: int
    shape: Shape
    gpu_ids: list[str]
    gang_port: int | None = None
    ports: list[int] = []
    gpu_share: int = 0
    gpu_slot: int = NO_SLOT


class LocalConnector(Connector):
    abilities = frozenset({Ability.PROCESSES, Ability.FILES, Ability.GPU_SHARES})

    def __init__(self, cluster: LocalCluster, state_dir: Path) -> None:
        # A cluster's folder is clusters/NAME in the state folder, which holds the tokens and the ledger.
        self._secrets = [state_dir.parents[1]] if state_dir.parent.name == "clusters" else []
        self._cluster = cluster
        self._state_dir = state_dir
        self._muster = Muster(self._unstarted_in_gang)
        place = f'the machine of the cluster "{cluster.name}"'
        store = StoreAccess(lambda call: self.store_route(call), place, self._muster.meet)  # The route is set later.
        self._runner = ProcessRunner(state_dir, self._tell, store=store)
        self._holdings: dict[str, _Note] = {}  # Of the runs that have not ended.
        self._background = Background()

    async def open(self, events: ClusterEvents) -> None:
        self._events = events
        self.store_id = await asyncio.to_thread(open_store, self._state_dir, "local", FORMAT_VERSION)
        try:
            await asyncio.to_thread(self._inspect)
        except InputError as error:
            raise InputError(f'cluster "{self._cluster.name}" in the configuration: {error}') from None
        if mps := self._launcher.mps:
            await mps.probe()
        found = []
        for uid, (command, status) in (await self._runner.open()).items():
            note = msgspec.json.decode(command.note, type=_Note)
            if status.phase < Phase.ENDED:
                self._holdings[uid] = note
            found.append(FoundRun(uid, note.job_id, self._node.name, note.shape, status, note.gpu_slot))
        self._show_node()
        events.runs_found(found)
        if mps:
            mps.on_change = self._show_node
            self._background.start(mps.keep_probing())

    async def close(self) -> None:
        await self._background.finish(0)
        await self._runner.close()

    async def check_mps(self) -> list[Check]:
        if not (mps := self._launcher.mps):
            return []
        await mps.probe()
        return [mps_check(self._node.name, mps.problem)]

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        if (mps := self._launcher.mps) and any(GPU_SHARE in dict(each.template.shape.requests) for each in launches):
            await mps.probe()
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

    async def exec(self, uid: str, session: Session) -> int:
        return await self._runner.exec(uid, session)

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        uses = self._runner.meter.live()
        return {uid: uses[uid] for uid in uids if uid in uses}

    def gpus_of(self, node: str) -> Sequence[GpuUse]:
        return gpu_uses(self._gpu_ids, self._holdings.values())

    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        return self._runner.read_log(uid, offset, follow)

    async def collect_logs(self, query: LogQuery, seconds: float) -> list[RunLog]:
        return await self._runner.collect_logs(query)

    def _inspect(self) -> None:
        quantities = {PORTS: str(len(self._cluster.port_range))} | self._cluster.capacity
        node, self._gpu_ids = inspect_machine(quantities, self._cluster.node_labels, self._state_dir)
        self._launcher = Launcher(self._cluster, self._state_dir, node.name, self._gpu_ids, self._secrets)
        abilities = self._launcher.abilities | ({Ability.INTERACTIVE} if self._cluster.allow_exec else set())
        self._node = msgspec.structs.replace(node, abilities=abilities, users=self._launcher.users)
        self.abilities = self._node.abilities | (set() if self._node.users is None else {Ability.USER_ACCOUNTS})

    def _show_node(self) -> None:
        lost = {Ability.GPU_SHARES} if self._launcher.mps and self._launcher.mps.problem else set()
        self._events.nodes_changed([msgspec.structs.replace(self._node, abilities=self._node.abilities - lost)])

    def _granted_ports(self) -> set[int]:
        return {port for note in self._holdings.values() for port in (*note.ports, note.gang_port) if port}

    def _promised_ports(self) -> set[int]:
        named = {port.port for note in self._holdings.values() for port in note.shape.rules.host_ports}
        return named | self._granted_ports()

    def _choose_ports(self, launches: Sequence[Launch]) -> dict[int, int]:
        """Return a port by gang id, for as many gangs as there are ports."""
        ports: dict[int, int] = {}
        for gang_id in {launch.gang.gang_id for launch in launches if launch.gang}:
            for port in free_ports(GANG_PORTS, 1, {*self._promised_ports(), *ports.values()}):
                ports[gang_id] = port
        return ports

    def _choose_gpus(self, wanted: int, share: int, slot: int) -> list[str] | Refusal:
        if share and (mps := self._launcher.mps) and mps.problem:
            return Refusal(RefusalKind.CONFLICT, mps.problem)
        if share and (sharers := in_slot(self._holdings.values(), slot)):
            (gpu,) = sharers[0].gpu_ids
            if gpu in self._gpu_ids and has_room(sharers, share):
                return [gpu]
            return Refusal(RefusalKind.CONFLICT, f"GPU {gpu} has no room for the share")
        wanted = 1 if share else wanted
        taken = {gpu for note in self._holdings.values() for gpu in note.gpu_ids} if wanted else ()
        gpu_ids = [gpu for gpu in self._gpu_ids if gpu not in taken][:wanted]
        if len(gpu_ids) < wanted:
            return Refusal(RefusalKind.CONFLICT, f"{wanted} GPUs were asked for, and {len(gpu_ids)} are free")
        return gpu_ids

    def _prepare(self, launch: Launch, gang_ports: dict[int, int]) -> Command | Refusal:
        """Build the command, and take the run's GPUs and ports."""
        shape = launch.template.shape
        requests = dict(shape.requests)
        share = requests.get(GPU_SHARE, 0)
        if isinstance(gpu_ids := self._choose_gpus(requests.get(GPU, 0), share, launch.gpu_slot), Refusal):
            return gpu_ids
        named = {port.port for port in shape.rules.host_ports}
        port_count = requests.get(PORTS, 0)
        promised = named.union(self._promised_ports(), gang_ports.values()) if port_count else named
        ports = free_ports(self._cluster.port_range, port_count, promised)
        if len(ports) < port_count:
            return Refusal(RefusalKind.BUSY, f"{port_count} ports were asked for, and {len(ports)} are free")
        if named and (clash := named & self._granted_ports()):
            return Refusal(RefusalKind.BUSY, f"port {min(clash)} has been given to another job")
        port = None
        if launch.gang and (port := gang_ports.get(launch.gang.gang_id)) is None:
            return Refusal(RefusalKind.BUSY, f"no port from {GANG_PORTS[0]} to {GANG_PORTS[-1]} is free for rank 0")
        try:
            command = self._launcher.command(launch, Grant(gpu_ids, ports, (LOOPBACK, port) if port else None, share))
        except InputError as error:
            return Refusal(RefusalKind.REJECTED, str(error))
        note = self._holdings[launch.key] = _Note(launch.job_id, shape, gpu_ids, port, ports, share, launch.gpu_slot)
        return msgspec.structs.replace(command, note=msgspec.json.encode(note).decode())

    def _unstarted_in_gang(self, uid: str) -> set[str]:
        port = self._holdings[uid].gang_port
        return self._runner.unstarted([each for each, note in self._holdings.items() if note.gang_port == port])

    def _release(self, uid: str) -> None:
        self._muster.forget(uid)
        self._holdings.pop(uid, None)

    def _release_ended(self, uids: Sequence[str], statuses: list[RunStatus]) -> list[RunStatus]:
        for uid, status in zip(uids, statuses, strict=True):
            if status.phase >= Phase.ENDED:
                self._release(uid)
        return statuses

    def _tell(self, statuses: Mapping[str, RunStatus]) -> None:
        self._release_ended(list(statuses), list(statuses.values()))
        self._events.runs_changed(statuses)
