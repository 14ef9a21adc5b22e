"""Turns the client's arguments about pools, limits and usage into messages, and the answers into results."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal

from berth._errors import InvalidRequestError
from berth._messages import as_list, as_quantities, build
from berth._requests import JobFile, read_manifest
from berth._results import by_number, read_time, sorted_map
from berth._types import (
    ApplyResult,
    Limit,
    LimitChange,
    LimitKind,
    LimitReport,
    Pool,
    PoolState,
    StateDifference,
    Usage,
    UsageReport,
)
from berth_api.v1 import sharing_pb2 as pb

Amounts = Mapping[str, str | float]

MAX_FILE_BYTES = 2**20
_STATES = by_number(PoolState, pb.PoolState.items(), "POOL_STATE_")
_KINDS = {"share": pb.LIMIT_KIND_SHARE, "quota": pb.LIMIT_KIND_QUOTA}
_DIFFERING: dict[int, Literal["share", "quota"]] = {pb.LIMIT_KIND_SHARE: "share", pb.LIMIT_KIND_QUOTA: "quota"}


def list_pools() -> pb.ListPoolsRequest:
    return pb.ListPoolsRequest()


def set_pool_state(name: str, state: str, reason: str) -> pb.SetPoolStateRequest:
    number = _chosen(state, {member.value: number for number, member in _STATES.items()}, "a pool's state")
    return build(pb.SetPoolStateRequest, pool=name, state=number, reason=reason)


def subject(user: str, pool: str, whole_pool: bool) -> pb.Subject:
    return build(pb.Subject, user=user, pool=pool, whole_pool=whole_pool)


def get_limit(kind: LimitKind, whose: pb.Subject) -> pb.GetLimitRequest:
    return pb.GetLimitRequest(kind=_kind(kind), subject=whose)


def set_limit(kind: LimitKind, whose: pb.Subject, amounts: Amounts, reason: str) -> pb.SetLimitRequest:
    quantities = as_quantities(amounts, "amounts")
    return build(pb.SetLimitRequest, kind=_kind(kind), subject=whose, amounts=quantities, reason=reason)


def delete_limit(
    kind: LimitKind, whose: pb.Subject, resources: Iterable[str] | None, reason: str
) -> pb.DeleteLimitRequest:
    names = None if resources is None else as_list(resources, "resources")
    if names == []:  # On the wire that means all of them.
        message = "nothing was deleted: the list of resources is empty; name some, or leave it out to delete all"
        raise InvalidRequestError(message, "INVALID_ARGUMENT")
    return build(pb.DeleteLimitRequest, kind=_kind(kind), subject=whose, resources=names, reason=reason)


def apply_state(file: JobFile, dry_run: bool, prune: bool, reason: str) -> pb.ApplyStateRequest:
    read = read_manifest(file, MAX_FILE_BYTES + 1)
    if len(read.content) > MAX_FILE_BYTES:
        message = f"{read.filename} is larger than {MAX_FILE_BYTES >> 20} MiB; give each pool a file of its own"
        raise InvalidRequestError(message, "INVALID_ARGUMENT")
    return build(
        pb.ApplyStateRequest, content=read.content, filename=read.filename, dry_run=dry_run, prune=prune, reason=reason
    )


def get_usage(whose: pb.Subject, *, all_users: bool = False) -> pb.GetUsageRequest:
    return pb.GetUsageRequest(subject=whose, all_users=all_users)


def pool(message: pb.Pool) -> Pool:
    return Pool(
        name=message.name,
        purpose=message.purpose,
        state=_STATES.get(message.state, PoolState.UNKNOWN),
        is_default=message.is_default,
        dru_mode=message.dru_mode,
        preempts=message.preempts,
        default_time_limit_seconds=message.default_time_limit_seconds or None,
        max_time_limit_seconds=message.max_time_limit_seconds or None,
        queued=message.queued,
        running=message.running,
    )


def limit_report(message: pb.LimitReport) -> LimitReport:
    pools = {each.pool: _limit(each) for each in message.pools}
    top = vars(_limit(message.limit))
    return LimitReport(**top, user=message.user or None, pools=pools, warnings=tuple(message.warnings))


def apply_result(message: pb.ApplyStateResponse) -> ApplyResult:
    differences = (
        StateDifference(
            pool=each.pool,
            kind=_DIFFERING.get(each.kind) or "state",
            user=each.user or None,
            resource=each.resource or None,
            before=each.before or None,
            after=each.after or None,
        )
        for each in message.differences
    )
    return ApplyResult(differences=tuple(differences), warnings=tuple(message.warnings))


def usage_report(message: pb.UsageReport) -> UsageReport:
    pools = {each.pool: _usage(each) for each in message.pools}
    return UsageReport(**vars(_usage(message.usage)), user=message.user or None, pools=pools)


def _limit(message: pb.Limit) -> Limit:
    return Limit(
        pool=message.pool,
        amounts=sorted_map(message.amounts),
        own=sorted_map(message.own),
        reason=message.reason,
        changed_by=message.changed_by or None,
        change_time=read_time(message.change_time),
        changes={
            resource: LimitChange(user=change.user, reason=change.reason, time=read_time(change.time))
            for resource, change in sorted_map(message.changes).items()
        },
    )


def _usage(message: pb.Usage) -> Usage:
    return Usage(
        pool=message.pool,
        used=sorted_map(message.used),
        share=sorted_map(message.share),
        quota=sorted_map(message.quota),
        dru=message.dru,
        queued=message.queued,
        running=message.running,
        past_used=sorted_map(message.past_used),
        past_dru=message.past_dru if message.HasField("past_dru") else None,
    )


def _kind(kind: str) -> Any:
    return _chosen(kind, _KINDS, "a kind of limit")


def _chosen(name: str, numbers: Mapping[str, int], what: str) -> Any:
    if name not in numbers:
        raise InvalidRequestError(f'"{name}" is not {what}; use one of: {", ".join(numbers)}', "INVALID_ARGUMENT")
    return numbers[name]
