"""Counts the GPUs that the real kube-scheduler allocates to a list of jobs."""

from pathlib import Path

from tests.benchmarks.figures import WrongResultError
from tests.benchmarks.kubernetes import audit, manifests
from tests.benchmarks.kubernetes.bare_client import connected, encode_post
from tests.benchmarks.kubernetes.contenders import Named, start_scheduler
from tests.support.kubernetes.api import Api
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.objects import NODES, PODS
from tests.support.mesh import wait_until

_SCORED = [{"name": name, "weight": 1} for name in ("cpu", "memory", manifests.GPU)]
_MOST_ALLOCATED = {"scoringStrategy": {"type": "MostAllocated", "resources": _SCORED}}
PROFILES = {
    "default profile": {},
    "MostAllocated": {"pluginConfig": [{"name": "NodeResourcesFit", "args": _MOST_ALLOCATED}]},
}
PATIENCE_SECONDS = 1800


def allocated_gpus(folder: Path, profile: str, nodes: Named, jobs: Named) -> int:
    with ControlPlane(folder) as plane:
        api = plane.api
        with connected(api) as send:
            send([[encode_post(api, NODES, manifests.node(*node))] for node in nodes.items()])
        start_scheduler(plane, profiles=[{"schedulerName": "default-scheduler", **PROFILES[profile]}])
        with connected(api) as send:
            # One chain, so that pods join the scheduler's queue in the list's order.
            send([[encode_post(api, PODS, manifests.pod(*job)) for job in jobs.items()]])
        wait_until(lambda: _all_decided(api), timeout=PATIENCE_SECONDS, interval=5)
        pods = list(audit.bound_pods(api))
    if faults := audit.find_faults(pods, nodes, jobs):
        raise WrongResultError(f"{folder.name}: the audit found {len(faults):,} faults, first: {faults[0]}")
    return sum(jobs[pod["metadata"]["name"]][2] for pod in pods)


def _all_decided(api: Api) -> bool:
    """No pod ever ends, so one that has been found unschedulable stays so."""
    return all(
        any(condition.get("reason") == "Unschedulable" for condition in pod["status"].get("conditions", ()))
        for pod in api.get(PODS, fieldSelector="spec.nodeName=")["items"]
    )
