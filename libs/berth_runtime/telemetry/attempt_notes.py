"""What several services do alike for the trace of an attempt."""

from collections.abc import Iterable

from berth_api.v1.attempt_pb2 import Outcome
from berth_core.placement.diagnosis import RejectionCount, counted, merge
from berth_runtime.telemetry.tracing import Tracer

_REASONS_LISTED = 20


def rejection_attributes(counts: Iterable[RejectionCount]) -> dict[str, int | list[str]]:
    merged = merge(counts)
    reasons = [counted(f"{each.nodes:,}", each.reason, each.nodes == 1) for each in merged[:_REASONS_LISTED]]
    return {"berth.rejected_nodes": sum(each.nodes for each in merged), "berth.rejections": reasons} if merged else {}


def keep_final(tracer: Tracer, outcome: Outcome) -> None:
    """Send the spans of those attempts on trial that have ended a job's wait."""
    for note in outcome.notes.values():
        tracer.keep(note.final_traceparent)
