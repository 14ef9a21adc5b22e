"""How a fleet filled up, worked out from the inputs and the placements alone, so that it favours no plugin."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from berth.replay.job_list import Needs
from berth_core.framework.fit import fits
from berth_core.model import CPU, GPU, MEMORY, PODS, WHOLE_GPU, Node
from berth_core.syntax.node_files import GPU_MODEL_LABEL

MAX_POINTS = 400
_RESOURCES = (CPU, MEMORY, GPU, PODS)
_Room = tuple[int, ...]  # In the order of _RESOURCES. Its GPUs are the untouched ones.


class Point(NamedTuple):
    """The fleet with only the first so many jobs of the list."""

    gpus_asked: float = 0.0
    gpus_allocated: float = 0.0
    gpus_stranded: float = 0.0
    cpus_asked: float = 0.0
    cpus_allocated: float = 0.0
    gpus_shared: int = 0  # Devices that hold a share.
    gpus_in_fragments: float = 0.0  # What is free on those.


def packing_curve(
    nodes: Sequence[Node],
    jobs: Sequence[Needs],
    placed_on: Sequence[str | None],
    devices: Sequence[Sequence[int]] = (),
) -> list[Point]:
    """Return evenly spaced points, from the empty fleet to the end of the list.

    `placed_on` names each job's node. If any job has a share, `devices` has each job's numbers there.
    """
    stranding = _Stranding(jobs)
    by_name = {node.name: node for node in nodes}
    room = {node.name: tuple(node.capacity.get(resource, 0) for resource in _RESOURCES) for node in nodes}
    fragments: dict[str, dict[int, int]] = defaultdict(dict)  # By node and device, the free thousandths.
    stranded = sum(stranding.on(node, room[node.name], ()) for node in nodes)
    gpu_asked = gpu_allocated = cpu_asked = cpu_allocated = shared = in_shares = 0
    points = [Point(gpus_stranded=stranded / stranding.divisor)]
    step = -(-len(jobs) // MAX_POINTS)
    for count, (job, name) in enumerate(zip(jobs, placed_on, strict=True), start=1):
        gpu_asked += job.gpu_milli
        cpu_asked += job.cpu_milli
        if name is not None:
            gpu_allocated += job.gpu_milli
            cpu_allocated += job.cpu_milli
            left = fragments[name]
            stranded -= stranding.on(by_name[name], room[name], tuple(left.values()))
            requests = _requests(job)
            if job.gpu_share:
                (device,) = devices[count - 1]
                if device not in left:
                    left[device], requests = WHOLE_GPU, _requests(job._replace(gpus=1))
                    shared += 1
                left[device] -= job.gpu_share
                in_shares += job.gpu_share
            room[name] = tuple(free - taken for free, taken in zip(room[name], requests, strict=True))
            stranded += stranding.on(by_name[name], room[name], tuple(left.values()))
        if count % step == 0 or count == len(jobs):
            gpus = gpu_asked / WHOLE_GPU, gpu_allocated / WHOLE_GPU, stranded / stranding.divisor
            in_fragments = (shared * WHOLE_GPU - in_shares) / WHOLE_GPU
            points.append(Point(*gpus, cpu_asked / 1000, cpu_allocated / 1000, shared, in_fragments))
    return points


class _Stranding:
    def __init__(self, jobs: Sequence[Needs]) -> None:
        self._kinds = Counter(job for job in jobs if job.gpu_milli)
        self._total = self._kinds.total()
        self.divisor = WHOLE_GPU * (self._total or 1)  # Turns a sum of `on` into GPUs for the average job.
        self._requests = np.array([_requests(job) for job in self._kinds], np.int64).reshape(-1, len(_RESOURCES)).T
        self._of_a_device = np.array([job.gpu_share or WHOLE_GPU for job in self._kinds], np.int64)
        self._accepting = functools.cache(self._count_accepting)
        self._usable = functools.cache(self._sum_usable)

    def on(self, node: Node, room: _Room, fragments: tuple[int, ...]) -> int:
        """Return the node's free thousandths that a job could not use, summed over the list's GPU jobs."""
        free = room[_RESOURCES.index(GPU)] * WHOLE_GPU + sum(fragments)
        if not free:
            return 0
        closed = node.cordoned or any(taint.effect != "PreferNoSchedule" for taint in node.taints)
        return free * self._total - (0 if closed else self._usable(node.labels.get(GPU_MODEL_LABEL), room, fragments))

    def _count_accepting(self, model: str | None) -> np.ndarray:
        counts = [count if not job.gpu_models or model in job.gpu_models else 0 for job, count in self._kinds.items()]
        return np.array(counts, np.int64)

    def _sum_usable(self, model: str | None, room: _Room, fragments: tuple[int, ...]) -> int:
        starting = self._accepting(model) * fits(self._requests, np.array(room, np.int64)[:, None])
        in_fragments = sum(free * int(starting @ (self._of_a_device <= free)) for free in fragments)
        return room[_RESOURCES.index(GPU)] * WHOLE_GPU * int(starting.sum()) + in_fragments


def _requests(job: Needs) -> _Room:
    return job.cpu_milli, job.memory_mib << 20, job.gpus, 1
