"""Reads CSV with arrival and run times, in Berth's columns or in those of Alibaba's trace."""

from berth.replay.job_list import read_name, read_needs, read_rows, share_notes
from berth.replay.timed.history import MAX_SECONDS, UNKNOWN_USER, History, LoggedJob, Unusable, collect
from berth_core.errors import InputError
from berth_core.jobspec.annotations import MAX_GANG_SIZE
from berth_core.model import MAX_PRIORITY
from berth_core.syntax.csv_tables import Row

_OWN = ("arrival_time", "run_time")
_ALIBABA = ("creation_time", "deletion_time", "scheduled_time")


def read_job_table(content: bytes, filename: str, *, shared_gpus: bool = False) -> History:
    rows = read_rows(content, filename, required=("name", "cpu_milli"))
    columns, notes = rows[0].cells, share_notes(rows, shared_gpus=shared_gpus)
    unused = ["qos", "pod_phase"]
    if all(column in columns for column in _OWN):
        times = _OWN
        unused += _ALIBABA
    elif all(column in columns for column in _ALIBABA[:2]):
        times = "creation_time", "deletion_time"
        start = "scheduled_time" if "scheduled_time" in columns else "creation_time"
        notes.append(f"a job arrives at its creation_time, and runs for as long as from {start} to deletion_time.")
        unused += _OWN
    else:
        raise InputError(
            f"{filename}: a timed replay needs to know when each job arrives and how long it runs; add the columns "
            "arrival_time and run_time, or creation_time and deletion_time, in seconds"
        )
    if unused := [column for column in unused if column in columns]:
        notes.append(f"this is not used: {', '.join(unused)}.")
    return collect((_read_row(row, *times, shared_gpus=shared_gpus) for row in rows), filename, notes)


def _read_row(row: Row, arrival: str, end: str, *, shared_gpus: bool) -> LoggedJob | Unusable:
    start = None if end == "run_time" else "scheduled_time" if "scheduled_time" in row.cells else arrival
    if missing := next((column for column in (arrival, start, end) if column and not row.text(column)), None):
        return Unusable(row.line, f"having no {missing}")
    run_time = row.integer(end) - (row.integer(start) if start else 0)
    if run_time <= 0:
        return Unusable(row.line, "having no run time")
    return LoggedJob(
        name=read_name(row),
        user=row.text("user") or UNKNOWN_USER,
        arrival=row.integer(arrival),
        run_time=run_time,
        time_limit=_within(row, "time_limit", 0, MAX_SECONDS) or 0,
        needs=read_needs(row, default_memory_mib=0, shared_gpus=shared_gpus),
        members=_within(row, "members", 1, MAX_GANG_SIZE) or 1,
        priority=_within(row, "priority", 0, MAX_PRIORITY),
    )


def _within(row: Row, column: str, lowest: int, highest: int) -> int | None:
    if not row.text(column):
        return None
    if not lowest <= (number := row.integer(column)) <= highest:
        raise row.error(column, f"write a number from {lowest} to {highest}, or nothing")
    return number
