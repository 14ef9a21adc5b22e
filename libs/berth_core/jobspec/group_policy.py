"""Reads the fields of a batch/v1 Job's spec that say how its members run."""

import re

from msgspec.structs import replace

from berth_core.error_text import describe
from berth_core.jobspec.annotations import GANG_SIZE, MAX_GANG_SIZE, GangMark
from berth_core.jobspec.fields import FieldError, Fields, child, choice, did_you_mean, integer, items, mapping, text
from berth_core.jobspec.pod import ON_FAILURE_RETRIES
from berth_core.jobspec.pod_spec.requests import is_sidecar
from berth_core.model import MAX_MEMBERS, FailureRule, GroupPolicy, SuccessRule

_MAX_INT32 = 2**31 - 1  # Kubernetes writes this as the backoffLimit of a Job that has none.
_MAX_RULES, _MAX_EXIT_CODES, _LONGEST_INDEXES = 20, 255, 65_536  # As in Kubernetes.
_RANGE = re.compile(r"([0-9]{1,10})(?:-([0-9]{1,10}))?")


def read_policy(spec: Fields) -> tuple[GroupPolicy, int]:
    """Return the policy, and how often one member may be retried."""
    completions = _number(spec, "completions", 1, MAX_MEMBERS)
    parallelism = _number(spec, "parallelism", 1, MAX_MEMBERS if completions is None else _MAX_INT32)
    indexed = choice(spec.get("completionMode"), "spec.completionMode", ("NonIndexed", "Indexed"), "NonIndexed")
    is_work_queue = completions is None and parallelism is not None
    size = completions or parallelism or 1
    shared_limit = _number(spec, "backoffLimit", 0)
    own_limit = _number(spec, "backoffLimitPerIndex", 0)
    if indexed == "Indexed" and is_work_queue:
        raise FieldError("spec.completions", "it is missing; an Indexed Job must say how many indexes it has")
    if own_limit is not None and indexed != "Indexed":
        raise FieldError("spec.backoffLimitPerIndex", 'this Job has no indexes; add "completionMode: Indexed"')
    if own_limit is None and spec.get("maxFailedIndexes") is not None:
        raise FieldError("spec.maxFailedIndexes", "it needs backoffLimitPerIndex; add that, or use backoffLimit")
    if shared_limit is None:
        shared_limit = ON_FAILURE_RETRIES if own_limit is None else _MAX_INT32
    policy = GroupPolicy(
        size=size,
        parallelism=min(parallelism or 1, size),
        indexed=indexed == "Indexed",
        max_failed_runs=None if shared_limit == _MAX_INT32 else shared_limit,
        max_failed_members=_number(spec, "maxFailedIndexes", 0, size),
        deadline_seconds=_number(spec, "activeDeadlineSeconds", 1) or 0,
        one_success_is_enough=is_work_queue,
    )
    return policy, shared_limit if own_limit is None else own_limit


def as_gang(policy: GroupPolicy, spec: Fields, mark: GangMark) -> GroupPolicy:
    """Return the policy of a Job that is marked as a gang. Its backoffLimit counts retries of the whole."""
    size = policy.size
    if not policy.indexed:
        raise FieldError("spec.completionMode", 'the members of a gang have ranks; add "completionMode: Indexed"')
    if size > MAX_GANG_SIZE:
        raise FieldError("spec.completions", f"a gang has up to {MAX_GANG_SIZE:,} members, not {size:,}; use fewer")
    if spec.get("parallelism") is not None and policy.parallelism < size:
        raise FieldError(
            "spec.parallelism", f"all {size:,} members of a gang run at once; make it {size}, or remove it"
        )
    if spec.get("backoffLimitPerIndex") is not None:
        raise FieldError("spec.backoffLimitPerIndex", "a gang is retried as a whole; use backoffLimit")
    if mark.size not in (None, size):
        raise FieldError("spec.completions", f"it is {size:,}, but {GANG_SIZE} is {mark.size:,}; remove {GANG_SIZE}")
    return replace(policy, parallelism=size, max_failed_runs=None, gang=True, topology_key=mark.topology_key)


def with_rules(policy: GroupPolicy, spec: Fields, pod_spec: Fields) -> GroupPolicy:
    """Add a Job's podFailurePolicy and successPolicy. Its `pod_spec` is known to be valid."""
    if spec.get("podFailurePolicy") is not None:
        if pod_spec.get("restartPolicy") == "OnFailure":
            raise FieldError("spec.template.spec.restartPolicy", "podFailurePolicy needs Never; use that")
        if spec.get("podReplacementPolicy") == "TerminatingOrFailed":
            raise FieldError("spec.podReplacementPolicy", "podFailurePolicy needs Failed; use that, or remove it")
        rules = _rules(spec, "podFailurePolicy", "action", "onExitCodes", "onPodConditions")
        policy = replace(policy, failure_rules=tuple(_failure_rule(rule, at, spec, pod_spec) for at, rule in rules))
    if spec.get("successPolicy") is not None:
        if not policy.indexed:
            raise FieldError("spec.successPolicy", 'this Job has no indexes; add "completionMode: Indexed"')
        if not (rules := _rules(spec, "successPolicy", "succeededIndexes", "succeededCount")):
            raise FieldError("spec.successPolicy.rules", "it has no rule; add one, or remove successPolicy")
        policy = replace(policy, success_rules=tuple(_success_rule(rule, at, policy.size) for at, rule in rules))
    return policy


def _rules(spec: Fields, name: str, *keys: str) -> list[tuple[str, Fields]]:
    return _sections(_section(spec[name], f"spec.{name}", "rules").get("rules"), f"spec.{name}.rules", *keys)


