"""The hosts that an agent knows and the offers that it holds of them, kept in step with its node cache."""

import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.held_gpus import gpu_uses
from berth_connectors.hosts.link import Link
from berth_connectors.hosts.records import Contents, HostRecord, Records, RunRecord
from berth_connectors.hosts.resources import Room, add_up, read_room, write_room
from berth_connectors.interface import ClusterEvents, GpuUse, Launch
from berth_core.errors import InputError
from berth_core.model import DISABLED, GPU, GPU_SHARE, OUT_OF_CONTACT, WHOLE_GPU, Ability, Node
from berth_core.offers.offer_book import PORTS, Offer, OfferBook
from berth_core.offers.port_ranges import join_ranges
from berth_runtime.config.schema import HostsCluster

TAG_LENGTH = 12
_MAX_OFFER_ID = 128
_MOST_OFFERS_APART = 64  # Each run that ends leaves one, and every reservation goes through them all.


class Slot(NamedTuple):
    gpu: str
    used: int


class Allotment(NamedTuple):
    room: Room
    gpu_share: int
    joins: bool  # Its GPU is one that other runs share, and so is not from the offers.


@dataclass
class Host:
    record: HostRecord
    link: Link | None = None  # Once its inventory has been accepted.
    silent_since: float = field(default_factory=time.monotonic)
    live: dict[str, RunRecord] = field(default_factory=dict)  # From the reservation until the run has ended.
    used: Counter[str] = field(default_factory=Counter)  # A shared GPU counts once.
    slots: dict[int, Slot] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.record.name

    def hold(self, run: RunRecord) -> None:
        self.live[run.uid] = run
        self._charge(run, 1)

    def release(self, run: RunRecord) -> None:
        if self.live.pop(run.uid, None):
            self._charge(run, -1)

    def _charge(self, run: RunRecord, sign: int) -> None:
        for name, amount in run.shape.requests:
            self.used[name] += sign * amount
        if run.gpu_share:
            before = self.slots.pop(run.gpu_slot, Slot(run.gpu_ids[0], 0))
            if used := before.used + sign * run.gpu_share:
                self.slots[run.gpu_slot] = Slot(before.gpu, used)
            self.used[GPU] += bool(used) - bool(before.used)

    def gpus(self) -> list[GpuUse]:
        uses = gpu_uses(self.record.total.gpus, self.live.values())
        held = [use for use in uses if use.used]
        return uses if len(held) >= self.used[GPU] else held  # Or a run of an earlier release has one of the others.

    def send(self, order: pb.JoinResponse) -> None:
        """What a silent host misses, it is told again after its next inventory."""
        if self.link:
            self.link.send(order)


def tag_of(name: str) -> str:
    """Ends the UID of each of a host's runs, which leads to the log when the run has long been forgotten."""
    return hashlib.sha256(name.encode()).hexdigest()[:TAG_LENGTH]


def room_of(offer: Offer) -> Room:
    return Room({name: amount for name, amount in offer.amounts.items() if amount}, offer.ports, offer.gpus)


