"""The offers that Berth holds, for the hosts connector and for `berth.matcher`.

An offer leaves the book in one way only: it is used, or it is rejected. Every method that rejects returns the
offers, and the caller tells their owner. The book has no lock and no clock.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from berth_core.errors import InputError
from berth_core.framework.fit import MAX_COLUMN_AMOUNT
from berth_core.model import GPU
from berth_core.model import PORTS as PORTS
from berth_core.offers.port_ranges import MAX_PORT, PortRanges, count_ports, join_ranges, lowest_ports, split_ranges

_time = attrgetter("time")


class DuplicateOfferError(InputError):
    """An offer came with the id of one that is still held."""


class Offer(msgspec.Struct, frozen=True, gc=False):
    """Free room on one host. Offers may share their mappings, so nothing may change one."""

    id: str
    host: str
    time: float  # When it was made, on the clock that the book is given.
    amounts: Mapping[str, int]  # CPU in millicores and the rest in whole units. Ports are not among them.
    ports: PortRanges = ()
    gpus: tuple[str, ...] = ()  # Ids. Where a host offers any, they are its GPU amount.
    attributes: Mapping[str, str] = {}
    vm_id: str = ""


class HostOffers(msgspec.Struct, frozen=True, gc=False):
    """The offers of one host, added up."""

    host: str
    offers: tuple[Offer, ...]  # Oldest first.
    amounts: Mapping[str, int]  # With the number of ports under PORTS, and of GPU ids under GPU.
    ports: PortRanges
    gpus: tuple[str, ...]
    attributes: Mapping[str, str]  # The newest offer that has an attribute gives its value.


class Taken(msgspec.Struct, frozen=True):
    """What a reservation took out of a host's offers."""

    ports: tuple[int, ...]  # Lowest first.
    gpus: tuple[str, ...]


def merge(offers: Sequence[Offer]) -> HostOffers:
    """Add up one host's offers. A port or GPU id that is offered twice counts once."""
    first = offers[0]
    if len(offers) == 1 and len(first.ports) <= 1 and not first.gpus:  # The usual case, with nothing to join.
        whole = {**first.amounts, PORTS: count_ports(first.ports)} if first.ports else first.amounts
        return HostOffers(first.host, (first,), whole, first.ports, (), first.attributes)
    by_age = tuple(sorted(offers, key=_time))
    amounts: dict[str, int] = {}
    attributes: dict[str, str] = {}
    for offer in by_age:
        attributes.update(offer.attributes)
        for resource, amount in offer.amounts.items():
            amounts[resource] = min(amounts.get(resource, 0) + amount, MAX_COLUMN_AMOUNT)
    ports = join_ranges([span for offer in by_age for span in offer.ports])
    gpus = tuple(dict.fromkeys([gpu for offer in by_age for gpu in offer.gpus]))
    if ports:
        amounts[PORTS] = count_ports(ports)
    if gpus:
        amounts[GPU] = len(gpus)
    return HostOffers(first.host, by_age, amounts, ports, gpus, attributes)


def check_offer(offer: Offer) -> None:
    """Raise InputError unless the book can hold this offer."""
    if not offer.id or not offer.host:
        raise InputError(f"offer {offer.id!r} of host {offer.host!r} needs both an id and a host")
    if not math.isfinite(offer.time):
        raise InputError(f"offer {offer.id!r} has the time {offer.time}; give a number of seconds")
    for resource, amount in offer.amounts.items():
        if type(amount) is not int or not 0 <= amount <= MAX_COLUMN_AMOUNT:
            raise InputError(f"offer {offer.id!r} has {amount!r} of {resource}; give a whole number from 0 to 2**52")
    if PORTS in offer.amounts:
        raise InputError(f"offer {offer.id!r} has an amount of {PORTS}; offer ports as ranges")
    for first, last in offer.ports:
        if not 1 <= first <= last <= MAX_PORT:
            raise InputError(f"offer {offer.id!r} has ports {first}-{last}; give a rising range within 1-{MAX_PORT}")


