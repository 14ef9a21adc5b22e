"""What pods use, from the cluster's metrics API. It has no history, so peaks are sampled here, and no CPU time is."""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import CLUSTER_LABEL
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.usage.out_of_memory import explain_out_of_memory
from berth_core.errors import InputError, UnavailableError
from berth_core.model import CPU, GPU, MEMORY, EndReason, LiveUse, Phase, RecordedUse, RunStatus
from berth_core.syntax.quantities import parse_quantity

_SAMPLE_SECONDS = 15.0  # As often as metrics-server has anything new.
_FRESH_SECONDS = 2.0
_PATIENCE_SECONDS = 2.0
_READ_SECONDS = 10.0
_ABSENCE_SECONDS = 300.0  # Sampling leaves a missing API alone for this long.
_ABSENCES = {
    403: "the agent may not list pods.metrics.k8s.io in its namespace; an operator can grant that",
    404: "its cluster has no metrics API; an operator can install metrics-server",
}
_SILENT = "its cluster's metrics API does not answer"


class _Name(msgspec.Struct):
    name: str


class _Container(msgspec.Struct):
    usage: dict[str, str] = {}


class _PodMetrics(msgspec.Struct):
    metadata: _Name
    containers: list[_Container] | None = None


class _List(msgspec.Struct):
    items: list[_PodMetrics] | None = None


class _Reading(NamedTuple):
    by_pod: Mapping[str, LiveUse] = {}
    problem: str = "its cluster's metrics API has no figures for it yet"  # For every other pod.
    at: float = 0.0


class Metrics:
    """However many ask, a namespace has one request under way at most."""

    def __init__(self, api: Api, runs: Mapping[str, Run], cluster: str) -> None:
        self._api = api
        self._runs = runs
        self._query = f"?labelSelector={quote(f'{CLUSTER_LABEL}={cluster}', safe='')}"
        self._readings: dict[str, asyncio.Task[_Reading]] = {}  # The latest, by namespace.

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        runs = _running(self._runs[uid] for uid in uids if uid in self._runs)
        readings = await self._read(runs, _FRESH_SECONDS, _PATIENCE_SECONDS)
        uses = {}
        for run in runs:
            reading = readings[run.pod.metadata.namespace]
            use = reading.by_pod.get(run.pod.metadata.name) or LiveUse(problem=reading.problem)
            if not use.problem and GPU in dict(run.shape.requests):
                use = msgspec.structs.replace(use, problem="the metrics API of Kubernetes has no GPU memory")
            uses[run.uid] = use
        return uses

    async def keep_sampling(self) -> None:
        try:
            while True:
                await asyncio.sleep(_SAMPLE_SECONDS)
                newest = time.time() - _SAMPLE_SECONDS
                runs = [run for run in _running(self._runs.values()) if run.status.started_at <= newest]
                await self._read(runs, _ABSENCE_SECONDS, _READ_SECONDS)
        finally:
            for reading in self._readings.values():
                reading.cancel()

    async def _read(self, runs: Sequence[Run], absence_seconds: float, patience: float) -> dict[str, _Reading]:
        tasks = {name: self._latest(name, absence_seconds) for name in {run.pod.metadata.namespace for run in runs}}
        if tasks:
            await asyncio.wait(tasks.values(), timeout=patience)
        readings = {name: task.result() if task.done() else _Reading(problem=_SILENT) for name, task in tasks.items()}
        for run in runs:
            if use := readings[run.pod.metadata.namespace].by_pod.get(run.pod.metadata.name):
                run.peak_memory = max(run.peak_memory, use.memory_bytes or 0)
        return readings

    def _latest(self, namespace: str, absence_seconds: float) -> asyncio.Task[_Reading]:
        task = self._readings.get(namespace)
        if task and task.done():
            _, problem, at = task.result()
            if time.monotonic() - at > (absence_seconds if problem in _ABSENCES.values() else _FRESH_SECONDS):
                task = None
        self._readings[namespace] = task = task or asyncio.create_task(self._fetch(namespace))
        return task

    async def _fetch(self, namespace: str) -> _Reading:
        path = f"/apis/metrics.k8s.io/v1beta1/namespaces/{namespace}/pods{self._query}"
        try:
            # As a stream it takes no turn, so a metrics server that hangs holds up no pod's creation.
            async with asyncio.timeout(_READ_SECONDS), self._api.stream(path, _READ_SECONDS) as response:
                if response.status != 200:
                    return _Reading(problem=_ABSENCES.get(response.status, _SILENT), at=time.monotonic())
                pods = msgspec.json.decode(await response.read(), type=_List).items or ()
            by_pod = {pod.metadata.name: _add_up(pod.containers) for pod in pods if pod.containers}
        except (TimeoutError, UnavailableError):
            return _Reading(problem=_SILENT, at=time.monotonic())
        except (msgspec.DecodeError, InputError, KeyError):
            return _Reading(problem="its cluster's metrics API gives figures that cannot be read", at=time.monotonic())
        return _Reading(by_pod, at=time.monotonic())


def with_use(status: RunStatus, run: Run, raw_pod: bytes | msgspec.Raw) -> RunStatus:
    """Complete the status of a run that has ended. Only one that ran out of memory needs its pod."""
    if run.peak_memory:
        status = msgspec.structs.replace(status, use=RecordedUse(peak_memory_bytes=run.peak_memory, sampled=True))
    if status.reason is not EndReason.OUT_OF_MEMORY or not raw_pod:
        return status
    spec = msgspec.json.decode(raw_pod)["spec"]
    containers = [*spec["containers"], *(spec.get("initContainers") or ())]
    killed: dict[str, Any] = next((each for each in containers if f'"{each["name"]}":' in status.message), {})
    limits = (killed.get("resources") or {}).get("limits") or (spec.get("resources") or {}).get("limits") or {}
    words = explain_out_of_memory(status.use, parse_quantity(MEMORY, limits.get(MEMORY, "0")))
    return msgspec.structs.replace(status, message=f"{status.message}; {words}")


def _running(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run.status.phase is Phase.RUNNING]


def _add_up(containers: Sequence[_Container]) -> LiveUse:
    cpu, memory = (sum(parse_quantity(name, each.usage[name]) for each in containers) for name in (CPU, MEMORY))
    return LiveUse(cpu, memory or None)
