"""A plain version of the rule of Fragmentation Gradient Descent. It shares no code with Berth.

A node's fragmentation is the free GPU there that a job could not use, averaged over the list's common shapes. Each job
goes to the node and device on which that grows least. As in the authors' simulator, the shapes leave out memory, the
growth becomes a score from 0 to 100, and a tie goes to the first node in a shuffled order.
"""

import random
from collections import Counter

import numpy as np

from tests.benchmarks.shared_gpus.checker import WHOLE, Job, Node

COMMON = 0.95  # Of the jobs.


def allocated_thousandths(node_rows: list[dict], job_rows: list[dict], seed: int) -> int:
    nodes, jobs = [Node(row) for row in node_rows], [Job.of(row) for row in job_rows]
    random.Random(seed).shuffle(nodes)
    rule = _Rule(jobs)
    # By node and size of job. Only the node that takes a job is scored anew.
    scores, devices = (np.array(each) for each in zip(*map(rule.best_devices, nodes), strict=True))
    memory, pods = np.array([(node.memory, node.pods) for node in nodes]).T
    suited = {job.models: job for job in jobs}
    suited = {models: np.array([node.suits(job) for node in nodes]) for models, job in suited.items()}
    allocated = 0
    for job in jobs:
        size = rule.sizes[job.cpu, job.devices, job.milli]
        candidates = np.where(suited[job.models] & (memory >= job.memory) & (pods > 0), scores[:, size], -1)
        if candidates[best := candidates.argmax()] < 0:
            continue
        node = nodes[best]
        untouched = [device for device, free in enumerate(node.free) if free == WHOLE]
        node.take(job, [devices[best, size]] if job.devices == 1 else untouched[: job.devices])
        memory[best], pods[best] = node.memory, node.pods
        scores[best], devices[best] = rule.best_devices(node)
        allocated += job.devices * job.milli
    return allocated


class _Rule:
    def __init__(self, jobs: list[Job]) -> None:
        sizes = dict.fromkeys((job.cpu, job.devices, job.milli) for job in jobs)
        self.sizes = {size: index for index, size in enumerate(sizes)}
        self._sizes = np.array(list(sizes)).T[:, :, None]
        common, covered = {}, 0
        for shape, count in Counter(job._replace(memory=0) for job in jobs).most_common():
            if covered < COMMON * len(jobs):
                common[shape], covered = count, covered + count
        # A job with no GPU can use none on any node.
        self._common = {shape: count / covered for shape, count in common.items() if shape.devices}
        self._shapes = np.array([(shape.cpu, shape.devices, shape.milli) for shape in self._common]).T
        self._weights: dict[str, np.ndarray] = {}  # By GPU model.

    def best_devices(self, node: Node) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each size of job, the node's score, which is -1 without room, and the device that has it."""
        if node.model not in self._weights:
            self._weights[node.model] = np.array([part * node.suits(shape) for shape, part in self._common.items()])
        shape_cpu, shape_devices, shape_milli = self._shapes

        def large_enough(free: np.ndarray) -> np.ndarray:
            return free[..., None] * (free[..., None] >= shape_milli)

        def expected_use(cpu: np.ndarray, usable: np.ndarray) -> np.ndarray:
            starts = (cpu[..., None] >= shape_cpu) & (usable >= shape_devices * shape_milli)
            return (usable * starts) @ self._weights[node.model]

        cpu, count, milli = self._sizes
        free = np.array(node.free)
        rooms, first_device = np.unique(free, return_index=True)
        usable = large_enough(free).sum(axis=0)
        after = usable - count[..., None] * (large_enough(rooms) - large_enough(rooms - milli))
        growth = expected_use(np.array(node.cpu), usable) - expected_use(node.cpu - cpu, after) - count * milli
        has_room = (cpu <= node.cpu) & (rooms >= milli) & ((free >= milli).sum(axis=1, keepdims=True) >= count)
        scores = np.where(has_room, np.floor(100 / (1 + np.exp(growth / WHOLE))), -1)
        return scores.max(axis=1), first_device[scores.argmax(axis=1)]
