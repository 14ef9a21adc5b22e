"""The Autoscaling service's calls. They use only the ledger, so every Submit gives the same answer."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from pydantic import ValidationError

from berth_api.v1 import autoscaling_pb2 as pb
from berth_core.error_text import describe, nearest
from berth_core.errors import InputError, NotFoundError
from berth_ledger import audit, scale_groups
from berth_ledger.audit import Author
from berth_ledger.db.database import Ledger, Transaction
from berth_runtime.config.autoscaling import MachineSettings, ScaleRuleSettings
from berth_runtime.config.schema import Config
from berth_runtime.rpc.identity import require_admin
from berth_runtime.server.interceptor import Context
from berth_runtime.service import Service
from berth_submit.authors import administrator
from berth_submit.autoscaling.host_groups import Group, groups_in_force
from berth_submit.autoscaling.messages import describe_failure
from berth_submit.views import write_time

log = logging.getLogger(__name__)

_MAX_SETTINGS = 200
_MAX_LENGTH = 1000
_MAPPINGS = ("tooSmallBelow", "machine.resources", "machine.labels")
_PLAIN_KEYS = {
    *(str(field.alias) for field in ScaleRuleSettings.model_fields.values()),
    *(f"machine.{field.alias}" for field in MachineSettings.model_fields.values()),
} - {"name", "machine", *_MAPPINGS}


class AutoscalingServicer:
    def __init__(self, service: Service, ledger: Ledger) -> None:
        self._config = service.config
        self._agents = service.agents
        self._ledger = ledger

    async def ListScaleGroups(self, request: pb.ListScaleGroupsRequest, context: Context) -> pb.ListScaleGroupsResponse:
        require_admin("see autoscaling")
        groups = groups_in_force(self._config, await self._ledger.read(scale_groups.load))
        return pb.ListScaleGroupsResponse(groups=[self._write(group) for group in groups.values()])

    async def SetScaleRule(self, request: pb.SetScaleRuleRequest, context: Context) -> pb.SetScaleRuleResponse:
        by, changes = administrator("change autoscaling rules", request.reason), dict(request.settings)
        if not 0 < len(changes) <= _MAX_SETTINGS or max(len(key + changes[key]) for key in changes) > _MAX_LENGTH:
            raise InputError(
                f"give from 1 to {_MAX_SETTINGS} settings of up to {_MAX_LENGTH:,} characters, as maxIdle=4"
            )
        group = await self._ledger.write(_set, self._config, set(self._agents.clusters), request.name, changes, by)
        log.info('%s set %r in the autoscaling rule "%s"', by.name, changes, request.name)
        return pb.SetScaleRuleResponse(group=self._write(group))

    async def DeleteScaleRule(self, request: pb.DeleteScaleRuleRequest, context: Context) -> pb.DeleteScaleRuleResponse:
        by, name = administrator("change autoscaling rules", request.reason), request.name
        configured = name in groups_in_force(self._config, {})
        if not configured and name not in await self._ledger.read(scale_groups.load):
            message = f'there is no group {describe(name)}. "berth autoscale" shows the names.'
            raise NotFoundError("NO_SUCH_GROUP", message)
        rule = scale_groups.DELETED if configured and not request.changes_only else None
        await self._ledger.write(_store, self._config, by, "reset" if request.changes_only else "delete", name, rule)
        log.info('%s %s the autoscaling rule "%s"', by.name, "reset" if request.changes_only else "deleted", name)
        return pb.DeleteScaleRuleResponse()

    def _write(self, group: Group) -> pb.ScaleGroup:
        report, history = group.report, group.history
        advice, failed = report.advice, [each for each in (history.requests if history else ()) if each.failure]
        message = pb.ScaleGroup(
            name=group.settings.name,
            cluster=group.settings.cluster,
            pool=group.pool,
            rule=group.settings.model_dump_json(by_alias=True),
            changed_by=group.row.changed_by or "",
            size=advice.size,
            idle=advice.idle,
            promised=advice.promised,
            shortfall=advice.shortfall,
            change=advice.add - len(advice.remove),
            reason=advice.reason,
            advice_time=write_time(report.since or None),
            failed_request=describe_failure(group.settings.name, failed[-1]) if failed else "",
        )
        if group.pool not in self._config.pool_names:
            message.change, message.reason = 0, f'its pool "{group.pool}" is no longer in the configuration'
        if action := report.last_action:
            fields = msgspec.structs.asdict(action)
            message.last_action.CopyFrom(pb.ScaleAction(start_time=write_time(fields.pop("at")), **fields))
        return message


def _set(
    transaction: Transaction,
    config: Config,
    clusters: Collection[str],
    name: str,
    changes: Mapping[str, str],
    by: Author,
) -> Group:
    before = groups_in_force(config, scale_groups.load(transaction)).get(name) or groups_in_force(config, {}).get(name)
    try:
        rule = _changed(before.settings.model_dump(by_alias=True) if before else {"name": name}, changes)
        rule.check_names(clusters, config.pool_names)
    except ValueError as error:
        raise InputError(f"nothing was changed: {error}") from None
    _store(transaction, config, by, "set", name, rule.model_dump_json(by_alias=True))
    return groups_in_force(config, scale_groups.load(transaction))[name]


def _store(transaction: Transaction, config: Config, by: Author, verb: str, name: str, rule: str | None) -> None:
    def look() -> audit.Values:
        if (group := groups_in_force(config, scale_groups.load(transaction)).get(name)) is None:
            return {}
        settings = group.settings.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"name"})
        values = {key: each if isinstance(each, str) else json.dumps(each) for key, each in settings.items()}
        return values | {"source": "command" if group.row.rule else "configuration"}

    with audit.change(transaction, by, f"autoscale.{verb}", name, look):
        scale_groups.set_rule(transaction, name, rule, None if rule is None else by.name)


def _changed(document: dict[str, Any], changes: Mapping[str, str]) -> ScaleRuleSettings:
    for key, value in changes.items():
        *parents, last = _path(key)
        section = document
        for parent in parents:
            section = section.setdefault(parent, {})
        if value:
            section[last] = value.split(",") if key == "machine.taints" else value
        else:
            section.pop(last, None)
    try:
        return ScaleRuleSettings.model_validate(document)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            text = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            text = text.replace("Field required", "a rule needs this setting")
            problems.append(": ".join(filter(None, [".".join(map(str, problem["loc"])), text])))
        raise InputError("; ".join(problems)) from None


def _path(key: str) -> list[str]:
    if key in _PLAIN_KEYS:
        return key.split(".")
    for mapping in _MAPPINGS:
        if key.startswith(f"{mapping}."):  # What follows may have dots of its own.
            return [*mapping.split("."), key.removeprefix(f"{mapping}.")]
    known = sorted([*_PLAIN_KEYS, *(f"{mapping}.NAME" for mapping in _MAPPINGS)])
    close = nearest(key, known)
    hint = f'did you mean "{close}"?' if close else f"use one of: {', '.join(known)}"
    raise InputError(f"{describe(key)} is not a setting; {hint}")
