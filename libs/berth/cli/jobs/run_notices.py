"""Tells `berth run`'s caller what the output cannot: why and how long the job waits, and that it runs elsewhere."""

import socket
import threading
from contextlib import suppress
from datetime import UTC, datetime
from typing import Self

from berth import BerthError, Client, Explanation, Job, JobState
from berth.cli.jobs.views.estimates import describe_estimate, has_moved
from berth.cli.output import harmless, tell

_FIRST_LOOK_SECONDS = 2.0
_LONGEST_PAUSE_SECONDS = 10.0


class RunNotices:
    def __init__(self, client: Client, job_id: str, has_upload: bool = False) -> None:
        self._has_upload = has_upload
        self._client = client
        self._job_id = job_id
        self._over = threading.Event()
        self._lock = threading.Lock()
        self._told: set[object] = set()
        self._estimate: datetime | None = None  # The last that was told, unless a cause for none came after it.

    def __enter__(self) -> Self:
        for task in (self._explain_waiting, self._watch_placements):
            threading.Thread(target=task, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._over.set()

    def note_place(self, job: Job) -> None:
        host = socket.gethostname().lower()
        if not self._has_upload and job.node and job.node.lower() not in (host, host.partition(".")[0]):
            self._tell_once(
                job.node,
                f'job {job.id} is on node "{job.node}" of cluster "{job.cluster}", not on this machine. '
                "Nothing is uploaded: its program and files must be there already, unless you add --upload DIR.",
            )

    def _watch_placements(self) -> None:
        # An outage is for the thread that follows the output to report.
        with suppress(BerthError, ValueError):
            for event in self._client.watch(ids=[self._job_id]):
                if event.state.is_final or self._over.is_set():
                    return
                if event.state in (JobState.PLACED, JobState.RUNNING):
                    self.note_place(self._client.get(self._job_id))

    def _explain_waiting(self) -> None:
        pause = _FIRST_LOOK_SECONDS
        while not self._over.wait(pause):
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            with suppress(BerthError, ValueError):  # gRPC raises ValueError once the client is closed.
                why = self._client.explain(self._job_id)
                if why.state is JobState.QUEUED:
                    self._tell_once(why.reason, f"job {self._job_id} is waiting: {why.summary}", why.remedy)
                    self._tell_estimate(why)
                elif "which is held up: " in why.summary:  # Its files are, on their way from or to the store.
                    self._tell_once(why.state, f"job {self._job_id}: {why.summary}")

    def _tell_estimate(self, why: Explanation) -> None:
        start, now = why.estimated_start_time, datetime.now(UTC)
        if start is None and why.estimate_note and why.estimate_note not in self._told:
            self._estimate = None
            self._tell_once(why.estimate_note, describe_estimate(why))
        elif start and (self._estimate is None or has_moved(self._estimate, start, now)):
            self._estimate = start
            self._tell_once(now, describe_estimate(why))

    def _tell_once(self, subject: object, *lines: str) -> None:
        with self._lock:
            if subject not in self._told and not self._over.is_set():
                self._told.add(subject)
                tell("\n".join(f"berth: {harmless(line)}" for line in lines if line))
