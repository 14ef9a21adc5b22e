"""What a job runs, read from its Pod. Only names are taken from `env`, and nothing is expanded, so no value shows."""

from typing import Any

import msgspec

from berth_api.v1.job_pb2 import ContainerDetails, JobDetails
from berth_core.jobspec.annotations import CALLER_DIR, CALLER_HOST
from berth_core.jobspec.files import FileSettings, read_files
from berth_core.syntax.quantities import parse_quantity

_SOURCES = {"secretRef": "secret", "configMapRef": "configmap"}


def write_details(pod_json: bytes) -> JobDetails:
    pod = msgspec.json.decode(pod_json)
    spec, annotations = pod["spec"], (pod.get("metadata") or {}).get("annotations") or {}
    files = read_files(annotations) or FileSettings()
    return JobDetails(
        containers=[
            _container(each, init=kind == "initContainers")
            for kind in ("initContainers", "containers")
            for each in _objects(spec.get(kind))
        ],
        time_limit_seconds=int(spec.get("activeDeadlineSeconds") or 0),
        upload=files.upload,
        keep=files.keep,
        checkpoint=files.checkpoint,
        caller_host=annotations.get(CALLER_HOST, ""),
        caller_dir=annotations.get(CALLER_DIR, ""),
    )


def _container(container: dict[str, Any], *, init: bool) -> ContainerDetails:
    limits = (container.get("resources") or {}).get("limits") or {}
    return ContainerDetails(
        name=container["name"],
        init=init,
        image=container.get("image") or "",
        command=_as_typed(container.get("command")),
        args=_as_typed(container.get("args")),
        working_dir=container.get("workingDir") or "",
        limits={name: parse_quantity(name, amount) for name, amount in limits.items()},
        ports=map(_port, _objects(container.get("ports"))),
        env_names=dict.fromkeys(str(variable.get("name")) for variable in _objects(container.get("env"))),
        env_sources=[
            f"{kind}/{source[key].get('name')}"
            for source in _objects(container.get("envFrom"))
            for key, kind in _SOURCES.items()
            if isinstance(source.get(key), dict)
        ],
    )


def _as_typed(words: list[str] | None) -> list[str]:
    return [word.replace("$$", "$") for word in words or ()]


def _port(port: dict[str, Any]) -> str:
    numbers = ":".join(str(port[key]) for key in ("hostPort", "containerPort") if port.get(key))
    return f"{numbers}/{port.get('protocol') or 'TCP'}"


def _objects(field: object) -> list[dict[str, Any]]:
    """Some fields are passed on for the cluster to check, and so may hold anything."""
    return [each for each in field if isinstance(each, dict)] if isinstance(field, list) else []
