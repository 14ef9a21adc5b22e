"""Reads a job in typed fields by writing it as a Pod, so that it meets the same rules as a job file."""

import re
from collections.abc import Callable, Mapping

from berth_api.v1 import job_pb2
from berth_core.jobspec import annotations as settings
from berth_core.jobspec.fields import MAX_ITEMS, FieldError, Fields, child, integer, parsed
from berth_core.jobspec.file_limits import JOB_TOO_LARGE, TOO_MANY_ENTRIES
from berth_core.jobspec.files import CHECKPOINT, KEEP, UPLOAD
from berth_core.jobspec.grids.sweeps import NOT_A_GANG, errors_at, read_grid
from berth_core.jobspec.grids.values import MAX_KEYS, Table, size_of
from berth_core.jobspec.pod import MAX_POD_BYTES, Fleet, Job, read_pod, with_resources
from berth_core.jobspec.pod_spec.affinity import affinity_for_selector
from berth_core.jobspec.pod_spec.resources import needs_equal_limit, split_share
from berth_core.jobspec.pod_spec.tolerations import parse_toleration
from berth_core.model import GPU, GPU_SHARE, MAX_MEMBERS, Grid, GroupPolicy
from berth_core.syntax.globs import check_glob
from berth_core.syntax.labels import check_label_key
from berth_core.syntax.selectors import parse_selector
from berth_core.syntax.steps import Steps

_SETTINGS = {
    "pool": settings.POOL,
    "cluster_selector": settings.CLUSTER_SELECTOR,
    "plan": settings.PLAN,
    "priority": settings.PRIORITY,
    "retries": settings.RETRIES,
    "movable": settings.MOVABLE,
    "at_most_once": settings.AT_MOST_ONCE,
    "upload": UPLOAD,
    "keep": KEEP,
    "checkpoint": CHECKPOINT,
}
# The caller wrote no Pod, so errors name the typed field. The first prefix that matches wins.
_TYPED_PATHS = {
    **{f'metadata.annotations["{annotation}"]': field for field, annotation in _SETTINGS.items()},
    f'metadata.annotations["{settings.INPUTS}"]': "inputs",
    "metadata.": "",
    "spec.activeDeadlineSeconds": "time_limit_seconds",
    "spec.tolerations": "tolerations",
    "spec.containers[0].workingDir": "working_dir",
    "spec.containers[0].resources.": "",
    "spec.containers[0].": "",
}


def check_size(template: job_pb2.JobTemplate) -> None:
    """Refuse a template that is far too large, before any of it is copied."""
    if template.ByteSize() <= MAX_POD_BYTES:
        return
    for field in ("command", "env", "requests", "limits", "labels", "annotations", "tolerations", "keep"):
        if len(getattr(template, field)) > MAX_ITEMS:
            raise FieldError(field, TOO_MANY_ENTRIES)
    raise FieldError("", JOB_TOO_LARGE)


def read_typed(template: job_pb2.JobTemplate, fleet: Fleet) -> Job:
    """Raise FieldError with the path of the typed field at fault."""
    try:
        job = read_pod(_as_pod(template), fleet)
    except FieldError as error:
        raise FieldError(_typed_path(error.path), error.problem) from None
    if job.gang:
        raise FieldError("annotations", f"{settings.GANG} is for job files; set group.gang, or use --gang")
    return job


