"""Keeps each result on disk until it is forgotten, since anyone may delete a pod. Every method blocks."""

import logging
from pathlib import Path

import msgspec

from berth_connectors.durable import write_atomically
from berth_connectors.kubernetes.client.objects import Pod
from berth_core.model import RunStatus, Shape
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)


class Result(msgspec.Struct):
    pod: Pod
    job_id: int
    node: str
    shape: Shape
    status: RunStatus


class Results:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def load(self) -> list[Result]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        results = []
        for path in self._folder.glob("*.json"):
            try:
                results.append(msgspec.json.decode(path.read_bytes(), type=Result))
            except msgspec.DecodeError as error:
                log.warning("ignoring the damaged result %s: %s", path, error)
        return results

    def keep(self, result: Result) -> None:
        try:
            write_atomically(self._folder / f"{result.pod.metadata.uid}.json", msgspec.json.encode(result))
        except OSError as error:  # Holding the result back would only make it likelier to be lost.
            log.warning("the result of job %d is not on disk: %s", result.job_id, error, extra=about(result.job_id))

    def drop(self, uid: str) -> None:
        (self._folder / f"{uid}.json").unlink(missing_ok=True)
