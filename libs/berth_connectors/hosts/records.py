"""What the agent of a hosts cluster must remember, in one SQLite file."""

import time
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


class Credential(msgspec.Struct, frozen=True):
    """What may speak for one name. Releases without it read no records of its kind, so the format is the same."""

    digest: bytes = b""
    revoked: bool = False
    invitation: bytes = b""  # The digest of the last join token's secret.
    expires_at: float = 0  # Of that token. 0 once it is used.

    @property
    def bars_shared(self) -> bool:
        return bool(self.digest) or self.revoked

    @property
    def is_invited(self) -> bool:
        return self.expires_at > time.time()


class Contents(NamedTuple):
    hosts: list[HostRecord]
    runs: list[RunRecord]
    disabled_until: dict[str, float]
    credentials: dict[str, Credential]


class Records(RecordFile):
    async def open(self) -> Contents:
        stored = await self.read({"host": HostRecord, "run": RunRecord, "disabled": float, "credential": Credential})
        hosts, runs = list(stored["host"].values()), list(stored["run"].values())
        return Contents(hosts, runs, stored["disabled"], stored["credential"])

    def set_credential(self, name: str, credential: Credential | None) -> None:
        self.set("credential", name, credential)

    def set_host(self, name: str, record: HostRecord | None) -> None:
        self.set("host", name, record)

    def set_run(self, uid: str, record: RunRecord | None) -> None:
        self.set("run", uid, record)

    def set_disabled(self, name: str, until: float | None) -> None:
        self.set("disabled", name, until)
