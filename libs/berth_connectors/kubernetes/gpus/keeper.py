"""Sees one reservation pod through: binds it, tells its sharers the device or that it is lost, and deletes it."""

import asyncio
import logging
import time
from typing import NamedTuple

from berth_connectors.kubernetes.cache.nodes import NodeMirror
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import Pod, decode_pod, pod_path
from berth_connectors.kubernetes.gpus import reservation_pod
from berth_connectors.kubernetes.gpus.reservations import Reservation, Reservations
from berth_connectors.kubernetes.gpus.sharer_pod import DEVICE_VARIABLE, device_map
from berth_connectors.kubernetes.pods.pod_writes import create_config_map, delete_pod, mark_pod
from berth_connectors.kubernetes.runs.actions import Actions, bind_pod
from berth_connectors.kubernetes.runs.logs import Logs
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import marked_cause
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase
from berth_runtime.tasks import wait_for_event

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_SILENT_NODE_SECONDS = 30.0
_MARGIN_SECONDS = 15  # Between the end of the sharers' grace period and that of their reservation pod's.


class Surroundings(NamedTuple):
    api: Api
    reservations: Reservations
    tracker: Tracker
    actions: Actions
    logs: Logs
    nodes: NodeMirror
    trusted: asyncio.Event
    report_seconds: float


