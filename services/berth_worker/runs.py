"""The runs of this host, which outlive every connection and the worker itself."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.files.carrier import StoreAccess
from berth_connectors.hosts.resources import Room, add_up
from berth_connectors.hosts.wire import is_news
from berth_connectors.interface import GangPlace, Launch, RunFacts, RunTemplate
from berth_connectors.local.launcher import Grant, Launcher
from berth_connectors.local.ports import free_ports
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import InputError, UnavailableError
from berth_core.model import Ability, Phase, Rules, RunStatus, Shape
from berth_core.offers.port_ranges import MAX_PORT, lowest_ports

_INERT, _PLACED = RunStatus(Phase.INERT), RunStatus(Phase.PLACED)


class _Note(msgspec.Struct):
    job_id: int
    room: Room


class Runs:
    def __init__(self, folder: Path, name: str, launcher: Launcher, store: StoreAccess) -> None:
        self.runner = ProcessRunner(folder, self._note_all, store=store)
        self.statuses: dict[str, RunStatus] = {}  # Until they are forgotten.
        self.listener: Callable[[str, RunStatus], None] | None = None
        self._name = name
        self._launcher = launcher
        self._rooms: dict[str, Room] = {}  # Until they have ended.

    async def open(self) -> None:
        for uid, (command, status) in (await self.runner.open()).items():
            self.statuses[uid] = status
            if status.phase < Phase.ENDED:
                self._rooms[uid] = msgspec.json.decode(command.note, type=_Note).room

    def used(self) -> Room:
        return add_up(self._rooms.values())

    async def prepare(self, orders: Sequence[pb.PrepareRun], rooms: Sequence[Room]) -> list[pb.PrepareFailure]:
        """Their room counts as used before the first await."""
        commands, failures = {}, []
        for order, room in zip(orders, rooms, strict=True):
            ports = lowest_ports(room.ports, MAX_PORT)
            wanted = [*ports, order.gang.port] if order.HasField("gang") and not order.gang.rank else list(ports)
            if busy := set(wanted).difference(free_ports(wanted, len(wanted), ())):
                failures.append(pb.PrepareFailure(uid=order.uid, message=f"port {min(busy)} of the host is in use"))
                continue
            try:
                commands[order.uid] = self._command(order, room, ports)
            except InputError as error:
                failures.append(pb.PrepareFailure(uid=order.uid, message=str(error), permanent=True))
            else:
                self._rooms[order.uid] = room
        try:
            await self.runner.create(commands)
        except (OSError, UnavailableError) as error:
            for uid in commands:
                del self._rooms[uid]
                failures.append(pb.PrepareFailure(uid=uid, message=f"the host cannot record a run: {error}"))
        else:
            for uid in commands:
                self._note(uid, RunStatus(Phase.INERT))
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

    def _command(self, order: pb.PrepareRun, room: Room, ports: Sequence[int]) -> Command:
        rules = Rules(needs=(Ability.CONTAINERS if order.in_container else Ability.PROCESSES,))
        template = RunTemplate(Shape(tuple(sorted(room.counts().items())), rules), order.pod, order.user)
        index = order.completion_index if order.HasField("completion_index") else -1
        facts = RunFacts(order.earlier_runs + 1, order.group_size, order.group_deadline)
        launch, grant = (
            Launch(order.uid, order.job_id, order.job_name, self._name, template, index, facts=facts),
            Grant(room.gpus, ports),
        )
        if order.HasField("gang"):
            launch = launch._replace(gang=GangPlace(0, order.gang.rank, order.gang.size))
            grant = grant._replace(gang_address=(order.gang.host, order.gang.port))
        note = msgspec.json.encode(_Note(order.job_id, room)).decode()
        return msgspec.structs.replace(self._launcher.command(launch, grant), note=note)

    def _note_all(self, statuses: Mapping[str, RunStatus]) -> None:
        for uid, status in statuses.items():
            self._note(uid, status)

    def _note(self, uid: str, status: RunStatus) -> None:
        if (known := self.statuses.get(uid)) and not is_news(status, known):
            return
        self.statuses[uid] = status
        if status.phase >= Phase.ENDED:
            self._rooms.pop(uid, None)
        if status.phase is Phase.GONE:
            del self.statuses[uid]
        # The agent recorded PLACED before it ordered the start.
        if self.listener and not (status == _PLACED and known == _INERT):
            self.listener(uid, status)
