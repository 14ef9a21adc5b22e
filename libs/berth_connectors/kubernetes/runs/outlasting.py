"""Ends the pods in which only containers that admission added still run, as a kubelet does for sidecars."""

import asyncio
import logging

from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import WAITER
from berth_connectors.kubernetes.pods.added_containers import FINISHED, OUTLASTING, own_have_exited
from berth_connectors.kubernetes.pods.pod_writes import mark_pod
from berth_connectors.kubernetes.runs.actions import Actions
from berth_connectors.kubernetes.runs.logs import Logs
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_core.errors import UnavailableError
from berth_core.model import Phase
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0


async def end_outlasted_runs(api: Api, tracker: Tracker, actions: Actions, logs: Logs, trusted: asyncio.Event) -> None:
    async def end(run: Run) -> None:
        try:
            await logs.prepare_for_deletion(run)
            # The result rests on this mark, so the pod stays until it has it.
            if not (reply := await mark_pod(api, run.pod, FINISHED, "true")).ok:
                raise reply.error()
            log.info(
                "job %d has finished; stopping what admission added to its pod", run.job_id, extra=about(run.job_id)
            )
            await actions.delete(run, None, grace_seconds=max(1, run.pod.spec.termination_grace_period_seconds))
        except UnavailableError as error:
            log.warning("ending the run of job %d: %s", run.job_id, error, extra=about(run.job_id))

    while True:
        await asyncio.sleep(_ROUND_SECONDS)
        await trusted.wait()
        marked = [run for run in tracker.runs.values() if OUTLASTING in run.pod.metadata.annotations]
        await asyncio.gather(*map(end, filter(_is_outlasted, marked)))


def _is_outlasted(run: Run) -> bool:
    if run.ending or run.interrupted or run.stop_asked or run.cause or run.status.phase >= Phase.ENDED:
        return False
    if WAITER in run.pod.file_containers:
        return False  # It is ended once its files have been fetched.
    # Containers that exit because their node is taking the pod down have not finished.
    return own_have_exited(run.pod) and not run.pod.condition("DisruptionTarget", "True")
