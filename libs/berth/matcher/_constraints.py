"""The host constraints. An empty `attribute` stands for the host's name; a host without the attribute fails."""

from dataclasses import dataclass

from berth.matcher._values import check_name, invalid
from berth_core.model import HostConstraint


@dataclass(frozen=True, slots=True)
class HostAttrValue:
    """The host's attribute has this value."""

    value: str
    attribute: str = ""


@dataclass(frozen=True, slots=True)
class UniqueHostAttr:
    """No other task of the set is on a host with the same value. A set is the tasks whose constraints name it."""

    set: str
    attribute: str = ""


@dataclass(frozen=True, slots=True)
class ExclusiveHost:
    """The host has no task, and takes no other until this one is unassigned."""


@dataclass(frozen=True, slots=True)
class BalancedHostAttr:
    """The host's value has fewer tasks of the set than the fullest value, unless all have as many."""

    set: str
    attribute: str = ""
    expected: int = 0  # How many values there should be. With 0, as many as the hosts have.


Constraint = HostAttrValue | UniqueHostAttr | ExclusiveHost | BalancedHostAttr


def to_core(constraint: Constraint, *, soft: bool) -> HostConstraint:
    match constraint:
        case HostAttrValue(str(value), str(attribute)):
            return HostConstraint("HostAttrValue", attribute, value, soft=soft)
        case UniqueHostAttr(name, str(attribute)):
            return HostConstraint("UniqueHostAttr", attribute, set_name=check_name("a set's name", name), soft=soft)
        case ExclusiveHost():
            return HostConstraint("ExclusiveHost", soft=soft)
        case BalancedHostAttr(name, str(attribute), int(expected)) if expected >= 0:
            return HostConstraint("BalancedHostAttr", attribute, "", check_name("a set's name", name), expected, soft)
    raise invalid(f"{constraint!r} is not a valid constraint; write one like HostAttrValue('eu-1', attribute='zone')")


def from_core(constraint: HostConstraint) -> Constraint:
    match constraint.kind:
        case "HostAttrValue":
            return HostAttrValue(constraint.value, constraint.attribute)
        case "UniqueHostAttr":
            return UniqueHostAttr(constraint.set_name, constraint.attribute)
        case "ExclusiveHost":
            return ExclusiveHost()
        case "BalancedHostAttr":
            return BalancedHostAttr(constraint.set_name, constraint.attribute, constraint.expected)
