"""Which devices of one machine its live runs hold, whole or in shares."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from berth_connectors.interface import GpuUse
from berth_core.model import WHOLE_GPU


class Holder(Protocol):
    @property
    def gpu_ids(self) -> Sequence[str]: ...

    @property
    def gpu_share(self) -> int:
        """In thousandths of its one device, or 0 if it has whole ones."""

    @property
    def gpu_slot(self) -> int: ...


def in_slot(holders: Iterable[Holder], slot: int) -> list[Holder]:
    return [each for each in holders if each.gpu_share and each.gpu_slot == slot]


def has_room(sharers: Iterable[Holder], share: int) -> bool:
    return share + sum(each.gpu_share for each in sharers) <= WHOLE_GPU


def gpu_uses(gpu_ids: Iterable[str], holders: Iterable[Holder]) -> list[GpuUse]:
    uses = {gpu: GpuUse(gpu) for gpu in gpu_ids}
    for holder in holders:
        for gpu in uses.keys() & holder.gpu_ids:
            uses[gpu] = GpuUse(gpu, uses[gpu].used + (holder.gpu_share or WHOLE_GPU), bool(holder.gpu_share))
    return list(uses.values())
