"""Reads from a pod what to run on this machine."""

import functools
import math
import os
import pwd
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from berth_connectors.interface import THREADS_VARIABLE
from berth_connectors.local.cgroups import Limits
from berth_core.errors import InputError
from berth_core.jobspec.annotations import CALLER_DIR, CALLER_HOST, CALLER_PATH
from berth_core.model import CPU, DEFAULT_GRACE_SECONDS, MEMORY
from berth_core.syntax.quantities import parse_quantity

PLAIN_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


class Task(NamedTuple):
    image: str
    command: list[str]
    args: list[str]
    env: dict[str, str]
    workdir: str
    limits: Limits
    memory_bytes: int  # Its limit, or else its request, or 0.
    time_limit: float | None
    grace_seconds: float


class _Resources(msgspec.Struct):
    requests: dict[str, Any] | None = None
    limits: dict[str, Any] | None = None


class _Variable(msgspec.Struct, rename="camel"):
    name: str
    value: str | None = None
    value_from: Any = None


class _Container(msgspec.Struct, rename="camel"):
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None
    env: list[_Variable] | None = None
    working_dir: str | None = None
    resources: _Resources | None = None


class _Spec(msgspec.Struct, rename="camel"):
    containers: list[_Container]
    init_containers: list[Any] | None = None
    active_deadline_seconds: float | None = None
    termination_grace_period_seconds: float | None = None


class _Metadata(msgspec.Struct):
    annotations: dict[str, str] | None = None


class _Pod(msgspec.Struct):
    spec: _Spec
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


def clean_environment() -> dict[str, str]:
    """Return the little that a job takes from this process. Naming what passes keeps every credential out."""
    env = dict(PLAIN_ENVIRONMENT)
    try:
        user = pwd.getpwuid(os.getuid())
        env |= {"HOME": user.pw_dir, "USER": user.pw_name, "LOGNAME": user.pw_name}
    except KeyError:
        pass  # Containers often run as a uid with no entry.
    return env | {name: os.environ[name] for name in _INHERITED if name in os.environ}


def expand(text: str, variables: Mapping[str, str]) -> str:
    """Replace $(NAME) as Kubernetes does: `$$` gives `$`, and an unknown name stays as written."""
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def read_task(
    pod_json: bytes, host: str, defaults: Mapping[str, str], fixed: Mapping[str, str], cap_at_requests: bool
) -> Task:
    """The pod's `env` may replace the variables in `defaults`, but not those in `fixed`."""
    pod = _read_pod(pod_json)
    container = pod.spec.containers[0]
    annotations = pod.metadata.annotations or {}
    caller = annotations if annotations.get(CALLER_HOST) == host and not container.image else {}
    resources = container.resources or _Resources()
    requests, limits = resources.requests or {}, resources.limits or {}
    env = {**defaults, **fixed}
    if millicores := _amount(CPU, limits | requests):
        env[THREADS_VARIABLE] = str(math.ceil(millicores / 1000))
    if CALLER_PATH in caller:
        env["PATH"] = caller[CALLER_PATH]
    for variable in container.env or ():
        if variable.name in fixed:
            raise InputError(f"Berth sets {variable.name} for this job; remove it from env")
        env[variable.name] = expand(variable.value or "", env)
    caps = requests | limits if cap_at_requests else limits
    grace = pod.spec.termination_grace_period_seconds
    return Task(
        image=container.image or "",
        command=[expand(word, env) for word in container.command or ()],
        args=[expand(word, env) for word in container.args or ()],
        env=env,
        workdir=os.path.join(caller.get(CALLER_DIR, ""), container.working_dir or ""),
        limits=Limits(_amount(CPU, caps), _amount(MEMORY, caps)),
        memory_bytes=_amount(MEMORY, requests | limits),
        time_limit=pod.spec.active_deadline_seconds,
        grace_seconds=DEFAULT_GRACE_SECONDS if grace is None else max(grace, 0),
    )


def read_time_limit(pod_json: bytes) -> float | None:
    return _read_pod(pod_json).spec.active_deadline_seconds


def _amount(resource: str, quantities: Mapping[str, Any]) -> int:
    return parse_quantity(resource, quantities[resource]) if resource in quantities else 0


@functools.lru_cache(maxsize=64)
def _read_pod(pod_json: bytes) -> _Pod:
    try:
        pod = msgspec.json.decode(pod_json, type=_Pod)
    except msgspec.DecodeError as error:
        raise InputError(f"the pod cannot be read: {error}") from None
    if len(pod.spec.containers) != 1 or pod.spec.init_containers:
        raise InputError("this node runs pods with exactly one container; split the pod into several jobs")
    container = pod.spec.containers[0]
    if not (container.image or container.command or container.args):
        raise InputError("the container has no command; add one")
    for variable in container.env or ():
        if variable.value_from is not None:
            raise InputError(f"this node cannot fill {variable.name} from valueFrom; give it a value")
    return pod
