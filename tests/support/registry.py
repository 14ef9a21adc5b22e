"""An image registry on loopback, which holds the tests' one image under the names that it is given."""

import contextlib
import hashlib
import json
import socket
import tarfile
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.kubernetes.box_image import write_image

_MANIFEST = "application/vnd.oci.image.manifest.v1+json"


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def _contents():
    """Return the manifest and the blobs, by the end of their paths."""
    with tempfile.NamedTemporaryFile() as file:
        write_image(file.name)
        with tarfile.open(file.name) as archive:
            settings, layer = (archive.extractfile(name).read() for name in ("settings.json", "layer.tar"))
    config, layers = (
        {"mediaType": f"application/vnd.oci.image.{kind}", "digest": _digest(blob), "size": len(blob)}
        for kind, blob in (("config.v1+json", settings), ("layer.v1.tar", layer))
    )
    manifest = json.dumps({"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": [layers]}).encode()
    blobs = {f"blobs/{_digest(blob)}": blob for blob in (settings, layer)}
    return blobs | {"manifests/latest": manifest, f"manifests/{_digest(manifest)}": manifest}


@contextlib.contextmanager
def registry(*names, listener=None):
    """Yield its address."""
    paths = {"/v2/": b"{}"} | {f"/v2/{name}/{end}": body for end, body in _contents().items() for name in names}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = paths.get(self.path, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}')
            self.send_response(200 if self.path in paths else 404)
            self.send_header("Content-Type", _MANIFEST)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self):
            if self.connection.recv(1, socket.MSG_PEEK).isalpha():  # Engines try TLS first.
                super().handle()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if listener:
            server.socket.close()
            server.socket = listener
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.socket.getsockname()[1]}"
        finally:
            server.shutdown()
