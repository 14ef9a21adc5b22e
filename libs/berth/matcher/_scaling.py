"""Autoscaling rules, and the actions that follow from them."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from berth.matcher._values import Quantity, check_name, invalid, read_amounts, read_attributes
from berth_core.autoscaling import rules
from berth_core.errors import InputError
from berth_core.model import Node


@dataclass(frozen=True, slots=True)
class ScaleRule:
    """For the hosts whose `attribute` has the value `name`. Times are in seconds."""

    name: str
    _: KW_ONLY
    min_idle: int
    max_idle: int
    cooldown: float
    attribute: str = "group"
    min_size: int = 0
    max_size: int | None = None
    up_delay: float = 0.0
    down_delay: float = 0.0
    too_small_below: Mapping[str, Quantity] = field(default_factory=dict, hash=False)
    zone_attribute: str = "zone"
    shortfall: bool = True
    arrival: float = 600.0  # How long a host that was asked for may take to make its first offer.
    machine: Mapping[str, Quantity] = field(default_factory=dict, hash=False)  # What a new host offers, if known.
    machine_attributes: Mapping[str, str] = field(default_factory=dict, hash=False)
    _core: rules.ScaleRule = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        owner = f"rule {check_name('the name of a rule', self.name)!r}"
        try:
            core = rules.ScaleRule(
                name=self.name,
                min_idle=self.min_idle,
                max_idle=self.max_idle,
                cooldown=self.cooldown,
                attribute=self.attribute,
                min_size=self.min_size,
                max_size=self.max_size,
                up_delay=self.up_delay,
                down_delay=self.down_delay,
                too_small_below=read_amounts(owner, self.too_small_below),
                zone_attribute=self.zone_attribute,
                shortfall=self.shortfall,
                arrival=self.arrival,
                machine=Node("", read_amounts(owner, self.machine), read_attributes(owner, self.machine_attributes)),
            )
        except InputError as error:
            # The core names these settings as the configuration file does.
            raise invalid(f"{owner}: {str(error).replace('Idle', '_idle').replace('Size', '_size')}") from None
        object.__setattr__(self, "_core", core)


@dataclass(frozen=True, slots=True)
class ScaleUp:
    rule: str
    count: int
    reason: str  # For people.


@dataclass(frozen=True, slots=True)
class ScaleDown:
    rule: str
    hosts: tuple[str, ...]  # Idle, and already disabled.
    reason: str
