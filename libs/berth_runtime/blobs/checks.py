"""What `berth doctor` says of the place that holds the store."""

import os
import secrets
import shutil

from berth_runtime.blobs.folder import FolderBlobs
from berth_runtime.blobs.interface import Blobs, StoreFullError
from berth_runtime.config.store import StoreSettings
from berth_runtime.doctor.report import Check, blocking, fault, fine, warning

_LOW_BYTES = 2**30


async def check_place(blobs: Blobs, settings: StoreSettings) -> list[Check]:
    """Raises UnavailableError. A folder is only looked at, but a bucket's rights show only in a write."""
    if isinstance(blobs, FolderBlobs):
        return await blocking("store", lambda: _folder(blobs, settings.keep_free), "Check its disk.")
    key = f"probes/{secrets.token_hex(8)}"
    try:
        await blobs.put(key, b"berth doctor\n")
    except StoreFullError as error:
        return [fault("store", str(error))]
    await blobs.delete([key])
    return [fine("store", f"{blobs.place} takes writes and deletions")]


def _folder(blobs: FolderBlobs, keep_free: int) -> list[Check]:
    folder = blobs.folder
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return [fault("store", f"{nearest} is not a folder that Submit can write to. Mend that, or set store.folder.")]
    room = shutil.disk_usage(nearest).free - keep_free
    remedy = "Free some space, enlarge the disk or lower store.keepFree."
    if room <= 0:
        return [fault("store", f"{folder} is full, and takes no uploads, results or logs. {remedy}")]
    if room < _LOW_BYTES:
        return [warning("store", f"{folder} has room for only {room // 2**20} MiB more. {remedy}")]
    return [fine("store", f"{folder} has room for {room // 2**30:,} GiB more")]
