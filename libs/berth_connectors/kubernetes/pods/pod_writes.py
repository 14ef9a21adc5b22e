"""Annotates and deletes pods, always by UID, so that a namesake is never hit, and makes the ConfigMaps they await."""

import logging

import msgspec

from berth_connectors.kubernetes.client.api import MERGE_PATCH, Api, Reply
from berth_connectors.kubernetes.client.objects import Pod
from berth_core.errors import UnavailableError
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)


def log_removal(action: str, pod: Pod, job_id: int, cause: str) -> None:
    """For a pod that may have started. Call it before the request, whose reply may be lost."""
    name = f"{pod.metadata.namespace}/{pod.metadata.name}"
    log.info("%s the pod %s of job %d: %s", action, name, job_id, cause, extra=about(job_id))


async def delete_pod(api: Api, pod: Pod, *, if_unchanged: bool = False, grace_seconds: int | None = None) -> Reply:
    """Return the pod's last state, or 404 or 409 if the pod is not there or not as it was. Raise for all else."""
    preconditions = {"uid": pod.metadata.uid}
    if if_unchanged:
        preconditions["resourceVersion"] = pod.metadata.resource_version
    options = {"preconditions": preconditions, "gracePeriodSeconds": grace_seconds}
    reply = await api.call("DELETE", pod.path, msgspec.json.encode(options))
    if not reply.ok and reply.status not in (404, 409):
        raise reply.error()
    return reply


async def create_config_map(api: Api, namespace: str, body: bytes) -> str:
    """Return what stands in the way, or nothing once it exists."""
    try:
        reply = await api.call("POST", f"/api/v1/namespaces/{namespace}/configmaps", body)
    except UnavailableError as error:
        return str(error)
    if reply.ok or (reply.status == 409 and "already exists" in reply.message):
        return ""
    return reply.message if "quota" in reply.message else str(reply.error())


async def mark_pod(api: Api, pod: Pod, mark: str, value: str | None) -> Reply:
    """A value of None removes the mark."""
    patch = {"metadata": {"uid": pod.metadata.uid, "annotations": {mark: value}}}
    return await api.call("PATCH", pod.path, msgspec.json.encode(patch), content_type=MERGE_PATCH)
