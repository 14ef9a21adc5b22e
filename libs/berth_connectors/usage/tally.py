"""A shim's count of what a run's processes used. It travels in the run's result, and so costs no file."""

import resource
import sys

from berth_connectors.usage import cgroup_figures

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_GROWTH_BEFORE_EXEC = 4 * 2**20


class Tally:
    """One for each run. The totals that the kernel keeps for a shim would include its earlier runs."""

    def __init__(self) -> None:
        self._cpu_seconds = 0.0
        self._largest = 0

    def add(self, reaped: resource.struct_rusage) -> None:
        """It covers the descendants that the child waited for. The others become the shim's children."""
        self._cpu_seconds += reaped.ru_utime + reaped.ru_stime
        self._largest = max(self._largest, reaped.ru_maxrss * _RSS_UNIT)

    def write(self, cgroups: list[str]) -> str:
        """Return the CPU time and the peak memory, each after a comma. An unknown one is empty."""
        cpu_seconds = cgroup_figures.cpu_seconds(cgroups) or self._cpu_seconds
        peak = cgroup_figures.peak_memory(cgroups)
        # A process inherits the size of the shim that started it, so a figure near that says nothing of the job.
        inherited = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT + _GROWTH_BEFORE_EXEC
        if peak is None and self._largest > inherited:
            peak = self._largest
        return f",{cpu_seconds:.6f},{peak or ''}"
