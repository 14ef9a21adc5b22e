"""Turns the client's arguments into messages."""

import os
import re
import secrets
from collections.abc import Callable, Iterable, Sequence, Sized
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from berth._errors import InvalidRequestError
from berth._messages import MISFITS, as_list, as_quantities, as_text, build, refusal, with_escapes, wrong_type
from berth._types import GroupSpec, Id, JobFilter, JobSpec, JobState, Manifest
from berth_api.v1 import job_pb2, submit_pb2

_MEASURED_AT_ONCE = 5000  # Each page asks the clusters anew.
PAGE_SIZE = 2_000
MAX_IDS = 10_000

JobFile = Manifest | str | os.PathLike[str]

_SEQUENCES = (list, tuple)
_CONDITIONS = {
    "after": job_pb2.DEPENDENCY_KIND_SUCCESS,
    "after_failure": job_pb2.DEPENDENCY_KIND_FAILURE,
    "after_any": job_pb2.DEPENDENCY_KIND_ANY,
    "after_each": job_pb2.DEPENDENCY_KIND_EACH,
}
_conditions = attrgetter(*_CONDITIONS)
_NO_CONDITIONS = (None,) * len(_CONDITIONS)
_UPLOAD_KEY = re.compile(rb"berth\\?/upload")  # JSON may escape a slash.


class Uploads:
    """The folders that a request needs, each once, and the places in it for their digests."""

    def __init__(self) -> None:
        self._places: dict[str, list[Callable[[str], None]]] = {}
        self._first_names: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(self, folder: str, place: Callable[[str], None]) -> None:
        if folder not in self._places:
            folder = self._first_names.setdefault(os.path.realpath(folder), folder)
        self._places.setdefault(folder, []).append(place)

    def fill(self, upload: Callable[[str], str]) -> None:
        for folder, places in self._places.items():
            digest = upload(folder)
            for place in places:
                place(digest)


def new_request_id() -> str:
    return secrets.token_hex(12)


def given_or_new(request_id: Id | None) -> Id:
    return new_request_id() if request_id is None or request_id == "" else request_id


def submit_jobs(jobs: Iterable[JobSpec], request_id: Id | None, uploads: Uploads) -> submit_pb2.SubmitJobsRequest:
    request = build(submit_pb2.SubmitJobsRequest, request_id=given_or_new(request_id))
    add = request.jobs.append
    for job in jobs:
        try:
            spec = _job(job)
            if job.hold or job.inputs or _conditions(job) != _NO_CONDITIONS:
                _add_waits(spec, job)
            folder = None if job.upload is None else _folder(job.upload)
        except (TypeError, InvalidRequestError) as error:
            if not (isinstance(jobs, Sized) and len(jobs) == 1):
                error.args = (f"jobs[{len(request.jobs)}], {error}",)
            raise
        add(spec)
        if folder:
            uploads.add(folder, partial(setattr, request.jobs[-1].template, "upload"))
    return request


def submit_files(files: Iterable[JobFile], request_id: Id | None, uploads: Uploads) -> submit_pb2.SubmitJobsRequest:
    request = build(submit_pb2.SubmitJobsRequest, request_id=given_or_new(request_id))
    for file in files:
        request.manifests.append(manifest := read_manifest(file))
        if _UPLOAD_KEY.search(manifest.content.replace(b"\0", b"")):  # Without its zeros, UTF-16 or 32 reads as ASCII.
            from berth._files.job_files import named_folders

            # A pipe, such as a shell's <(...), lies in no folder of the user's.
            path = "" if isinstance(file, Manifest) or os.fspath(file).startswith(("/dev/fd/", "/dev/stdin")) else file
            for name in named_folders(manifest.content):
                place = partial(request.manifests[-1].uploads.__setitem__, name)
                uploads.add(os.fspath(Path(path).parent / os.path.expanduser(name)), place)
    return request


def list_jobs(where: JobFilter) -> list[submit_pb2.ListJobsRequest]:
    return [submit_pb2.ListJobsRequest(filter=part, page_size=PAGE_SIZE) for part in _filters(where)]


