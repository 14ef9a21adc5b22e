"""Stops a mesh from outside. Process ids get reused, so each process is identified before it is signalled."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress

import psutil

from berth.supervisor import lock
from berth.supervisor.files import MeshDir
from berth.supervisor.services import STOP_GRACE_SECONDS
from berth_core.errors import InputError

_SUPERVISOR_GRACE_SECONDS = 2 * STOP_GRACE_SECONDS
_KILL_SECONDS = 10


def stop_mesh(folder: MeshDir) -> bool:
    """Wait until no service runs. Return whether any did."""
    if not folder.lock.exists():
        return False
    was_running = False
    deadline = time.monotonic() + _KILL_SECONDS
    while (held_lock := lock.acquire(folder.lock)) is None:
        if supervisor := lock_holder(folder):
            was_running = True
            _end(supervisor, grace=_SUPERVISOR_GRACE_SECONDS)
        elif time.monotonic() > deadline:
            raise InputError(f"the mesh in {folder.path} belongs to another user or container; stop it from there")
    try:
        return end_leftovers(folder) or was_running
    finally:
        os.close(held_lock)


def end_leftovers(folder: MeshDir) -> bool:
    """With the lock held, clear what a killed supervisor left. Return whether a service still ran."""
    try:
        pids = json.loads(folder.pids.read_bytes()).values()
    except (FileNotFoundError, ValueError):
        pids = []
    leftovers = [process for pid in pids if (process := _service_of(folder, pid))]
    for process in leftovers:
        _end(process, grace=STOP_GRACE_SECONDS)
    folder.address.unlink(missing_ok=True)
    folder.pids.unlink(missing_ok=True)
    folder.applied.unlink(missing_ok=True)
    return bool(leftovers)


def lock_holder(folder: MeshDir) -> psutil.Process | None:
    with suppress(psutil.Error):
        if pid := lock.signer(folder.lock):
            process = psutil.Process(pid)
            if os.path.realpath(folder.lock) in (file.path for file in process.open_files()):
                return process
    return None


def _service_of(folder: MeshDir, pid: int) -> psutil.Process | None:
    with suppress(psutil.Error, OSError, ValueError):
        process = psutil.Process(pid)
        words = process.cmdline()
        if words[2:5] == ["-m", "berth", "serve"] and folder.config.samefile(words[words.index("--config") + 1]):
            return process
    return None


def _end(process: psutil.Process, *, grace: float) -> None:
    steps: list[tuple[Callable[[], None], float]] = [(process.terminate, grace), (process.kill, _KILL_SECONDS)]
    with suppress(psutil.NoSuchProcess):
        for send_signal, seconds in steps:
            send_signal()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                if not process.is_running() or process.status() == psutil.STATUS_ZOMBIE:
                    return
                time.sleep(0.02)
        raise InputError(f"process {process.pid} does not stop, even when killed; it may be waiting for a disk")
