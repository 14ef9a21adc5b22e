"""What an autoscaling rule says, what it remembers, and the advice that follows for one host group."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from berth_core.error_text import counted
from berth_core.errors import InputError
from berth_core.model import Node

COUNTED_SECONDS = 600.0  # A job asks for a host once in this time, and a failed request is remembered as long.
_LONGEST_FIRST_WAIT = 120.0

JobKey = int | str


class ScaleRule(msgspec.Struct, frozen=True):
    """For the hosts whose `attribute` has the value `name`. Times are in seconds."""

    name: str
    min_idle: int
    max_idle: int
    cooldown: float
    attribute: str = "group"
    min_size: int = 0
    max_size: int | None = None
    up_delay: float = 0.0
    down_delay: float = 0.0
    too_small_below: Mapping[str, int] = {}  # A host that offers less of any of these does not count as idle.
    zone_attribute: str = "zone"
    shortfall: bool = True
    arrival: float = 600.0  # How long a host that was asked for may take to join.
    machine: Node = Node("", {})  # What a new host is like. With no capacity, its size is not known.
    cluster_labels: Mapping[str, str] = {}

    def __post_init__(self) -> None:
        if self.min_idle < 1:
            raise InputError(f"minIdle is {self.min_idle}; make it at least 1")
        if self.max_idle < self.min_idle:
            raise InputError(f"maxIdle is {self.max_idle}; make it at least minIdle, which is {self.min_idle}")
        if self.max_size is not None and self.max_size < self.min_size:
            raise InputError(f"maxSize is {self.max_size}; make it at least minSize, which is {self.min_size}")
        if not all(
            value >= 0 for value in (self.min_size, self.cooldown, self.up_delay, self.down_delay, self.arrival)
        ):
            raise InputError("a rule's sizes and times cannot be negative; write 0 or more")


class Host(NamedTuple):
    name: str
    attributes: Mapping[str, str]
    idle: bool  # It has offers and no task.
    offered: Mapping[str, int] = {}
    disabled: bool = False


class Request(msgspec.Struct, frozen=True):
    """Hosts that were asked for, and the jobs that counted towards them."""

    at: float
    hosts: int
    missing: int  # Those that have not joined.
    deadline: float
    jobs: tuple[JobKey, ...] = ()
    failure: str = ""
    failed_at: float = 0.0

    @property
    def pending(self) -> bool:
        return self.missing > 0 and not self.failure


class History(msgspec.Struct, frozen=True):
    """All that a group's next advice takes from the past. Stored in the ledger as JSON."""

    since: float
    last_up: float | None = None
    last_down: float | None = None
    short_since: float | None = None
    spare_since: float | None = None
    requests: tuple[Request, ...] = ()
    known_hosts: frozenset[str] = frozenset()  # Kept while a request is pending, to tell which hosts are new.

    @property
    def promised(self) -> int:
        return sum(request.missing for request in self.requests if request.pending)

    def updated(self, hosts: Sequence[Host], now: float) -> "History":
        """Credit new hosts to the oldest requests, and give up on those past their deadline."""
        names = frozenset(host.name for host in hosts)
        arrived, requests = len(names - self.known_hosts), []
        for request in self.requests:
            if request.pending:
                credited = min(arrived, request.missing)
                arrived -= credited
                request = replace(request, missing=request.missing - credited)
            if request.pending and now >= request.deadline:
                failure = f"{request.missing:,} did not join within {request.deadline - request.at:,.0f} s"
                request = replace(request, failure=failure, failed_at=now)
            if request.pending or now < max(request.at, request.failed_at) + COUNTED_SECONDS:
                requests.append(request)
        known = self.known_hosts | names if any(request.pending for request in requests) else frozenset()
        return replace(self, requests=tuple(requests), known_hosts=known)

    def with_failure(self, failure: str, now: float) -> "History":
        """Give up on the latest request, which could not be passed on."""
        return replace(self, requests=(*self.requests[:-1], replace(self.requests[-1], failure=failure, failed_at=now)))


class Advice(msgspec.Struct, frozen=True):
    group: str
    reason: str
    add: int = 0
    remove: tuple[str, ...] = ()  # Disable these for at least the cooldown, and only then remove them.
    size: int = 0
    idle: int = 0
    promised: int = 0
    shortfall: int = 0


