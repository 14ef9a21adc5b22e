"""The host groups: each one's rule in force, from the configuration or the ledger, and what is stored about it."""

import functools
import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace
from pydantic import ValidationError

from berth_core.autoscaling.rules import Advice, History, ScaleRule
from berth_core.model import POOL_LABEL
from berth_core.syntax.node_files import parse_capacity
from berth_ledger.scale_groups import DELETED, GroupRow
from berth_runtime.config.autoscaling import ScaleRuleSettings
from berth_runtime.config.schema import Config

log = logging.getLogger(__name__)

Outcome = Literal["started", "done", "failed", "timed-out"]


class Action(msgspec.Struct, frozen=True):
    id: str
    at: float
    change: int
    hosts: tuple[str, ...]
    reason: str
    outcome: Outcome = "started"
    message: str = ""


class Report(msgspec.Struct, frozen=True):
    advice: Advice
    since: float = 0.0
    last_action: Action | None = None


class Group(NamedTuple):
    settings: ScaleRuleSettings
    pool: str
    row: GroupRow

    @property
    def history(self) -> History | None:
        return _decode_history(self.row.history) if self.row.history else None

    @property
    def report(self) -> Report:
        if self.row.report is None:
            return Report(Advice(self.settings.name, "not evaluated yet"))
        return msgspec.json.decode(self.row.report, type=Report)


def groups_in_force(config: Config, rows: Mapping[str, GroupRow]) -> dict[str, Group]:
    rules = {rule.name: rule for rule in config.autoscaling.rules} if config.autoscaling else {}
    for name, row in rows.items():
        if row.rule == DELETED:
            rules.pop(name, None)
        elif row.rule is not None and (stored := _decode_rule(row.rule)):
            rules[name] = stored
    pools = {cluster.name: cluster.pool for cluster in config.clusters}
    return {
        name: Group(rule, rule.pool or pools.get(rule.cluster) or config.default_pool_name, rows.get(name, GroupRow()))
        for name, rule in sorted(rules.items())
    }


def rule_of(group: Group, config: Config, cluster_labels: Mapping[str, str]) -> ScaleRule:
    settings, machine = group.settings, group.settings.machine.node()
    stated = (each for cluster in config.clusters if cluster.name == settings.cluster for each in cluster.groups())
    if not machine.capacity and (twin := next((each.machine for each in stated if each.name == settings.name), None)):
        labels, taints = {**twin.labels, **machine.labels}, (*twin.taints, *machine.taints)
        machine = replace(machine, capacity=twin.capacity, labels=labels, taints=taints)
    return ScaleRule(
        name=settings.name,
        min_idle=settings.min_idle,
        max_idle=settings.max_idle,
        cooldown=settings.cooldown_seconds,
        attribute=settings.attribute,
        min_size=settings.min_size,
        max_size=settings.max_size,
        up_delay=settings.up_delay_seconds,
        down_delay=settings.down_delay_seconds,
        too_small_below=parse_capacity(settings.too_small_below, {}),
        zone_attribute=settings.zone_attribute,
        shortfall=settings.shortfall,
        arrival=settings.arrival_seconds,
        machine=replace(machine, labels={**machine.labels, POOL_LABEL: group.pool}),
        cluster_labels=cluster_labels,
    )


def encode(value: History | Report) -> str:
    return msgspec.json.encode(value, order="deterministic").decode()


@functools.lru_cache(maxsize=32)
def _decode_history(text: str) -> History:
    return msgspec.json.decode(text, type=History)


@functools.lru_cache(maxsize=1024)
def _decode_rule(text: str) -> ScaleRuleSettings | None:
    try:
        return ScaleRuleSettings.model_validate_json(text)
    except ValidationError:
        log.warning('ignoring a stored autoscaling rule that is not valid; "berth autoscale set" replaces it: %s', text)
        return None