def _sections(value: object, path: str, *keys: str) -> list[tuple[str, Fields]]:
    if len(found := items(value, path)) > _MAX_RULES:
        raise FieldError(path, f"it has {len(found):,} entries, and the limit is {_MAX_RULES}; use fewer")
    return [(at := f"{path}[{index}]", _section(item, at, *keys)) for index, item in enumerate(found)]


def _section(value: object, path: str, *keys: str) -> Fields:
    for key in (fields := mapping(value, path)):
        if key not in keys:
            advice = did_you_mean(key, keys, f"use {' or '.join(keys)}")
            raise FieldError(child(path, key), f"unknown field; {advice}")
    return fields


def _failure_rule(rule: Fields, path: str, spec: Fields, pod_spec: Fields) -> FailureRule:
    action = choice(rule.get("action"), f"{path}.action", ("FailJob", "FailIndex", "Ignore", "Count"))
    if action == "FailIndex" and spec.get("backoffLimitPerIndex") is None:
        raise FieldError(f"{path}.action", "FailIndex needs backoffLimitPerIndex; add that, or use FailJob")
    conditions = _sections(rule.get("onPodConditions"), f"{path}.onPodConditions", "type", "status")
    if bool(conditions) == (rule.get("onExitCodes") is not None):
        raise FieldError(path, "a rule has exactly one of onExitCodes and onPodConditions; write one rule for each")
    for at, condition in conditions:
        if (kind := text(condition.get("type"), f"{at}.type")) != "DisruptionTarget":
            problem = f"Berth cannot see the condition {describe(kind)}" if kind else "it is missing"
            raise FieldError(f"{at}.type", f"{problem}; use DisruptionTarget, or onExitCodes")
        if (status := text(condition.get("status"), f"{at}.status")) not in ("", "True"):
            raise FieldError(f"{at}.status", f'Berth sees a condition only when it is "True", not {describe(status)}')
    if conditions:
        return FailureRule(action)
    path = f"{path}.onExitCodes"
    fields = _section(rule["onExitCodes"], path, "containerName", "operator", "values")
    not_in = choice(fields.get("operator"), f"{path}.operator", ("In", "NotIn")) == "NotIn"
    codes = _exit_codes(fields.get("values"), f"{path}.values")
    if 0 in codes and not not_in:
        raise FieldError(f"{path}.values", "exit code 0 is no failure, so In cannot match it; remove it")
    container = _container(fields.get("containerName"), f"{path}.containerName", pod_spec)
    return FailureRule(action, codes, not_in, container)


def _exit_codes(value: object, path: str) -> tuple[int, ...]:
    if not 1 <= len(found := items(value, path)) <= _MAX_EXIT_CODES:
        raise FieldError(path, f"it has {len(found):,} exit codes; list from 1 to {_MAX_EXIT_CODES}")
    codes = [integer(code, f"{path}[{index}]", -_MAX_INT32 - 1, _MAX_INT32) for index, code in enumerate(found)]
    if codes != sorted(set(codes)):
        raise FieldError(path, "the exit codes are out of order, or one repeats; list each once, lowest first")
    return tuple(codes)


def _container(value: object, path: str, pod_spec: Fields) -> str:
    """Return no name for a Pod's only container, whose runs report an exit code without one."""
    if value is None:
        return ""
    steps = pod_spec.get("initContainers") or ()
    names = [each.get("name") or "" for each in (*pod_spec["containers"], *steps)]
    name = choice(value, path, tuple(names))
    if any(each.get("name") == name and is_sidecar(each) for each in steps):
        raise FieldError(path, "Berth does not count a sidecar's exit code; name another container")
    return name if len(names) > 1 else ""


def _success_rule(rule: Fields, path: str, size: int) -> SuccessRule:
    indexes, count = rule.get("succeededIndexes"), rule.get("succeededCount")
    if indexes is None and count is None:
        raise FieldError(path, "it is empty; add succeededIndexes, succeededCount or both")
    ranges = ((0, size - 1),) if indexes is None else _ranges(indexes, f"{path}.succeededIndexes", size)
    total = sum(last - first + 1 for first, last in ranges)
    # Kubernetes takes a count of 0, and looks at the rules only once some index has succeeded.
    return SuccessRule(ranges, total if count is None else max(integer(count, f"{path}.succeededCount", 0, total), 1))


def _ranges(value: object, path: str, size: int) -> tuple[tuple[int, int], ...]:
    if len(written := text(value, path)) > _LONGEST_INDEXES:
        raise FieldError(path, f"it has {len(written):,} characters, and the limit is {_LONGEST_INDEXES:,}; use ranges")
    ranges: list[tuple[int, int]] = []
    for part in written.split(","):
        if not (found := _RANGE.fullmatch(part)):
            raise FieldError(path, f'{describe(part)} is neither an index nor a range; write them as in "0,2-5"')
        first, last = int(found[1]), int(found[2] or found[1])
        if (found[2] and first >= last) or (ranges and first <= ranges[-1][1]):
            raise FieldError(path, f"{describe(part)} is out of order; list each index once, lowest first")
        if last >= size:
            raise FieldError(path, f"there is no index {last:,}; this Job's are from 0 to {size - 1:,}")
        ranges.append((first, last))
    return tuple(ranges)


def _number(spec: Fields, key: str, lowest: int, highest: int = _MAX_INT32) -> int | None:
    return None if spec.get(key) is None else integer(spec[key], f"spec.{key}", lowest, highest)
