"""Where a run's inputs go in its folder, and how they share it with the upload and the results."""

import os
import stat
import time
from collections.abc import Collection

from berth_core.errors import InputError
from berth_core.jobspec.files import FileSettings
from berth_core.syntax.globs import Choice, Globs
from berth_runtime.archives.index import Entry
from berth_runtime.archives.unpacking import Listing

_FOLDER = "inputs"
_TOP = _FOLDER.encode()


class KeptPaths(Globs):
    """The store has a job's inputs already, so only a pattern that begins with their folder takes from them."""

    def __init__(self, files: FileSettings) -> None:
        super().__init__(files.keep)
        self._has_inputs = files.inputs
        self._explicit = Globs(glob for glob in files.keep if os.path.normpath(glob).partition("/")[0] == _FOLDER)

    def __call__(self, path: bytes, is_folder: bool = False) -> Choice:
        return self._explicit(path) if self._has_inputs and path.partition(b"/")[0] == _TOP else super().__call__(path)


def without_inputs(upload: Listing, inputs: Collection[str]) -> Listing:
    """An input takes the place of what an upload has under its name, such as a sample to try the program on."""
    if not inputs:
        return upload
    if any(entry.path == _TOP and not stat.S_ISDIR(entry.mode) for entry in upload.entries):
        raise InputError(f'its upload has a file or a link called "{_FOLDER}", where its inputs must go; rename that')
    roots = tuple(os.path.join(_TOP, os.fsencode(name), b"") for name in inputs)
    return upload.only(lambda path: not (path + b"/").startswith(roots))


class InputListing:
    """Joins the results of many jobs into one listing, so that a group's are unpacked in few steps."""

    def __init__(self, name: str) -> None:
        self._root = _TOP + b"/" + os.fsencode(name)
        folders = [Entry(path, stat.S_IFDIR | 0o755, modified=time.time_ns()) for path in (_TOP, self._root)]
        self.listing = Listing(folders, [0, 0], [])
        self.holders: dict[str, int] = {}  # By digest, a job whose results have that chunk.
        self._size = 0

    def add(self, folder: str, job_id: int, results: Listing) -> None:
        prefix = os.path.join(self._root, os.fsencode(folder), b"")
        self.listing.entries.extend(entry._replace(path=prefix + entry.path) for entry in results.entries)
        self.listing.offsets.extend(self._size + offset for offset in results.offsets)
        self.listing.content.extend(results.content)
        self.holders.update((chunk.digest, job_id) for chunk in results.content)
        self._size += results.size
