"""What a job uses, or its last run used, against what it asked for."""

from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import Message

from berth_api.v1.job_pb2 import Job
from berth_api.v1.use_pb2 import LiveUse
from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY
from berth_core.syntax.quantities import format_measured


class Gauge(NamedTuple):
    name: str
    words: str
    used: int | None
    allowed: int | None


def gauges(job: Job, live: LiveUse | None) -> list[Gauge]:
    share, bound = None, ""
    if live is not None:
        names = "CPU", "Memory", "GPU memory"
        cpu, memory, gpu, share = _figures(
            live, "cpu_millicores", "memory_bytes", "gpu_memory_bytes", "gpu_share_bytes"
        )
    elif job.runs and (run := job.runs[-1]).HasField("use"):
        names = "Mean CPU", "Peak memory", "Peak GPU memory"
        memory, gpu = _figures(run.use, "peak_memory_bytes", "peak_gpu_memory_bytes")
        millis = run.end_time.ToMilliseconds() - run.start_time.ToMilliseconds() if run.HasField("start_time") else 0
        cpu = round(run.use.cpu_seconds * 1e6 / millis) if run.use.HasField("cpu_seconds") and millis > 0 else None
        bound = "at least " * run.use.sampled
    else:
        return []

    def gauge(name: str, used: int | None, allowed: int | None, write: Callable[[int], str]) -> Gauge:
        if used is None:
            return Gauge(name, f"unknown, with {write(allowed)} requested" if allowed else "unknown", None, allowed)
        words = bound + write(used)
        return Gauge(name, f"{words} of {write(allowed)}" if allowed else words, used, allowed)

    found = [
        gauge(names[0], cpu, job.requests.get(CPU), lambda millicores: f"{round(millicores / 1000, 2):g}"),
        gauge(names[1], memory, job.requests.get(MEMORY), format_measured),
    ]
    if GPU in job.requests or GPU_SHARE in job.requests:
        found.append(gauge(names[2], gpu, share, format_measured))
    return found


def _figures(use: Message, *names: str) -> list[int | None]:
    return [getattr(use, name) if use.HasField(name) else None for name in names]
