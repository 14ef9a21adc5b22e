"""How a fleet filled up, worked out from the inputs and the placements alone, so that it favours no plugin."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth.replay.job_list import Needs
from berth_core.framework.fit import fits
from berth_core.model import CPU, GPU, MEMORY, PODS, Node
from berth_core.syntax.node_files import GPU_MODEL_LABEL

MAX_POINTS = 400
_RESOURCES = (CPU, MEMORY, GPU, PODS)
_Room = tuple[int, ...]  # In the order of _RESOURCES.


class Point(NamedTuple):
    """The fleet with only the first so many jobs of the list."""

    gpus_asked: int = 0
    gpus_allocated: int = 0
    gpus_stranded: float = 0.0
    cpus_asked: float = 0.0
    cpus_allocated: float = 0.0


def packing_curve(nodes: Sequence[Node], jobs: Sequence[Needs], placed_on: Sequence[str | None]) -> list[Point]:
    """Return evenly spaced points, from the empty fleet to the end of the list. `placed_on` names each job's node."""
    stranding = _Stranding(jobs)
    by_name = {node.name: node for node in nodes}
    room = {node.name: tuple(node.capacity.get(resource, 0) for resource in _RESOURCES) for node in nodes}
    stranded = sum(stranding.on(node, room[node.name]) for node in nodes)
    gpus_asked = gpus_allocated = cpu_asked = cpu_allocated = 0
    points = [Point(gpus_stranded=stranded / stranding.job_count)]
    step = -(-len(jobs) // MAX_POINTS)
    for count, (job, name) in enumerate(zip(jobs, placed_on, strict=True), start=1):
        gpus_asked += job.gpus
        cpu_asked += job.cpu_milli
        if name is not None:
            gpus_allocated += job.gpus
            cpu_allocated += job.cpu_milli
            before = room[name]
            room[name] = tuple(free - taken for free, taken in zip(before, _requests(job), strict=True))
            stranded += stranding.on(by_name[name], room[name]) - stranding.on(by_name[name], before)
        if count % step == 0 or count == len(jobs):
            mean = stranded / stranding.job_count
            points.append(Point(gpus_asked, gpus_allocated, mean, cpu_asked / 1000, cpu_allocated / 1000))
    return points


class _Stranding:
    def __init__(self, jobs: Sequence[Needs]) -> None:
        self._kinds = Counter(job for job in jobs if job.gpus)
        self._total = self._kinds.total()
        self.job_count = self._total or 1  # To divide by.
        self._requests = np.array([_requests(job) for job in self._kinds], np.int64).reshape(-1, len(_RESOURCES)).T
        self._accepting = functools.cache(self._count_accepting)
        self._fitting = functools.cache(self._count_fitting)

    def on(self, node: Node, room: _Room) -> int:
        """Return the node's free GPUs, times the number of the list's GPU jobs that could not start there."""
        free_gpus = room[_RESOURCES.index(GPU)]
        if not free_gpus:
            return 0
        closed = node.cordoned or any(taint.effect != "PreferNoSchedule" for taint in node.taints)
        fitting = 0 if closed else self._fitting(node.labels.get(GPU_MODEL_LABEL), room)
        return free_gpus * (self._total - fitting)

    def _count_accepting(self, model: str | None) -> np.ndarray:
        counts = [count if not job.gpu_models or model in job.gpu_models else 0 for job, count in self._kinds.items()]
        return np.array(counts, np.int64)

    def _count_fitting(self, model: str | None, room: _Room) -> int:
        return int(self._accepting(model) @ fits(self._requests, np.array(room, np.int64)[:, None]))


def _requests(job: Needs) -> _Room:
    return job.cpu_milli, job.memory_mib << 20, job.gpus, 1
