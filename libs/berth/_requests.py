"""Turns the client's arguments into messages."""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from berth._errors import InvalidRequestError
from berth._types import GroupSpec, JobFilter, JobSpec, JobState, Manifest
from berth_api.v1 import job_pb2, submit_pb2

PAGE_SIZE = 2_000
MAX_IDS = 10_000

JobFile = Manifest | str | os.PathLike[str]


def new_request_id() -> str:
    return secrets.token_hex(12)


def submit_jobs(jobs: Iterable[JobSpec], request_id: str | None) -> submit_pb2.SubmitJobsRequest:
    with encoding():
        return submit_pb2.SubmitJobsRequest(request_id=request_id or new_request_id(), jobs=map(_job, jobs))


def submit_files(files: Iterable[JobFile], request_id: str | None) -> submit_pb2.SubmitJobsRequest:
    manifests = [_manifest(file) for file in files]
    with encoding():
        return submit_pb2.SubmitJobsRequest(request_id=request_id or new_request_id(), manifests=manifests)


def list_jobs(where: JobFilter) -> list[submit_pb2.ListJobsRequest]:
    return [submit_pb2.ListJobsRequest(filter=part, page_size=PAGE_SIZE) for part in _filters(where)]


def watch_jobs(where: JobFilter, cursor: str) -> submit_pb2.WatchJobsRequest:
    match _filters(where):
        case [only]:
            return submit_pb2.WatchJobsRequest(filter=only, cursor=cursor)
        case []:
            raise InvalidRequestError("an empty list of ids or states leaves nothing to watch", "INVALID_ARGUMENT")
    raise InvalidRequestError(f"one watch takes up to {MAX_IDS:,} ids; select by label instead", "INVALID_ARGUMENT")


def cancel_jobs(where: JobFilter, reason: str, dry_run: bool = False) -> list[submit_pb2.CancelJobsRequest]:
    filters = _filters(where)
    for key, value in where.items():
        # On the wire a blank means "any", so a variable that was never set would widen the cancel.
        if value is None or (isinstance(value, str) and not value.replace(",", "").strip()):
            message = f'nothing was cancelled: the filter "{key}" is empty; give it a value or leave it out'
            raise InvalidRequestError(message, "INVALID_ARGUMENT")
    if not where.keys() - {"groups"}:
        raise InvalidRequestError("nothing was cancelled: say which jobs, by id or by a filter", "INVALID_ARGUMENT")
    with encoding():
        return [submit_pb2.CancelJobsRequest(filter=part, reason=reason, dry_run=dry_run) for part in filters]


def retry_job(job_id: str, failed_only: bool, request_id: str | None) -> submit_pb2.RetryJobRequest:
    with encoding():
        return submit_pb2.RetryJobRequest(id=job_id, failed_only=failed_only, request_id=request_id or new_request_id())


def as_list(values: Iterable[str]) -> list[str]:
    """A lone string is one value. Taken apart, job "12" would be jobs "1" and "2"."""
    return [values] if isinstance(values, str) else list(values)


def in_batches(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + MAX_IDS] for start in range(0, len(ids), MAX_IDS)]


def _filters(where: JobFilter) -> list[job_pb2.JobFilter]:
    """Return filters that together select the jobs: several for a long list of ids, and none if none can match."""
    if unknown := where.keys() - JobFilter.__annotations__:
        raise TypeError(f"unknown filter {min(unknown)!r}; the filters are {', '.join(JobFilter.__annotations__)}")
    ids, states = where.get("ids"), where.get("states")
    state_names = [_state_name(state) for state in as_list(states or ())]
    if states is not None and not state_names:
        return []
    with encoding():
        return [
            job_pb2.JobFilter(
                ids=batch,
                states=map(job_pb2.JobState.Value, state_names),
                user=where.get("user", ""),
                pool=where.get("pool", ""),
                cluster=where.get("cluster", ""),
                node=where.get("node", ""),
                label_selector=where.get("label_selector", ""),
                group_id=where.get("group", ""),
                groups=where.get("groups", False),
            )
            for batch in ([()] if ids is None else in_batches(list(dict.fromkeys(as_list(ids)))))
        ]


def _state_name(state: str) -> str:
    known = [each.value for each in JobState if each is not JobState.UNKNOWN]
    if state.lower() not in known:
        raise InvalidRequestError(f'"{state}" is not a state; use one of: {", ".join(known)}', "INVALID_ARGUMENT")
    return f"JOB_STATE_{state.upper()}"


def _job(job: JobSpec) -> job_pb2.JobSpec:
    if isinstance(job.command, str):
        raise TypeError('command is a list of words, as no shell reads it: try ["sh", "-c", COMMAND]')
    template = job_pb2.JobTemplate(
        command=job.command,
        image=job.image,
        env=job.env,
        working_dir=os.fspath(job.working_dir),
        requests={resource: str(amount) for resource, amount in job.requests.items()},
        labels=job.labels,
        annotations=job.annotations,
        node_selector=job.node_selector,
        cluster_selector=job.cluster_selector,
        plan=job.plan,
        pool=job.pool,
        priority=job.priority,
        retries=job.retries,
        movable=job.movable,
        time_limit_seconds=job.time_limit_seconds,
    )
    return job_pb2.JobSpec(name=job.name, template=template, group=_group(job.group) if job.group else None)


def _group(group: GroupSpec) -> job_pb2.GroupSpec:
    return job_pb2.GroupSpec(
        completions=group.completions,
        parallelism=group.parallelism,
        backoff_limit=group.backoff_limit,
        max_failed_indexes=group.max_failed_indexes,
        deadline_seconds=group.deadline_seconds,
        gang=group.gang,
        topology_key=group.topology_key,
    )


def _manifest(file: JobFile) -> job_pb2.Manifest:
    if not isinstance(file, Manifest):
        try:
            file = Manifest(Path(file).read_bytes(), os.fspath(file))
        except OSError as error:
            raise InvalidRequestError(f"cannot read {file}: {error.strerror}", "UNREADABLE_FILE") from None
    content = file.content.encode() if isinstance(file.content, str) else file.content
    return job_pb2.Manifest(filename=file.filename.encode(errors="replace").decode(), content=content)


@contextmanager
def encoding() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = f"nothing was sent: text must be valid UTF-8, and numbers from 0 to 4,294,967,295 ({error})"
        raise InvalidRequestError(message, "INVALID_ARGUMENT") from None
