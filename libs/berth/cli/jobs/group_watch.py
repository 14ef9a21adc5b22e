"""`berth watch` on a group: a bar for people, its members' events for scripts, and an end when the group has one."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress

from berth import Client, InvalidRequestError, Job, JobEvent
from berth._types import JobFilter
from berth.cli.jobs.views.groups import describe_counts
from berth.cli.jobs.views.jobs import describe_end, noun
from berth.cli.jobs.views.progress import progress_bar
from berth.cli.output import tell

# The group's end comes on another stream than its members' events, and can overtake the last of them.
_QUIET_SECONDS = 0.5
_OVERDUE_SECONDS = 5.0
_BACKLOG = 10_000

_Inbox = queue.Queue[JobEvent | Job | Exception]


def watch_group(
    client: Client, where: JobFilter, cursor: str, report: Callable[[JobEvent], None], *, wants_events: bool
) -> None:
    group_id = str(where["group"])
    if client.get(group_id).group is None:
        raise InvalidRequestError(f'{group_id} is not a group; "berth watch {group_id}" follows it', "NOT_A_GROUP")
    on_screen = sys.stdout.isatty()
    if on_screen and sys.stderr.isatty() and not wants_events and where.keys() == {"group"}:
        with progress_bar(client, [group_id]):
            job = client.wait(group_id)
    else:
        with nullcontext() if on_screen else progress_bar(client, [group_id]):
            job = _report_members(client, where, cursor, report)
    if job.state == "succeeded" and job.group:
        tell(f"{noun(job)} {job.id} succeeded ({describe_counts(job.group.counts)})")
    else:
        tell(describe_end(job))


def _report_members(client: Client, where: JobFilter, cursor: str, report: Callable[[JobEvent], None]) -> Job:
    group_id = str(where["group"])
    events = client.watch(cursor=cursor, **where)
    # Counted once the watch is under way, so at least this many ends are to come, unless a filter hides them.
    ends_due = _unfinished(client.get(group_id)) if where.keys() == {"group"} else 0
    inbox: _Inbox = queue.Queue(_BACKLOG)
    for source in (events, map(client.wait, [group_id])):
        threading.Thread(target=_forward, args=(source, inbox), daemon=True).start()
    ended: Job | None = None
    with suppress(queue.Empty):
        while True:
            patience = _OVERDUE_SECONDS if ends_due > 0 else _QUIET_SECONDS
            item = inbox.get(timeout=patience if ended else None)
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Job):
                ended = item
            else:
                ends_due -= item.state.is_final
                cursor = item.cursor
                report(item)
    assert ended
    report(JobEvent(job_id=ended.id, state=ended.state, cursor=cursor))
    return ended


def _forward(source: Iterable[JobEvent | Job], inbox: _Inbox) -> None:
    try:
        for item in source:
            inbox.put(item)
    except Exception as error:
        inbox.put(error)


def _unfinished(job: Job) -> int:
    return sum(count for state, count in job.group.counts.items() if not state.is_final) if job.group else 0
