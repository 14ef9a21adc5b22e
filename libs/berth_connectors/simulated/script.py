"""What a simulated run does, as its pod's annotations tell."""

import functools
import math

import msgspec

from berth_core.errors import InputError
from berth_core.model import CPU, DEFAULT_GRACE_SECONDS, MEMORY, Shape, Value

DURATION = "simulated.berth/duration"
EXIT_CODE = "simulated.berth/exit-code"
STOP_SECONDS = "simulated.berth/stop-seconds"


class Script(Value, frozen=True):
    """All that the simulation keeps of a template. The journal stores it, so no field may be renamed."""

    shape: Shape
    duration: float | None = None
    exit_code: int = 0
    stop_seconds: float = 0.0
    time_limit: float | None = None


class _Metadata(msgspec.Struct):
    annotations: dict[str, str] | None = None


class _Spec(msgspec.Struct, rename="camel"):
    active_deadline_seconds: float | None = None
    termination_grace_period_seconds: float | None = None


class _Pod(msgspec.Struct):
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)
    spec: _Spec = msgspec.field(default_factory=_Spec)


@functools.lru_cache(maxsize=1024)
def read_script(shape: Shape, pod_json: bytes) -> Script:
    try:
        pod = msgspec.json.decode(pod_json, type=_Pod)
    except msgspec.DecodeError as error:
        raise InputError(f"the pod cannot be read: {error}") from None
    annotations = pod.metadata.annotations or {}
    for key in annotations:
        if key.startswith("simulated.berth/") and key not in (DURATION, EXIT_CODE, STOP_SECONDS):
            raise InputError(f'unknown annotation "{key}"; use {DURATION}, {EXIT_CODE} or {STOP_SECONDS}')
    exit_code = annotations.get(EXIT_CODE, "0")
    if not (exit_code.isdecimal() and len(exit_code) <= 3 and int(exit_code) <= 255):
        raise InputError(f'the annotation {EXIT_CODE} is "{exit_code}"; write a whole number from 0 to 255')
    grace = pod.spec.termination_grace_period_seconds
    longest_stop = DEFAULT_GRACE_SECONDS if grace is None else max(grace, 0.0)
    return Script(
        shape,
        duration=_seconds(annotations, DURATION),
        exit_code=int(exit_code),
        stop_seconds=min(_seconds(annotations, STOP_SECONDS) or 0.0, longest_stop),
        time_limit=pod.spec.active_deadline_seconds,
    )


@functools.lru_cache(maxsize=1024)
def encode_requests(shape: Shape) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode({CPU: 0, MEMORY: 0} | dict(shape.requests)))


def _seconds(annotations: dict[str, str], key: str) -> float | None:
    if key not in annotations:
        return None
    try:
        seconds = float(annotations[key])
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f'the annotation {key} is "{annotations[key]}"; write a number of seconds, such as "2.5"')
    return seconds