class Keeper:
    """Every step may be repeated, so an agent that restarts carries on."""

    def __init__(self, reservation: Reservation, around: Surroundings) -> None:
        self._reservation = reservation
        self._around = around
        self._api = around.api
        self._title = f"the reservation pod {reservation.namespace}/{reservation.name}"
        self._is_bound = False
        self._silent_since: float | None = None
        self._deleted_at: float | None = None
        self._served: set[str] = set()  # The UIDs of the sharers that may have been told the device.
        self._told: set[str] = set()
        self._stopped: set[str] = set()

    async def keep(self) -> None:
        reservation, trusted, problem = self._reservation, self._around.trusted, ""
        while True:
            if not trusted.is_set():  # Its sharers may not have been listed yet, and its kubelet may be cut off too.
                await trusted.wait()
                self._silent_since = None
            reservation.changed.clear()
            try:
                is_settled, problem = await self._step(), ""
            except Exception as error:  # Whatever it was, the device must not stay held for ever.
                if problem != str(error):
                    fault = None if isinstance(error, UnavailableError) else error
                    log.warning("seeing to %s: %s", self._title, error, exc_info=fault)
                problem = str(error)
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if reservation.is_deleted and not (reservation.sharers or reservation.joining):
                self._around.reservations.drop(reservation)
                return
            await wait_for_event(reservation.changed, None if is_settled else _RETRY_SECONDS)

    async def _step(self) -> bool:
        """Say whether nothing is left to do until something changes."""
        reservation = self._reservation
        if not reservation.is_deleted and (reservation.pod is None or reservation.is_missed):
            await self._refresh()
        if not reservation.is_wanted:
            reservation.loss = reservation.loss or "was deleted"
            return await self._delete()
        if reservation.loss:
            await asyncio.gather(*(self._stop(run, reservation.loss) for run in reservation.live_sharers))
            return True
        waiting = [run for run in reservation.live_sharers if run.status.phase > Phase.INERT and not self._knows(run)]
        if not waiting:
            self._silent_since = None
            return True
        if reservation.device or not (obstacle := await self._learn_device()):
            return all(await asyncio.gather(*map(self._tell_device, waiting)))
        self._silent_since, seconds = self._silent_since or time.monotonic(), self._around.report_seconds
        for run in waiting:
            if time.monotonic() > self._silent_since + seconds:  # Those that an earlier agent told may go on.
                await self._stop(run, f"reported no device in {seconds:g} s: it {obstacle}")
            else:
                self._around.tracker.show_gpu_obstacle(run, f"waiting for its GPU: {self._title} {obstacle}")
        return False

    async def _learn_device(self) -> str:
        """Return what stands in the way, or nothing once the device is known."""
        try:
            return await self._bind() or await self._read_report()
        except UnavailableError as error:
            return f"is out of reach: {error}"

    async def _bind(self) -> str:
        reservation, pod = self._reservation, self._pod()
        if self._is_bound or pod.spec.node_name:
            return ""
        if not self._around.reservations.is_next(reservation):
            return "waits for an earlier one to go"
        reservation.may_be_bound = True
        reply = await bind_pod(self._api, pod, reservation.node)
        self._is_bound = reply.ok
        if reply.ok:
            return ""
        if reply.status in (404, 409):
            await self._refresh()
        elif reply.status < 500 and reply.status not in (401, 429):
            reservation.lose(f"could not be bound ({reply.message})")
        return f"is not bound: {reply.message}"

    async def _read_report(self) -> str:
        reservation, pod = self._reservation, self._pod()
        if not any(each.state.running for each in pod.container_statuses):
            cause = reservation_pod.why_it_waits(pod)
            return f"cannot start ({cause})" if cause else "is starting"
        reply = await self._api.call("GET", f"{pod.path}/log?container={reservation_pod.CONTAINER}&limitBytes=4096")
        if not reply.ok:
            raise reply.error()
        if (device := reservation_pod.reported(reply.body)) is None:
            return "has not named its device"
        if not reservation_pod.is_one_device(device):
            remedy = "an operator must set the device plugin's deviceListStrategy to envvar"
            reservation.lose(f'got {DEVICE_VARIABLE}="{device[:100]}", which is not one device; {remedy}')
            return "has no device"
        reservation.device = device
        return ""

    async def _tell_device(self, run: Run) -> bool:
        reservation = self._reservation
        if reservation.loss or run.uid in self._stopped:
            return False
        self._served.add(run.uid)
        problem = await create_config_map(
            self._api, run.pod.metadata.namespace, device_map(run.pod, reservation.device)
        )
        obstacle = problem and f"the cluster has not taken the ConfigMap that names its GPU: {problem}"
        self._around.tracker.show_gpu_obstacle(run, obstacle)
        # A change to its pod also makes a kubelet try again at once.
        if not problem and (await mark_pod(self._api, run.pod, objects.GPU_DEVICE, reservation.device)).ok:
            self._told.add(run.uid)
        return run.uid in self._told

    async def _stop(self, run: Run, loss: str) -> None:
        if run.finished or run.uid in self._stopped:  # One that has finished only waits for its files to be fetched.
            return
        reservation, around = self._reservation, self._around
        has_started = any(each.has_started for each in run.pod.container_statuses)
        if has_started or run.uid in self._served or self._knows(run):
            cause = EndReason.EVICTED, f"{self._title}, which held its GPU, {loss}"
        else:
            cause = EndReason.REFUSED, f"{self._title}, which was to hold its GPU, {loss}"
        if around.nodes.is_lost(reservation.node):
            cause = EndReason.NODE_LOST, cause[1]
        await around.logs.prepare_for_deletion(run)
        seconds = min(run.pod.spec.termination_grace_period_seconds, self._seconds_left())
        if run.ending is None:
            await around.actions.delete(run, marked_cause(run.pod) or cause, grace_seconds=max(1, seconds))
        self._stopped.add(run.uid)

    def _seconds_left(self) -> int:
        """For how long the device is sure to stay held."""
        pod = self._reservation.pod
        if pod is None or pod.metadata.deletion_timestamp is None or self._reservation.released.is_set():
            return 0
        left = pod.metadata.deletion_timestamp.timestamp() - self._api.cluster_time()
        return int(min(left, pod.metadata.deletion_grace_period_seconds or 0)) - _MARGIN_SECONDS

    async def _delete(self) -> bool:
        reservation = self._reservation
        if reservation.is_deleted:
            return True
        if self._deleted_at is None:
            grace_seconds = 1  # With none, it would vanish before its kubelet had stopped it.
        elif (
            self._around.nodes.is_lost(reservation.node) and time.monotonic() > self._deleted_at + _SILENT_NODE_SECONDS
        ):
            grace_seconds = 0
        else:
            return False
        reply = await delete_pod(self._api, self._pod(), grace_seconds=grace_seconds)
        self._deleted_at = time.monotonic()
        if reply.ok:
            self._around.reservations.see_pod(decode_pod(reply.body))
        else:
            self._around.reservations.note_deleted(reservation)
        return reservation.is_deleted

    async def _refresh(self) -> None:
        """Read the pod past every cache."""
        reservation = self._reservation
        reply = await self._api.call("GET", pod_path(reservation.namespace, reservation.name))
        if not reply.ok and not (reply.status == 404 and reservation.name in reply.message):
            raise reply.error()  # Also for the 404 of a proxy, which does not name the pod.
        reservation.is_missed = False
        if reply.ok and (pod := decode_pod(reply.body)).metadata.uid == reservation.uid:
            self._around.reservations.see_pod(pod)
        else:
            self._around.reservations.note_deleted(reservation)

    def _knows(self, run: Run) -> bool:
        return run.uid in self._told or objects.GPU_DEVICE in run.pod.metadata.annotations

    def _pod(self) -> Pod:
        assert self._reservation.pod is not None  # Until it is deleted, `_refresh` has seen to that.
        return self._reservation.pod
