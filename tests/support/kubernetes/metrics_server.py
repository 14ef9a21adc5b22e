"""A small metrics.k8s.io on loopback, to which a real API server passes the requests that it has authorized."""

import json
import ssl
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.kubernetes.api import ApiError
from tests.support.mesh import wait_until

_GROUP = "metrics.k8s.io/v1beta1"
_API_SERVICES = "/apis/apiregistration.k8s.io/v1/apiservices"
_SERVICES = "/api/v1/namespaces/kube-system/services"


class MetricsServer:
    """`usage` has a list of containers' figures by pod name. Lists wait while `answers` is clear."""

    def __init__(self, control_plane):
        self.usage, self.lists, self.answers = {}, [], threading.Event()
        self.answers.set()
        self._cluster = control_plane

    def __enter__(self):
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.dumps(content := answer(self.path)).encode()
                with suppress(OSError):
                    self.send_response(200 if content else 404)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._cluster.certificate, self._cluster.key)
        self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        api, name = self._cluster.api, {"name": "metrics"}
        api.post(_SERVICES, {"metadata": name, "spec": {"type": "ExternalName", "externalName": "localhost"}})
        spec = {"group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100}
        spec["service"] = name | {"namespace": "kube-system", "port": self._server.server_port}
        spec["insecureSkipTLSVerify"] = True
        api.post(_API_SERVICES, {"metadata": {"name": "v1beta1.metrics.k8s.io"}, "spec": spec})
        wait_until(self._is_reached, interval=0.1)
        return self

    def __exit__(self, *_):
        self.answers.set()
        self._cluster.api.delete(f"{_API_SERVICES}/v1beta1.metrics.k8s.io")
        self._cluster.api.delete(f"{_SERVICES}/metrics")
        self._server.shutdown()
        self._server.server_close()

    def _is_reached(self):
        with suppress(ApiError):
            return self._cluster.api.get(f"/apis/{_GROUP}")

    def _answer(self, path):
        if path.partition("?")[0] == f"/apis/{_GROUP}":
            return {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": _GROUP, "resources": []}
        if not path.startswith(f"/apis/{_GROUP}/namespaces/"):
            return None
        self.lists.append(path)
        self.answers.wait()
        items = [
            {"metadata": {"name": name}, "window": "15s", "containers": [{"usage": each} for each in containers]}
            for name, containers in self.usage.items()
        ]
        return {"kind": "PodMetricsList", "apiVersion": _GROUP, "items": items}
