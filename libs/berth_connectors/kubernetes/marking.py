"""Writes a note on one of Berth's pods: by UID, so that a namesake is never hit."""

import msgspec

from berth_connectors.kubernetes.api import MERGE_PATCH, Api, Reply
from berth_connectors.kubernetes.objects import Pod


async def mark_pod(api: Api, pod: Pod, mark: str, value: str) -> Reply:
    patch = {"metadata": {"uid": pod.metadata.uid, "annotations": {mark: value}}}
    return await api.call("PATCH", pod.path, msgspec.json.encode(patch), content_type=MERGE_PATCH)