class HostRegistry:
    def __init__(self, settings: HostsCluster, records: Records, stored: Contents, events: ClusterEvents) -> None:
        limit = None if settings.reject_all_expired_offers else settings.max_offers_to_reject
        self.book = OfferBook(settings.lease_offer_expiry_secs, limit)
        self.hosts: dict[str, Host] = {}
        self.by_tag: dict[str, Host] = {}
        self.disabled_until = dict(stored.disabled_until)
        self._forget_seconds = settings.forget_idle_host_seconds
        self._records = records
        self._events = events
        self._barred = set() if settings.allow_exec else {Ability.INTERACTIVE}
        for record in stored.hosts:
            self._add(record)
        for name, until in self.disabled_until.items():
            self.book.disable(name, until)

    def find(self, name: str) -> Host | None:
        """By name or VM id."""
        by_vm = (host for host in self.hosts.values() if name and host.record.vm_id == name)
        return self.hosts.get(name) or next(by_vm, None)

    def connect(self, record: HostRecord, link: Link) -> Host:
        host = self.hosts.get(record.name) or self._add(record)
        host.record, host.link = record, link
        self._records.set_host(record.name, record)
        if record.name in self.disabled_until:
            link.send(pb.JoinResponse(offers_paused=True))
        return host

    def disconnect(self, host: Host) -> None:
        host.link, host.silent_since = None, time.monotonic()
        self.book.expire_host(host.name)
        self.show([host])

    def remove(self, host: Host) -> None:
        del self.hosts[host.name], self.by_tag[tag_of(host.name)]
        self._records.set_host(host.name, None)
        self._events.nodes_removed([host.name])

    def add_offers(self, host: Host, messages: Sequence[pb.Offer]) -> None:
        if not messages:
            return
        if any(len(each.id) > _MAX_OFFER_ID for each in messages):
            raise InputError(f"an offer's id takes up to {_MAX_OFFER_ID} characters; shorten it")
        now = time.time()
        rooms = [(each.id, read_room(each.resources)) for each in messages]
        offers = [Offer(name, host.name, now, room.amounts, room.ports, room.gpus) for name, room in rooms if room]
        self._give_back(self.book.add(offers, now))
        if (held := self.book.hosts.get(host.name)) and len(held.offers) > _MOST_OFFERS_APART:
            oldest, room = self.book.use(host.name).offers[0], add_up(map(room_of, held.offers))
            self.book.add([Offer(oldest.id, host.name, oldest.time, room.amounts, room.ports, room.gpus)], now)

    def take(self, name: str, launches: Sequence[Launch]) -> list[Allotment | None]:
        """Take room for each in turn, if there is enough. The book is gone through once for them all."""
        if (held := self.book.hosts.get(name)) is None:
            return [None] * len(launches)
        total: dict[str, int] = {}
        granted: list[dict[str, int] | None] = []
        host = self.hosts[name]
        devices = {number: slot.gpu for number, slot in host.slots.items()}
        # A slot's GPU is on offer if its last run ended just before another joined, which the host then turns away.
        usable = set(host.record.total.gpus).difference(held.gpus) if devices else ()
        free = {number: WHOLE_GPU - slot.used if slot.gpu in usable else 0 for number, slot in host.slots.items()}
        for launch in launches:
            amounts = dict(launch.template.shape.requests)
            share, left = amounts.get(GPU_SHARE, 0), free.get(launch.gpu_slot, WHOLE_GPU)
            if share and launch.gpu_slot not in free:
                amounts[GPU] = 1
            after = {kind: total.get(kind, 0) + amount for kind, amount in amounts.items() if kind != GPU_SHARE}
            fits = share <= left and all(amount <= held.amounts.get(kind, 0) for kind, amount in after.items())
            fits = fits and (not share or Ability.GPU_SHARES in self._abilities(host))
            granted.append(amounts if fits else None)
            if fits:
                total |= after
                if share:
                    free[launch.gpu_slot] = left - share
        taken = self.book.take(name, total)
        assert taken is not None
        ports, gpus = iter(taken.ports), iter(taken.gpus)

        def cut(amounts: dict[str, int], slot: int) -> Allotment:
            own_ports = join_ranges((port, port) for port in itertools.islice(ports, amounts.pop(PORTS, 0)))
            own_gpus = tuple(itertools.islice(gpus, amounts.pop(GPU, 0)))
            if not (share := amounts.pop(GPU_SHARE, 0)):
                return Allotment(Room(amounts, own_ports, own_gpus), 0, joins=False)
            if own_gpus:
                (devices[slot],) = own_gpus
            return Allotment(Room(amounts, own_ports, (devices[slot],)), share, joins=not own_gpus)

        return [None if each is None else cut(each, run.gpu_slot) for each, run in zip(granted, launches, strict=True)]

    def reject(self, offers: Sequence[Offer]) -> None:
        """Take offers that the book has just let go of."""
        self._give_back(offers)
        self.show(self.hosts[name] for name in {offer.host for offer in offers})

    def disable(self, host: Host, until: float) -> None:
        self.disabled_until[host.name] = until
        self._records.set_disabled(host.name, until)
        host.send(pb.JoinResponse(offers_paused=True))
        self._give_back(self.book.disable(host.name, until))
        self.show([host])

    def enable(self, name: str) -> None:
        self.disabled_until.pop(name, None)
        self._records.set_disabled(name, None)
        self.book.enable(name)
        if host := self.hosts.get(name):
            host.send(pb.JoinResponse(offers_paused=False))
            self.show([host])

    def let_time_pass(self) -> None:
        now = time.time()
        self.reject(self.book.reject_expired(now))
        for name in [name for name, until in self.disabled_until.items() if until <= now]:
            self.enable(name)
        long_ago = time.monotonic() - self._forget_seconds
        for host in [host for host in self.hosts.values() if not host.link and not host.live]:
            # One that was disabled and has then gone was most likely shut down on purpose.
            if host.silent_since < long_ago or host.name in self.disabled_until:
                self.remove(host)

    def show(self, hosts: Iterable[Host]) -> None:
        if nodes := [self._node(host) for host in hosts]:
            self._events.nodes_changed(nodes)

    def _node(self, host: Host) -> Node:
        """A node's capacity is its runs plus its offers, so what the cache finds free is what is on offer."""
        total, held = host.record.total.counts(), self.book.hosts.get(host.name)
        offered = held.amounts if held else {}
        capacity = {name: min(amount, host.used[name] + offered.get(name, 0)) for name, amount in total.items()}
        trouble = ""
        if not host.link:
            trouble = f"are {OUT_OF_CONTACT}"
        elif host.name in self.disabled_until:
            trouble = f"are {DISABLED}"
        elif not held and capacity != total:
            trouble = "have no room on offer"
        return Node(
            host.name,
            total if trouble else capacity,  # A trouble passes, and what could ever run here goes by the whole machine.
            host.record.attributes,
            abilities=self._abilities(host),
            users=host.record.users,
            trouble=trouble,
        )

    def _abilities(self, host: Host) -> frozenset[Ability]:
        abilities = host.record.abilities - self._barred
        return abilities - {Ability.GPU_SHARES} if host.link and host.link.mps_problem else abilities

    def _add(self, record: HostRecord) -> Host:
        host = self.hosts[record.name] = self.by_tag[tag_of(record.name)] = Host(record)
        return host

    def _give_back(self, offers: Sequence[Offer]) -> None:
        orders: dict[str, pb.JoinResponse] = {}
        for offer in offers:
            order = orders.setdefault(offer.host, pb.JoinResponse())
            order.rejected_offers.add(id=offer.id, resources=write_room(room_of(offer)))
        for name, order in orders.items():
            self.hosts[name].send(order)
