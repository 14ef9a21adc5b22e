"""The part of LeastStranded that measures a pool's GPUs once its jobs ask for shares of them.

Three things strand a node's free GPU: remainders of devices that the usual shares will not fill, too little CPU or
memory for all the rest, and too little even for the next job.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from berth_core.framework.gpu_shares import ShareRows
from berth_core.framework.node_table import Floats, Ints
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY, WHOLE_GPU, Shape
from berth_core.plugins.rare_nodes import KeptRoom, Size
from berth_core.plugins.scarcity import DecayingCounter

_SHARES_KEPT, _SIZES_KEPT = 32, 64
_PATIENCE = 100  # A remainder is expected to wait for about so many shares, so one that few of them fit is mostly lost.
_SHORT_OF_MEAN = 0.5  # Many jobs bring less than the mean, so GPU that lacks it is only half stranded.
_STALE_AFTER, _STALE_AT_MOST = 1 / 16, 2000  # New jobs, as a part of those seen and as a number.
_FORGOTTEN = 0.1  # Of a job. Older ones count for less and less.
_CELLS_AT_ONCE = 2**15  # So many stay in the processor's cache.


def never_filled(shares: Mapping[int, float]) -> Floats:
    """Return the GPUs that each remainder, from 0 to 1000, is expected to end with, as it takes the shares that fit.

    `shares` has the number of jobs of each. An untouched device loses nothing.
    """
    common = sorted(shares, key=lambda share: -shares[share])[:_SHARES_KEPT]
    rooms = np.arange(WHOLE_GPU + 1)
    left = rooms[:, None] - np.array(common)
    chances = (left >= 0) * (_PATIENCE * np.array([shares[share] for share in common]) / sum(shares.values()))
    total = 1 + chances.sum(axis=1)
    chances /= total[:, None]
    lost: Floats = rooms / WHOLE_GPU / total
    step = min(common)  # Remainders closer than this do not depend on each other.
    for start in range(step, WHOLE_GPU, step):
        part = slice(start, start + step)
        lost[part] += (chances[part] * lost[left[part]]).sum(axis=1)
    lost[WHOLE_GPU] = 0
    return lost


class Workload:
    """What some jobs could do with a node's room. They are counted by size: thousandths of a GPU, CPU and memory."""

    def __init__(self, jobs: Mapping[Size, float]) -> None:
        shares: dict[int, float] = {}
        for (part, _, _), count in jobs.items():
            if part < WHOLE_GPU:
                shares[part] = shares.get(part, 0.0) + count
        self.lost = never_filled(shares)
        sizes, counts = np.array(list(jobs), dtype=float).T, np.array(list(jobs.values()))
        gpus = sizes[0] * counts / WHOLE_GPU
        self.asked = float(gpus.sum())
        self.whole = {
            (part // WHOLE_GPU, *rest): asked
            for (part, *rest), asked in zip(jobs, gpus.tolist(), strict=True)
            if part >= WHOLE_GPU
        }
        self._brought: list[float] = (sizes[1:] @ counts / self.asked).tolist()  # For each GPU.
        common = np.argsort(-gpus)[:_SIZES_KEPT]
        cpu, memory = sizes[1:, common]
        self._cpus, self._memories = np.sort(cpu), np.sort(memory)
        # The part of the demand that does not fit, by how many of those amounts of each a node has room for.
        fitting = np.zeros((len(common) + 1, len(common) + 1))
        np.add.at(fitting, (self._cpus.searchsorted(cpu) + 1, self._memories.searchsorted(memory) + 1), gpus[common])
        self._shut_out = 1 - fitting.cumsum(axis=0).cumsum(axis=1) / fitting.sum()

    def starved(self, usable: Floats, cpu: Floats, memory: Floats) -> Floats:
        """Return how much of some usable GPU is stranded for lack of CPU or memory."""
        fed = usable
        for room, amount in zip((cpu, memory), self._brought, strict=True):
            if amount:
                fed = np.minimum(fed, room / amount)
        shut_out = self._shut_out[self._cpus.searchsorted(cpu, "right"), self._memories.searchsorted(memory, "right")]
        starved: Floats = _SHORT_OF_MEAN * (usable - np.maximum(fed, 0)) + shut_out * np.minimum(usable, 1)
        return starved


class GpuJobs:
    """The sizes of a pool's GPU jobs: those seen so far, and those of the batch in hand."""

    def __init__(self, whole: Mapping[Size, float]) -> None:
        """`whole` has the devices that earlier jobs asked for, by their devices, CPU and memory."""
        self._sizes: DecayingCounter[Size] = DecayingCounter()
        for (devices, *rest), asked in whole.items():
            self._sizes.add((devices * WHOLE_GPU, *rest), asked / devices)
        self._seen = 0
        self._workload: Workload | None = None
        self._fresh = range(0)  # The numbers of jobs seen for which the workload will do.

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        self._seen += _count(self._sizes, shapes, counts)
        self._sizes.age(sum(counts))

    def workload(self, shapes: Sequence[Shape], counts: Sequence[int]) -> Workload | None:
        """Count a batch in hand too. Return None if no job asks for a share."""
        jobs: DecayingCounter[Size] = DecayingCounter()
        seen = self._seen + _count(jobs, shapes, counts)
        if self._workload is None or seen not in self._fresh:
            for size, count in self._sizes.sums.items():
                if count > _FORGOTTEN:
                    jobs.add(size, count)
            self._workload = Workload(jobs.sums) if any(size[0] < WHOLE_GPU for size in jobs.sums) else None
            margin = min(int(seen * _STALE_AFTER), _STALE_AT_MOST)
            self._fresh = range(seen - margin, seen + margin + 1) if margin else range(0)
        return self._workload


def _count(sizes: DecayingCounter[Size], shapes: Sequence[Shape], counts: Sequence[int]) -> int:
    """Add the jobs that ask for GPU, and return their number."""
    jobs = 0
    for shape, count in zip(shapes, counts, strict=True):
        amounts = dict(shape.requests)
        if count and (part := amounts.get(GPU_SHARE) or WHOLE_GPU * amounts.get(GPU, 0)):
            sizes.add((part, amounts.get(CPU, 0), amounts.get(MEMORY, 0)), count)
            jobs += count
    return jobs


class FragmentGauge:
    """Measures the stranding of shared GPUs, for some requests."""

    def __init__(
        self, workload: Workload, kept: Sequence[KeptRoom], rows: list[int], shares: ShareRows, requests: Ints
    ) -> None:
        """`rows` are those of the untouched devices, of CPU and of memory."""
        self._workload, self._kept, self._rows = workload, kept, rows
        self._slots = slice(shares.share + 1, shares.size)
        self._fewest_kept = min((room.size[0] for room in kept), default=np.inf)
        # A last job that asks for nothing gives the nodes as they are.
        asked = np.hstack([requests, np.zeros((len(requests), 1), dtype=np.int64)])
        self._asked = asked[rows, :, None].astype(float)
        parts, self._part_of = np.unique(asked[shares.share], return_inverse=True)
        self._parts = parts[:, None]
        # By share and remainder: the room that the share would come out of. 0 stands for no device.
        rooms = np.arange(WHOLE_GPU + 1)
        self._source = np.where(rooms >= self._parts, rooms, WHOLE_GPU) * (self._parts > 0)
        self._usable = rooms / WHOLE_GPU - workload.lost
        self._usable[WHOLE_GPU] = 0  # It is counted among the untouched devices.

    def savings(self, free: Ints) -> Floats:
        """Return the GPUs by which each job lessens each node's stranding."""
        step = max(_CELLS_AT_ONCE // len(self._part_of), 1)
        if free.shape[1] <= step:
            return self._savings(free)
        return np.hstack([self._savings(free[:, start : start + step]) for start in range(0, free.shape[1], step)])

    def _savings(self, free: Ints) -> Floats:
        lost, usable = self._workload.lost, self._usable
        slots = np.maximum(free[self._slots], 0)
        source = np.minimum.reduce(self._source.take(slots, axis=1), axis=1)  # The rule of `take_one`.
        left = source - self._parts
        after = free.take(self._rows, axis=0)[:, None] - self._asked
        untouched, cpu, memory = after
        untouched -= (source == WHOLE_GPU).take(self._part_of, axis=0)
        in_slots = np.add.reduce(usable[slots]) + usable[left] - usable[source]
        stranded = self._workload.starved(np.maximum(untouched, 0) + in_slots.take(self._part_of, axis=0), cpu, memory)
        stranded += (lost[left] - lost[source]).take(self._part_of, axis=0)
        if (most := np.maximum.reduce(untouched[-1])) >= self._fewest_kept:
            for size, price in self._kept:
                if most >= size[0]:
                    stranded -= price * ((untouched >= size[0]) & (cpu >= size[1]) & (memory >= size[2]))
        savings: Floats = stranded[-1] - stranded[:-1]
        return savings