def advise(
    rule: ScaleRule, hosts: Sequence[Host], history: History, shortfall: int, now: float
) -> tuple[Advice, History]:
    """Return what to do with a group, and its history once that is done. `shortfall` is beyond the promised hosts."""
    idle = [host for host in hosts if _counts_as_idle(rule, host)]
    promised = history.promised
    short = shortfall > 0 or len(idle) + promised < rule.min_idle
    spare = not short and not promised and len(idle) > rule.max_idle
    history = replace(
        history,
        short_since=_lasting(short, history.short_since, now),
        spare_since=_lasting(spare, history.spare_since, now),
    )
    advice = Advice(rule.name, "", size=len(hosts), idle=len(idle), promised=promised, shortfall=shortfall)
    if short:
        advice = _growing(rule, advice, history, now)
    elif spare:
        advice = _shrinking(rule, advice, history, now, idle, sum(not host.disabled for host in hosts))
    elif promised:
        advice = replace(advice, reason=f"waiting for {counted(promised, 'host')} to join")
    else:
        advice = replace(advice, reason=f"{len(idle):,} idle, within {rule.min_idle:,} to {rule.max_idle:,}")
    if advice.add:
        requests = (*history.requests, Request(now, advice.add, advice.add, now + rule.arrival))
        known = history.known_hosts.union(host.name for host in hosts)
        history = replace(history, last_up=now, short_since=None, requests=requests, known_hosts=known)
    elif advice.remove:
        history = replace(history, last_down=now, spare_since=None)
    return advice, history


def _growing(rule: ScaleRule, advice: Advice, history: History, now: float) -> Advice:
    need = f"{advice.idle:,} idle, below minIdle {rule.min_idle:,}"
    if advice.shortfall:
        need = f"waiting jobs need {counted(advice.shortfall, 'host')} more"
    cooling = now < _cooldown_end(rule, history, [history.last_up])
    wanted = max(advice.shortfall, 0 if cooling else rule.max_idle - advice.idle - advice.promised)
    room = wanted if rule.max_size is None else rule.max_size - advice.size - advice.promised
    if not wanted:
        return replace(advice, reason=f"{need}, but the cooldown has not passed")
    if room <= 0:
        return replace(advice, reason=f"{need}, but the group is at maxSize {rule.max_size:,}")
    if history.short_since is not None and now < history.short_since + rule.up_delay:
        return replace(advice, reason=f"{need}, but that has not lasted {rule.up_delay:g} s")
    if room < wanted:
        need += f"; maxSize {rule.max_size:,} allows {room:,}"
    elif wanted > advice.shortfall:
        need += f"; filling up to maxIdle {rule.max_idle:,}"
    return replace(advice, add=min(wanted, room), reason=need)


def _shrinking(
    rule: ScaleRule, advice: Advice, history: History, now: float, idle: Sequence[Host], staying: int
) -> Advice:
    need = f"{advice.idle:,} idle, above maxIdle {rule.max_idle:,}"
    excess, allowed = advice.idle - rule.max_idle, staying - rule.min_size
    if allowed <= 0:
        return replace(advice, reason=f"{need}, but the group is at minSize {rule.min_size:,}")
    if now < _cooldown_end(rule, history, [history.last_up, history.last_down]):
        return replace(advice, reason=f"{need}, but the cooldown has not passed")
    if history.spare_since is not None and now < history.spare_since + rule.down_delay:
        return replace(advice, reason=f"{need}, but that has not lasted {rule.down_delay:g} s")
    if allowed < excess:
        need += f"; minSize {rule.min_size:,} lets {allowed:,} go"
    return replace(advice, remove=_from_fullest_zones(idle, rule.zone_attribute, min(excess, allowed)), reason=need)


def _counts_as_idle(rule: ScaleRule, host: Host) -> bool:
    large_enough = all(host.offered.get(resource, 0) >= least for resource, least in rule.too_small_below.items())
    return host.idle and not host.disabled and large_enough


def _lasting(holds: bool, since: float | None, now: float) -> float | None:
    return None if not holds else now if since is None else since


def _cooldown_end(rule: ScaleRule, history: History, actions: Sequence[float | None]) -> float:
    first = history.since + min(rule.cooldown, _LONGEST_FIRST_WAIT)
    return max([first, *(at + rule.cooldown for at in actions if at is not None)])


def _from_fullest_zones(idle: Sequence[Host], zone_attribute: str, count: int) -> tuple[str, ...]:
    zones: dict[str, list[str]] = {}
    for host in sorted(idle, key=lambda host: host.name):
        zones.setdefault(host.attributes.get(zone_attribute, ""), []).append(host.name)
    # The nth host of a zone goes when that zone has n left, so the highest n goes first.
    interleaved = sorted((-left, zone, name) for zone, names in zones.items() for left, name in enumerate(names))
    return tuple(name for _, _, name in interleaved[:count])
