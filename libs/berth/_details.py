"""Turns messages about what a job runs, and what it uses, into the client's results."""

from typing import Any

from google.protobuf.message import Message

from berth._types import ContainerDetails, Dependency, DependencyKind, JobDetails, LiveUse, RecordedUse
from berth_api.v1 import job_pb2, use_pb2

_KINDS = {job_pb2.DependencyKind.Value(f"DEPENDENCY_KIND_{kind.name}"): kind for kind in [*DependencyKind][1:]}


def details(message: job_pb2.JobDetails) -> JobDetails:
    return JobDetails(
        containers=tuple(map(_container, message.containers)),
        time_limit_seconds=message.time_limit_seconds or None,
        upload=message.upload or None,
        keep=tuple(message.keep),
        checkpoint=message.checkpoint,
        inputs=dict(sorted(message.inputs.items())),
        caller_host=message.caller_host or None,
        caller_dir=message.caller_dir or None,
        dependencies=tuple(map(dependency, message.dependencies)),
        dependencies_truncated=message.dependencies_truncated,
    )


def dependency(message: job_pb2.Dependency) -> Dependency:
    return Dependency(kind=_KINDS.get(message.kind, DependencyKind.UNKNOWN), jobs=tuple(message.jobs))


def recorded_use(message: use_pb2.RecordedUse) -> RecordedUse:
    return RecordedUse(**_set_fields(message))


def live_use(message: use_pb2.LiveUse) -> LiveUse:
    return LiveUse(**_set_fields(message))


def _set_fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _container(message: job_pb2.ContainerDetails) -> ContainerDetails:
    return ContainerDetails(
        name=message.name,
        init=message.init,
        image=message.image or None,
        command=tuple(message.command),
        args=tuple(message.args),
        working_dir=message.working_dir or None,
        limits=dict(sorted(message.limits.items())),
        ports=tuple(message.ports),
        env_names=tuple(message.env_names),
        env_sources=tuple(message.env_sources),
    )
