"""Copies containers' output from the kubelet into a run's one log file, and reads it from there."""

import asyncio
import contextlib
import logging
import re
from collections.abc import AsyncIterator, Mapping

from berth_api.v1.run_logs_pb2 import LogQuery, RunLog
from berth_connectors.kubernetes.client.api import Api, Reply
from berth_connectors.kubernetes.pods.added_containers import own_containers
from berth_connectors.kubernetes.runs.log_files import Line, LogFiles
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.run_logs import AWAY
from berth_core.errors import UnavailableError
from berth_core.model import Phase
from berth_runtime.tasks import Background
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_COPIES_AT_ONCE = 16
_SILENCE_SECONDS = 5.0
_STOP_DELAY_SECONDS = 2.0
_POLL_SECONDS = 0.05
_RECONNECT_SECONDS = 1.0
_LINE = re.compile(rb"^(\d{4}-\d\d-\d\dT\S+) (.*\n?)", re.MULTILINE)


class Logs:
    def __init__(self, api: Api, files: LogFiles, background: Background) -> None:
        self._api = api
        self._files = files
        self._background = background
        self._copying = asyncio.Semaphore(_COPIES_AT_ONCE)
        self._followers: dict[str, asyncio.Task[None]] = {}
        self._last_copies: dict[str, asyncio.Task[bool]] = {}

    async def read(self, uid: str, run: Run | None, offset: int, follow: bool) -> AsyncIterator[bytes]:
        if run is not None and follow and not _is_over(run):
            self.follow(run)
            while not _is_over(run):
                if piece := await asyncio.to_thread(self._files.read, uid, offset):
                    offset += len(piece)
                    yield piece
                else:
                    await asyncio.sleep(_POLL_SECONDS)
        # A long log is read in many calls, and only the one that reaches its end needs to ask the kubelet for more.
        while piece := await asyncio.to_thread(self._files.read, uid, offset):
            offset += len(piece)
            yield piece
        if run is not None:
            await (asyncio.shield(self.save(run)) if _is_over(run) else self._copy_all(run))
        while piece := await asyncio.to_thread(self._files.read, uid, offset):
            offset += len(piece)
            yield piece

    async def collect(self, query: LogQuery, runs: Mapping[str, Run], seconds: float) -> list[RunLog]:
        known = {uid: runs[uid] for uid in query.uids if uid in runs}
        live = {uid for uid, run in known.items() if not _is_over(run)}
        copies = {
            uid: self._background.start(self._copy_all(run)) if uid in live else self.save(run)
            for uid, run in known.items()
        }
        if copies:
            await asyncio.wait(copies.values(), timeout=seconds)
        behind = {uid for uid, copy in copies.items() if not _has_worked(copy)}
        return await asyncio.to_thread(
            lambda: [
                AWAY if uid in behind else self._files.look_at(uid, query.most_bytes, is_growing=uid in live)
                for uid in query.uids
            ]
        )

    async def prepare_for_deletion(self, run: Run) -> None:
        """Call before a live pod is deleted: its kubelet drops the log as soon as the containers have stopped."""
        if _started(run):
            self.follow(run)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._copy_all(run), _STOP_DELAY_SECONDS)

    def save(self, run: Run) -> asyncio.Task[bool]:
        """Copy the rest of an ended run's log, unless that is done or under way. The task says whether it worked."""
        task = self._last_copies.get(run.uid)
        if task is None or (task.done() and not _has_worked(task)):
            task = self._last_copies[run.uid] = self._background.start(self._copy_last(run))
        return task

    async def retire(self, run: Run) -> None:
        self._last_copies.pop(run.uid, None)
        await asyncio.to_thread(self._files.retire, run.uid)

    def follow(self, run: Run) -> None:
        """Copy output as it comes, until the run is over."""
        if run.uid not in self._followers:
            task = self._followers[run.uid] = self._background.start(self._follow_all(run))
            task.add_done_callback(lambda _: self._followers.pop(run.uid))

    async def _follow_all(self, run: Run) -> None:
        containers = run.pod.spec.init_containers + run.pod.spec.containers
        names = [each.name for each in containers if each.name not in run.pod.file_containers]
        await asyncio.gather(*(self._follow_one(run, name) for name in names))

    async def _follow_one(self, run: Run, container: str) -> None:
        copied = None
        while not _is_over(run):
            status = next((each for each in run.pod.container_statuses if each.name == container), None)
            if status is None or not status.has_started or status == copied:
                await asyncio.sleep(_POLL_SECONDS)
                continue
            with contextlib.suppress(UnavailableError):
                if not await self._copy(run, container, follow=True):
                    return
                copied = None if status.state.running else status
            for _ in range(round(_RECONNECT_SECONDS / _POLL_SECONDS)):
                if not _is_over(run):
                    await asyncio.sleep(_POLL_SECONDS)

    async def _copy_last(self, run: Run) -> bool:
        is_whole = await self._copy_all(run)
        if follower := self._followers.get(run.uid):
            await asyncio.wait([follower], timeout=_SILENCE_SECONDS)
            follower.cancel()
        await asyncio.to_thread(self._files.sync, run.uid)
        return is_whole

    async def _copy_all(self, run: Run) -> bool:
        is_whole = True
        for container in _started(run):
            try:
                async with self._copying:
                    await self._copy(run, container, follow=False)
            except UnavailableError as error:
                log.debug("no log of job %d: %s", run.job_id, error, extra=about(run.job_id))
                is_whole = False
        return is_whole

    async def _copy(self, run: Run, container: str, *, follow: bool) -> bool:
        """Say whether the file has room for more."""
        path = f"{run.pod.path}/log?container={container}&timestamps=true&follow={str(follow).lower()}"
        prefix = b"" if container in own_containers(run.pod)[:1] else f"[{container}] ".encode()
        first, number = "", 0

        async def append(data: bytes) -> bool:
            nonlocal first, number
            # What has no timestamp is not output, but the kubelet's excuse for having none.
            lines: list[Line] = [(time.decode(), prefix + text) for time, text in _LINE.findall(data)]
            if not lines:
                return True
            first, start = first or lines[0][0], number
            number += len(lines)
            return await asyncio.to_thread(self._files.append, run.uid, container, first, start, lines)

        has_ended = follow or _is_over(run)
        async with self._api.stream(path, None if follow else _SILENCE_SECONDS) as response:
            if response.status in (400, 404):  # The pod or its container is no more.
                return True
            if response.status != 200:
                raise Reply(response.status, await response.read()).error()
            unfinished = b""
            async for data in response.content.iter_any():
                whole, newline, unfinished = (unfinished + data).rpartition(b"\n")
                if not await append(whole + newline):
                    return False
                if len(unfinished) > self._files.limit + 64:
                    return await append(unfinished)
            if has_ended and not response.content.total_bytes:
                await asyncio.to_thread(self._files.touch, run.uid)
        return await append(unfinished + b"\n" if prefix else unfinished) if has_ended else True


def _has_worked(copy: asyncio.Task[bool]) -> bool:
    return copy.done() and not copy.cancelled() and not copy.exception() and copy.result()


def _is_over(run: Run) -> bool:
    return run.ending is not None or run.status.phase >= Phase.ENDED


def _started(run: Run) -> list[str]:
    return [container.name for container in run.pod.container_statuses if container.has_started]
