"""Reads a log in the Standard Workload Format of the Parallel Workloads Archive."""

import gzip
import io
import math
import re
import zlib

from berth.replay.job_list import Needs
from berth.replay.timed.history import MAX_SECONDS, UNKNOWN_USER, History, LoggedJob, Unusable, collect
from berth_core.errors import InputError
from berth_core.syntax.yaml_json import decode_text

MAX_UNPACKED_BYTES = 256 * 2**20

_FIELDS = 18
_NUMBER = re.compile(r"-?[0-9]{1,15}(?:\.[0-9]*)?")
_PARTS_OF_A_JOB = (2, 3, 4)  # Statuses of the extra rows of a job that was stopped and resumed.


def read_swf(content: bytes, filename: str, *, gangs: bool) -> History:
    if filename.lower().endswith(".gz"):
        try:
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_UNPACKED_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{filename} cannot be unpacked: {error}. Fetch it again, or rename it.") from None
        if len(content) > MAX_UNPACKED_BYTES:
            raise InputError(f"{filename} unpacks to over {MAX_UNPACKED_BYTES >> 20} MiB. Unpack it with gunzip first.")
    try:
        text = decode_text(content, filename)
    except InputError:  # The format names no encoding, and an old log's comments may be in any.
        text = decode_text(re.sub(rb";[^\r\n]*", b";", content), filename)
    rows = (line.partition(";")[0].split() for line in text.split("\n"))
    return collect((_read_row(line, cells, gangs) for line, cells in enumerate(rows, 1) if cells), filename)


def _read_row(line: int, cells: list[str], gangs: bool) -> LoggedJob | Unusable:
    if len(cells) != _FIELDS:
        return Unusable(line, f"not having {_FIELDS} fields")
    numbers = [cells[column - 1] for column in (1, 2, 4, 5, 8, 9, 11)]
    if not all(map(_NUMBER.fullmatch, numbers)):
        return Unusable(line, "a field that is not a number")
    _, arrival, run_time, allocated, requested, estimate, status = map(float, numbers)
    processors = math.ceil(requested if requested > 0 else allocated)
    if status in _PARTS_OF_A_JOB:
        return Unusable(line, "being only a part of a job")
    if arrival < 0:
        return Unusable(line, "having no arrival time")
    if run_time <= 0:
        return Unusable(line, "having no run time")
    if processors <= 0:
        return Unusable(line, "having no processors")
    return LoggedJob(
        name=cells[0],
        user=UNKNOWN_USER if cells[11] == "-1" else cells[11],
        arrival=arrival,
        run_time=run_time,
        time_limit=min(math.ceil(max(estimate, 0)), MAX_SECONDS),
        needs=Needs(1000 if gangs else 1000 * processors, 0, 0, ()),
        members=processors if gangs else 1,
    )
