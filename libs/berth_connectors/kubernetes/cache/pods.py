"""Mirrors every pod of the cluster: Berth's own go to the tracker, and the others hold room as residents."""

import asyncio
from collections.abc import Sequence

import msgspec

from berth_connectors.interface import ClusterEvents, Resident
from berth_connectors.kubernetes.client.objects import NO_SCHEDULER, Pod, decode_pod
from berth_connectors.kubernetes.gpus.reservations import Reservations
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_connectors.kubernetes.workloads.scheduler import KubernetesWorkloads
from berth_connectors.kubernetes.workloads.workload_pods import takes_part
from berth_core.jobspec.foreign_pods import resident_shape
from berth_core.model import Phase

# All but the inert pods, which their creation's reply has shown. No pod can change from one of these to the other.
WATCHED_PODS = f"spec.schedulerName!={NO_SCHEDULER}", f"spec.schedulerName={NO_SCHEDULER},spec.nodeName!="
_PODS_PER_STEP = 500


class PodMirror:
    def __init__(
        self, events: ClusterEvents, tracker: Tracker, reservations: Reservations, workloads: KubernetesWorkloads
    ) -> None:
        self._events = events
        self._tracker = tracker
        self._reservations = reservations
        self._workloads = workloads
        self._residents: dict[str, Resident] = {}

    async def replace(self, objects: Sequence[msgspec.Raw]) -> None:
        listed: set[str] = set()
        for start in range(0, len(objects), _PODS_PER_STEP):
            listed.update(self._take([(raw, False) for raw in objects[start : start + _PODS_PER_STEP]]))
            await asyncio.sleep(0)  # The agent must go on answering while a large cluster is read.
        self._tell(dict.fromkeys(self._residents.keys() - listed))
        self._workloads.keep_only(listed)
        self._reservations.see_list(listed)
        # One that is missing may only be newer than the list.
        missing = [run for run in self._tracker.runs.values() if run.uid not in listed]
        await asyncio.gather(*(self._tracker.refresh(run) for run in missing if run.status.phase < Phase.ENDED))

    def apply(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> None:
        self._take(changes)

    def _take(self, changes: Sequence[tuple[msgspec.Raw, bool]]) -> list[str]:
        uids = []
        latest: dict[str, Resident | None] = {}
        for raw, deleted in changes:
            pod = decode_pod(raw)
            uid = pod.metadata.uid
            uids.append(uid)
            # A resident stays one, whatever marks someone gives it later.
            if uid not in self._residents and (
                self._tracker.see(pod, raw, deleted) or self._reservations.see_pod(pod, deleted)
            ):
                latest.pop(uid, None)
                self._workloads.drop(uid)
            elif deleted or pod.is_terminal or not (_room_on(pod) or takes_part(pod)):
                latest[uid] = None
                self._workloads.drop(uid)
            else:
                node, whole = _room_on(pod), msgspec.json.decode(raw)
                latest[uid] = Resident(uid, node, resident_shape(whole)) if node else None
                self._workloads.see(pod, whole)
        self._tell(latest)
        return uids

    def _tell(self, latest: dict[str, Resident | None]) -> None:
        removed = [uid for uid, resident in latest.items() if resident is None and uid in self._residents]
        for uid in removed:
            del self._residents[uid]
        changed = {
            uid: resident for uid, resident in latest.items() if resident and resident != self._residents.get(uid)
        }
        self._residents.update(changed)
        if removed:
            self._events.residents_removed(removed)
        if changed:
            self._events.residents_changed(list(changed.values()))


def _room_on(pod: Pod) -> str:
    """A scheduler that has preempted for a pod nominates the node, and would preempt again if a job took that room."""
    is_awaited = pod.metadata.deletion_timestamp is None and not takes_part(pod)
    return pod.spec.node_name or (pod.status.nominated_node_name if is_awaited else "")
