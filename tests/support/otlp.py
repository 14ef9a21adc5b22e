"""A real OTLP receiver over gRPC, which keeps the spans that it is sent."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


class Span(NamedTuple):
    service: str
    name: str
    trace_id: str
    id: str
    parent: str
    start: int
    attributes: dict
    end: int
    error: str | None  # None unless its status is an error.


def _plain(value):
    if value.HasField("array_value"):
        return [_plain(each) for each in value.array_value.values]
    return getattr(value, value.WhichOneof("value"))


def _attributes(holder):
    return {each.key: _plain(each.value) for each in holder.attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self._server = grpc.server(ThreadPoolExecutor(2), options=[("grpc.so_reuseport", 0)])
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}", "OTEL_BSP_SCHEDULE_DELAY": "50"}

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None)

    def trace(self, trace_id):
        return sorted((span for span in self.spans if span.trace_id == trace_id), key=lambda span: span.start)

    def take(self, span):
        self.spans.append(span)

    def Export(self, request, context):
        for resource in request.resource_spans:
            service = _attributes(resource.resource)["service.name"]
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = (span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex())
                start, end = span.start_time_unix_nano, span.end_time_unix_nano
                error = span.status.message if span.status.code == span.status.STATUS_CODE_ERROR else None
                self.take(Span(service, span.name, *ids, start, _attributes(span), end, error))
        return trace_service_pb2.ExportTraceServiceResponse()
