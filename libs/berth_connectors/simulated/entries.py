"""The lines of the journal. `start` and `end` are public; the rest let the connector carry on after a restart."""

import msgspec

from berth_connectors.interface import GangPlace
from berth_connectors.simulated.script import Script
from berth_core.model import NO_SLOT, RunStatus


class _Entry(msgspec.Struct, tag_field="event", tag=str.lower, gc=False):
    pass


class Start(_Entry, omit_defaults=True):
    uid: str
    job: int
    name: str
    node: str
    requests: msgspec.Raw
    time: float
    index: int = -1
    gpus: tuple[int, ...] = ()
    gang: int | None = None
    rank: int | None = None
    size: int | None = None


class End(_Entry):
    uid: str
    job: int
    node: str
    reason: str
    time: float


class Template(_Entry):
    id: int
    script: Script


class Reserve(_Entry, omit_defaults=True):
    runs: list[tuple[str, int, str, str, int]]  # UID, job, name, node and template.
    indexes: dict[str, int] = {}  # By UID, for the runs that have one.
    gangs: dict[str, GangPlace] = {}  # Likewise.
    gpu_slots: dict[str, int] = {}  # Likewise.


class Checkpoint(_Entry, omit_defaults=True):
    """A run that an older segment of the journal began."""

    uid: str
    job: int
    name: str
    node: str
    template: int
    status: RunStatus
    stop_asked_at: float
    index: int = -1
    gang: GangPlace | None = None
    gpu_slot: int = NO_SLOT
    gpus: tuple[int, ...] = ()


class Refuse(_Entry):
    uid: str
    message: str
    time: float


class Stop(_Entry):
    uid: str
    time: float


class Abort(_Entry):
    uids: list[str]


class Forget(_Entry):
    uids: list[str]


Entry = Start | End | Template | Reserve | Checkpoint | Refuse | Stop | Abort | Forget
