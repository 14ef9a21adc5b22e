"""What Commit adds to the traces of a batch's jobs. A job that is not traced costs nothing here."""

import logging
from collections.abc import Collection, Container, Mapping

from berth_api.v1.attempt_pb2 import AttemptBatch, AttemptNote
from berth_api.v1.cluster_agent_pb2 import Refusal, RefusalKind
from berth_runtime.telemetry.logs import about
from berth_runtime.telemetry.tracing import JobSpans, Tracer

log = logging.getLogger(__name__)


class BatchTraces:
    def __init__(self, tracer: Tracer, batch: AttemptBatch) -> None:
        self._tracer = tracer
        self._traceparents = dict(batch.traceparents)
        self._notes: dict[int, AttemptNote] = {}  # For the jobs that leave the queue.

    def start(
        self,
        step: str,
        cluster: str,
        nodes: Mapping[int, str],
        job_ids: Container[int],
        more: Mapping[str, int] | None = None,
    ) -> JobSpans:
        parents = {job_id: parent for job_id, parent in self._traceparents.items() if job_id in job_ids}
        spans = self._tracer.start(f"{step} {cluster}", parents, {"berth.cluster": cluster, **(more or {})})
        for job_id in parents:
            spans.set(job_id, {"berth.node": nodes[job_id]})
        return spans

    def note(self, job_ids: Collection[int], outcome: str, reason: str, is_final: bool) -> None:
        for job_id in self._traceparents.keys() & set(job_ids) if self._traceparents else ():
            final = self._traceparents[job_id] if is_final else ""
            self._notes[job_id] = AttemptNote(outcome=outcome, reason=reason, final_traceparent=final)
            self._tracer.keep(final)

    def notes_of(self, job_ids: Container[int]) -> dict[int, AttemptNote]:
        return {job_id: note for job_id, note in self._notes.items() if job_id in job_ids}

    def log_placed(self, cluster: str, nodes: Mapping[int, str], job_ids: Container[int]) -> None:
        for job_id, traceparent in self._traceparents.items():
            if job_id in job_ids:
                log.info("job %d goes to %s/%s", job_id, cluster, nodes[job_id], extra=about(job_id, traceparent))


def end_reserve(spans: JobSpans, cluster: str, refusals: Mapping[int, Refusal]) -> None:
    for job_id in spans.traceparents.keys() & refusals.keys():
        refusal = refusals[job_id]
        result = RefusalKind.Name(refusal.kind).removeprefix("REFUSAL_KIND_").lower()
        spans.set(job_id, {"berth.reason": refusal.message}, f"reserve {cluster}: {result}")
        spans.end({"berth.result": result}, [job_id], error=refusal.message or result)
    spans.end({"berth.result": "reserved"})
