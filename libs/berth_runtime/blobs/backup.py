"""Copies a folder store while services go on using it."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from berth_core.errors import InputError
from berth_runtime.blobs.marks import LEDGER_KEY
from berth_runtime.disk import sync_path


@contextlib.contextmanager
def deleting_nothing(store: Path) -> Iterator[None]:
    """Blobs never change, so all that the ledger names at some moment of the block can be copied by its end."""
    try:
        descriptor = os.open(store, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"cannot read the store {store}: {error.strerror}. Run this as its owner.") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def copy_store(store: Path, copy: Path) -> None:
    """An earlier copy of the same store is added to, so a backup that was cut short goes on where it stopped."""
    try:
        if copy.resolve().is_relative_to(store.resolve()):
            raise InputError(f"{copy} is inside the store. Choose another folder.")
        if os.path.lexists(copy / LEDGER_KEY):
            is_own = (copy / LEDGER_KEY).read_bytes() == (store / LEDGER_KEY).read_bytes()
        else:
            is_own = not os.path.lexists(copy) or set(os.listdir(copy)) <= {Path(LEDGER_KEY).parent.name}
        if not is_own:
            raise InputError(f"{copy} exists, and is not a copy of this store. Choose another name.")
        _copy(store, copy)
        sync_path(copy.parent)
    except OSError as error:
        raise InputError(
            f"cannot copy the store {store} to {copy}: {error.strerror}. Check the folder and its free space, "
            "or add --ledger-only."
        ) from None


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir(mode=0o700, exist_ok=True)
        for name in sorted(os.listdir(source), key=lambda name: name != Path(LEDGER_KEY).parent.name):
            if not name.startswith(".") and name != "lost+found":
                _copy(source / name, target / name)
        sync_path(target)
    elif not target.exists() or _stamp(source) != _stamp(target):
        draft = target.with_name(".draft")
        shutil.copy2(source, draft)
        sync_path(draft)
        draft.replace(target)


def _stamp(file: Path) -> tuple[int, int]:
    found = file.stat()
    return found.st_size, int(found.st_mtime)
