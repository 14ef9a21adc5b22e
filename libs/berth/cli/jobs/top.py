"""`berth top`."""

import contextlib
import io
import shutil
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from berth.cli.jobs.filters import Cluster, Group, Labels, Node, Pool, SomeJobIds, User, job_filter
from berth.cli.jobs.views.details import UNKNOWN, describe_memory
from berth.cli.options import Output, StateDir, connect
from berth.cli.output import harmless, print_json_array, print_table, tell

if TYPE_CHECKING:
    from berth import LiveUse, MeasuredJob

_HEADER = ("ID", "NAME", "USER", "NODE", "CPU", "CPU-REQUEST", "MEMORY", "MEMORY-REQUEST", "GPU-MEMORY", "GPUS")
_REFRESH_SECONDS = 2.0
_IDS_NAMED = 5
_MOST_NOTES = 5
_CLEAR, _NO_WRAP, _WRAP = "\x1b[H\x1b[J", "\x1b[?7l", "\x1b[?7h"


def top(
    ids: SomeJobIds = None,
    user: User = None,
    pool: Pool = None,
    cluster: Cluster = None,
    node: Node = None,
    labels: Labels = None,
    group: Group = None,
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """Show what your running jobs use now, beside their requests. On a terminal, go on until interrupted."""
    where = job_filter(ids, None, user, pool, cluster, node, labels, group, False)
    with connect(state_dir) as client:
        if output == "json":
            print_json_array(client.measure(**where))
            return
        while True:
            jobs = sorted(client.measure(**where), key=lambda each: -(each.use.cpu_millicores or 0))
            if not sys.stdout.isatty():
                print_table(_HEADER, map(_row, jobs))
                for note in _notes(jobs):
                    tell(note)
                return
            _draw(jobs)
            time.sleep(_REFRESH_SECONDS)


def _draw(jobs: Sequence["MeasuredJob"]) -> None:
    notes = _notes(jobs)[:_MOST_NOTES]
    shown = jobs[: max(shutil.get_terminal_size().lines - len(notes) - 3, 1)]
    with contextlib.redirect_stdout(io.StringIO()) as table:
        print_table(_HEADER, map(_row, shown))
    cut = f", of which the busiest {len(shown):,} are shown" if len(shown) < len(jobs) else ""
    heading = f"{time.strftime('%H:%M:%S')}  {len(jobs):,} running{cut}. Ctrl-C quits.\n"
    sys.stdout.write(f"{_CLEAR}{_NO_WRAP}{heading}{table.getvalue()}{_WRAP}" + "".join(f"{note}\n" for note in notes))
    sys.stdout.flush()


def _row(measured: "MeasuredJob") -> tuple[object, ...]:
    from berth_core.model import CPU, GPU, GPU_SHARE, MEMORY
    from berth_core.syntax.quantities import format_amount

    job, use, requests = measured.job, measured.use, measured.job.requests
    gpu_cells: tuple[object, object] = None, None
    if GPU_SHARE in requests:
        gpu_cells = _against_share(use), format_amount(GPU_SHARE, requests[GPU_SHARE])
    elif GPU in requests:
        gpu_cells = describe_memory(use.gpu_memory_bytes), requests[GPU]
    return (
        *(job.id, job.name, job.user, f"{job.cluster}/{job.node}"),
        UNKNOWN if use.cpu_millicores is None else f"{use.cpu_millicores / 1000:.2f}",
        f"{requests[CPU] / 1000:g}" if CPU in requests else None,
        describe_memory(use.memory_bytes),
        format_amount(MEMORY, requests[MEMORY]) if MEMORY in requests else None,
        *gpu_cells,
    )


def _against_share(use: "LiveUse") -> str:
    allowed = "" if use.gpu_share_bytes is None else f"/{describe_memory(use.gpu_share_bytes)}"
    return describe_memory(use.gpu_memory_bytes) + allowed + "!" * use.over_gpu_share


def _notes(jobs: Sequence["MeasuredJob"]) -> list[str]:
    by_problem: dict[str, list[str]] = {}
    for each in jobs:
        if each.use.problem:
            by_problem.setdefault(each.use.problem, []).append(each.job.id)
    notes = [harmless(f"{UNKNOWN} for job {_some(ids)}: {problem}") for problem, ids in by_problem.items()]
    if over := [each.job.id for each in jobs if each.use.over_gpu_share]:
        notes.insert(0, f"! for job {_some(over)}: it takes more than its share of the GPU's memory")
    return notes


def _some(ids: Sequence[str]) -> str:
    more = f" and {len(ids) - _IDS_NAMED:,} more" if len(ids) > _IDS_NAMED else ""
    return ", ".join(ids[:_IDS_NAMED]) + more
