"""Samples a runner's runs together. Asking for the figures costs the machine nothing, and nor does a short run."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from berth_connectors.local.gpus import gpu_sizes
from berth_connectors.local.run_folder import Command, RunFolder
from berth_connectors.usage.engine_stats import read_engine_stats
from berth_connectors.usage.gauge import Gauge
from berth_connectors.usage.gpu_memory import GpuMemory
from berth_connectors.usage.out_of_memory import explain_out_of_memory
from berth_connectors.usage.processes import ProcessTable
from berth_core.model import EndReason, LiveUse, RunStatus

_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 15.0
_PAUSE_PER_WORK = 50  # So that sampling takes about a fiftieth of a core.
_LEAST_AGE = 0.5
_ENGINE_WORK = 0.1  # An engine's answer takes longer, but is mostly its wait between two samples.
_log = logging.getLogger(__name__)

_Step = Callable[[list[Gauge]], Awaitable[float]]  # Returns the seconds of work that it took.


class Meter:
    def __init__(self) -> None:
        self._gauges: dict[str, Gauge] = {}
        self._loops: dict[_Step, asyncio.Task[None]] = {}

    def watch(self, folder: RunFolder, command: Command) -> None:
        """Begin to sample a run that is running."""
        self._gauges.setdefault(folder.uid, Gauge(folder, command))
        # Each has a loop, so that an engine or a driver that hangs holds up no other figure.
        steps = (_sample, True), (_sample_containers, command.container), (_sample_gpus, command.gpu_ids)
        for step, is_needed in steps:
            if is_needed and (step not in self._loops or self._loops[step].done()):
                self._loops[step] = asyncio.create_task(self._repeat(step))

    def exec_shims_of(self, uid: str) -> set[int]:
        """For the caller to fill with the pids whose descendants count as the run's."""
        return self._gauges[uid].exec_shims if uid in self._gauges else set()

    def live(self) -> dict[str, LiveUse]:
        return {uid: gauge.live() for uid, gauge in self._gauges.items()}

    def finish(self, uid: str, command: Command, result: RunStatus) -> RunStatus:
        """Return the result with all that is known of the run's use. A repeat changes nothing."""
        if gauge := self._gauges.pop(uid, None):
            result = replace(result, use=gauge.complete(result.use))
        if result.reason is EndReason.OUT_OF_MEMORY and not result.message:
            result = replace(result, message=explain_out_of_memory(result.use, command.memory_limit))
        return result

    async def close(self) -> None:
        for loop in self._loops.values():
            loop.cancel()
        await asyncio.gather(*self._loops.values(), return_exceptions=True)

    async def _repeat(self, step: _Step) -> None:
        work = 0.0
        while self._gauges:
            await asyncio.sleep(min(max(_PAUSE_PER_WORK * work, _SHORTEST_PAUSE), _LONGEST_PAUSE))
            newest = time.monotonic() - _LEAST_AGE
            gauges = [gauge for gauge in self._gauges.values() if gauge.since <= newest]
            try:
                work = await step(gauges) if gauges else 0.0
            except Exception:
                _log.exception("could not measure what runs use")
                work = _LONGEST_PAUSE


async def _sample(gauges: list[Gauge]) -> float:
    def sample() -> float:
        began, table = time.thread_time(), ProcessTable()
        for gauge in gauges:
            gauge.sample(table)
        return time.thread_time() - began

    return await asyncio.to_thread(sample)


async def _sample_containers(gauges: list[Gauge]) -> float:
    for gauge in gauges:
        if gauge.seeks_container:
            await asyncio.to_thread(gauge.find_container)
    hidden = [gauge for gauge in gauges if gauge.is_hidden]
    if not hidden:
        return 0.0
    assert hidden[0].container is not None
    stats = await asyncio.to_thread(read_engine_stats, hidden[0].container.ask)
    for gauge in hidden:
        gauge.take_engine_stats(stats)
    return _ENGINE_WORK


async def _sample_gpus(gauges: list[Gauge]) -> float:
    began = time.monotonic()
    if holders := [gauge for gauge in gauges if gauge.gpu_ids]:
        if unsized := [gauge for gauge in holders if gauge.seeks_gpu_size]:
            sizes = await asyncio.to_thread(gpu_sizes)
            for gauge in unsized:
                if size := sizes.get(gauge.gpu_ids[0]):
                    gauge.take_gpu_size(size[1])
        gpus = await asyncio.to_thread(GpuMemory)
        for gauge in holders:
            gauge.sample_gpus(gpus)
    return time.monotonic() - began
