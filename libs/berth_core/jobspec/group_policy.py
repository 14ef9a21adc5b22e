"""Reads the fields of a batch/v1 Job's spec that say how its members run."""

from msgspec.structs import replace

from berth_core.jobspec.annotations import GANG_SIZE, MAX_GANG_SIZE, GangMark
from berth_core.jobspec.fields import FieldError, Fields, choice, integer
from berth_core.jobspec.pod import ON_FAILURE_RETRIES
from berth_core.model import GroupPolicy

MAX_MEMBERS = 1_000_000

_MAX_INT32 = 2**31 - 1  # Kubernetes writes this as the backoffLimit of a Job that has none.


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


def _number(spec: Fields, key: str, lowest: int, highest: int = _MAX_INT32) -> int | None:
    return None if spec.get(key) is None else integer(spec[key], f"spec.{key}", lowest, highest)
