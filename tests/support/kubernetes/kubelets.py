"""A stand-in for the kubelets of a control plane's nodes, which also keeps the history of the default namespace."""

import json
import socket
import threading
from contextlib import suppress

from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.objects import PODS

STRATEGIC_PATCH = "application/strategic-merge-patch+json"
_LAG_SECONDS = 0.2  # Long enough that whatever does not wait for a kubelet gets ahead of it.


def is_healthy(pod):
    """As a disruption budget counts."""
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"].get("conditions", ()))
    return ready and "deletionTimestamp" not in pod["metadata"]


class Kubelets:
    """Starts bound pods and finishes deletions. A pod that starts on a node in `unready` never gets ready."""

    def __init__(self, api):
        self.unready = set()
        self.history = []  # All the pods by name, after each event of one watch.
        self._api = api
        self._handled = set()
        self._timers = []

    def __enter__(self):
        self._connection = self._api.connect(timeout=None)
        headers = {"Authorization": f"Bearer {self._api.token}"}
        self._connection.request("GET", f"{PODS}?watch=true&resourceVersion=0", headers=headers)
        self._thread = threading.Thread(target=self._follow, args=[self._connection.getresponse()], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._connection.sock.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        for timer in self._timers:
            timer.cancel()
            timer.join()
        self._connection.close()

    def pods(self, app):
        return self.states(app, -1)[0] if self.history else []

    def states(self, app, since):
        assert self._thread.is_alive(), "the watch has ended"
        return [
            [pod for pod in pods.values() if pod["metadata"].get("labels", {}).get("app") == app]
            for pods in self.history[since:]
        ]

    def _follow(self, events):
        pods = {}
        with suppress(OSError, ValueError):
            for event in map(json.loads, events):
                assert event["type"] != "ERROR", event
                pod = event["object"]
                pods = pods | {pod["metadata"]["name"]: pod}
                if event["type"] == "DELETED":
                    del pods[pod["metadata"]["name"]]
                elif pod["spec"].get("nodeName"):
                    self._once(self._finish if "deletionTimestamp" in pod["metadata"] else self._start, pod)
                self.history.append(pods)

    def _once(self, step, pod):
        def attempt():
            with suppress(ApiError):  # The pod may be gone.
                step(f"{PODS}/{pod['metadata']['name']}", pod)

        if (key := (step.__name__, pod["metadata"]["uid"])) not in self._handled:
            self._handled.add(key)
            self._timers.append(threading.Timer(_LAG_SECONDS, attempt))
            self._timers[-1].start()

    def _start(self, path, pod):
        ready = {"type": "Ready", "status": str(pod["spec"]["nodeName"] not in self.unready)}
        self._api.patch(f"{path}/status", {"status": {"phase": "Running", "conditions": [ready]}}, STRATEGIC_PATCH)

    def _finish(self, path, pod):
        self._api.delete(path, {"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}})
