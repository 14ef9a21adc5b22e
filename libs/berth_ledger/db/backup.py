"""Copies a SQLite ledger as it was at one instant, while services go on writing to it."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import apsw

from berth_core.errors import InputError
from berth_runtime.disk import sync_path


def back_up(ledger: Path, copy: Path, then: Callable[[], None] = lambda: None) -> None:
    """The copy appears whole or not at all, is for this user alone, and replaces nothing.

    `then` copies what belongs with it: it is called after the ledger is read, and before the copy appears.
    """
    if not ledger.is_file():
        raise InputError(f"there is no ledger at {ledger}. Name the mesh's state folder with --state-dir.")
    try:
        if os.path.lexists(copy):
            raise FileExistsError
        with tempfile.NamedTemporaryFile(dir=copy.parent, prefix=".berth-backup-") as draft:
            with contextlib.closing(apsw.Connection(str(ledger), flags=apsw.SQLITE_OPEN_READWRITE)) as source:
                source.set_busy_timeout(20_000)
                source.execute("VACUUM INTO ?", (os.path.abspath(draft.name),))
            # SQLite leaves this mode out of the copy, and readers would then hold up writers.
            with contextlib.closing(apsw.Connection(draft.name)) as target:
                target.execute("PRAGMA journal_mode = WAL").fetchall()
            os.fsync(draft.fileno())
            then()
            os.link(draft.name, copy)
        sync_path(copy.parent)
    except FileExistsError:
        raise InputError(f"{copy} exists, and a backup replaces nothing. Choose another name.") from None
    except (OSError, apsw.Error) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"cannot copy {ledger} to {copy}: {cause}. Check the folder and its free space.") from None
