"""Follows all of an executor's jobs on one stream, ends their futures, and cancels the jobs that nobody waits for."""

import atexit
import dataclasses
import logging
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

from berth._client import Client
from berth._errors import AccessDeniedError, BerthError, OverloadedError, SubmitUnknownError, UnavailableError
from berth._executor.futures import JobFuture
from berth._executor.outcomes import outcome
from berth._requests import new_request_id
from berth._types import JobSpec, JobState

_LABEL = "berth-executor"
_FETCHES_AT_ONCE = 4
_PAUSE_SECONDS = 1.0
_WATCHED = [state for state in JobState if state.is_final or state is JobState.RUNNING]
_PASSING = (UnavailableError, OverloadedError)

_log = logging.getLogger("berth")


class Watcher:
    """It owns the client, since only closing that ends a watch. Its threads start with the first job."""

    def __init__(self, client: Client) -> None:
        self.client = client
        self._name = new_request_id()
        self._pid = os.getpid()
        # Held from a submit until its futures are known, so that no event comes too early to be understood.
        self._submitting = threading.RLock()
        self._changed = threading.Condition()  # It guards the next five, and is never held for long.
        self._futures: dict[str, JobFuture] = {}
        self._unwanted: list[str] = []
        self._in_doubt: list[tuple[JobSpec, str]] = []  # Submits that were broken off, with their request ids.
        self._submits = 0
        self._closing = False
        self._keeper: threading.Thread | None = None
        self._watching = False
        self._closed = threading.Event()
        self._fetchers = ThreadPoolExecutor(_FETCHES_AT_ONCE, "berth-results")

    def check_open(self) -> None:
        if self._closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def submit(self, job: JobSpec, classes: Sequence[type]) -> tuple[str, list[JobFuture]]:
        """Return the id, and a future for the job or for each member."""
        job, request_id = dataclasses.replace(job, labels={**job.labels, _LABEL: self._name}), new_request_id()
        with self._submitting:
            with self._changed:
                self.check_open()
                self._start()
                self._submits += 1
            job_id, futures = "", list[JobFuture]()
            try:
                job_id = self.client.submit(job, request_id=request_id)
                ids = [job_id]
                if job.group:
                    ids = [each.id for each in sorted(self.client.list(group=job_id), key=lambda each: each.index or 0)]
                for each in ids:
                    futures.append(future := JobFuture(each, classes, in_sweep=bool(job.group)))
                    with self._changed:
                        self._futures[each] = future
                    future.add_done_callback(self._forget)
                return job_id, futures
            except BaseException as error:
                if job_id:
                    self._stop(job_id)
                    self.abandon(job_id, futures)
                elif isinstance(error, SubmitUnknownError) or not isinstance(error, Exception):
                    with self._changed:
                        self._in_doubt.append((job, request_id))
                raise
            finally:
                with self._changed:
                    self._submits -= 1
                    self._changed.notify()

    def abandon(self, sweep: str, futures: Sequence[JobFuture]) -> None:
        if any(future.needs_stop for future in futures):
            self._stop(sweep)
        for future in futures:
            future.needs_stop = False
            future.abandon()

    def unfinished(self) -> list[JobFuture]:
        with self._changed:
            return [*self._futures.values()]

    def close_when_idle(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()
            if self._keeper is None:
                self.client.close()
                self._closed.set()

    def wait_until_closed(self) -> None:
        self._closed.wait()

    def abort(self) -> None:
        """Cancel all that is unfinished, and return once the mesh knows."""
        if os.getpid() != self._pid:  # A forked child is leaving.
            return
        self.close_when_idle()
        for future in reversed(self.unfinished()):  # Or the last would start in the room of the first.
            future.abandon()
        self.wait_until_closed()

    def _start(self) -> None:
        if self._keeper is None:
            self._keeper = threading.Thread(target=self._keep, name="berth-cancels", daemon=True)
            self._keeper.start()
            atexit.register(self.abort)
        if not self._watching:
            self._watching = True
            threading.Thread(target=self._watch, name="berth-watch", daemon=True).start()

    def _stop(self, job_id: str) -> None:
        with self._changed:
            self._unwanted.append(job_id)
            self._changed.notify()

    def _forget(self, future: Future[Any]) -> None:
        assert isinstance(future, JobFuture)
        with self._changed:
            del self._futures[future.job_id]
            if future.needs_stop:
                self._unwanted.append(future.job_id)
            self._changed.notify()

    def _keep(self) -> None:
        """Send the cancels, many in a call, and close when nothing is left to do."""

        def is_due() -> bool:
            return bool(self._unwanted or self._in_doubt) or (self._closing and not (self._futures or self._submits))

        try:
            while True:
                with self._changed:
                    self._changed.wait_for(is_due)
                    ids, in_doubt, self._unwanted, self._in_doubt = self._unwanted, self._in_doubt, [], []
                if not (ids or in_doubt):
                    break
                self._cancel(ids, in_doubt)
            self.client.close()
            self._fetchers.shutdown()
        finally:
            self._closed.set()
            atexit.unregister(self.abort)

    def _cancel(self, ids: list[str], in_doubt: list[tuple[JobSpec, str]]) -> None:
        while True:
            try:
                # Only a repeat tells for certain what a broken submit has stored, or is about to.
                found = [self.client.submit_many([job], request_id=request).ids[0] for job, request in in_doubt]
                self.client.cancel([*ids, *found], reason="its executor no longer waits for it")
                return
            except BerthError as error:
                if self._closing or not isinstance(error, _PASSING):
                    _log.warning("jobs with the label %s=%s may go on running: %s", _LABEL, self._name, error)
                    return
                self._closed.wait(_PAUSE_SECONDS)

    def _watch(self) -> None:
        """The jobs outlast any outage, so this does too."""
        while not self._closed.is_set():
            try:
                with closing(self.client.watch(label_selector=f"{_LABEL}={self._name}", states=_WATCHED)) as events:
                    with self._submitting:
                        ids = [future.job_id for future in self.unfinished()]
                    states = {job.id: job.state for job in self.client.list(ids=ids)}
                    for job_id in ids:
                        self._note(job_id, states.get(job_id, JobState.FAILED))  # A fetch will say that it is gone.
                    for event in events:
                        self._note(event.job_id, event.state)
            except Exception as error:
                if isinstance(error, BerthError) and not isinstance(error, AccessDeniedError):
                    _log.info("watching the executor's jobs again, after: %s", error)
                    self._closed.wait(_PAUSE_SECONDS)
                    continue
                with self._submitting:
                    self._watching, futures = False, self.unfinished()
                for future in futures:
                    future.finish(error)
                return

    def _note(self, job_id: str, state: JobState) -> None:
        with self._submitting:
            future = self._futures.get(job_id)
        if future and state is JobState.RUNNING:
            future.start()
        elif future and state.is_final and future.needs_stop:
            future.needs_stop = False
            future.start()
            self._fetchers.submit(self._fetch, future, state)

    def _fetch(self, future: JobFuture, state: JobState) -> None:
        while not future.done():
            try:
                found = outcome(self.client, future.job_id, state, future.classes)
            except _PASSING:
                self._closed.wait(_PAUSE_SECONDS)
                continue
            except BaseException as error:
                found = error
            future.finish(found)
