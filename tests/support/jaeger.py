"""A real Jaeger on loopback. This version has no OTLP, so a relay passes spans on to its Zipkin port."""

import json
import os
import subprocess
import urllib.error
import urllib.request

from tests.support.kubernetes.programs import find
from tests.support.mesh import wait_until
from tests.support.otlp import Receiver
from tests.support.ports import free_addresses

_LISTENERS = (
    *("admin.http.host-port", "http-server.host-port", "query.grpc-server.host-port", "query.http-server.host-port"),
    *(f"collector.{name}.host-port" for name in ("grpc-server", "http-server", "zipkin")),
    *(f"processor.{name}.server-host-port" for name in ("jaeger-binary", "jaeger-compact", "zipkin-compact")),
)
_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Jaeger(Receiver):
    """A context manager. `env` makes a mesh export to it, and `url` is the address of its pages."""

    def __init__(self, folder):
        self._program = find("jaeger-all-in-one")
        super().__init__()
        self._log = folder / "jaeger.log"
        self._addresses = dict(zip(_LISTENERS, free_addresses(len(_LISTENERS)), strict=True))
        self.url = f"http://{self._addresses['query.http-server.host-port']}"

    def __enter__(self):
        options = self._addresses | {"reporter.grpc.host-port": self._addresses["collector.grpc-server.host-port"]}
        command = [self._program, *(f"--{name}={address}" for name, address in options.items())]
        # It would send traces of its own queries to a fixed port.
        env = os.environ | {"JAEGER_DISABLED": "true"}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_until(lambda: self.query("services") is not None)
        except BaseException:
            self.__exit__()
            raise
        return super().__enter__()

    def __exit__(self, *_):
        super().__exit__()
        self.process.kill()
        self.process.wait()

    def query(self, path):
        """Return an answer of the query API, or None if it has none yet."""
        assert self.process.poll() is None, self._log.read_text()
        try:
            with _open(f"{self.url}/api/{path}", timeout=30) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            error.close()
        except urllib.error.URLError:
            pass
        return None

    def take(self, span):
        tags = {
            key: json.dumps(value) if isinstance(value, list) else str(value) for key, value in span.attributes.items()
        }
        if span.error is not None:  # As OpenTelemetry's own exporters to Zipkin write it.
            tags |= {"otel.status_code": "ERROR", "error": span.error}
        converted = {
            "traceId": span.trace_id,
            "id": span.id,
            "name": span.name,
            "timestamp": span.start // 1000,
            "duration": max(span.end // 1000 - span.start // 1000, 1),
            "localEndpoint": {"serviceName": span.service},
            "tags": tags,
        } | ({"parentId": span.parent} if span.parent else {})
        address = f"http://{self._addresses['collector.zipkin.host-port']}/api/v2/spans"
        request = urllib.request.Request(
            address, json.dumps([converted]).encode(), {"Content-Type": "application/json"}
        )
        _open(request, timeout=30).close()
