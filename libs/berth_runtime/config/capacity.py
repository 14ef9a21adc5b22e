"""The settings that say how large a cluster may become."""

from typing import TYPE_CHECKING, Annotated, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from berth_core.errors import InputError
from berth_core.jobspec.pod_spec.resources import check_resource_name
from berth_core.model import CPU, MEMORY, PODS, Node
from berth_core.syntax.labels import check_label_key, check_label_value
from berth_core.syntax.node_files import DEFAULT_POD_SLOTS, MAX_NODES, parse_capacity, parse_taint
from berth_runtime.config.base import Name, Section, Text

if TYPE_CHECKING:
    from berth_core.scale_up.capacity import WorkerGroup


def _check_quantities(quantities: dict[str, str]) -> dict[str, str]:
    try:
        for name in parse_capacity(quantities, {}).keys() - {PODS}:
            check_resource_name(name)
    except InputError as error:
        raise ValueError(str(error).removeprefix("capacity of ")) from None
    return quantities


Quantity = Annotated[str, BeforeValidator(str)]
Quantities = Annotated[dict[str, Quantity], AfterValidator(_check_quantities)]


class WorkerGroupSettings(Section):
    name: Name
    cpu: Quantity
    memory: Quantity
    resources: Quantities = {}
    labels: dict[str, Text] = {}
    taints: list[str] = []
    min: int = Field(default=0, ge=0)
    max: int = Field(ge=0, le=MAX_NODES)

    def group(self) -> "WorkerGroup":
        """Its machine has no abilities, which are the connector's to say."""
        from berth_core.scale_up.capacity import (
            WorkerGroup,  # It brings NumPy, which most readers of a configuration never use.
        )

        capacity = parse_capacity({CPU: self.cpu, MEMORY: self.memory, **self.resources}, {PODS: DEFAULT_POD_SLOTS})
        labels = {check_label_key(key): check_label_value(value) for key, value in self.labels.items()}
        machine = Node(self.name, capacity, labels, tuple(map(parse_taint, self.taints)))
        return WorkerGroup(self.name, machine, self.min, self.max)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, which is above max; lower it, or raise max")
        if twice := self.resources.keys() & {CPU, MEMORY}:
            raise ValueError(f"{min(twice)} has a key of its own; remove it from resources")
        try:
            self.group()
        except InputError as error:
            raise ValueError(str(error).removeprefix("capacity of ")) from None
        return self


class ScaleUp(NamedTuple):
    total: dict[str, int]
    groups: list["WorkerGroup"]
    pause_seconds: float  # How long a group for which no node came is passed over.


class CapacitySettings(Section):
    total_capacity: Quantities = {}
    worker_groups: list[WorkerGroupSettings] = []

    def total(self) -> dict[str, int]:
        return parse_capacity(self.total_capacity, {})

    def groups(self) -> list["WorkerGroup"]:
        return [each.group() for each in self.worker_groups]

    @model_validator(mode="after")
    def _check_group_names(self) -> Self:
        names = [each.name for each in self.worker_groups]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f'the worker group "{min(repeated)}" is defined twice; remove or rename one')
        return self
