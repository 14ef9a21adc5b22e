"""The words for a run that ran out of memory."""

from berth_core.model import RecordedUse
from berth_core.syntax.quantities import format_measured


def explain_out_of_memory(use: RecordedUse | None, limit_bytes: int) -> str:
    limit = f"its limit is {format_measured(limit_bytes)}" if limit_bytes else "it has no limit, so its node ran short"
    if use is None or use.peak_memory_bytes is None:
        used = "how much it used is unknown"
    else:
        used = f"it used {'at least ' if use.sampled else ''}{format_measured(use.peak_memory_bytes)}"
    remedy = "raise its memory limit" if limit_bytes else "request more memory"
    return f"ran out of memory: {used}, and {limit}; {remedy}"
