"""The jobs of a log, with their times."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from berth.replay.job_list import Needs
from berth_core.error_text import counted, shorten
from berth_core.errors import InputError

UNKNOWN_USER = "(unknown)"
MAX_SECONDS = 2**31 - 1  # Of a run and of a time limit.
_MOST_NAMED = 5


class LoggedJob(NamedTuple):
    name: str
    user: str
    arrival: float
    run_time: float
    time_limit: int  # 0 is none.
    needs: Needs  # Of each member.
    members: int = 1  # More than one are a gang.
    priority: int | None = None


class Unusable(NamedTuple):
    line: int
    cause: str  # To follow "for".


class History(NamedTuple):
    jobs: list[LoggedJob]  # In order of arrival.
    skipped: int  # Rows.
    notes: list[str]


def collect(rows: Iterable[LoggedJob | Unusable], filename: str, notes: Sequence[str] = ()) -> History:
    jobs, lines = [], defaultdict(list)
    for row in rows:
        if isinstance(row, Unusable):
            lines[row.cause].append(str(row.line))
        else:
            jobs.append(row)
    skips = [
        f"{counted(len(some), 'row')} skipped for {cause}: line{'s' * (len(some) > 1)} {some_of(some)}."
        for cause, some in lines.items()
    ]
    if not jobs:
        raise InputError(" ".join([f"{filename} has no job that can be replayed.", *skips, "Give it a row for each."]))
    jobs.sort(key=lambda job: job.arrival)
    return History(jobs, sum(map(len, lines.values())), [*notes, *skips])


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(map(shorten, names[:_MOST_NAMED])) + (f" and {more:,} more" if more > 0 else "")
