"""The runs of this host, which outlive every connection and the worker itself."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.files.carrier import StoreAccess
from berth_connectors.held_gpus import has_room, in_slot
from berth_connectors.hosts.resources import Room, add_up
from berth_connectors.hosts.wire import is_news
from berth_connectors.interface import GangPlace, Launch, RunFacts, RunTemplate
from berth_connectors.local.launcher import Grant, Launcher
from berth_connectors.local.ports import free_ports
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import InputError, UnavailableError
from berth_core.model import NO_SLOT, Ability, Phase, Rules, RunStatus, Shape
from berth_core.offers.port_ranges import MAX_PORT, lowest_ports

_INERT, _PLACED = RunStatus(Phase.INERT), RunStatus(Phase.PLACED)


class _Note(msgspec.Struct):
    job_id: int
    room: Room
    gpu_share: int = 0
    gpu_slot: int = NO_SLOT

    @property
    def gpu_ids(self) -> Sequence[str]:
        return self.room.gpus


class Runs:
    def __init__(self, folder: Path, name: str, launcher: Launcher, store: StoreAccess) -> None:
        self.runner = ProcessRunner(folder, self._note_all, store=store)
        self.statuses: dict[str, RunStatus] = {}  # Until they are forgotten.
        self.listener: Callable[[str, RunStatus], None] | None = None
        self.mps = launcher.mps
        self._name = name
        self._launcher = launcher
        self._holdings: dict[str, _Note] = {}  # Until they have ended.

    async def open(self) -> None:
        for uid, (command, status) in (await self.runner.open()).items():
            self.statuses[uid] = status
            if status.phase < Phase.ENDED:
                self._holdings[uid] = msgspec.json.decode(command.note, type=_Note)

    def used(self) -> Room:
        return add_up(note.room for note in self._holdings.values())

    async def prepare(self, orders: Sequence[pb.PrepareRun], rooms: Sequence[Room]) -> list[pb.PrepareFailure]:
        """Their room counts as used before the first await."""
        commands, failures = {}, []
        for order, room in zip(orders, rooms, strict=True):
            ports = lowest_ports(room.ports, MAX_PORT)
            wanted = [*ports, order.gang.port] if order.HasField("gang") and not order.gang.rank else list(ports)
            if busy := set(wanted).difference(free_ports(wanted, len(wanted), ())):
                failures.append(pb.PrepareFailure(uid=order.uid, message=f"port {min(busy)} of the host is in use"))
                continue
            if room.gpus and (objection := self._gpu_objection(order, room)):
                failures.append(pb.PrepareFailure(uid=order.uid, message=objection))
                continue
            share = order.gpu_share
            note = _Note(order.job_id, room, share.thousandths, share.slot if share.thousandths else NO_SLOT)
            try:
                commands[order.uid] = self._command(order, note, ports)
            except InputError as error:
                failures.append(pb.PrepareFailure(uid=order.uid, message=str(error), permanent=True))
            else:
                self._holdings[order.uid] = note
        try:
            await self.runner.create(commands)
        except (OSError, UnavailableError) as error:
            for uid in commands:
                del self._holdings[uid]
                failures.append(pb.PrepareFailure(uid=uid, message=f"the host cannot record a run: {error}"))
        else:
            for uid in commands:
                self._note(uid, _INERT)
        return failures

    async def start(self, uids: Sequence[str]) -> None:
        for uid, status in zip(uids, await self.runner.start(uids), strict=True):
            self._note(uid, status)

    async def stop(self, uids: Sequence[str]) -> None:
        for uid, status in zip(uids, await self.runner.stop(uids), strict=True):
            self._note(uid, status)

    async def forget(self, uids: Sequence[str]) -> None:
        ended = {uid for uid in uids if uid in self.statuses and self.statuses[uid].phase is Phase.ENDED}
        await self.runner.forget(list(ended))
        for uid in ended:
            del self.statuses[uid]

    def _gpu_objection(self, order: pb.PrepareRun, room: Room) -> str:
        """The agent's picture lags: a shared GPU's last run may have ended, and the GPU be on offer or given away."""
        wanted, share = set(room.gpus), order.gpu_share
        holders = [note for note in self._holdings.values() if not wanted.isdisjoint(note.gpu_ids)]
        if share.thousandths and self.mps and self.mps.problem:
            return self.mps.problem
        if not share.joins:
            return "another run has one of its GPUs" if holders else ""
        if not in_slot(holders, share.slot):
            return f"GPU {room.gpus[0]} is no longer shared"
        return "" if has_room(holders, share.thousandths) else f"GPU {room.gpus[0]} has no room for the share"

    def _command(self, order: pb.PrepareRun, note: _Note, ports: Sequence[int]) -> Command:
        room = note.room
        rules = Rules(needs=(Ability.CONTAINERS if order.in_container else Ability.PROCESSES,))
        template = RunTemplate(Shape(tuple(sorted(room.counts().items())), rules), order.pod, order.user)
        index = order.completion_index if order.HasField("completion_index") else -1
        facts = RunFacts(order.earlier_runs + 1, order.group_size, order.group_deadline)
        launch = Launch(order.uid, order.job_id, order.job_name, self._name, template, index, facts=facts)
        grant = Grant(room.gpus, ports, gpu_share=note.gpu_share)
        if order.HasField("gang"):
            launch = launch._replace(gang=GangPlace(0, order.gang.rank, order.gang.size))
            grant = grant._replace(gang_address=(order.gang.host, order.gang.port))
        return msgspec.structs.replace(self._launcher.command(launch, grant), note=msgspec.json.encode(note).decode())

    def _note_all(self, statuses: Mapping[str, RunStatus]) -> None:
        for uid, status in statuses.items():
            self._note(uid, status)

    def _note(self, uid: str, status: RunStatus) -> None:
        if (known := self.statuses.get(uid)) and not is_news(status, known):
            return
        self.statuses[uid] = status
        if status.phase >= Phase.ENDED:
            self._holdings.pop(uid, None)
        if status.phase is Phase.GONE:
            del self.statuses[uid]
        # The agent recorded PLACED before it ordered the start.
        if self.listener and not (status == _PLACED and known == _INERT):
            self.listener(uid, status)
