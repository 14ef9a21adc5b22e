"""One trace for each job. Its context travels as a traceparent inside batches, so untraced jobs cost nothing."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from berth_core.errors import InputError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span


class JobSpans:
    """The spans of one step, for those jobs of a batch that are traced."""

    def __init__(self, spans: "dict[int, Span]", traceparents: dict[int, str]) -> None:
        self._spans = spans
        self.traceparents = traceparents  # For the steps below this one.

    def __bool__(self) -> bool:
        return bool(self._spans)

    def set(self, job_id: int, attributes: Mapping[str, Any]) -> None:
        if job_id in self._spans:
            self._spans[job_id].set_attributes(attributes)

    def end(self, attributes: Mapping[str, Any] | None = None, job_ids: Iterable[int] | None = None) -> None:
        """End the spans of these jobs, or of all that are left."""
        if not self._spans:
            return
        for job_id in list(self._spans) if job_ids is None else self._spans.keys() & set(job_ids):
            span = self._spans.pop(job_id)
            span.set_attributes(attributes or {})
            span.end()


class Tracer:
    """Off, and without a single import of OpenTelemetry, unless the standard variables ask for an exporter."""

    def __init__(self, service: str) -> None:
        self._provider = _make_provider(service)
        self.enabled = self._provider is not None

    def start(
        self,
        name: str,
        parents: Mapping[int, str],
        attributes: Mapping[str, Any] | None = None,
        since: float | None = None,  # Seconds since 1970, for a step that began earlier.
    ) -> JobSpans:
        """Start a span under each job's traceparent. An empty one begins a new trace."""
        if self._provider is None or not parents:
            return JobSpans({}, dict(parents) if parents else {})
        from opentelemetry.context import Context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        tracer, propagator = self._provider.get_tracer("berth"), TraceContextTextMapPropagator()
        spans, traceparents = {}, {}
        for job_id, parent in parents.items():
            context = propagator.extract({"traceparent": parent}, Context())
            span = tracer.start_span(
                name, context, attributes=attributes, start_time=int(since * 1e9) if since else None
            )
            ids = span.get_span_context()
            if ids.trace_flags.sampled:
                spans[job_id] = span
                traceparents[job_id] = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-01"
        return JobSpans(spans, traceparents)

    def close(self) -> None:
        """Send what is left. This blocks."""
        if self._provider is not None:
            self._provider.shutdown()


def _make_provider(service: str) -> "TracerProvider | None":
    exporters = [_make_exporter(kind) for kind in _exporter_kinds()]
    if not exporters:
        return None
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # One environment serves all the services, so the name is a stem.
    resource = Resource.create({"service.name": f"{os.environ.get('OTEL_SERVICE_NAME') or 'berth'}-{service}"})
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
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
