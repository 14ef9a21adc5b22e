"""The worker's state folder: one worker at a time, in one place, with the runs of one cluster. Blocks."""

import contextlib
import fcntl
import hashlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from berth_connectors.durable import open_store, write_atomically
from berth_connectors.local.run_records import holds_runs
from berth_core.errors import InputError

FORMAT_VERSION = 2


class _Membership(msgspec.Struct):
    name: str
    place: str
    cluster_store_id: str = ""


class Folder:
    def __init__(self, path: Path, name: str) -> None:
        stamp = open_store(path, "worker", FORMAT_VERSION)
        self._file = path / "membership.json"
        self._now = _Membership(name, _place_of(path))
        # Hosts that were cloned from one image have one stamp, and must not pass for each other.
        self.store_id = f"{stamp}-{self._now.place}"
        self._stored = self._read()
        if self._stored and holds_runs(path):
            if self._stored.name != name:
                raise InputError(f'{path} has runs of "{self._stored.name}". Use that --name, or another --worker-dir.')
            if self._stored.place != self._now.place:
                raise InputError(
                    f"{path} is a copy of a worker's folder, whose runs may go on elsewhere. "
                    "Use the original, or an empty --worker-dir."
                )
            self._now.cluster_store_id = self._stored.cluster_store_id

    @property
    def cluster_store_id(self) -> str:
        return self._now.cluster_store_id

    def join(self, cluster_store_id: str) -> None:
        self._now = msgspec.structs.replace(self._now, cluster_store_id=cluster_store_id)
        if self._now != self._stored:
            write_atomically(self._file, msgspec.json.encode(self._now) + b"\n")
            self._stored = self._now

    def _read(self) -> _Membership | None:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=_Membership)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise InputError(f"{self._file} is damaged ({error}); restore it, or use another --worker-dir") from None


@contextlib.contextmanager
def own_folder(path: Path, name: str) -> Iterator[Folder]:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (path / "worker.lock").touch()
    except OSError as error:
        raise InputError(f"cannot use the folder {path}: {error.strerror}. Choose another with --worker-dir.") from None
    with open(path / "worker.lock", "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"another worker is using {path}. Stop it first, or give this one another --name and folder."
            ) from None
        yield Folder(path, name)


def _place_of(path: Path) -> str:
    machine = ""
    with contextlib.suppress(OSError):
        machine = Path("/etc/machine-id").read_text()
    return hashlib.sha256(f"{machine} {path.stat().st_ino}".encode()).hexdigest()[:16]
