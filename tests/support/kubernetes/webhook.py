"""A mutating admission webhook for the creation of pods, served on the API server's loopback."""

import base64
import copy
import ctypes
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.mesh import wait_until

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"


class Webhook:
    """`edit` changes a pod of the namespace in place, or blocks. `requests` has all that the webhook was asked."""

    def __init__(self, cluster, namespace, edit):
        self.requests = []
        self._cluster, self._namespace, self._edit = cluster, namespace, edit

    def __enter__(self):
        with ThreadPoolExecutor(1) as thread:  # Only that thread changes its network.
            self._server = thread.submit(self._listen).result()
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        authority = base64.b64encode(self._cluster.certificate.read_bytes()).decode()
        hook = {
            "name": "edit.test.example",
            "clientConfig": {"url": f"https://127.0.0.1:{self._server.server_port}", "caBundle": authority},
            "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self._namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "failurePolicy": "Ignore",
        }
        self._cluster.api.post(CONFIGURATIONS, {"metadata": {"name": self._namespace}, "webhooks": [hook]})
        probe = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "main", "image": "none"}]}}
        pods = f"/api/v1/namespaces/{self._namespace}/pods"
        wait_until(lambda: self._cluster.api.post(pods, probe, dryRun="All") and self.requests)
        return self

    def __exit__(self, *_):
        self._cluster.api.delete(f"{CONFIGURATIONS}/{self._namespace}")
        self._server.shutdown()
        self._server.server_close()

    def _listen(self):
        if init := getattr(self._cluster, "_init", None):  # A RealCluster has a network of its own.
            with open(f"/proc/{init.pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
        answer = self._answer

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                with suppress(OSError):  # The API server may have given up.
                    self.send_response(200)
                    self.send_header("Content-Type", "application/json")
                    self.send_header("Content-Length", str(len(body)))
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self._cluster.certificate, self._cluster.key)
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        return server

    def _answer(self, review):
        request = review.pop("request")
        self.requests.append(request)
        pod = copy.deepcopy(request["object"])
        self._edit(pod)
        patch = json.dumps([{"op": "replace", "path": "/spec", "value": pod["spec"]}])
        edits = {"patchType": "JSONPatch", "patch": base64.b64encode(patch.encode()).decode()}
        return json.dumps(review | {"response": {"uid": request["uid"], "allowed": True} | edits}).encode()