def measure_jobs(where: JobFilter) -> list[submit_pb2.MeasureJobsRequest]:
    return [submit_pb2.MeasureJobsRequest(filter=part, page_size=_MEASURED_AT_ONCE) for part in _filters(where)]


def watch_jobs(where: JobFilter, cursor: str) -> submit_pb2.WatchJobsRequest:
    match _filters(where):
        case [only]:
            return build(submit_pb2.WatchJobsRequest, filter=only, cursor=cursor)
        case []:
            raise InvalidRequestError("an empty list of ids or states leaves nothing to watch", "INVALID_ARGUMENT")
    raise InvalidRequestError(f"one watch takes up to {MAX_IDS:,} ids; select by label instead", "INVALID_ARGUMENT")


def cancel_jobs(where: JobFilter, reason: str, dry_run: bool = False) -> list[submit_pb2.CancelJobsRequest]:
    filters = narrow_filters(where, "cancelled")
    return [build(submit_pb2.CancelJobsRequest, filter=part, reason=reason, dry_run=dry_run) for part in filters]


def narrow_filters(where: JobFilter, done: str) -> list[job_pb2.JobFilter]:
    """For a call that writes, and so must not select every job by mistake."""
    filters = _filters(where)
    for key, value in where.items():
        # On the wire a blank means "any", so a variable that was never set would widen the call.
        if value is None or (isinstance(value, str) and not value.replace(",", "").strip()):
            message = f'nothing was {done}: the filter "{key}" is empty; give it a value or leave it out'
            raise InvalidRequestError(message, "INVALID_ARGUMENT")
    if not where.keys() - {"groups"}:
        raise InvalidRequestError(f"nothing was {done}: say which jobs, by id or by a filter", "INVALID_ARGUMENT")
    return filters


def in_batches(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[start : start + MAX_IDS] for start in range(0, len(ids), MAX_IDS)]


def _filters(where: JobFilter) -> list[job_pb2.JobFilter]:
    """Return filters that together select the jobs: several for a long list of ids, and none if none can match."""
    if unknown := where.keys() - JobFilter.__annotations__:
        raise TypeError(f"unknown filter {min(unknown)!r}; the filters are {', '.join(JobFilter.__annotations__)}")
    ids, states = where.get("ids"), where.get("states")
    state_names = [_state_name(state) for state in as_list(states or (), "states")]
    if states is not None and not state_names:
        return []
    return [
        build(
            job_pb2.JobFilter,
            ids=batch,
            states=[job_pb2.JobState.Value(name) for name in state_names],
            user=where.get("user", ""),
            pool=where.get("pool", ""),
            cluster=where.get("cluster", ""),
            node=where.get("node", ""),
            label_selector=where.get("label_selector", ""),
            group_id=where.get("group", ""),
            groups=where.get("groups", False),
        )
        for batch in ([()] if ids is None else in_batches(list(dict.fromkeys(as_list(ids, "ids")))))
    ]


def _state_name(state: str) -> str:
    known = [each.value for each in JobState if each is not JobState.UNKNOWN]
    if state.lower() not in known:
        raise InvalidRequestError(f'"{state}" is not a state; use one of: {", ".join(known)}', "INVALID_ARGUMENT")
    return f"JOB_STATE_{state.upper()}"


