"""The `autoscaling` section of the configuration. docs/fleet/autoscaling.md explains each key."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from berth_core.model import CPU, MEMORY, PODS, Ability, Node
from berth_core.syntax.labels import check_label_key, check_label_value
from berth_core.syntax.node_files import DEFAULT_POD_SLOTS, MAX_NODES, parse_capacity, parse_taint
from berth_runtime.config.base import FilePath, Name, Section, Text, beside_the_file
from berth_runtime.config.capacity import Quantities, Quantity

Seconds = Annotated[float, Field(ge=0, le=30 * 86_400)]
HostCount = Annotated[int, Field(ge=0, le=MAX_NODES)]
LabelKey = Annotated[str, AfterValidator(check_label_key)]


def _check_command(command: list[str], info: ValidationInfo) -> list[str]:
    if not command or not command[0] or any("\0" in word for word in command):
        raise ValueError("write a program and its arguments, such as [./scale.sh, --verbose]")
    return [str(beside_the_file(Path(command[0]), info)), *command[1:]] if "/" in command[0] else command


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("this is not a web address; write http://HOST/PATH or https://HOST/PATH")
    return url


class ScaleAction(Section):
    command: Annotated[list[Text], AfterValidator(_check_command)] | None = None
    webhook: Annotated[str, AfterValidator(_check_url)] | None = Field(default=None, repr=False)
    token_file: FilePath | None = None
    timeout_seconds: float = Field(default=60, gt=0, le=3600)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.command is None) == (self.webhook is None):
            raise ValueError("set either command or webhook")
        if self.token_file and not self.webhook:
            raise ValueError("tokenFile is only for a webhook; remove it")
        return self


class MachineSettings(Section):
    cpu: Quantity | None = None
    memory: Quantity | None = None
    resources: Quantities = {}
    labels: dict[LabelKey, Annotated[Text, AfterValidator(check_label_value)]] = {}
    taints: list[str] = []
    containers: bool = False

    def node(self) -> Node:
        """It has no capacity if its size is not stated."""
        sizes = {CPU: self.cpu, MEMORY: self.memory, **self.resources}
        capacity = parse_capacity(sizes, {PODS: DEFAULT_POD_SLOTS}) if self.cpu is not None else {}
        abilities = frozenset(
            [Ability.PROCESSES, Ability.FILES, Ability.INTERACTIVE, Ability.GPU_SHARES]
            + [Ability.CONTAINERS] * self.containers
        )
        return Node("", capacity, self.labels, tuple(map(parse_taint, self.taints)), abilities=abilities)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.cpu is None) != (self.memory is None) or (self.resources and self.cpu is None):
            raise ValueError("a machine's size needs both cpu and memory; set both, or leave the size out")
        self.node()
        return self


class ScaleRuleSettings(Section):
    name: Name
    cluster: Name
    pool: Name | None = None
    attribute: LabelKey = "group"
    min_idle: int = Field(ge=1)
    max_idle: HostCount
    cooldown_seconds: Seconds
    min_size: HostCount = 0
    max_size: HostCount | None = None
    up_delay_seconds: Seconds = 0
    down_delay_seconds: Seconds = 0
    too_small_below: Quantities = {}
    zone_attribute: LabelKey = "zone"
    shortfall: bool = True
    arrival_seconds: Seconds = Field(default=600, gt=0)
    machine: MachineSettings = MachineSettings()

    def check_names(self, clusters: Collection[str], pools: Collection[str]) -> None:
        for kind, name, known in (("cluster", self.cluster, clusters), ("pool", self.pool, pools)):
            if name is not None and name not in known:
                hint = f"use one of: {', '.join(sorted(known))}" if known else "add it"
                if kind == "cluster":
                    hint += '. For a cluster that dials out, invite it and then use "berth autoscale set"'
                raise ValueError(f'the autoscaling rule "{self.name}" names the unknown {kind} "{name}"; {hint}')

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_idle < self.min_idle:
            raise ValueError(f"maxIdle is below minIdle; make it at least {self.min_idle}")
        if self.max_size is not None and self.max_size < self.min_size:
            raise ValueError(f"maxSize is below minSize; make it at least {self.min_size}")
        return self


class Autoscaling(Section):
    rules: list[ScaleRuleSettings]  # May be empty, since an invited cluster's rules are set while Berth runs.
    action: ScaleAction | None = None
    interval_seconds: float = Field(default=5, ge=0.1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [rule.name for rule in self.rules]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f'the group "{min(repeated)}" has two rules; remove or rename one')
        return self
