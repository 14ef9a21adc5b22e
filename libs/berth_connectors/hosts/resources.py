"""Room on a host, as both ends of the offer stream count it."""

from collections.abc import Iterable, Mapping

import msgspec

from berth_api.v1 import offers_pb2 as pb
from berth_core.errors import InputError
from berth_core.framework.fit import MAX_COLUMN_AMOUNT
from berth_core.model import GPU, GPU_SHARE
from berth_core.offers.offer_book import PORTS
from berth_core.offers.port_ranges import MAX_PORT, PortRanges, count_ports, join_ranges, split_ranges
from berth_core.syntax.labels import check_label_key

_MAX_KINDS = 64
_MAX_GPUS = 1024


class Room(msgspec.Struct, frozen=True):
    amounts: Mapping[str, int] = {}  # With no zeros, and neither ports nor GPUs.
    ports: PortRanges = ()
    gpus: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.amounts or self.ports or self.gpus)

    def __add__(self, other: "Room") -> "Room":
        return add_up((self, other))

    def __sub__(self, other: "Room") -> "Room":
        """Return what is left, which is never less than nothing."""
        left = {name: amount - other.amounts.get(name, 0) for name, amount in self.amounts.items()}
        ports = self.ports
        for first, last in other.ports:
            ports = split_ranges(ports, first - 1)[0] + split_ranges(ports, last)[1]
        gpus = tuple(gpu for gpu in self.gpus if gpu not in other.gpus)
        return Room({name: amount for name, amount in left.items() if amount > 0}, ports, gpus)

    def counts(self) -> dict[str, int]:
        """Return it as a node's capacity."""
        counted = {PORTS: count_ports(self.ports), GPU: len(self.gpus)}
        return {**self.amounts, **{name: count for name, count in counted.items() if count}}


def add_up(rooms: Iterable[Room]) -> Room:
    amounts: dict[str, int] = {}
    ports: list[tuple[int, int]] = []
    gpus: list[str] = []
    for room in rooms:
        for name, amount in room.amounts.items():
            amounts[name] = amounts.get(name, 0) + amount
        ports += room.ports
        gpus += room.gpus
    return Room(amounts, join_ranges(ports), tuple(dict.fromkeys(gpus)))


def write_room(room: Room) -> pb.Resources:
    ports = [pb.PortRange(first=first, last=last) for first, last in room.ports]
    return pb.Resources(amounts=room.amounts, ports=ports, gpu_ids=room.gpus)


def read_room(message: pb.Resources) -> Room:
    if len(message.amounts) > _MAX_KINDS or len(message.gpu_ids) > _MAX_GPUS:
        raise InputError(f"a host may have up to {_MAX_KINDS} kinds of resource and {_MAX_GPUS} GPUs; offer fewer")
    for name, amount in message.amounts.items():
        if check_label_key(name) in (PORTS, GPU, GPU_SHARE):
            raise InputError(f"{name} is not an amount; offer ports as ranges, and GPUs by id")
        if not 0 <= amount <= MAX_COLUMN_AMOUNT:
            raise InputError(f"{amount} is no amount of {name}; give a whole number from 0 to 2**52")
    for span in message.ports:
        if not 1 <= span.first <= span.last <= MAX_PORT:
            raise InputError(f"{span.first}-{span.last} is no range of ports; give a rising one within 1-{MAX_PORT}")
    return Room(
        {name: amount for name, amount in message.amounts.items() if amount},
        join_ranges((span.first, span.last) for span in message.ports),
        tuple(dict.fromkeys(message.gpu_ids)),
    )
