"""The settings for plans, default requests and the choice of a cluster."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, field_validator, model_validator

from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.pod_spec.resources import check_requests
from berth_core.jobspec.presets import Preset, Presets
from berth_core.model import GPU
from berth_core.syntax.node_files import parse_capacity
from berth_runtime.config.base import FilePath, Name, Section, Text
from berth_runtime.config.capacity import Quantity


def _check_requests(requests: dict[str, str]) -> dict[str, str]:
    try:
        check_requests({GPU if name == "gpu" else name: quantity for name, quantity in requests.items()})
    except FieldError as error:
        raise InputError(f"{error.path}: {error.problem}") from None
    return requests


Requests = Annotated[dict[str, Quantity], AfterValidator(_check_requests)]


class PlanSettings(Section):
    name: Name
    requests: Requests = {}
    cluster_selector: str = ""
    id: Name | None = None
    service_id: Name | None = None

    def plan(self) -> Preset:
        requests = parse_capacity(self.requests, {})
        return Preset(self.name, requests, self.cluster_selector, self.id or "", self.service_id or "")

    @model_validator(mode="after")
    def _check_selector(self) -> Self:
        try:
            self.plan().selector(None)
        except InputError as error:
            raise ValueError(f"its cluster selector is bad: {error}") from None
        return self


class SelectionSettings(Section):
    cluster_strategy: Literal["random", "most-allocatable"] = "random"
    plans: list[PlanSettings] = []
    default_requests: Requests = {}
    # Loading the file turns these two into entries of `plans` and `clusters`.
    documents: list[FilePath] = []
    kubeconfigs: dict[Text, FilePath] = {}

    @property
    def ranks_every_job(self) -> bool:
        return self.cluster_strategy == "most-allocatable"

    def presets(self) -> Presets:
        return Presets([each.plan() for each in self.plans], parse_capacity(self.default_requests, {}))

    @field_validator("plans")
    @classmethod
    def _check_plan_names(cls, plans: list[PlanSettings]) -> list[PlanSettings]:
        names = [name for plan in plans for name in {plan.name, plan.id or plan.name}]
        if repeated := {name for name in names if names.count(name) > 1}:
            raise ValueError(f'the plan "{min(repeated)}" is defined twice; remove or rename one')
        return plans
