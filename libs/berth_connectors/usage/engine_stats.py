"""Asks a container engine what its containers use, for when their processes cannot be seen from here. Blocks."""

import contextlib
from collections.abc import Callable

from berth_core.errors import InputError
from berth_core.model import MEMORY
from berth_core.syntax.quantities import parse_quantity


def read_engine_stats(ask: Callable[..., bytes | None]) -> dict[str, tuple[int, int]]:
    """Return millicores and bytes by container name. A line reads "NAME 19.87% 29.1MiB / 64MiB"."""
    listing = ask("stats", "--no-stream", "--format={{.Name}} {{.CPUPerc}} {{.MemUsage}}") or b""
    figures = {}
    for line in listing.decode(errors="replace").splitlines():
        with contextlib.suppress(ValueError, OverflowError, InputError):
            name, cpu, memory, *_ = line.split()
            if size := parse_quantity(MEMORY, memory.removesuffix("B")):  # With no cgroup, it says 0 of everything.
                figures[name] = round(10 * float(cpu.removesuffix("%"))), size
    return figures
