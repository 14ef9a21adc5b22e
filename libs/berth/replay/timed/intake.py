"""Validates a log's jobs as Submit would, once for each that differs."""

import json
import math
from typing import NamedTuple

from berth.replay.job_list import template_for
from berth.replay.timed.history import LoggedJob
from berth_core.errors import InputError
from berth_core.jobspec.annotations import MAX_GANG_SIZE, PRIORITY
from berth_core.jobspec.fields import FieldError, Fields
from berth_core.jobspec.pod import Fleet, read_pod
from berth_core.jobspec.pod_spec.affinity import affinity_for_selector
from berth_core.jobspec.pod_spec.resources import needs_equal_limit
from berth_core.model import Template
from berth_core.syntax.node_files import SIMULATED_ABILITIES
from berth_core.syntax.selectors import parse_selector
from berth_runtime.config.schema import Config


class Accepted(NamedTuple):
    template: Template
    time_limit: float  # Its own, or else its pool's.


class Intake:
    def __init__(self, config: Config) -> None:
        host_rules = {pool.name: pool.host_rules for pool in config.pools}
        self._fleet = Fleet(
            config.pool_names,
            config.default_pool_name,
            SIMULATED_ABILITIES,
            config.presets(),
            host_rules,
            time_limits=config.time_limits,
        )
        self._known: dict[object, Accepted | str] = {}
        self.warnings: dict[str, None] = {}

    def read(self, job: LoggedJob) -> Accepted:
        if job.members > MAX_GANG_SIZE:
            raise InputError(f"a gang has up to {MAX_GANG_SIZE:,} members, not {job.members:,}")
        key = job.needs, job.time_limit, job.priority
        if key not in self._known:
            try:
                valid = read_pod(_as_pod(job), self._fleet)
                limit = json.loads(valid.template.pod)["spec"].get("activeDeadlineSeconds", math.inf)
                self._known[key] = Accepted(valid.template, limit)
                self.warnings |= dict.fromkeys(valid.warnings)
            except FieldError as error:
                self._known[key] = error.problem
        if isinstance(found := self._known[key], str):
            raise InputError(found)
        return found


def _as_pod(job: LoggedJob) -> Fields:
    typed = template_for(job.needs)
    limits = {name: amount for name, amount in typed.requests.items() if needs_equal_limit(name)}
    resources = {"requests": dict(typed.requests), "limits": limits}
    spec: Fields = {
        "containers": [{"name": "main", "command": list(typed.command), "resources": resources}],
        "terminationGracePeriodSeconds": 0,
    }
    if job.time_limit:
        spec["activeDeadlineSeconds"] = job.time_limit
    if typed.node_selector:
        spec["affinity"] = affinity_for_selector(parse_selector(typed.node_selector))
    annotations = dict(typed.annotations) | ({} if job.priority is None else {PRIORITY: str(job.priority)})
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"annotations": annotations}, "spec": spec}
