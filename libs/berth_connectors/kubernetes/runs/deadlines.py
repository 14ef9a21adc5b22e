"""Ends the runs that the cluster would leave hanging: pods that it never binds, and pods of lost nodes."""

import asyncio
import logging
import time

from berth_connectors.kubernetes.cache.nodes import NodeMirror
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import NO_SCHEDULER
from berth_connectors.kubernetes.runs.actions import Actions
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import is_for_growth, scheduling_obstacle
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0
_REMOVED_NODE_SECONDS = 10.0  # A kubelet may register its node again.
_SILENT_NODE_SECONDS = 30.0  # On top of the pod's grace period.


class Deadlines:
    def __init__(
        self, api: Api, tracker: Tracker, nodes: NodeMirror, actions: Actions, scheduling_seconds: float
    ) -> None:
        self._api = api
        self._tracker = tracker
        self._nodes = nodes
        self._actions = actions
        self._scheduling_seconds = scheduling_seconds

    async def enforce(self, trusted: asyncio.Event) -> None:
        since: dict[tuple[str, float], float] = {}
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            if not trusted.is_set():
                # Kubelets and the cluster's scheduler may have been cut off too, so each gets its whole time again.
                since.clear()
                await trusted.wait()
            now = time.monotonic()
            waits = [(run, seconds) for run in self._tracker.runs.values() if (seconds := self._patience(run))]
            since = {(run.uid, seconds): since.get((run.uid, seconds), now) for run, seconds in waits}
            due = [run for run, seconds in waits if now >= since[run.uid, seconds] + seconds]
            await asyncio.gather(*(self._end(run, unbound=_awaits_scheduler(run)) for run in due))

    def _patience(self, run: Run) -> float:
        """Return how long a run may stay as it is, or 0 for as long as it likes."""
        if run.ending is not None or run.status.phase not in (Phase.PLACED, Phase.RUNNING):
            return 0
        if _awaits_scheduler(run):
            return self._scheduling_seconds
        if run.node not in self._nodes.nodes:
            return _REMOVED_NODE_SECONDS
        metadata = run.pod.metadata
        if metadata.deletion_timestamp and self._nodes.is_lost(run.node):
            # Not by the timestamp, since this machine's clock may be ahead of the server's.
            return (metadata.deletion_grace_period_seconds or 0) + _SILENT_NODE_SECONDS
        return 0

    async def _end(self, run: Run, *, unbound: bool) -> None:
        if unbound != _awaits_scheduler(run):
            return  # The watch has shown its binding since it fell due.
        try:
            if unbound:
                words = f"the cluster's scheduler did not bind the pod in {self._scheduling_seconds:g} s"
                if is_for_growth(run.pod):
                    words = f"no node came for it in {self._scheduling_seconds:g} s, so Berth withdrew the pod"
                cause = EndReason.NOT_BOUND, words + scheduling_obstacle(run.pod)
                await self._actions.delete(run, cause, if_unchanged=True)
            elif (node := await self._nodes.ask(self._api, run.node)) is None:
                await self._force_out(run, "was removed")
            elif node.trouble and run.node in self._nodes.nodes and run.pod.metadata.deletion_timestamp:
                await self._force_out(run, "stopped answering")
        except UnavailableError as error:
            log.warning("ending the run of job %d: %s", run.job_id, error, extra=about(run.job_id))

    async def _force_out(self, run: Run, what_happened: str) -> None:
        words = f"the node {run.node} {what_happened}; the pod was deleted by force, and may still be running there"
        await self._actions.delete(run, (EndReason.NODE_LOST, words), grace_seconds=0)


def _awaits_scheduler(run: Run) -> bool:
    return not run.pod.spec.node_name and run.pod.spec.scheduler_name != NO_SCHEDULER
