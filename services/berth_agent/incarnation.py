"""Makes sure that one agent at a time uses a cluster's state folder, and gives each start an incarnation number."""

import contextlib
import fcntl
import json
import time
from collections.abc import Iterator
from pathlib import Path

from berth_connectors.durable import write_atomically
from berth_core.errors import InputError

_FORMAT = 1


@contextlib.contextmanager
def new_incarnation(folder: Path) -> Iterator[int]:
    """Yield an incarnation above that of every earlier agent, also of one that kept its state elsewhere."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(folder / "agent.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another agent is using {folder}. Stop it first, or use another state folder.") from None
        yield next_incarnation(folder)


def next_incarnation(folder: Path) -> int:
    """For the agent that holds the folder."""
    record = folder / "agent.json"
    incarnation = max(time.time_ns() // 1000, _last_incarnation(record) + 1)
    write_atomically(record, json.dumps({"format": _FORMAT, "incarnation": incarnation}).encode())
    return incarnation


def _last_incarnation(record: Path) -> int:
    try:
        stored = json.loads(record.read_text())
        version, incarnation = int(stored["format"]), int(stored.get("incarnation", 0))
    except FileNotFoundError:
        return 0
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{record} is damaged. Delete it, and start the agent again.") from None
    if version > _FORMAT:
        raise InputError(f"{record} has format {version}, and this Berth reads formats up to {_FORMAT}. Upgrade Berth.")
    return incarnation
