"""Holding, releasing, updating and retrying: requests and results."""

import warnings
from collections.abc import Sequence
from typing import Any

from berth._messages import as_quantities, build, refusal
from berth._requests import given_or_new, narrow_filters
from berth._types import ChangeResult, Id, JobFilter, JobUpdate
from berth_api.v1 import job_pb2, submit_pb2


def change_jobs(
    where: JobFilter, update: JobUpdate, hold: bool | None, dry_run: bool, reason: str
) -> list[submit_pb2.ChangeJobsRequest]:
    message = _update(update)
    return [
        build(submit_pb2.ChangeJobsRequest, filter=part, update=message, hold=hold, dry_run=dry_run, reason=reason)
        for part in narrow_filters(where, "changed")
    ]


def retry_job(
    job_id: Id, failed_only: bool, request_id: Id | None, update: JobUpdate, reason: str
) -> submit_pb2.RetryJobRequest:
    fields = {"failed_only": failed_only, "request_id": given_or_new(request_id), "update": _update(update)}
    return build(submit_pb2.RetryJobRequest, id=job_id, reason=reason, **fields)


def warn(doubts: Sequence[str]) -> None:
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=3)


def _update(update: JobUpdate) -> job_pb2.JobUpdate | None:
    if unknown := update.keys() - JobUpdate.__annotations__:
        raise TypeError(f"unknown change {min(unknown)!r}; the changes are {', '.join(JobUpdate.__annotations__)}")
    fields: dict[str, Any] = {name: value for name, value in update.items() if value is not None}
    if fields.get("pool") == "":  # On the wire it means "as it is".
        raise refusal("pool", "it is empty; name a pool, or leave it out")
    for name in fields.keys() & {"requests", "limits"}:
        fields[name] = as_quantities(fields[name], name)
    return build(job_pb2.JobUpdate, **fields) if fields else None


def result(responses: Sequence[submit_pb2.ChangeJobsResponse]) -> ChangeResult:
    return ChangeResult(
        ids=tuple(job_id for response in responses for job_id in response.ids),
        count=sum(response.count for response in responses),
        warnings=tuple(dict.fromkeys(each for response in responses for each in response.warnings)),
    )
