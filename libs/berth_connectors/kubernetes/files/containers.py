"""Reads and ends the job's own containers in a pod whose waiter lives on."""

import asyncio

import msgspec

from berth_connectors.kubernetes.client.api import STRATEGIC_PATCH, Api, Reply
from berth_connectors.kubernetes.client.objects import FETCHER, STOPPED, ContainerState, ContainerStatus, Pod
from berth_connectors.kubernetes.pods.added_containers import own_containers, own_have_exited
from berth_core.errors import UnavailableError

_NO_IMAGE = "@stopped"  # Makes a name invalid, so that no registry is asked.
_NEVER_RAN = ("StartError", "ContainerCannotRun")


def state_of(pod: Pod, container: str) -> ContainerState:
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    return next((each.state for each in statuses if each.name == container), ContainerState())


def job_has_started(pod: Pod) -> bool:
    return any(
        each.has_started and not (each.state.terminated and each.state.terminated.reason in _NEVER_RAN)
        for each in _own(pod)
    )


def was_filled(pod: Pod) -> bool:
    """The fetcher has been let go once. A kubelet runs it again if the pod's sandbox is lost."""
    ended = state_of(pod, FETCHER).terminated
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    own = {*own_containers(pod), *pod.file_containers} - {FETCHER}
    return bool(ended and not ended.exit_code) or any(each.has_started for each in statuses if each.name in own)


def longest_life(pod: Pod) -> float:
    """Return the most seconds that one of the job's ended containers ran for, by its node's clock."""
    ends = [end for each in _own(pod) if (end := each.state.terminated) and end.reason not in _NEVER_RAN]
    spans = [(end.started_at, end.finished_at) for end in ends if end.started_at and end.finished_at]
    return max(((last - first).total_seconds() for first, last in spans if first.timestamp() > 0), default=0.0)


def first_start(pod: Pod) -> float:
    """Return when the first of the job's containers started, by its node's clock, or 0."""
    states = [state for each in pod.container_statuses for state in (each.state, each.last_state)]
    details = [state.running or state.terminated for state in states]
    return min((max(1.0, each.started_at.timestamp()) for each in details if each and each.started_at), default=0.0)


def job_is_running(pod: Pod) -> bool:
    return any(each.state.running for each in _own(pod))


def job_has_finished(pod: Pod) -> bool:
    """Its containers have exited by themselves, and none will be started again."""
    if not own_have_exited(pod) or pod.condition("DisruptionTarget", "True"):
        return False
    policies = {each.name: each.restart_policy or pod.spec.restart_policy for each in pod.spec.containers}
    codes = {each.name: each.state.terminated.exit_code for each in _own(pod) if each.state.terminated}
    return not any(policies[name] == "Always" or (policies[name] == "OnFailure" and codes[name]) for name in codes)


async def stop_job(api: Api, pod: Pod, mark: str) -> str:
    """Return the cluster's words if it forbids this.

    A kubelet stops a container whose image has changed as it does on a deletion: hook, signal, grace period, kill.
    """
    own = own_containers(pod)
    images = [
        {"name": each.name, "image": each.image.removesuffix(_NO_IMAGE) + _NO_IMAGE}
        for each in pod.spec.containers
        if each.name in own
    ]
    patch = {"metadata": {"uid": pod.metadata.uid, "annotations": {STOPPED: mark}}, "spec": {"containers": images}}
    reply = await api.call("PATCH", pod.path, msgspec.json.encode(patch), content_type=STRATEGIC_PATCH)
    if (reply.status >= 500 and "webhook" not in reply.message) or reply.status in (401, 429):
        raise reply.error()
    return "" if reply.ok else reply.message or str(reply.status)


async def wait_for_exit(api: Api, pod: Pod) -> None:
    """A kubelet reports nothing while it takes a pod down, but a followed log ends with its container."""
    for name in own_containers(pod):
        while True:
            try:
                async with api.stream(f"{pod.path}/log?container={name}&follow=true&tailLines=0", None) as response:
                    if response.status not in (200, 400, 404):
                        raise Reply(response.status, b"").error()
                    async for _ in response.content.iter_any():
                        pass
                break
            except UnavailableError:
                await asyncio.sleep(1)


def _own(pod: Pod) -> list[ContainerStatus]:
    own = own_containers(pod)
    return [each for each in pod.status.container_statuses if each.name in own]
