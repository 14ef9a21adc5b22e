"""Sees one pod with files through: fills it, enforces its time limit, takes out what it leaves, and lets it go."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from berth_connectors.files.inputs import KeptPaths
from berth_connectors.files.keeper import RunFiles, Tell, telling
from berth_connectors.kubernetes.client.objects import FETCHER, FILES, WAITER
from berth_connectors.kubernetes.files import containers
from berth_connectors.kubernetes.files.containers import job_has_started, state_of
from berth_connectors.kubernetes.files.courier import Courier
from berth_connectors.kubernetes.files.holdings import Holding, Taken
from berth_connectors.kubernetes.files.pipe import Pipe
from berth_connectors.kubernetes.pods.added_containers import OUTLASTING
from berth_connectors.kubernetes.pods.file_containers import CHECKPOINT, PROBE_DELAY_SECONDS, ROOT, WORK, FileMark
from berth_connectors.kubernetes.pods.pod_writes import log_removal
from berth_connectors.kubernetes.runs.actions import Actions
from berth_connectors.kubernetes.runs.results import Result
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import OUT_OF_TIME, Cause, marked_cause, stop_mark
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_core.errors import InputError, UnavailableError
from berth_core.jobspec.files import FileSettings, read_files
from berth_core.model import EndReason, RunStatus
from berth_core.syntax.globs import Globs
from berth_runtime.tasks import until_first_ends
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 10.0
_GIVE_UP_SECONDS = 900.0  # Of failures, while the API server answers.
_HEARTBEAT_SECONDS = 900.0
_STATUS_SECONDS = 10.0
_KUBELET_SECONDS = 30.0  # For a kubelet to act, on top of any grace period.
_GRACE_KEPT = 1 / 3  # Of a deleted pod's grace period, for taking the files of a job that does not exit.
_UNREADABLE = "set securityContext.runAsUser to the user of the job's image"


class Errand:
    """It goes by the pod and the agent's folder alone, so an agent that restarts carries on."""

    def __init__(self, run: Run, courier: Courier, tracker: Tracker, actions: Actions, trusted: asyncio.Event) -> None:
        self._run = run
        self._courier = courier
        self._tracker = tracker
        self._actions = actions
        self._trusted = trusted
        self._mark, self._files = _read_marks(run.pod.metadata.annotations)
        self._globs = {CHECKPOINT: Globs(["**"])} if self._files.checkpoint else {}
        if self._files.keep:
            self._globs[WORK] = KeptPaths(self._files)
        self._taken: dict[str, Taken] = {}
        self._has_delivered = False
        self._stopping = False
        self._changed = asyncio.Event()
        if self._globs and (cause := marked_cause(run.pod)):
            run.cause, run.stop_asked, self._stopping = cause, True, True
        if holding := courier.found.pop(run.uid, None):
            self._taken, run.finished, run.cause = holding.taken, holding.finished, run.cause or holding.cause
            run.stop_asked |= holding.cause is not None
        duties = self._attend(), self._dismiss_fetcher(), self._beat(), self._until_closed()
        self._task = courier.background.start(until_first_ends(*duties))

    def see(self) -> None:
        run = self._run
        if self._has_overrun() and not (run.interrupted or run.cause or marked_cause(run.pod)):
            run.cause, run.stop_asked = OUT_OF_TIME, True
        if self._globs and not (run.interrupted or run.stop_asked) and not run.pod.is_terminal:
            run.finished |= containers.job_has_finished(run.pod)
        self._changed.set()
        self._changed = asyncio.Event()

    async def stop(self, cause: Cause) -> bool:
        run = self._run
        if run.finished or (self._stopping and not run.interrupted):
            return True
        if not self._globs or run.interrupted or not (self._has_delivered or self._has_begun()):
            return False
        run.cause, run.stop_asked = run.cause or cause, True
        log_removal("stopping the job in", run.pod, run.job_id, cause[1] or "the scheduler asked for it")
        if denial := await containers.stop_job(self._courier.api, run.pod, stop_mark(run.cause)):
            log.warning(
                "job %d gets only its grace period for its files: %s", run.job_id, denial, extra=about(run.job_id)
            )
            return False
        self._stopping = True
        self.see()
        return True

    async def settle(self, end: RunStatus) -> RunStatus:
        self.see()
        await asyncio.wait([self._task])
        run, fetcher = self._run, state_of(self._run.pod, FETCHER).terminated
        if end.reason is EndReason.FAILED and fetcher and fetcher.exit_code:
            never_came = fetcher.exit_code == 1
            words = (
                "its files did not come in time" if never_came else f"{FETCHER}: {fetcher.message or fetcher.reason}"
            )
            return replace(end, reason=EndReason.REFUSED if never_came else EndReason.START_FAILED, message=words)
        if not self._globs or not (self._taken or job_has_started(run.pod)):
            return end
        lost = Taken("", "the pod ended before the agent had fetched the files")
        taken = {folder: self._taken.get(folder, lost) for folder in self._globs}
        work, checkpoint = (taken.get(folder, lost).path for folder in (WORK, CHECKPOINT))
        keep = self._files.keep if work else ()
        files = RunFiles(run.job_id, work, keep, checkpoint, f"{ROOT}/{WORK}", f"{ROOT}/{CHECKPOINT}")
        end = await self._courier.keeper.store(run.uid, files, end, self._tell)
        notes = [self._explain(folder, each) for folder, each in taken.items() if each.problem]
        if notes and end.reason is EndReason.COMPLETED:
            end = replace(end, reason=EndReason.RESULTS_NOT_STORED)
        if any(each.is_early for each in taken.values()):
            notes.append("its files were taken while it still ran, since it had not exited as its grace period ran out")
        return replace(end, message="; ".join(filter(None, [end.message, *notes])))

    async def _attend(self) -> None:
        run = self._run
        await self._trusted.wait()
        if not self._taken:
            await self._deliver()
            await self._watch()
        if self._globs:
            if self._taken or job_has_started(run.pod):
                with telling(self._tell, "its command has ended, and its files are being stored") as on_trouble:
                    await self._take_all(on_trouble)
            await self._let_go()
        await self._until_closed()

    async def _deliver(self) -> None:
        run = self._run

        def is_over() -> bool:
            return run.interrupted or self._stopping or containers.was_filled(run.pod)

        async def until_over() -> None:
            await self._until(is_over)

        async def fill() -> None:
            with telling(self._tell, "its files are being fetched") as on_trouble:
                same_user = self._mark.same_user
                await self._persist(lambda: self._courier.deliver(run, on_trouble, same_user=same_user), on_trouble)
            self._has_delivered = True

        await self._until(lambda: is_over() or bool(state_of(run.pod, FETCHER).running))
        if is_over():
            return
        try:  # A pod's status lags, so the agent before this one may have let the fetcher go.
            await until_first_ends(fill(), until_over())
        except Exception as error:  # Even a fault of Berth's must end the run, or it would hold its room for ever.
            if not is_over():
                reason = EndReason.REFUSED if isinstance(error, UnavailableError) else EndReason.START_FAILED
                cause = reason, f"its files could not be fetched: {error}"
                await self._insist(lambda: self._actions.take_down(run, cause))
        self._tell("")
        self.see()

    async def _dismiss_fetcher(self) -> None:
        run = self._run

        def is_waiting() -> bool:
            has_files = self._has_delivered or containers.was_filled(run.pod)
            return has_files and bool(state_of(run.pod, FETCHER).running) and not (run.interrupted or self._stopping)

        while True:
            await self._until(is_waiting)
            with contextlib.suppress(UnavailableError):
                await Pipe(self._courier.api, run.pod, FETCHER).tell("done")
            await self._until(lambda: not is_waiting(), _LONGEST_PAUSE_SECONDS)

    async def _watch(self) -> None:
        """Return when the job's containers have ended, or the pod is being deleted."""
        run = self._run

        def is_ending() -> bool:
            return run.finished or run.interrupted or self._stopping

        limit = self._mark.time_limit
        patience = limit + _GIVE_UP_SECONDS if limit else None  # Its image may never come.
        if await self._until(lambda: is_ending() or bool(containers.first_start(run.pod)), patience):
            # The node's clock counts only after a restart, and then against the cluster's, never the agent's.
            left: float | None = limit or None
            if limit and not self._has_delivered:
                left = containers.first_start(run.pod) + limit - self._courier.api.cluster_time()
            await self._until(lambda: is_ending() or self._has_overrun(), left)
        if not is_ending():
            await self._insist(lambda: self._actions.stop(run, OUT_OF_TIME))
        # A pod's status lags, and shows whether the job has started only once it shows the waiter.
        if self._stopping and not await self._until(lambda: run.interrupted or self._has_begun(), _STATUS_SECONDS):
            await self._insist(lambda: self._actions.take_down(run, run.cause))
        if self._stopping:
            spec = run.pod.spec  # A kubelet stops them one after another.
            seconds = spec.termination_grace_period_seconds * len(spec.containers) + _KUBELET_SECONDS
            if not await self._until(lambda: run.interrupted or not containers.job_is_running(run.pod), seconds):
                await self._insist(lambda: self._actions.take_down(run, run.cause))
        await self._until(is_ending)

    async def _take_all(self, on_trouble: Tell) -> None:
        run = self._run
        if run.interrupted and containers.job_is_running(run.pod):
            metadata = run.pod.metadata
            grace = metadata.deletion_grace_period_seconds or 0
            left = metadata.deletion_timestamp.timestamp() - time.time() if metadata.deletion_timestamp else grace
            on_trouble("")
            self._tell("its pod is being deleted")
            try:
                async with asyncio.timeout(min(left, grace) - grace * _GRACE_KEPT):
                    await containers.wait_for_exit(self._courier.api, run.pod)
            except TimeoutError:
                await self._take(on_trouble, is_early=True)
                await containers.wait_for_exit(self._courier.api, run.pod)
        await self._take(on_trouble, is_early=False)

    async def _take(self, on_trouble: Tell, *, is_early: bool) -> None:
        """The checkpoint goes first, in case there is no time for both."""
        run = self._run
        for folder, globs in self._globs.items():
            if (earlier := self._taken.get(folder)) and (is_early or not earlier.is_early):
                continue

            async def take(folder: str = folder, globs: Globs = globs) -> None:
                taken = await self._courier.take(run, folder, globs)
                is_useless = folder == CHECKPOINT and taken.problem  # A part of one must not replace a whole one.
                self._taken[folder] = Taken("" if is_useless else taken.path, taken.problem, is_early)

            try:
                await self._persist(take, on_trouble)
            except UnavailableError as error:
                self._taken = dict.fromkeys(self._globs, Taken("", str(error))) | self._taken
            result = Result(run.pod, run.job_id, run.node, run.shape, run.status)
            await asyncio.to_thread(
                self._courier.holdings.record, Holding(result, self._taken, run.finished, run.cause)
            )

    async def _let_go(self) -> None:
        run = self._run
        with contextlib.suppress(UnavailableError):
            await Pipe(self._courier.api, run.pod, WAITER).tell("done")
        if run.finished and OUTLASTING not in run.pod.metadata.annotations:
            await asyncio.sleep(_KUBELET_SECONDS)  # It ends by itself, which keeps its log for as long as is needed.
        if not run.interrupted:
            await self._insist(lambda: self._actions.take_down(run, run.cause))

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            for name in (FETCHER, WAITER):
                if state_of(self._run.pod, name).running:
                    with contextlib.suppress(UnavailableError):
                        await Pipe(self._courier.api, self._run.pod, name).tell("alive")

    async def _persist(self, work: Callable[[], Awaitable[None]], on_trouble: Tell) -> None:
        pause, give_up_at = _FIRST_PAUSE_SECONDS, math.inf
        while True:
            try:
                return await work()
            except UnavailableError as error:
                if time.monotonic() > give_up_at and self._trusted.is_set():
                    raise
                give_up_at = min(give_up_at, time.monotonic() + _GIVE_UP_SECONDS)
                on_trouble(str(error))
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            if not self._trusted.is_set():
                await self._trusted.wait()
                give_up_at = math.inf

    async def _insist(self, work: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                return await work()
            except UnavailableError as error:
                log.warning("ending the run of job %d: %s", self._run.job_id, error, extra=about(self._run.job_id))
            await asyncio.sleep(_LONGEST_PAUSE_SECONDS)
            await self._trusted.wait()

    async def _until(self, condition: Callable[[], bool], seconds: float | None = None) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await self._changed.wait()
        return condition()

    async def _until_closed(self) -> None:
        await self._until(lambda: self._run.ending is not None)

    def _has_overrun(self) -> bool:
        """The kubelet has then ended it, and it may have exited with 0."""
        limit = self._mark.time_limit
        return bool(limit) and containers.longest_life(self._run.pod) >= limit + PROBE_DELAY_SECONDS

    def _has_begun(self) -> bool:
        return bool(state_of(self._run.pod, WAITER).running) or job_has_started(self._run.pod)

    def _tell(self, note: str) -> None:
        self._tracker.show_note(self._run, note)

    def _explain(self, folder: str, taken: Taken) -> str:
        remedy = f"; {_UNREADABLE}" if "Permission denied" in taken.problem and not self._mark.same_user else ""
        if folder == CHECKPOINT:
            return f"its checkpoint was lost: {taken.problem}{remedy}"
        return f"{'some of ' if taken.path else ''}its results were lost: {taken.problem}{remedy}"


def _read_marks(annotations: dict[str, str]) -> tuple[FileMark, FileSettings]:
    try:
        return msgspec.json.decode(annotations[FILES], type=FileMark), read_files(annotations) or FileSettings()
    except (msgspec.DecodeError, InputError):  # Someone has edited them. All that it left may be wanted.
        return FileMark(0, same_user=False), FileSettings(keep=("**",))
