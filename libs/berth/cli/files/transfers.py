"""Uploads and downloads as people see them: a bar on a terminal, and a word on what stayed behind."""

import dataclasses
import itertools
import os
import stat
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from berth import BerthError, Client, JobSpec
from berth._files.common import describe_size, some_of
from berth._files.uploading import Survey, send, survey
from berth._types import Progress
from berth.cli.output import tell
from berth_api.v1.files_pb2 import ListResultsRequest
from berth_core.error_text import counted
from berth_core.jobspec.files import UPLOAD
from berth_runtime.archives.index import shown

_CALLER_PATH = "berth/caller-path"
_MEASURING_SECONDS = 0.25
_LEAST_STEPS = 5000  # So that a busy machine still gives a small tree's size.


class Uploaded(NamedTuple):
    digest: str
    survey: Survey


def upload(client: Client, folder: str) -> Uploaded:
    call = client._transport.call
    try:
        surveyed = survey(call, folder)
        files = sum(not stat.S_ISDIR(entry.mode) for entry in surveyed.found.entries)
        tell(f'berth: uploading "{folder}": {counted(files, "file")}, {describe_size(surveyed.found.size)}')
        _tell_what_stays(surveyed)
        with transfer_bar("Uploading") as progress:
            return Uploaded(send(call, surveyed, progress), surveyed)
    except KeyboardInterrupt:
        tell("berth: nothing was submitted; the same command goes on with the upload")
        raise


def with_upload(client: Client, job: JobSpec, folder: str) -> JobSpec:
    digest, surveyed = upload(client, folder)
    tell_of_absent_files(job, surveyed)
    annotations = {**job.annotations, UPLOAD: digest}
    if _CALLER_PATH in annotations and "PATH" not in job.env:
        annotations[_CALLER_PATH] = os.pathsep.join(_path_into_copy(str(annotations[_CALLER_PATH]), surveyed))
    return dataclasses.replace(job, annotations=annotations)


def tell_of_absent_files(job: JobSpec, surveyed: Survey | None) -> None:
    """Warn of a word in the command that names a file here, and none in the job's folder."""
    words = (os.path.normpath(str(word)) for word in job.command)
    named = [word for word in dict.fromkeys(words) if not os.path.isabs(word) and os.path.isfile(word)]
    if named and surveyed:
        taken = {entry.path for entry in surveyed.found.entries}
        links = tuple(entry.path + b"/" for entry in surveyed.found.entries if entry.target)
        named = [word for word in named if (path := os.fsencode(word)) not in taken and not path.startswith(links)]
    if named:
        place = f'its copy of "{surveyed.name}"' if surveyed else 'an empty folder, unless you add "--upload ."'
        files = some_of([shown(os.fsencode(word)) for word in named])
        tell(f"warning: the job will not find {files}: it starts in {place}")


def tell_of_results(client: Client, job_id: str, keep: Sequence[str], succeeded: bool) -> None:
    with suppress(BerthError):  # The job's status matters more than this remark.
        page = client._transport.call("ListResults", ListResultsRequest(id=job_id))
        if page.next_page_token or any(each.file_count for each in page.results):
            tell(f'berth: "berth download {job_id}" fetches the results')
        elif succeeded:
            patterns = some_of([f'"{glob}"' for glob in keep])
            tell(f"warning: nothing was kept, as no file in the job's folder matched {patterns}")


def _path_into_copy(path: str, surveyed: Survey) -> Iterator[str]:
    """A program in the upload runs as it was uploaded. What stayed behind, such as a .venv, is still found here."""
    folders = {os.fsdecode(entry.path) for entry in surveyed.found.entries if stat.S_ISDIR(entry.mode)} | {"."}
    for each in path.split(os.pathsep):
        if os.path.isabs(each) and os.path.isdir(each) and (real := Path(each).resolve()).is_relative_to(surveyed.root):
            if (inner := str(real.relative_to(surveyed.root))) in folders:
                yield inner
            else:
                tell(f'berth: "{inner}" is on your PATH but was left out, so only a job on this machine finds it')
        yield each


@contextmanager
def transfer_bar(label: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    amounts = progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn()
    columns = (label, progress.BarColumn(20), *amounts, progress.TimeRemainingColumn())
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _tell_what_stays(surveyed: Survey) -> None:
    if surveyed.left_out:
        sizes, unfinished = _measure(surveyed.root, surveyed.left_out)
        parts = [
            f"{shown(path)} ({'over ' if path in unfinished else ''}{describe_size(size)})"
            for path, size in sizes.most_common()
        ]
        total = f"{'over ' if unfinished else ''}{describe_size(sizes.total())}"
        tell(f"berth: left out {total} by the ignore rules: {some_of(parts)}")
    by_kind: dict[str, list[str]] = {}
    for path, kind in surveyed.found.passed_over:
        by_kind.setdefault(kind, []).append(shown(path))
    for kind, paths in by_kind.items():
        tell(f"warning: left out as {kind}: {some_of(paths)}")


def _measure(root: Path, paths: Sequence[bytes]) -> tuple[Counter[bytes], set[bytes]]:
    """Return the paths' sizes, and those that there was no time to finish. The folders take turns."""
    sizes = Counter(dict.fromkeys(paths, 0))
    walks = deque((path, _sizes(os.path.join(os.fsencode(root), path))) for path in paths)
    deadline = time.monotonic() + _MEASURING_SECONDS
    steps = itertools.count()
    while walks and (next(steps) < _LEAST_STEPS or time.monotonic() < deadline):
        path, walk = walks.popleft()
        if (size := next(walk, None)) is not None:
            sizes[path] += size
            walks.append((path, walk))
    return sizes, {path for path, _ in walks}


def _sizes(top: bytes) -> Iterator[int]:
    waiting = deque([top])
    while waiting:
        path, size = waiting.popleft(), 0
        with suppress(OSError):
            if stat.S_ISDIR((status := os.lstat(path)).st_mode):
                waiting.extend(os.path.join(path, name) for name in os.listdir(path))
            else:
                size = status.st_size
        yield size
