"""One trace for each job. Its context travels as a traceparent inside batches, so untraced jobs cost nothing.

Nobody knows beforehand which attempt will succeed. So a job's later attempts are *on trial*: their traceparents are not
marked as sampled, and each service holds their spans back until it hears that this one counts. All the spans of an
attempt have ids that begin alike, which is how a service finds them.
"""

import hashlib
import os
import random
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from berth_core.errors import InputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

_TRIALS_HELD = 4096  # More than a pool has in flight.
_TRACE, _TRIAL = slice(3, 35), slice(3, 44)  # In a traceparent: the trace's id, and that with half of the span's.


def on_trial(traceparent: str) -> str:
    return f"{traceparent[:-2]}00"


def fixed_child(traceparent: str, *key: object) -> str:
    """Return the traceparent of a span that any process can name, before or after it is sent."""
    span_id = hashlib.sha256(repr((traceparent, *key)).encode()).hexdigest()[:16]
    return f"00-{traceparent[_TRACE]}-{span_id}-01"


class _Trials:
    def __init__(self) -> None:
        self._held: OrderedDict[str, list[tuple[Span, int]] | None] = OrderedDict()  # None once it counts.

    def end(self, span: "Span", traceparent: str) -> None:
        if traceparent.endswith("1") or (held := self._held.setdefault(traceparent[_TRIAL], [])) is None:
            span.end()
        else:
            held.append((span, time.time_ns()))
            self._trim()

    def keep(self, traceparent: str) -> None:
        if traceparent.endswith("0"):
            for span, ended_at in self._held.pop(traceparent[_TRIAL], None) or ():
                span.end(ended_at)
            self._held[traceparent[_TRIAL]] = None
            self._trim()

    def _trim(self) -> None:
        if len(self._held) > _TRIALS_HELD:
            self._held.popitem(last=False)


class JobSpans:
    """The spans of one step, for those jobs of a batch that are traced."""

    def __init__(self, spans: "dict[int, Span]", traceparents: dict[int, str], trials: _Trials | None = None) -> None:
        self._spans = spans
        self._trials = trials
        self.traceparents = traceparents  # For the steps below this one.

    def __bool__(self) -> bool:
        return bool(self._spans)

    def set(self, job_id: int, attributes: Mapping[str, Any], name: str = "") -> None:
        if job_id in self._spans:
            self._spans[job_id].set_attributes(attributes)
            if name:
                self._spans[job_id].update_name(name)

    def end(
        self, attributes: Mapping[str, Any] | None = None, job_ids: Iterable[int] | None = None, error: str = ""
    ) -> None:
        """End the spans of these jobs, or of all that are left."""
        if not self._spans or self._trials is None:
            return
        for job_id in list(self._spans) if job_ids is None else self._spans.keys() & set(job_ids):
            span = self._spans.pop(job_id)
            span.set_attributes(attributes or {})
            _mark(span, error)
            self._trials.end(span, self.traceparents[job_id])


class Tracer:
    """Off, and without a single import of OpenTelemetry, unless the standard variables ask for an exporter."""

    def __init__(self, service: str) -> None:
        self._next_id: list[int] = []
        self._provider = _make_provider(service, self._next_id)
        self._trials = _Trials()
        self.enabled = self._provider is not None

    def start(
        self,
        name: str,
        parents: Mapping[int, str],
        attributes: Mapping[str, Any] | None = None,
        since: float | None = None,  # Seconds since 1970, for a step that began earlier.
        *,
        new_trial: bool = False,
    ) -> JobSpans:
        """Start a span under each job's traceparent. An empty one begins a new trace."""
        if self._provider is None or not parents:
            return JobSpans({}, dict(parents) if parents else {})
        spans, traceparents = {}, {}
        for job_id, parent in parents.items():
            is_trial = parent.endswith("0")
            span_id = int(parent[36:44], 16) << 32 | random.getrandbits(32) if is_trial and not new_trial else 0
            span = self._start(name, f"{parent[:-1]}1" if is_trial else parent, attributes, since, span_id)
            ids = span.get_span_context()
            if ids.trace_flags.sampled:
                spans[job_id] = span
                traceparents[job_id] = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-0{int(not is_trial)}"
        return JobSpans(spans, traceparents, self._trials)

    def keep(self, traceparent: str) -> None:
        """Send the spans of an attempt that was on trial."""
        self._trials.keep(traceparent)

    def record(
        self,
        name: str,
        parent: str,
        times: tuple[float, float],
        attributes: Mapping[str, Any],
        error: str = "",
        own: str = "",  # From fixed_child.
    ) -> None:
        """Send a span for something that is over."""
        span = self._start(name, parent, attributes, times[0], int(own[36:52] or "0", 16))
        _mark(span, error)
        span.end(int(max(times) * 1e9))

    def _start(
        self, name: str, parent: str, attributes: Mapping[str, Any] | None, since: float | None, span_id: int
    ) -> "Span":
        from opentelemetry.context import Context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        assert self._provider is not None
        context = TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
        self._next_id[:] = [span_id] if span_id else []
        return self._provider.get_tracer("berth").start_span(
            name, context, attributes=attributes, start_time=int(since * 1e9) if since else None
        )

    def flush(self) -> None:
        """Send the spans that have ended. This blocks."""
        if self._provider is not None:
            self._provider.force_flush()

    def close(self) -> None:
        """Send what is left. This blocks."""
        if self._provider is not None:
            self._provider.shutdown()


def _mark(span: "Span", error: str) -> None:
    if error:
        from opentelemetry.trace import StatusCode

        span.set_status(StatusCode.ERROR, error)


def _make_provider(service: str, next_id: list[int]) -> "TracerProvider | None":
    exporters = [_make_exporter(kind) for kind in _exporter_kinds()]
    if not exporters:
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.sdk.trace.id_generator import RandomIdGenerator

    class Ids(RandomIdGenerator):
        def generate_span_id(self) -> int:
            return next_id.pop() if next_id else super().generate_span_id()

    # One environment serves all the services, so the name is a stem.
    resource = Resource.create({"service.name": f"{os.environ.get('OTEL_SERVICE_NAME') or 'berth'}-{service}"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False, id_generator=Ids())
    queue = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else 16_384
    for exporter in exporters:
        provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=queue))
    return provider


def _otlp_setting(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _exporter_kinds() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    kinds = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if not kinds and _otlp_setting("ENDPOINT"):
        return ["otlp"]
    return [kind for kind in dict.fromkeys(kinds) if kind != "none"]


def _make_exporter(kind: str) -> "SpanExporter":
    if kind == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if kind != "otlp":
        raise InputError(f'OTEL_TRACES_EXPORTER names "{kind}". Set it to otlp, console, both with a comma, or none.')
    protocol = _otlp_setting("PROTOCOL").strip().lower() or "grpc"
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        return http.OTLPSpanExporter()
    if protocol != "grpc":
        raise InputError(f'OTEL_EXPORTER_OTLP_PROTOCOL is "{protocol}". Set it to grpc or http/protobuf.')
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()
