"""What the agent of a hosts cluster must remember, in one SQLite file."""

from typing import NamedTuple

import msgspec

from berth_connectors.durable import RecordFile
from berth_connectors.hosts.resources import Room
from berth_core.model import NO_SLOT, Ability, Phase, RunStatus, Shape


class HostRecord(msgspec.Struct, frozen=True):
    """A host's last accepted hello. Records are stored as JSON, so a new field needs a default."""

    name: str
    store_id: str
    vm_id: str
    address: str
    attributes: dict[str, str]
    total: Room
    abilities: frozenset[Ability]
    users: frozenset[str] | None


class RunRecord(msgspec.Struct):
    """A run that its host has been told to prepare. The agent alone moves it on from INERT, and the host from there."""

    uid: str
    job_id: int
    host: str
    shape: Shape
    gang_port: int = 0
    status: RunStatus = RunStatus(Phase.INERT)
    stopping: bool = False
    gpu_ids: tuple[str, ...] = ()  # Earlier releases did not record them.
    gpu_share: int = 0
    gpu_slot: int = NO_SLOT


class Contents(NamedTuple):
    hosts: list[HostRecord]
    runs: list[RunRecord]
    disabled_until: dict[str, float]


class Records(RecordFile):
    async def open(self) -> Contents:
        stored = await self.read({"host": HostRecord, "run": RunRecord, "disabled": float})
        return Contents(list(stored["host"].values()), list(stored["run"].values()), stored["disabled"])

    def set_host(self, name: str, record: HostRecord | None) -> None:
        self.set("host", name, record)

    def set_run(self, uid: str, record: RunRecord | None) -> None:
        self.set("run", uid, record)

    def set_disabled(self, name: str, until: float | None) -> None:
        self.set("disabled", name, until)
