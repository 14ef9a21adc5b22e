"""File operations that survive a power cut, and the version stamp of a connector's folder. All of them block."""

import os
import secrets
from pathlib import Path

import msgspec

from berth_core.errors import InputError


class _Stamp(msgspec.Struct):
    version: int
    connector: str = ""
    store_id: str = ""


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, content: bytes) -> None:
    with open(path, "wb") as stream:
        stream.write(content)
        stream.flush()
        os.fsync(stream.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    draft = path.with_name(path.name + ".draft")
    write_synced(draft, content)
    draft.replace(path)
    sync_folder(path.parent)


def open_store(folder: Path, connector: str, version: int) -> str:
    """Stamp a new folder or check an old one, and return its store id. A folder that is refused is not touched."""
    path = folder / "format.json"
    if not path.exists():
        write_atomically(path, msgspec.json.encode(_Stamp(version, connector, secrets.token_hex(8))) + b"\n")
        sync_folder(folder.parent)
    try:
        stamp = msgspec.json.decode(path.read_bytes(), type=_Stamp)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}); restore it, or move {folder} away to start afresh") from None
    if stamp.version > version:
        raise InputError(
            f"{folder} has format {stamp.version}, and this Berth reads up to {version}. Nothing was changed. "
            "Upgrade Berth, or use another state folder."
        )
    if stamp.connector != connector:
        raise InputError(
            f'{folder} holds the runs of a "{stamp.connector}" cluster, but the configuration says "{connector}". '
            "Nothing was changed. Give the new cluster another name, or use another state folder."
        )
    return stamp.store_id
