"""Follows, binds and evicts the pods that name Berth as their scheduler."""

import asyncio
import logging
from collections.abc import Callable, Sequence, Set
from datetime import UTC, datetime
from typing import Any

import msgspec

from berth_connectors.kubernetes.client.api import STRATEGIC_PATCH, Api
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.runs.actions import Actions, bind_pod
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_connectors.kubernetes.workloads.budgets import evict_pod, lacking, read_budgets
from berth_connectors.kubernetes.workloads.workload_pods import read_fixed_pod, read_workload_pod, takes_part
from berth_connectors.workloads import Budget, Denial, FixedPod, WorkloadPod, Workloads
from berth_core.model import Phase

log = logging.getLogger(__name__)

_ROLE = "berth-agent-workloads"


class KubernetesWorkloads(Workloads):
    def __init__(self, api: Api, tracker: Tracker, actions: Actions, default_pool: str) -> None:
        self.pods: dict[str, WorkloadPod] = {}
        self.unbound: dict[str, WorkloadPod] = {}
        self.on_change: Callable[[], None] = lambda: None
        self._api = api
        self._tracker = tracker
        self._actions = actions
        self._default_pool = default_pool
        self._objects: dict[str, Pod] = {}  # Of `pods`.
        self._fixed: dict[str, FixedPod] = {}
        self._warned: set[str] = set()

    def see(self, pod: Pod, whole: dict[str, Any]) -> None:
        """Take in a live pod that is not a run."""
        uid = pod.metadata.uid
        known = None
        if takes_part(pod):
            known = read_workload_pod(pod, whole, self._default_pool)
            self._objects[uid], self.pods[uid] = pod, known
            if known.node or known.leaving or pod.spec.scheduling_gates:
                self.unbound.pop(uid, None)
            else:
                self.unbound[uid] = known
            self.on_change()
        if pod.spec.node_name and pod.metadata.deletion_timestamp is None and (known is None or known.fixed):
            self._fixed[uid] = read_fixed_pod(pod)
        else:
            self._fixed.pop(uid, None)

    def drop(self, uid: str) -> None:
        self._fixed.pop(uid, None)
        if self.pods.pop(uid, None):
            del self._objects[uid]
            self.unbound.pop(uid, None)
            self.on_change()

    def keep_only(self, uids: Set[str]) -> None:
        for uid in (self.pods.keys() | self._fixed.keys()) - uids:
            self.drop(uid)

    def fixed(self) -> list[FixedPod]:
        return list(self._fixed.values())

    async def budgets(self) -> list[Budget]:
        runs = [run.pod for run in self._tracker.runs.values() if run.status.phase < Phase.ENDED]
        return await read_budgets(self._api, [*runs, *self._objects.values()])

    async def bind(self, uid: str, node: str) -> str:
        if (pod := self._objects.get(uid)) is None:
            return ""
        reply = await bind_pod(self._api, pod, node)
        if reply.ok or reply.status in (404, 409):
            return ""
        if reply.status >= 500 or reply.status in (401, 429):
            raise reply.error()
        if reply.status == 403 and "pods/binding" in reply.message:
            return self._warn(lacking("create pods/binding", _ROLE, pod.metadata.namespace))
        return f"the cluster refuses the binding ({reply.message[:300]})"

    async def explain(self, uid: str, message: str) -> None:
        pod = self._objects.get(uid)
        if pod is None or pod.spec.node_name:
            return
        before = pod.condition("PodScheduled", "False")
        if before and before.message == message:
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        if before is None:
            condition["lastTransitionTime"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        # The version keeps this from landing on a pod that has been bound since.
        patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": {"conditions": [condition]}}
        path = f"{pod.path}/status"
        reply = await self._api.call("PATCH", path, msgspec.json.encode(patch), content_type=STRATEGIC_PATCH)
        if reply.status == 403:
            self._warn(lacking("patch pods/status", _ROLE, pod.metadata.namespace))
        elif not reply.ok and reply.status not in (404, 409):
            raise reply.error()

    async def evict(self, uids: Sequence[str], *, dry_run: bool = False) -> dict[str, Denial]:
        denials = await asyncio.gather(*(self._evict(uid, dry_run) for uid in uids))
        return {uid: denial for uid, denial in zip(uids, denials, strict=True) if denial}

    async def _evict(self, uid: str, dry_run: bool) -> Denial | None:
        if run := self._tracker.runs.get(uid):
            return await self._actions.evict(run, dry_run=dry_run)
        if pod := self._objects.get(uid):
            return await evict_pod(self._api, pod, _ROLE, dry_run=dry_run)
        return None

    def _warn(self, problem: str) -> str:
        if problem not in self._warned:
            self._warned.add(problem)
            log.warning("a pod names Berth as its scheduler, but %s", problem)
        return problem
