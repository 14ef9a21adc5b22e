"""The tests' real kubelet, with stand-ins for cluster DNS and for the servers that Berth's pods dial."""

import contextlib
import ctypes
import re
import socket
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from tests.support.kubernetes import programs
from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.node_init import IMPORT_IMAGE
from tests.support.kubernetes.real_cluster import RealCluster
from tests.support.kubernetes.relay import relay_forever
from tests.support.programs import run

GATEWAY = "198.51.100.1"  # The node, as its pods see it.
_A = 1
_NO_SUCH_NAME = 3


class ServedCluster(RealCluster):
    """A Service's name stands for its ready pods, headless or not. Pods reach the API server by its name."""

    snapshotter = "overlayfs"

    def load(self, archive):
        run("nsenter", f"--target={self._init.pid}", "--mount", *IMPORT_IMAGE, archive)

    def offer(self, port, local_port):
        """Let pods reach a port of this machine's loopback at GATEWAY:port."""
        listener = self._in_network(lambda: socket.create_server(("", port)))
        threading.Thread(target=relay_forever, args=(listener, local_port), daemon=True).start()

    @contextlib.contextmanager
    def forward(self, namespace, target, port):
        """Yield the local address of `kubectl port-forward`."""
        command = [programs.find("kubectl"), f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        command += ["-n", namespace, "port-forward", "--address=127.0.0.1", target, f":{port}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield re.search(r"127\.0\.0\.1:\d+", process.stdout.readline())[0]
            finally:
                process.kill()

    def _start(self):
        super()._start()
        self.offer(443, self.port)
        server = self._in_network(lambda: socket.socket(type=socket.SOCK_DGRAM))
        server.bind(("", 53))
        self._names = {}
        threading.Thread(target=self._follow_services, daemon=True).start()
        threading.Thread(target=self._serve_names, args=(server,), daemon=True).start()

    def _in_network(self, make):
        """A socket stays in the network that it was made in, so only a passing thread enters the cluster's."""

        def enter():
            with open(f"/proc/{self._init.pid}/ns/net") as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return make()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def _serve_names(self, server):
        while True:
            query, asker = server.recvfrom(512)
            labels, end = [], 12
            while size := query[end]:
                labels.append(query[end + 1 : end + 1 + size].decode().lower())
                end += 1 + size
            with contextlib.suppress(OSError):  # The pod has gone.
                found = self._names.get(".".join(labels), [])
                answers = found if int.from_bytes(query[end + 1 : end + 3]) == _A else []
                header = struct.pack("!5H", 0x8580 | (0 if found else _NO_SUCH_NAME), 1, len(answers), 0, 0)
                records = [struct.pack("!3HIH", 0xC00C, _A, 1, 5, 4) + socket.inet_aton(each) for each in answers]
                server.sendto(query[:2] + header + query[12 : end + 5] + b"".join(records), asker)

    def _follow_services(self):
        """Asking the API server for each query would be too slow."""
        while self._init.poll() is None:
            with contextlib.suppress(OSError, HTTPException, ApiError):  # The cluster is closing.
                names = {"kubernetes.default.svc.cluster.local": [GATEWAY]}
                for one in self.api.get("/apis/discovery.k8s.io/v1/endpointslices")["items"]:
                    service = one["metadata"]["labels"]["kubernetes.io/service-name"]
                    ready = [each["addresses"][0] for each in one.get("endpoints") or [] if each["conditions"]["ready"]]
                    names.setdefault(f"{service}.{one['metadata']['namespace']}.svc.cluster.local", []).extend(ready)
                self._names = names
            time.sleep(1)


def dns_settings(namespace):
    """The fields of a pod's spec that say what a kubelet with cluster DNS would."""
    searches = [f"{namespace}.svc.cluster.local", "svc.cluster.local", "cluster.local"]
    config = {"nameservers": [GATEWAY], "searches": searches, "options": [{"name": "ndots", "value": "5"}]}
    return {"dnsPolicy": "None", "dnsConfig": config}
