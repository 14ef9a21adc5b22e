"""The words for a run that ran out of memory."""

from berth_core.model import RecordedUse
from berth_core.syntax.quantities import format_measured


def explain_out_of_memory(use: RecordedUse | None, limit_bytes: int) -> str:
    peak, used = use.peak_memory_bytes if use else None, "how much it used is unknown"
    if use and peak is not None:
        used = f"it used {'at least ' if use.sampled else ''}{format_measured(peak)}"
    if not limit_bytes:
        return f"ran out of memory: {used}, and it has no limit, so its node ran short; request more memory"
    limit = format_measured(limit_bytes)
    if peak is None:  # It ended before the first sample, and its cgroup has gone with it.
        used = f"it used all of its limit of {limit}, unless its node ran short first"
    else:
        used += f", and its limit is {limit}"
    return f"ran out of memory: {used}; raise its memory limit"
