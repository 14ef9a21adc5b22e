"""The fault that fills a disk. Each disk is a tmpfs in the run's own folder, or in its PostgreSQL's."""

import asyncio
import functools
import itertools
import os
import re
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress

from tests.faults.load import host_work
from tests.faults.rig.member import until
from tests.faults.rig.nemesis.turn import Kind

_ROOMY = "size=8g"  # Only what is used takes memory.
_BALLAST_BYTES = 2**21
_NOTICE_SECONDS = 3
_COMPLAINT = re.compile(rb"No space left|is full|has no room")
_STORE_REFUSAL = "WriteChunk, FAILED_PRECONDITION"
_turns = itertools.count()


@functools.cache
def can_mount():
    if not shutil.which("mount"):
        return False
    with tempfile.TemporaryDirectory() as folder:
        if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", folder], capture_output=True, check=False).returncode:
            return False
        subprocess.run(["umount", folder], check=True)
    return True


@contextmanager
def own_disk(folder, keep=True):
    """Move a folder onto a disk of its own and, with `keep`, back again."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    aside = folder.rename(folder.with_name(f"{folder.name}.aside"))
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", _ROOMY, "tmpfs", folder], check=True)
    try:
        subprocess.run(["cp", "-aT", aside, folder], check=True)
        shutil.rmtree(aside)
        yield
    finally:
        if keep:
            subprocess.run(["cp", "-aT", folder, aside], check=False)  # A job that is left may still change it.
        subprocess.run(["umount", "--lazy", folder], check=True)
        if keep:
            aside.replace(folder)


def _places(fleet):
    """Return, for each sort of disk, the folders by name, each with the logs in which a full disk shows."""

    def logs(*services):
        return [f"{member.name}.log" for service in services for member in fleet.copies_of(service)]

    clusters = [*fleet.clusters, *[host_work.CLUSTER] * fleet.whole]
    workers = [member.name for member in fleet.copies_of("worker")]
    if fleet.postgres:  # Its write-ahead log is on another disk, or it would shut down.
        ledger = fleet.postgres.home / "data/base", ["postgres.log"]
    else:
        ledger = fleet.state_dir, logs("submit", "commit")
    return [
        {"the ledger": ledger},
        {name: (fleet.state_dir / "clusters" / name, [f"{name}.log"]) for name in clusters},
        {name: (fleet.folder / name, [f"{name}.log", f"{host_work.CLUSTER}.log"]) for name in workers},
        {"the store": (fleet.state_dir / "store", logs("submit"))},
    ]


async def prepare(fleet, stack):
    if can_mount():
        for places in _places(fleet)[bool(fleet.postgres) :]:  # Each server of PostgreSQL's gets its own as it comes.
            for folder, _ in places.values():
                stack.enter_context(own_disk(folder))


async def _mount(folder, options):
    command = ["mount", "-o", f"remount,{options}", folder]
    return not (await asyncio.to_thread(subprocess.run, command, capture_output=True, check=False)).returncode


def _top_up(ballast):
    with suppress(OSError), open(ballast, "ab", buffering=0) as file:
        while file.write(bytes(2**16)):
            pass


async def _fill(turn):
    fleet = turn.fleet
    if not (fleet.upgraded.is_set() and turn.is_free("a disk")):
        return None
    sorts = [places for places in _places(fleet) if places]
    name, (folder, log_names) = turn.dice.choice(list(sorts[(next(_turns) + 1) % len(sorts)].items()))
    taken = ["a disk", *["database"] * (name == "the ledger")]
    if not turn.is_free(*taken):
        return None
    logs = {path: path.stat().st_size for path in (fleet.folder / "logs" / each for each in log_names)}

    is_store, refusals = name == "the store", turn.traffic.errors[_STORE_REFUSAL]

    def is_felt():
        _top_up(folder / "ballast")  # Berth frees room as it goes.
        for path, size in logs.items():
            with open(path, "rb") as log:
                log.seek(size)
                if _COMPLAINT.search(log.read()):
                    return True
        return is_store and turn.traffic.errors[_STORE_REFUSAL] > refusals

    with turn.using(*taken):
        began, disk = time.time(), os.statvfs(folder)
        if not await _mount(folder, f"size={(disk.f_blocks - disk.f_bfree) * disk.f_frsize + _BALLAST_BYTES}"):
            return None
        try:
            if felt := await until(is_felt, _NOTICE_SECONDS):
                await until(lambda: _top_up(folder / "ballast"), began + turn.seconds - time.time())
        finally:
            (folder / "ballast").unlink(missing_ok=True)
            assert await _mount(folder, _ROOMY)
            turn.evidence["full_disks"].append({"of": name, "from": began, "until": time.time()})
    return felt and name


KINDS = {"fill-disk": Kind(3, _fill, lambda _: "" if can_mount() else "root, to mount a tmpfs")}
