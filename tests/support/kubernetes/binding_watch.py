"""Remembers every pod that has had a node since the watch began, even one that is deleted at once."""

import http.client
import threading
import time
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from tests.support.kubernetes.api import ApiError

# The server leaves out unbound pods, so a benchmark pays for one event per pod whoever schedules.
BOUND = {"fieldSelector": "spec.nodeName!="}


class Binding(NamedTuple):
    pod: str
    node: str
    seen_at: float  # By time.perf_counter.


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str = ""
    name: str = ""
    resource_version: str = ""


class _Spec(msgspec.Struct, rename="camel"):
    node_name: str = ""


class _Pod(msgspec.Struct):
    metadata: _Metadata
    spec: _Spec | None = None


class _Event(msgspec.Struct):
    type: str
    object: _Pod


class BindingWatch:
    """A context manager. It outlasts a restart of the API server."""

    def __init__(self, api):
        self._api = api
        self._by_uid = {}
        self._version = None
        self._closed = threading.Event()

    def __enter__(self):
        self._list()
        threading.Thread(target=self._follow, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()

    def __len__(self):
        return len(self._by_uid)

    def bindings(self):
        """In the order seen."""
        return list(self._by_uid.copy().values())

    def _follow(self):
        while not self._closed.is_set():
            try:
                if self._version is None:
                    self._list()
                self._watch()
            except (OSError, ApiError, http.client.HTTPException, msgspec.DecodeError):
                self._closed.wait(0.1)

    def _list(self):
        listing = self._api.get("/api/v1/pods", **BOUND)
        for pod in msgspec.convert(listing["items"], list[_Pod]):
            self._note(pod)
        self._version = listing["metadata"]["resourceVersion"]

    def _watch(self):
        query = urlencode(BOUND | {"watch": "true", "resourceVersion": self._version})
        decode = msgspec.json.Decoder(_Event).decode
        with closing(self._api.connect()) as connection:
            connection.request("GET", f"/api/v1/pods?{query}", headers={"Authorization": f"Bearer {self._api.token}"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise ApiError(reply.status, reply.read().decode())
            for event in map(decode, reply):
                if event.type == "ERROR" or self._closed.is_set():
                    self._version = None
                    return
                self._note(event.object)
                self._version = event.object.metadata.resource_version

    def _note(self, pod):
        self._by_uid.setdefault(pod.metadata.uid, Binding(pod.metadata.name, pod.spec.node_name, time.perf_counter()))