class OfferBook:
    def __init__(self, expiry_seconds: float = 120.0, max_rejections: int | None = 4) -> None:
        """At most `max_rejections` offers are rejected for age in any `expiry_seconds`. None sets no limit."""
        self._expiry_seconds = expiry_seconds
        self._max_rejections = max_rejections
        self._offers: dict[str, Offer] = {}
        self._hosts: dict[str, HostOffers] = {}
        self._disabled: dict[str, float] = {}
        self._rejection_times: deque[float] = deque()
        self._oldest = math.inf  # No held offer is older, so most calls of reject_expired need no scan.

    @property
    def offers(self) -> Mapping[str, Offer]:
        """By id. A live view."""
        return self._offers

    @property
    def hosts(self) -> Mapping[str, HostOffers]:
        """The hosts that have offers, by name. A live view."""
        return self._hosts

    def check(self, offers: Iterable[Offer]) -> None:
        """Raise InputError if `add` would, and change nothing."""
        seen = set()
        for offer in offers:
            check_offer(offer)
            if offer.id in self._offers:
                raise DuplicateOfferError(f"offer {offer.id!r} is still held; pass each offer once, under its own id")
            if offer.id in seen:
                raise DuplicateOfferError(f"two offers have the id {offer.id!r}; give each its own")
            seen.add(offer.id)

    def add(self, offers: Sequence[Offer], now: float, *, checked: bool = False) -> list[Offer]:
        """Hold all these offers or, on InputError, none. Return those rejected because their host is disabled."""
        if not checked:
            self.check(offers)
        rejected = []
        by_host: dict[str, list[Offer]] = {}
        for offer in offers:
            if self._disabled and self._disabled.get(offer.host, now) > now:
                rejected.append(offer)
            else:
                self._offers[offer.id] = offer
                by_host.setdefault(offer.host, []).append(offer)
        for host, added in by_host.items():
            held = self._hosts.get(host)
            self._hosts[host] = merge([*held.offers, *added] if held else added)
        self._oldest = min(self._oldest, min(map(_time, offers), default=math.inf))
        return rejected

    def use(self, host: str) -> HostOffers:
        """Use up all the offers of a host that has some."""
        held = self._hosts.pop(host)
        for offer in held.offers:
            del self._offers[offer.id]
        return held

    def take(self, host: str, requests: Mapping[str, int]) -> Taken | None:
        """Take amounts, ports (PORTS) and GPU ids (GPU) from a host's offers, oldest first; or, if short, nothing.

        What is taken is out of the book and cannot expire. The rest of each offer keeps its id and its time.
        """
        held = self._hosts.get(host)
        if held is None or any(amount > held.amounts.get(resource, 0) for resource, amount in requests.items()):
            return None
        needed = dict(requests)
        ports = lowest_ports(held.ports, needed.pop(PORTS, 0))
        gpus = held.gpus[: needed.get(GPU, 0)]
        rests = []
        for offer in self.use(host).offers:
            amounts = {name: min(needed.get(name, 0), amount) for name, amount in offer.amounts.items()}
            for name in amounts.keys() & needed.keys():
                needed[name] -= amounts[name]
            rest = replace(
                offer,
                amounts={name: amount - amounts[name] for name, amount in offer.amounts.items()},
                ports=split_ranges(offer.ports, ports[-1])[1] if ports else offer.ports,
                gpus=tuple(gpu for gpu in offer.gpus if gpu not in gpus),
            )
            if not _is_empty(rest):
                rests.append(rest)
        self._hold(host, rests)
        return Taken(ports, gpus)

    def reject_expired(self, now: float) -> list[Offer]:
        """Reject offers that are too old, oldest first and within the limit. The rest stay usable."""
        cutoff = now - self._expiry_seconds
        if self._oldest >= cutoff:
            return []
        while self._rejection_times and self._rejection_times[0] < cutoff:
            self._rejection_times.popleft()
        limit = self._max_rejections
        allowed = len(self._offers) if limit is None else limit - len(self._rejection_times)
        if allowed <= 0:
            return []
        old = [offer for offer in self._offers.values() if offer.time < cutoff]
        rejected = self._remove(heapq.nsmallest(allowed, old, key=_time))
        if limit is not None:
            self._rejection_times.extend([now] * len(rejected))
        self._oldest = min(map(_time, self._offers.values()), default=math.inf)
        return rejected

    # The expire calls ignore age and the limit, and do not count towards it.

    def expire_all(self) -> list[Offer]:
        return self._remove(list(self._offers.values()))

    def expire_host(self, host: str) -> list[Offer]:
        return list(self.use(host).offers) if host in self._hosts else []

    def expire_vm(self, vm_id: str) -> list[Offer]:
        return self._remove([offer for offer in self._offers.values() if vm_id and offer.vm_id == vm_id])

    def expire_offer(self, offer_id: str) -> list[Offer]:
        return self._remove([self._offers[offer_id]] if offer_id in self._offers else [])

    def disable(self, host: str, until: float) -> list[Offer]:
        """Reject the host's offers, now and until then. This replaces an earlier time."""
        self._disabled[host] = until
        return self.expire_host(host)

    def enable(self, host: str) -> None:
        self._disabled.pop(host, None)

    def disabled(self, now: float) -> Mapping[str, float]:
        """Return the hosts that are disabled, each with the time when that ends."""
        self._disabled = {host: until for host, until in self._disabled.items() if until > now}
        return self._disabled

    def _hold(self, host: str, offers: list[Offer]) -> None:
        if offers:
            self._offers.update((offer.id, offer) for offer in offers)
            self._hosts[host] = merge(offers)

    def _remove(self, offers: list[Offer]) -> list[Offer]:
        for offer in offers:
            del self._offers[offer.id]
        for host in {offer.host for offer in offers}:
            self._hold(host, [offer for offer in self._hosts.pop(host).offers if offer.id in self._offers])
        return offers


def _is_empty(offer: Offer) -> bool:
    return not (offer.ports or offer.gpus or any(offer.amounts.values()))
