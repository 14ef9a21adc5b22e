"""What the connector knows of one of its pods."""

import asyncio

from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.runs.statuses import Cause
from berth_core.model import RunStatus, Shape


class Run:
    __slots__ = (
        "cause",
        "ending",
        "interrupted",
        "job_id",
        "node",
        "obstacle",
        "pod",
        "shape",
        "status",
        "stop_asked",
        "uid",
    )

    def __init__(self, pod: Pod, job_id: int, node: str, shape: Shape, status: RunStatus) -> None:
        self.uid = pod.metadata.uid
        self.pod = pod  # As last seen. It can lag behind `status`.
        self.job_id = job_id
        self.node = node
        self.shape = shape
        self.status = status
        self.interrupted = False  # Its deletion began before it ended.
        self.stop_asked = False  # Only for a member of a gang, which may exit on seeing another one stop.
        self.obstacle = ""  # What keeps its gang from starting.
        self.cause: Cause | None = None  # Why Berth deletes it.
        self.ending: asyncio.Task[None] | None = None  # Puts the result on disk, and then into `status`.
