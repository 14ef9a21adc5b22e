"""Tasks and offers. Each is checked and converted once, when it is made, however many rounds it goes through."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from berth.matcher._constraints import Constraint, to_core
from berth.matcher._values import Quantity, check_name, invalid, public_name, read_amounts, read_attributes
from berth_core.errors import InputError
from berth_core.offers import matching, offer_book


@dataclass(frozen=True, slots=True)
class Task:
    """Amounts are numbers or quantities: `cpu=2` or `"500m"`, `memory="4Gi"` or a number of bytes."""

    id: str
    _: KW_ONLY
    cpu: Quantity = 0
    memory: Quantity = 0
    disk: Quantity = 0
    network: Quantity = 0
    ports: int = 0
    resources: Mapping[str, Quantity] = field(default_factory=dict, hash=False)  # Other named amounts.
    group: str = ""
    hard: Sequence[Constraint] = field(default=(), hash=False)
    soft: Sequence[Constraint] = field(default=(), hash=False)
    _core: matching.Task = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        owner = f"task {check_name('the id of a task', self.id)!r}"
        if not isinstance(self.hard, Sequence) or not isinstance(self.soft, Sequence):
            raise invalid(f"the constraints of {owner} are not a list; write them like hard=[ExclusiveHost()]")
        constraints = [to_core(each, soft=False) for each in self.hard]
        constraints += [to_core(each, soft=True) for each in self.soft]
        requests = tuple(sorted(_amounts(owner, self, self.ports).items()))
        object.__setattr__(self, "_core", matching.Task(self.id, requests, self.group, tuple(constraints)))


@dataclass(frozen=True, slots=True)
class Offer:
    """Free room on one host, in the units of a Task."""

    id: str
    host: str
    _: KW_ONLY
    cpu: Quantity = 0
    memory: Quantity = 0
    disk: Quantity = 0
    network: Quantity = 0
    ports: Sequence[tuple[int, int]] = field(default=(), hash=False)  # The first and last port of each range.
    resources: Mapping[str, Quantity] = field(default_factory=dict, hash=False)
    attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    vm_id: str = ""
    time: float | None = None  # When it was made, on the matcher's clock. None is the time of its first round.
    _core: offer_book.Offer = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        owner = f"offer {check_name('the id of an offer', self.id)!r}"
        check_name(f"the host of {owner}", self.host)
        if not isinstance(self.ports, Sequence) or not all(map(_is_range, self.ports)):
            raise invalid(f"{owner} has the ports {self.ports!r}; give ranges, as in ports=[(8000, 8099)]")
        if not isinstance(self.time, int | float | None):
            raise invalid(f"{owner} has the time {self.time!r}; give a number of seconds, or leave it out")
        core = offer_book.Offer(
            self.id,
            self.host,
            self.time or 0.0,
            _amounts(owner, self),
            tuple((first, last) for first, last in self.ports),
            attributes=read_attributes(owner, self.attributes),
            vm_id=self.vm_id,
        )
        try:
            offer_book.check_offer(core)
        except InputError as error:
            raise invalid(str(error)) from None
        object.__setattr__(self, "_core", core)


def _is_range(span: object) -> bool:
    return isinstance(span, tuple | list) and len(span) == 2 and all(isinstance(port, int) for port in span)


def _amounts(owner: str, of: Task | Offer, ports: int = 0) -> dict[str, int]:
    fields = {"cpu": of.cpu, "memory": of.memory, "disk": of.disk, "network": of.network, "ports": ports}
    for name in map(public_name, of.resources):
        if name in fields:
            raise invalid(f"{owner} has {name} among its resources; give it as {name}=...")
    given = {name: quantity for name, quantity in fields.items() if quantity != 0}
    return {name: amount for name, amount in read_amounts(owner, {**given, **of.resources}).items() if amount}
