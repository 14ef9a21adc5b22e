"""Finds the inert pods that no creation returned, such as one that turned up late. The watch leaves inert pods out."""

import asyncio
import contextlib

from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.informer import list_all
from berth_connectors.kubernetes.client.objects import CLUSTER_LABEL, NO_SCHEDULER, decode_pod
from berth_connectors.kubernetes.gpus.reservations import Reservations
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_core.errors import UnavailableError

_ROUND_SECONDS = 2.0
# A list holds every pod of a batch that is being created, so it waits for a lull, for up to a minute.
_LULL_PODS, _ROUNDS_WAITED = 50, 30
_INERT = f"spec.nodeName=,spec.schedulerName={NO_SCHEDULER}"


async def adopt_strays(
    api: Api, tracker: Tracker, reservations: Reservations, cluster: str, trusted: asyncio.Event
) -> None:
    # The server's cache will do, since each stray is read afresh.
    query = {"fieldSelector": _INERT, "labelSelector": f"{CLUSTER_LABEL}={cluster}", "resourceVersion": "0"}
    while True:
        for _ in range(_ROUNDS_WAITED):
            await asyncio.sleep(_ROUND_SECONDS)
            if tracker.held_count <= _LULL_PODS:
                break
        await trusted.wait()
        with contextlib.suppress(UnavailableError):
            listed, _ = await list_all(api, "/api/v1/pods", **query)
            pods = [pod for pod in map(decode_pod, listed) if not reservations.see_pod(pod)]
            for pod in filter(tracker.is_stray, pods):
                reply = await api.call("GET", pod.path)
                if reply.ok and tracker.is_stray(fresh := decode_pod(reply.body)):
                    tracker.see(fresh, reply.body)
