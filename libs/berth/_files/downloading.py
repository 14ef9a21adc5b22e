"""Fetches the results of a job, or of a group's members."""

import functools
import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from berth._errors import InvalidRequestError, NotFoundError
from berth._files.common import Call, client_errors, counting, some_of
from berth._messages import as_text, build, with_escapes
from berth._types import Download, Id, Progress
from berth_api.v1.files_pb2 import JobResults, ListResultsRequest, ReadChunkRequest
from berth_core.error_text import counted
from berth_core.syntax.globs import Choice, Globs
from berth_runtime.archives.index import shown, verified
from berth_runtime.archives.overlap import overlapped
from berth_runtime.archives.unpacking import Listing, compare, list_archive, unpack


class _Share(NamedTuple):
    """What one job's results put in one folder."""

    results: JobResults
    folder: Path
    listing: Listing

    def paths(self) -> list[Path]:
        return [self.folder / os.fsdecode(each.path) for each in self.listing.entries if not stat.S_ISDIR(each.mode)]


def download(
    call: Call, job_id: Id, globs: Sequence[str], to: str | os.PathLike[str], overwrite: bool, progress: Progress | None
) -> Download:
    """Nothing is written until it is clear that every pattern matches, and that no file would be lost."""
    target, globs = Path(os.path.expanduser(to)), [as_text(glob, "globs") for glob in globs]

    def read(job: str, digest: str) -> bytes:
        return verified(digest, call("ReadChunk", ReadChunkRequest(job_id=job, digest=digest)).data)

    def list_share(results: JobResults) -> _Share:
        folder = target / str(results.index) if results.HasField("index") else target
        return _Share(results, folder, list_archive(results.digest, functools.partial(read, results.job_id)))

    def root(share: _Share) -> Path:
        return target.resolve() / share.folder.relative_to(target)

    with client_errors(f'download job {job_id} to "{target}"'):
        chosen = Globs(globs)
        everyone = list(_list_results(call, job_id))
        missing = {each.index: each.problem or "its patterns matched no file" for each in everyone if not _has(each)}
        if len(missing) == len(everyone):
            whose = "" if len(everyone) == 1 else f"; member {everyone[0].index}" if everyone else "; it has no members"
            raise NotFoundError(f"job {job_id} has no results{whose}: {next(iter(missing.values()), '')}", "NO_RESULTS")
        shares = list(overlapped(list_share, filter(_has, everyone)))
        if globs:
            _check_matches(job_id, globs, shares)
            shares = [
                each._replace(listing=each.listing.only(lambda path: chosen(path) is Choice.TAKE)) for each in shares
            ]
        needed, in_the_way = [], []
        for share in shares:
            if overwrite:
                needed.append(share.listing)
                continue
            absent, other = compare(share.listing, root(share), functools.partial(read, share.results.job_id))
            needed.append(absent)
            in_the_way += [f'"{share.folder / os.fsdecode(path)}"' for path in other]
        if in_the_way:
            raise InvalidRequestError(
                with_escapes(
                    f"nothing was downloaded, as it would replace {counted(len(in_the_way), 'file')} with other "
                    f"content: {some_of(in_the_way)}. Choose another folder, or overwrite"
                ),
                "WOULD_OVERWRITE",
            )
        count = counting(progress, sum(listing.size for listing in needed))
        for share, listing in zip(shares, needed, strict=True):
            if listing.entries:
                root(share).mkdir(parents=True, exist_ok=True)
                unpack(listing, root(share), functools.partial(read, share.results.job_id), count)
    return Download(
        paths=tuple(path for share in shares for path in share.paths()),
        size=sum(share.listing.size for share in shares),
        missing=missing,
        warnings=tuple(f"job {each.job_id}: {each.problem}" for each in everyone if _has(each) and each.problem),
    )


def _has(results: JobResults) -> bool:
    return bool(results.digest and results.file_count)


def _list_results(call: Call, job_id: Id) -> Iterator[JobResults]:
    request = build(ListResultsRequest, id=job_id)
    while True:
        page = call("ListResults", request)
        yield from page.results
        if not page.next_page_token:
            return
        request.page_token = page.next_page_token


def _check_matches(job_id: Id, globs: Sequence[str], shares: Sequence[_Share]) -> None:
    paths = dict.fromkeys(
        each.path for share in shares for each in share.listing.entries if not stat.S_ISDIR(each.mode)
    )
    for glob in globs:
        if Choice.TAKE not in map(Globs([glob]), paths):
            kept = some_of(list(map(shown, paths)))
            raise NotFoundError(f'"{glob}" matches none of the results of job {job_id}, which are {kept}', "NO_MATCH")
