"""Starts, aborts and stops single runs. The API server's preconditions settle every race between them."""

import msgspec

from berth_connectors.kubernetes.client.api import MERGE_PATCH, Api, Reply
from berth_connectors.kubernetes.client.objects import GANG, GATE, STOPPED, WAITER, Pod, decode_pod
from berth_connectors.kubernetes.pods.pod_writes import delete_pod, log_removal, mark_pod
from berth_connectors.kubernetes.runs.logs import Logs
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import PLACED, STOP, Cause, is_for_growth, stop_mark, unbound_status
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_connectors.kubernetes.workloads.budgets import evict_pod
from berth_connectors.workloads import Denial
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase

_TRIES = 4
_ROLE = "berth-agent-jobs"


async def bind_pod(api: Api, pod: Pod, node: str) -> Reply:
    binding = {
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.metadata.name, "uid": pod.metadata.uid},
        "target": {"kind": "Node", "name": node},
    }
    return await api.call("POST", f"{pod.path}/binding", msgspec.json.encode(binding))


class Actions:
    def __init__(self, api: Api, tracker: Tracker, logs: Logs) -> None:
        self._api = api
        self._tracker = tracker
        self._logs = logs

    async def start(self, run: Run) -> None:
        for _ in range(_TRIES):
            if run.status.phase is not Phase.INERT:
                return
            version = run.pod.metadata.resource_version
            reply = await (self._release(run) if run.pod.is_gated else bind_pod(self._api, run.pod, run.node))
            if reply.ok:
                if run.status.phase is Phase.INERT:
                    run.status = unbound_status(run.pod) if is_for_growth(run.pod) else PLACED
                return
            if reply.status >= 500 or reply.status in (401, 429):
                raise reply.error()
            await self._tracker.refresh(run)
            is_unchanged = run.status.phase is Phase.INERT and run.pod.metadata.resource_version == version
            if is_unchanged and reply.status not in (404, 409):
                await self._give_up(run, reply.message)

    async def abort(self, run: Run) -> None:
        for _ in range(_TRIES):
            if run.status.phase is not Phase.INERT:
                return
            await self.delete(run, None, if_unchanged=True)

    async def stop(self, run: Run, cause: Cause = STOP) -> None:
        await self.abort(run)
        if run.status.phase in (Phase.PLACED, Phase.RUNNING) and run.ending is None:
            if run.files and await run.files.stop(cause):
                return
            run.stop_asked |= GANG in run.pod.metadata.annotations
            if run.interrupted:
                run.cause = run.cause or cause
                return
            await self.take_down(run, cause, mark=stop_mark(cause))

    async def take_down(self, run: Run, cause: Cause | None, *, mark: str = "") -> None:
        await self._logs.prepare_for_deletion(run)
        if mark:
            await mark_pod(self._api, run.pod, STOPPED, mark)  # If it is denied, the stop matters more.
        # With no grace at all the pod would vanish before its kubelet had stopped it.
        await self.delete(run, cause, grace_seconds=max(1, run.pod.spec.termination_grace_period_seconds))

    async def evict(self, run: Run, *, dry_run: bool) -> Denial | None:
        """Like `stop`, but only if the pod's disruption budget allows."""
        if (
            run.status.phase is not Phase.RUNNING
            or run.ending
            or run.interrupted
            or run.finished
            or (run.files and run.stop_asked)
        ):
            # No budget counts on it.
            if not dry_run:
                await self.stop(run)
            return None
        denial = await evict_pod(self._api, run.pod, _ROLE, dry_run=True)
        if denial or dry_run:
            return denial
        if WAITER in run.pod.file_containers:  # An eviction would leave only the grace period for its files.
            await self.stop(run)
            return None
        await self._logs.prepare_for_deletion(run)
        await mark_pod(self._api, run.pod, STOPPED, "true")
        earlier, grace_seconds = run.cause, max(1, run.pod.spec.termination_grace_period_seconds)
        run.cause = earlier or STOP  # Set first, since the watch can overtake the reply.
        log_removal("evicting", run.pod, run.job_id, "a plan moves the job")
        if denial := await evict_pod(self._api, run.pod, _ROLE, dry_run=False, grace_seconds=grace_seconds):
            run.cause = earlier
            await mark_pod(self._api, run.pod, STOPPED, None)  # Or another's deletion would pass for Berth's.
        return denial

    async def delete(
        self, run: Run, cause: Cause | None, *, if_unchanged: bool = False, grace_seconds: int | None = None
    ) -> None:
        earlier = run.cause
        run.cause = earlier or cause  # Set first, since the watch can overtake the reply.
        if cause:  # Without one, the job has not started or has already finished.
            log_removal("deleting", run.pod, run.job_id, cause[1] or "the scheduler asked for the run to be stopped")
        reply = await delete_pod(self._api, run.pod, if_unchanged=if_unchanged, grace_seconds=grace_seconds)
        if reply.ok:
            self._tracker.see(decode_pod(reply.body), reply.body)
            return
        if reply.status == 409:
            run.cause = earlier
        await self._tracker.refresh(run)

    async def _release(self, run: Run) -> Reply:
        patch = {
            "metadata": {"uid": run.uid, "resourceVersion": run.pod.metadata.resource_version},
            "spec": {"schedulingGates": [gate for gate in run.pod.spec.scheduling_gates if gate["name"] != GATE]},
        }
        return await self._api.call("PATCH", run.pod.path, msgspec.json.encode(patch), content_type=MERGE_PATCH)

    async def _give_up(self, run: Run, words: str) -> None:
        """End a run whose start the cluster forbids. Left inert, it would be tried for ever in silence."""
        try:
            await self.delete(run, (EndReason.REFUSED, words), if_unchanged=True)
        except UnavailableError:
            run.cause = None
            raise
