"""The files that a job kept. They are anyone's bytes, so they are only ever sent as downloads."""

import asyncio
import contextlib
import itertools
import re
import stat
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, NamedTuple, TypeVar
from urllib.parse import parse_qs, quote

from aiohttp import web

from berth._files.common import describe_size
from berth.cli.output import harmless
from berth_api.v1.files_pb2 import JobResults, ListResultsRequest, ReadChunkRequest
from berth_api.v1.job_pb2 import Job
from berth_console.api import Api, RefusalError
from berth_console.routing import page, routes
from berth_console.visit import ADMIT, Visit
from berth_core.errors import InputError, UnavailableError
from berth_runtime.archives.index import Entry, read_index, shown, verified
from berth_runtime.archives.unpacking import Listing, list_archive

T = TypeVar("T")
Read = Callable[[str], bytes]

PAGE_SIZE = 200
_PREVIEW_SIZE = 8
_MOST_PREVIEWED = 500  # A longer index is not worth reading at every update.
_LONGEST_SHOWN = 200


class File(NamedTuple):
    path: str
    size: str
    address: str  # Empty for a link.
    target: str


class Files(NamedTuple):
    rows: list[File]
    total: int = 0
    size: str = ""
    problem: str = ""


async def preview(api: Api, job: Job) -> Files | None:
    """Trouble with the store is told in place of the files, since the rest of the job's page still holds."""
    if not job.details.keep or job.HasField("group"):
        return None
    try:
        results = await _results_of(api, job)
        return await _list(api, results, 0, _PREVIEW_SIZE if results.file_count <= _MOST_PREVIEWED else 0)
    except RefusalError as refusal:
        return Files([], problem=str(refusal))


@page("/jobs/{id:[0-9]+}/files", "job/files.html")
async def list_files(visit: Visit) -> dict[str, Any]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text := visit.request.query.get("page", "1")):
        raise RefusalError(400, "the page in the address must be a number from 1")
    job, number = await visit.job(), int(text)
    files = await _list(visit.api, await _results_of(visit.api, job), (number - 1) * PAGE_SIZE, PAGE_SIZE)
    return {"job": job, "files": files, "number": number, "pages": -(-files.total // PAGE_SIZE)}


@routes.get("/jobs/{id:[0-9]+}/file", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    visit = await request.app[ADMIT](request)
    # A file's name need not be UTF-8, and Latin-1 keeps every byte.
    path = parse_qs(request.rel_url.raw_query_string, encoding="latin-1").get("path", [""])[0]
    wanted = path.encode("latin-1", "replace")
    results = await _results_of(visit.api, await visit.job())
    if not results.digest:
        raise RefusalError(404, f"job {results.job_id} has no files: {results.problem}")
    found = await _with_index(visit.api, results, lambda read: list_archive(results.digest, read).only(wanted.__eq__))
    if not found.entries or not stat.S_ISREG(found.entries[0].mode):
        raise RefusalError(404, f"job {results.job_id} has kept no file {shown(wanted)}")
    pieces = _pieces(visit.api, results.job_id, found)
    first = await anext(pieces, b"")
    response = web.StreamResponse(
        headers={"Content-Type": "application/octet-stream", "Content-Disposition": attachment(wanted)}
    )
    response.content_length = found.entries[0].size
    with contextlib.suppress(ConnectionError):
        await response.prepare(request)
        await response.write(first)
        try:
            async for piece in pieces:
                await response.write(piece)
        except RefusalError:
            response.force_close()  # It falls short of its length, so the browser reports a failure.
    return response


def attachment(path: bytes) -> str:
    """Return a Content-Disposition whose name cannot be a path, hide itself, or disguise its ending."""
    name = re.sub(r"[^\w .,+=@()-]", "_", path.rpartition(b"/")[2].decode(errors="replace"))
    name = name[-120:].strip(". ") or "file"
    plain = name.encode("ascii", "replace").decode().replace("?", "_")
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name)}"


async def _results_of(api: Api, job: Job) -> JobResults:
    if job.HasField("group"):
        raise RefusalError(404, f'each member of {job.id} has its own files. "berth download {job.id}" fetches all')
    found = (await api.call(ListResultsRequest(id=job.id))).results
    return found[0] if found else JobResults(job_id=job.id, problem="it is no longer kept")


async def _list(api: Api, results: JobResults, start: int, count: int) -> Files:
    def some(read: Read) -> list[File]:
        entries = (each for part in read_index(results.digest, read) for each in part.entries)
        files: Iterator[Entry] = (each for each in entries if not stat.S_ISDIR(each.mode))
        return [_row(results.job_id, each) for each in itertools.islice(files, start, start + count)]

    rows = await _with_index(api, results, some) if count and start < results.file_count else []
    return Files(rows, results.file_count, describe_size(results.size), results.problem)


def _row(job_id: str, entry: Entry) -> File:
    def text(path: bytes) -> str:
        whole = harmless(path.decode(errors="replace"))
        return whole if len(whole) <= _LONGEST_SHOWN else f"…{whole[-_LONGEST_SHOWN:]}"

    if stat.S_ISLNK(entry.mode):
        return File(text(entry.path), "", "", text(entry.target))
    return File(text(entry.path), describe_size(entry.size), f"/jobs/{job_id}/file?path={quote(entry.path)}", "")


async def _with_index(api: Api, results: JobResults, work: Callable[[Read], T]) -> T:
    """An index may have 200,000 entries, so it is read on a thread."""
    loop = asyncio.get_running_loop()

    def read(digest: str) -> bytes:
        return asyncio.run_coroutine_threadsafe(_chunk(api, results.job_id, digest), loop).result()

    try:
        return await asyncio.to_thread(work, read)
    except InputError as error:
        raise RefusalError(502, str(error)) from None


async def _pieces(api: Api, job_id: str, file: Listing) -> AsyncIterator[bytes]:
    start, end, at = file.offsets[0], file.offsets[0] + file.entries[0].size, 0
    for chunk in file.content:
        if max(at, start) < min(at + chunk.size, end):
            yield (await _chunk(api, job_id, chunk.digest))[max(start - at, 0) : end - at]
        at += chunk.size


async def _chunk(api: Api, job_id: str, digest: str) -> bytes:
    try:
        return verified(digest, (await api.call(ReadChunkRequest(job_id=job_id, digest=digest))).data)
    except UnavailableError as error:
        raise RefusalError(502, str(error)) from None
