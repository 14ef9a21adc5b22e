"""The `concurrent.futures` interface to a mesh."""

import concurrent.futures
import copy
import dataclasses
import functools
import itertools
import os
import re
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from berth import _requests
from berth._client import Client
from berth._executor import on_node
from berth._executor.futures import JobFuture
from berth._executor.outcomes import OUTCOME
from berth._executor.shipping import SCRIPT, Batch, ship
from berth._executor.watcher import Watcher
from berth._messages import as_list, refusal, wrong_type
from berth._types import GroupSpec, JobSpec, Text
from berth_core.jobspec.files import UPLOAD

P = ParamSpec("P")
T = TypeVar("T")

_OWN_PYTHON_IF_THERE = 'if [ -x "$0" ]; then exec "$0" "$@"; else exec python3 "$@"; fi'


class Executor(concurrent.futures.Executor):
    """Runs Python calls as jobs: `submit` makes one job, and `map` one sweep, of which `parallelism` run at once.

    `job` has the settings of every job. Its `command` starts Python on the node, and the modules in its `upload` can be
    imported there. `client` says which mesh, and stays open. Results are unpickled here, so trust the nodes.
    """

    def __init__(self, job: JobSpec | None = None, *, parallelism: int = 0, client: Client | None = None) -> None:
        self._job = JobSpec() if job is None else job
        _requests.submit_jobs([self._job], None, _requests.Uploads())  # It names a field of the wrong type.
        if self._job.group:
            raise refusal("group", "an executor makes its own sweeps; leave it out, and give the executor parallelism")
        if self._job.working_dir:
            raise refusal("working_dir", "a call starts in a folder of its own; name yours as the upload")
        if not isinstance(parallelism, int) or parallelism < 0:
            raise ValueError("parallelism must be a whole number from 1, or 0 for all at once")
        if not isinstance(client, Client | None):
            raise wrong_type("client", "a Client", client)
        own = Client() if client is None else copy.copy(client)
        own._transport = own._transport.another()
        self._parallelism = parallelism
        self._watcher = Watcher(own)
        weakref.finalize(self, self._watcher.close_when_idle)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> concurrent.futures.Future[T]:
        """Store a job that calls `fn`, and return its future, which also has a `job_id`."""
        _, (future,) = self._submit(fn, [[(args, kwargs)]], as_sweep=False)
        return future

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Store a sweep with a member for each `chunksize` calls, and return an iterator of the values, in order.

        If the iterator raises, or is dropped half way, the rest of the sweep is cancelled.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1.")
        deadline = None if timeout is None else time.monotonic() + timeout
        calls: Iterator[tuple[Any, dict[str, object]]] = ((args, {}) for args in zip(*iterables, strict=False))
        sweep, futures = self._submit(fn, iter(lambda: [*itertools.islice(calls, chunksize)], []), as_sweep=True)
        return _values(self._watcher, sweep, deque(futures), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more calls. `cancel_futures` cancels those that have not started, and Ctrl-C in the wait, all."""
        try:
            self._watcher.close_when_idle()
            if cancel_futures:
                for future in reversed(self._watcher.unfinished()):
                    future.cancel()
            if wait:
                self._watcher.wait_until_closed()
        except KeyboardInterrupt:
            self._watcher.abort()
            raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind and issubclass(kind, KeyboardInterrupt):  # A terminal's Ctrl-C would have reached a pool's processes.
            self._watcher.abort()
        self.shutdown()

    def _submit(self, fn: Callable[..., Any], batches: Iterable[Batch], as_sweep: bool) -> tuple[str, list[JobFuture]]:
        self._watcher.check_open()
        if not callable(fn):
            raise wrong_type("fn", "a function", fn)
        job = self._job
        folder = None if job.upload is None else os.fsdecode(job.upload)
        shipment = ship(self._watcher.client._transport.call, fn, batches, folder)
        if not shipment.size:
            return "", []
        job = dataclasses.replace(
            job,
            command=[*(job.command or _default_python(job)), "-u", SCRIPT, on_node.python_version()],
            name=job.name or _name(fn),
            upload=None,
            annotations={**job.annotations, UPLOAD: shipment.digest},
            keep=[*as_list(job.keep, "keep"), OUTCOME],
            group=GroupSpec(shipment.size, parallelism=self._parallelism) if as_sweep else None,
        )
        return self._watcher.submit(job, shipment.classes)


def _values(watcher: Watcher, sweep: str, futures: deque[JobFuture], deadline: float | None) -> Iterator[Any]:
    try:
        while futures:
            yield from futures[0].result(None if deadline is None else deadline - time.monotonic())
            futures.popleft()
    finally:
        watcher.abandon(sweep, futures)


def _default_python(job: JobSpec) -> list[Text]:
    return ["python3"] if job.image else ["sh", "-c", _OWN_PYTHON_IF_THERE, sys.executable]


def _name(fn: object) -> str:
    while isinstance(fn, functools.partial):
        fn = fn.func
    return re.sub(r"[^A-Za-z0-9]+", "-", str(getattr(fn, "__name__", type(fn).__name__)))[:50].strip("-") or "call"
