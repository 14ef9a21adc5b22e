"""Sends a folder to the store."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from berth._files.common import Call, client_errors, counting, describe_size
from berth._files.selection import Selection, holds_tokens
from berth._types import Progress
from berth_api.v1.files_pb2 import ArchiveLimits, FindChunksRequest, FinishUploadRequest, WriteChunkRequest
from berth_core.error_text import counted
from berth_core.errors import InputError
from berth_runtime.archives.index import Entry, shown
from berth_runtime.archives.packing import OverLimitError, Scan, pack_together, scan

_LARGEST_NAMED = 5


class Survey(NamedTuple):
    """What an upload will hold."""

    name: str  # The folder as the user wrote it.
    root: Path
    found: Scan
    left_out: list[bytes]


def upload(call: Call, folder: str, progress: Progress | None) -> str:
    """Return the digest by which jobs name the upload."""
    return send(call, survey(call, folder), progress)


def survey(call: Call, folder: str) -> Survey:
    with client_errors(f'upload "{folder}"'):
        root = Path(os.path.realpath(os.path.expanduser(folder)))
        _check_root(root)
        limits = call("FindChunks", FindChunksRequest()).limits
        selection = Selection(root)
        try:
            found = scan(root, limits, selection)
        except OverLimitError as error:
            raise InputError(_too_large(error.entries, limits)) from None
        except InputError as error:
            raise InputError(f"{error}; mend that, or list it in .berthignore") from None
        if not found.entries and set(selection.left_out) - {b".git"}:
            raise InputError('all that it holds is ignored; to take it all, put the line "!*" in its .berthignore')
    return Survey(folder, root, found, selection.left_out)


def send(call: Call, surveyed: Survey, progress: Progress | None) -> str:
    with client_errors(f'upload "{surveyed.name}"'):
        return send_together(call, [(surveyed.root, surveyed.found.entries)], counting(progress, surveyed.found.size))


def send_together(
    call: Call, folders: Iterable[tuple[Path, list[Entry]]], count: Callable[[int], None] | None = None
) -> str:
    def write(digest: str, data: bytes) -> None:
        if call("FindChunks", FindChunksRequest(digests=[digest])).missing_digests:
            call("WriteChunk", WriteChunkRequest(digest=digest, data=data))

    digest = pack_together(folders, write, count)
    call("FinishUpload", FinishUploadRequest(digest=digest))
    return digest


def _check_root(root: Path) -> None:
    if not root.is_dir():
        raise InputError("it is a file; name its folder" if root.exists() else "there is no such folder")
    if holds_tokens(root):
        raise InputError(
            "it is a mesh's state folder or a folder of sign-ins, with its tokens; name your project's folder"
        )
    home = Path(os.path.realpath(os.path.expanduser("~")))
    if home.is_relative_to(root) and home.is_dir() and not (root / ".berthignore").exists():
        raise InputError(
            "it would take your whole home folder, with keys such as those in .ssh; name your project's folder, "
            "or put a .berthignore in this one to say what stays behind"
        )


def _too_large(entries: list[Entry], limits: ArchiveLimits) -> str:
    by_count = len(entries) > limits.max_entries
    amounts: Counter[bytes] = Counter()
    for entry in entries:
        name, slash, _ = entry.path.partition(b"/")
        amounts[name + (b"/" if stat.S_ISDIR(entry.mode) else slash)] += 1 if by_count else entry.size

    def describe(amount: int) -> str:
        return counted(amount, "file") if by_count else describe_size(amount)

    largest = ", ".join(f"{shown(name)} ({describe(amount)})" for name, amount in amounts.most_common(_LARGEST_NAMED))
    limit = f"{limits.max_entries:,} files and folders" if by_count else describe_size(limits.max_bytes)
    return (
        f"it holds over {limit}, which is the limit. The largest parts up to there: {largest}. "
        "List what the job does not need in .berthignore"
    )
