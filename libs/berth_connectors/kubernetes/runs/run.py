"""What the connector knows of one of its pods."""

import asyncio
from typing import Protocol

from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.runs.statuses import Cause
from berth_core.model import RunStatus, Shape


class PodFiles(Protocol):
    """Sees to the files of one run."""

    def see(self) -> None:
        """Take in a change to the run."""

    async def stop(self, cause: Cause) -> bool:
        """Say whether the run will end without its pod being deleted first."""

    async def settle(self, end: RunStatus) -> RunStatus:
        """Store the files of a run whose pod has ended, and return the end to report."""


class Run:
    __slots__ = (
        "cause",
        "ending",
        "files",
        "finished",
        "gpu_obstacle",
        "interrupted",
        "job_id",
        "node",
        "note",
        "obstacle",
        "peak_memory",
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
        self.stop_asked = False  # Only where it may exit before its deletion: in a gang, or with files.
        self.peak_memory = 0  # The most that the metrics API has shown.
        self.obstacle = ""  # What keeps its gang from starting.
        self.gpu_obstacle = ""  # Why it has not been told its shared device.
        self.files: PodFiles | None = None
        self.finished = False  # Its job had ended by itself while the pod waited for its files to be fetched.
        self.note = ""  # What is being done with its files.
        self.cause: Cause | None = None  # Why Berth deletes it.
        self.ending: asyncio.Task[None] | None = None  # Puts the result on disk, and then into `status`.
