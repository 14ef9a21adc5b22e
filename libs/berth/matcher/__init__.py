"""Berth's offer matcher as a library, for those who bring their own resource manager. It needs no mesh."""

from berth.matcher._constraints import BalancedHostAttr, Constraint, ExclusiveHost, HostAttrValue, UniqueHostAttr
from berth.matcher._inputs import Offer, Task
from berth.matcher._matcher import Matcher
from berth.matcher._results import AssignedTask, Assignment, Failure, HostFailure, Result, Shortage
from berth.matcher._scaling import ScaleDown, ScaleRule, ScaleUp
from berth.matcher._service import SchedulingService

__all__ = [
    "AssignedTask",
    "Assignment",
    "BalancedHostAttr",
    "Constraint",
    "ExclusiveHost",
    "Failure",
    "HostAttrValue",
    "HostFailure",
    "Matcher",
    "Offer",
    "Result",
    "ScaleDown",
    "ScaleRule",
    "ScaleUp",
    "SchedulingService",
    "Shortage",
    "Task",
    "UniqueHostAttr",
]