def _job(job: JobSpec) -> job_pb2.JobSpec:
    if not isinstance(job, JobSpec):
        raise wrong_type("the job", "a JobSpec", job)
    command, folder = job.command, job.working_dir
    if not isinstance(command, _SEQUENCES):
        if isinstance(command, str | bytes | os.PathLike):
            raise TypeError('command is a list of words, as no shell reads it: try ["sh", "-c", COMMAND]')
        command = () if command is None else as_list(command, "command")
    fields: Any = {
        "command": command,
        "image": job.image,
        "env": job.env,
        "working_dir": folder if isinstance(folder, str) else as_text(folder, "working_dir"),
        "requests": as_quantities(job.requests, "requests"),
        "labels": job.labels,
        "annotations": job.annotations,
        "node_selector": job.node_selector,
        "cluster_selector": job.cluster_selector,
        "plan": job.plan,
        "pool": job.pool,
        "priority": job.priority,
        "retries": job.retries,
        "movable": job.movable,
        "time_limit_seconds": job.time_limit_seconds,
    }
    if job.gpu is not None:
        if "nvidia.com/gpu" in fields["requests"]:
            raise refusal("gpu", "requests has nvidia.com/gpu too; remove one of the two")
        fields["requests"]["nvidia.com/gpu"] = as_text(job.gpu, "gpu")
    if job.at_most_once:
        fields["at_most_once"] = job.at_most_once
    if job.keep:
        fields["keep"] = as_list(job.keep, "keep")
    if job.checkpoint:
        fields["checkpoint"] = job.checkpoint
    if job.limits:
        fields["limits"] = as_quantities(job.limits, "limits")
    if job.tolerations:
        fields["tolerations"] = as_list(job.tolerations, "tolerations")
    group = _group(job.group) if job.group else None
    try:  # Most jobs need no conversion, and thousands may come at once.
        return job_pb2.JobSpec(name=job.name, template=fields, group=group)
    except MISFITS:
        return build(job_pb2.JobSpec, name=job.name, template=build(job_pb2.JobTemplate, **fields), group=group)


def _add_waits(spec: job_pb2.JobSpec, job: JobSpec) -> None:
    for (name, kind), given in zip(_CONDITIONS.items(), _conditions(job), strict=True):
        if given is not None and (jobs := as_list(given, name)):
            if not all(jobs):
                raise refusal(name, "an id is empty; give one, or leave it out")
            spec.dependencies.append(build(job_pb2.Dependency, f"{name}.", kind=kind, jobs=jobs))
    spec.MergeFrom(build(job_pb2.JobSpec, hold=job.hold, inputs=job.inputs))
    # An older server would ignore those fields and start the job at once. It refuses this annotation.
    if (spec.dependencies or spec.inputs or spec.hold) and "berth/hold" not in spec.template.annotations:
        spec.template.annotations["berth/hold"] = "true" if spec.hold else "false"


def _folder(upload: object) -> str:
    if not isinstance(upload, str | os.PathLike):
        raise wrong_type("upload", "the path of a folder", upload)
    folder = os.fsdecode(upload)
    if not folder or "\0" in folder:
        raise refusal("upload", 'it names no folder; write "." for the current one')
    return folder


def _group(group: GroupSpec) -> job_pb2.GroupSpec:
    if not isinstance(group, GroupSpec):
        raise wrong_type("group", "a GroupSpec", group)
    message = build(
        job_pb2.GroupSpec,
        "group.",
        completions=group.completions,
        parallelism=group.parallelism,
        backoff_limit=group.backoff_limit,
        max_failed_indexes=group.max_failed_indexes,
        deadline_seconds=group.deadline_seconds,
        gang=group.gang,
        topology_key=group.topology_key,
    )
    if group.grid != {} or group.each is not None:
        from berth._grids import axes

        message.grid.extend(axes(group))
    return message


def read_manifest(file: JobFile, most: int = -1) -> job_pb2.Manifest:
    if isinstance(file, str | os.PathLike):
        try:
            with Path(file).open("rb") as stream:
                file = Manifest(stream.read(most), os.fspath(file))
        except OSError as error:
            message = f"cannot read {with_escapes(str(file))}: {error.strerror}"
            raise InvalidRequestError(message, "UNREADABLE_FILE") from None
    elif not isinstance(file, Manifest):
        raise wrong_type("files", "a path or a Manifest for each", file)
    # The server names the line of what is not UTF-8.
    content = file.content.encode(errors="surrogatepass") if isinstance(file.content, str) else file.content
    return build(job_pb2.Manifest, filename=with_escapes(str(file.filename)), content=content)
