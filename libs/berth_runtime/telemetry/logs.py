"""A service's log: one JSON object a line, or plain text on a terminal."""

import json
import logging
import os
import sys
from collections import OrderedDict
from collections.abc import Mapping
from datetime import UTC, datetime

from berth_core.errors import InputError
from berth_runtime.disk import is_disk_full

_IDS = ("job_id", "trace_id")
_TRACES_REMEMBERED = 20_000
_traceparents: OrderedDict[int, str] = OrderedDict()


def remember_traces(traceparents: Mapping[int, str]) -> None:
    """For later lines about these jobs, from code that knows only their ids."""
    _traceparents.update(traceparents)
    while len(_traceparents) > _TRACES_REMEMBERED:
        _traceparents.popitem(last=False)


def about(job_id: int, traceparent: str = "") -> dict[str, str]:
    """Return the `extra` of a line about a job."""
    return {"job_id": str(job_id), "trace_id": (traceparent or _traceparents.get(job_id, ""))[3:35]}


def start_logging(service: str, cluster: str = "") -> None:
    style = os.environ.get("BERTH_LOG_FORMAT") or ("text" if sys.stderr.isatty() else "json")
    if style not in ("json", "text"):
        raise InputError(f'BERTH_LOG_FORMAT is "{style}". Set it to json or text.')
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(service, cluster) if style == "json" else _Text(service))
    handler.addFilter(_name_full_disk)
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    logging.captureWarnings(True)


def _name_full_disk(record: logging.LogRecord) -> bool:
    """A full disk is no fault in the code, so its line gets the cause in place of a stack."""
    if record.exc_info and is_disk_full(record.exc_info[1]):
        record.msg, record.args = f"{record.getMessage()} (the disk is full; free some space)", ()
        record.exc_info = record.exc_text = None
    return True


class _Json(logging.Formatter):
    def __init__(self, service: str, cluster: str) -> None:
        super().__init__()
        self._source = {"service": service} | ({"cluster": cluster} if cluster else {})

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            **self._source,
            "message": record.getMessage(),
            **_ids(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service} %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = "".join(f" {name}={value}" for name, value in _ids(record).items())
        return _printable(super().formatMessage(record) + ids)


def readable(line: str) -> str:
    """Return the message of a JSON line, and any other line as it is."""
    try:
        return _printable(json.loads(line)["message"])
    except (ValueError, KeyError, TypeError):
        return line


def _ids(record: logging.LogRecord) -> dict[str, str]:
    return {name: value for name in _IDS if (value := getattr(record, name, ""))}


def _printable(text: str) -> str:
    """A user's text must neither begin a line of its own nor steer the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