class TypedReader:
    """Reads the templates of one request. Of those that differ only in amounts, it checks all the rest just once."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self._first: dict[tuple[bytes | str, ...], tuple[Job, Fields]] = {}
        self._rest = job_pb2.JobTemplate()

    def read(self, template: job_pb2.JobTemplate) -> Job:
        resources, share = _resources(template)
        self._rest.CopyFrom(template)
        self._rest.ClearField("requests")
        self._rest.ClearField("limits")
        names = *sorted(resources.get("requests", ())), "", *sorted(resources.get("limits", ()))
        key = self._rest.SerializeToString(deterministic=True), share, *names
        first = self._first.get(key)
        if first is None or (job := with_resources(*first, resources)) is None:
            job = read_typed(template, self.fleet)
            self._first[key] = job, resources
        return job


def read_typed_grid(group: job_pb2.GroupSpec, pod: bytes, warn: Callable[[str], None]) -> Steps[Grid]:
    if group.gang:
        raise FieldError("group.gang", NOT_A_GANG)
    if group.completions:
        raise FieldError("group.completions", "the grid says how many members there are; leave this unset")
    with errors_at("group.grid"):
        tables = [Table(axis.keys, axis.values) for axis in group.grid[: MAX_KEYS + 1]]
        return (yield from read_grid(tables, pod, warn))


def read_typed_group(group: job_pb2.GroupSpec, grid: Grid | None = None) -> GroupPolicy:
    if group.gang:
        return _read_gang(group)
    if group.topology_key:
        raise FieldError("group.topology_key", "it is only for a gang; set group.gang, or remove it")
    size = size_of(grid.axes) if grid else integer(group.completions, "group.completions", 1, MAX_MEMBERS)
    return GroupPolicy(
        size=size,
        parallelism=min(group.parallelism or size, size),
        indexed=True,
        max_failed_runs=group.backoff_limit if group.HasField("backoff_limit") else None,
        max_failed_members=group.max_failed_indexes if group.HasField("max_failed_indexes") else None,
        deadline_seconds=group.deadline_seconds,
        grid=grid,
    )


def _read_gang(group: job_pb2.GroupSpec) -> GroupPolicy:
    size = integer(group.completions, "group.completions", 1, settings.MAX_GANG_SIZE)
    if 0 < group.parallelism < size:
        raise FieldError("group.parallelism", f"all {size:,} members of a gang run at once; leave it unset")
    for field in ("backoff_limit", "max_failed_indexes"):
        if group.HasField(field):
            raise FieldError(f"group.{field}", "a gang fails and is retried as a whole; use retries")
    key = group.topology_key and parsed(group.topology_key, "group.topology_key", check_label_key)
    return GroupPolicy(size, size, indexed=True, deadline_seconds=group.deadline_seconds, gang=True, topology_key=key)


def _as_pod(template: job_pb2.JobTemplate) -> Fields:
    metadata: Fields = {}
    if template.labels:
        metadata["labels"] = _as_dict(template.labels)
    annotations, container = _annotations(template), _container(template)
    if template.requests or template.limits:
        container["resources"], share = _resources(template)
        if share and annotations.setdefault(GPU_SHARE, share) != share:
            raise FieldError(
                child("requests", GPU), f"the annotation {GPU_SHARE} says otherwise; remove one of the two"
            )
    if annotations:
        metadata["annotations"] = annotations
    spec: Fields = {"containers": [container]}
    if template.time_limit_seconds:
        spec["activeDeadlineSeconds"] = template.time_limit_seconds
    if template.node_selector and (selector := parsed(template.node_selector, "node_selector", parse_selector)):
        spec["affinity"] = affinity_for_selector(selector)
    if template.tolerations:
        spec["tolerations"] = [
            parsed(each, f"tolerations[{index}]", parse_toleration) for index, each in enumerate(template.tolerations)
        ]
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _container(template: job_pb2.JobTemplate) -> Fields:
    container: Fields = {"name": "main"}
    if template.image:
        container["image"] = template.image
    if template.command:
        container["command"] = [_escape(word) for word in template.command]
    if template.env:
        container["env"] = [{"name": name, "value": _escape(template.env[name])} for name in sorted(template.env)]
    if template.working_dir:
        container["workingDir"] = template.working_dir
    return container


def _resources(template: job_pb2.JobTemplate) -> tuple[Fields, str]:
    """Return the container's resources, and the share of a GPU, which a Pod holds in an annotation."""
    requests = _as_dict(template.requests)
    limits = {name: amount for name, amount in requests.items() if needs_equal_limit(name)}
    if template.limits:
        limits |= _as_dict(template.limits)
    is_plain = GPU not in limits or (limits[GPU].isdigit() and not template.limits)
    share = "" if is_plain else split_share(requests, limits)
    if not limits:
        return {"requests": requests}, share
    return {"requests": requests, "limits": limits} if requests else {"limits": limits}, share


def _annotations(template: job_pb2.JobTemplate) -> dict[str, str]:
    annotations = _as_dict(template.annotations)
    for field, annotation in _SETTINGS.items():
        value = getattr(template, field)
        if value or (field == "priority" and template.HasField("priority")):
            if field == "keep":
                value = "\n".join(parsed(glob, field, check_glob) for glob in value)
            written = "true" if value is True else str(value)
            if annotations.get(annotation, written) != written:
                raise FieldError(field, f"the annotation {annotation} says otherwise; remove one of the two")
            annotations[annotation] = written
    return annotations


def _as_dict(field: Mapping[str, str]) -> dict[str, str]:
    """On a protobuf map, this is quicker than `dict`."""
    return {key: field[key] for key in field}


def _escape(word: str) -> str:
    """A Pod expands $(NAME), and reads $$ as a plain $."""
    return word.replace("$", "$$")


def _typed_path(path: str) -> str:
    for prefix, replacement in _TYPED_PATHS.items():
        if path.startswith(prefix):
            return re.sub(r"^env\[.*", "env", replacement + path.removeprefix(prefix))
    return path
