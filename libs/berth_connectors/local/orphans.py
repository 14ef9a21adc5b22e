"""Finds and kills what is left of a run whose shim has died."""

import contextlib
import os

import psutil

from berth_connectors.local.shim import RUN_ID_VARIABLE, process_identity


def kill_orphans(uid: str, main_pid: int, main_identity: str) -> bool:
    """Return whether anything of the run was alive. A pid alone proves nothing, since it may have been reused."""
    main_lives = bool(main_identity) and process_identity(main_pid) == main_identity
    alive: dict[psutil.Process, int] = {}
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE or pid == os.getpid():
                continue
            alive[process] = os.getsid(pid)
            if (main_lives and pid == main_pid) or process.environ().get(RUN_ID_VARIABLE) == uid:
                members.add(process)
    # These catch processes that cleared their environment.
    if any(alive[member] == main_pid for member in members):
        members |= {process for process, session in alive.items() if session == main_pid}
    for member in list(members):
        with contextlib.suppress(psutil.Error):
            members |= alive.keys() & member.children(recursive=True)
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()  # psutil first checks that the pid still names this process.
    return bool(members)
