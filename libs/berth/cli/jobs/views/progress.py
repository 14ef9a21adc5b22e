"""A live bar, on a terminal, of how many jobs have ended. A group counts as its members."""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from berth import BerthError, Client, JobState
from berth._waiting import OnEnd
from berth.cli.jobs.views.groups import describe_counts

_POLL_SECONDS = 0.4


@contextmanager
def progress_bar(client: Client, ids: Sequence[str]) -> Iterator[OnEnd | None]:
    """Yield what to call as each job ends. Groups are polled, which costs the same however many members they have."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    columns = ("Jobs ended", BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task("", total=len(ids))
        tally = _Tally(
            ids, lambda ended, total, text: progress.update(task, completed=ended, total=total, description=text)
        )
        threading.Thread(target=tally.poll, args=(client,), daemon=True).start()
        try:
            yield tally.note_end
        finally:
            tally.over.set()


class _Tally:
    def __init__(self, ids: Sequence[str], show: Callable[[int, int, str], None]) -> None:
        self.over = threading.Event()
        self._ids = ids
        self._show = show
        self._lock = threading.Lock()
        self._ended: dict[str, JobState] = {}
        self._members: dict[str, Counter[JobState]] = {}

    def note_end(self, job_id: str, state: JobState) -> None:
        with self._lock:
            self._ended[job_id] = state

    def poll(self, client: Client) -> None:
        open_groups = self._ids
        while not self.over.is_set():
            # An outage is for the caller's own wait to report. gRPC raises ValueError once the client is closed.
            with suppress(BerthError, ValueError):
                groups = list(client.list(ids=open_groups, groups=True))
                self._members |= {job.id: Counter(job.group.counts) for job in groups if job.group}
                open_groups = [job.id for job in groups if job.group and not job.state.is_final]
            self._draw()
            self.over.wait(_POLL_SECONDS)

    def _draw(self) -> None:
        with self._lock:
            counts = Counter(state for job_id, state in self._ended.items() if job_id not in self._members)
        total = len(self._ids) - len(self._members)
        for members in self._members.values():
            counts += members
            total += members.total()
        ended = sum(count for state, count in counts.items() if state.is_final)
        self._show(ended, total, describe_counts({state: counts[state] for state in JobState}))
