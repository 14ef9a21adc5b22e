"""Takes OTLP on Jaeger's port, and lists the services that sent spans as its /api/services does."""

import json
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

services = set()


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def Export(self, request, context):
        for spans in request.resource_spans:
            services.update(each.value.string_value for each in spans.resource.attributes if each.key == "service.name")
        return trace_service_pb2.ExportTraceServiceResponse()


class Query(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"data": sorted(services)}).encode())


server = grpc.server(ThreadPoolExecutor(2))
trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
server.add_insecure_port("0.0.0.0:4317")
server.start()
HTTPServer(("0.0.0.0", 16686), Query).serve_forever()
