"""Holds a job file to its limits while it is parsed, so that a file far past one costs no more than one at it."""

import pickle
import re
from collections.abc import Callable, Sequence
from typing import Any

from berth_core.error_text import describe
from berth_core.jobspec import known_fields as known
from berth_core.jobspec.fields import MAX_ITEMS, FieldError, child
from berth_core.jobspec.pod import MAX_POD_BYTES
from berth_core.syntax.document_builder import MERGE, Builder, Collection, LimitError

MAX_JOBS = 10_000
TOO_MANY_JOBS = f"one request takes up to {MAX_JOBS:,} jobs, and this has more; submit them in several parts"
TOO_MANY_ENTRIES = f"it has too many entries, and the limit is {MAX_ITEMS:,}"
JOB_TOO_LARGE = f"the job takes too many bytes as JSON, and the limit is {MAX_POD_BYTES:,}"

_LARGE_BYTES = 64 * 1024
# The lists and mappings that Berth reads are reached through these keys alone. Others may have any number of entries.
_READ = frozenset(
    {"volumes", "initContainers", "securityContext", "sysctls", "capabilities", "add"}.union(
        *(each.read for each in vars(known).values() if isinstance(each, known.Schema))
    )
    - {"status", *known.SERVER_METADATA}
)
# A job's size is that of what is stored.
_UNSTORED = (("status",), ("metadata", "managedFields"))
_PARTLY_STORED = ("metadata", "annotations")
_ITEMS = ("items",)  # They are measured one by one.
_LEEWAY_BYTES = 32 * 1024  # For the small fields that are not stored. The exact size is checked later.
_JOB_DOCUMENT = re.compile(r"\nkind: (?:Pod|Job)\n")
_DOCUMENT_START = re.compile(r"\n---(?=\s)")
_FIRST_ITEM = re.compile(r"\nitems:\n( *- )")
_NEXT_KEY = re.compile(r"\n(?:[^\s#-]|---)")


class Packed(bytes):
    """A job that waits for the rest of its file to be parsed. As objects, it could take thirty times the room."""


def unpacked(value: object) -> object:
    if not isinstance(value, Packed):
        return value
    return pickle.loads(value)  # JobWatcher wrote these bytes. No file can spell a Packed.


def surely_has_too_many_jobs(text: str) -> bool:
    """Count the jobs of YAML that is laid out as usual, which takes a hundredth of the time of parsing it.

    No other thread runs during a search, so one that may find nothing goes only as far as a job can.
    """
    if len(text) < _LARGE_BYTES:
        return False
    count = start = 0
    while count <= MAX_JOBS and (kind := _JOB_DOCUMENT.search(text, start, start + MAX_POD_BYTES)):
        count += 1
        end = _DOCUMENT_START.search(text, kind.end() - 1)
        start = end.end() if end else len(text)
    if not count and (first := _FIRST_ITEM.search(text, 0, MAX_POD_BYTES)) and "List\n" in text:
        end = _NEXT_KEY.search(text, first.end())
        count = text.count("\n" + first[1], first.start(), end.start() if end else len(text))
    return count > MAX_JOBS


class JobWatcher:
    """Takes each document for a job, or if it has `items`, each of those."""

    def __init__(self, filename: str, try_job: Callable[[Any], object]) -> None:
        self._filename = filename
        self._try_job = try_job
        self._jobs = 0
        self._documents = 0
        self._job: Collection | None = None
        self._unstored_bytes = 0

    def check(self, builder: Builder) -> None:
        if builder.open:
            self._check(builder, _job_depth(builder.open))
        for document in builder.documents[self._documents :]:
            self._documents += 1
            if not isinstance(document, dict | Packed):
                raise LimitError(f"{place(self._filename, self._documents, '')}: {not_a_job(document)}")

    def close(self, builder: Builder) -> Any:
        depth, done = _job_depth(builder.open), builder.open[-1]
        size, is_job = builder.json_bytes - done.bytes_before, depth == len(builder.open) - 1
        if not is_job and size < MAX_ITEMS:
            return done.value
        if _keys(builder.open[depth:-1]) in (*_unstored(builder.open[depth]), _PARTLY_STORED, _ITEMS):
            self._enter(builder.open[depth])
            self._unstored_bytes += size
            return done.value
        if not is_job:
            self._check(builder, depth)
            return done.value
        if isinstance(done.value, dict) and "items" in done.value:
            return done.value
        if size > MAX_POD_BYTES:
            self._check(builder, depth)
        self._jobs += 1
        if self._jobs > MAX_JOBS:
            raise LimitError(TOO_MANY_JOBS)
        if builder.json_bytes < _LARGE_BYTES:
            return done.value
        # A program that writes a large file tends to make the same mistake in every job.
        if self._jobs.bit_count() == 1 or size > _LARGE_BYTES:
            self._try(builder, depth)
        return Packed(pickle.dumps(done.value))

    def _try(self, builder: Builder, depth: int) -> None:
        try:
            self._try_job(builder.open[depth].value)
        except FieldError as error:
            raise self._refusal(builder, depth, error.problem, error.path) from None

    def _check(self, builder: Builder, depth: int) -> None:
        job = builder.open[depth]
        if job.key == "items" and len(builder.open) == depth + 2 and builder.open[-1].key is None:
            if len(builder.open[-1].value) > MAX_JOBS:
                raise LimitError(TOO_MANY_JOBS)
            return
        self._enter(job)
        keys = _keys(builder.open[depth:-1])
        if any(keys[: len(start)] == start for start in _unstored(job)):
            if builder.open[-1].key is None and not any(each.anchor for each in builder.open):
                del builder.open[-1].value[1:]  # Nothing will read it.
            return
        for level, each in enumerate(builder.open[depth:], depth):
            if len(each.value) > MAX_ITEMS:
                raise self._refusal(builder, level, TOO_MANY_ENTRIES)
            if each.key is not None and each.key not in _READ:
                break
        if keys == _PARTLY_STORED:  # Its end tells how much to leave out.
            return
        if builder.json_bytes - job.bytes_before - self._unstored_bytes > MAX_POD_BYTES + _LEEWAY_BYTES:
            raise self._refusal(builder, depth, JOB_TOO_LARGE)

    def _enter(self, job: Collection) -> None:
        if job is not self._job:
            self._job, self._unstored_bytes = job, 0

    def _refusal(self, builder: Builder, depth: int, problem: str, within: str = "") -> LimitError:
        path = ""
        for each in builder.open[:depth]:
            if each.key is None:
                path += f"[{len(each.value)}]"
            elif isinstance(each.key, str):
                path = child(path, each.key)
        path = ".".join(filter(None, (path, within)))
        return LimitError(f"{place(self._filename, len(builder.documents) + 1, path)}: {problem}")


def not_a_job(document: object) -> str:
    advice = 'make it the items of a "kind: List"' if isinstance(document, list) else 'start it with "kind: Pod"'
    return f"expected a Pod, a Job or a List, not {describe(document)}; {advice}"


def place(filename: str, document: int, path: str) -> str:
    return f"{filename}, document {document}" + (f", {path}" if path else "")


def _job_depth(collections: Sequence[Collection]) -> int:
    """Return where among the open collections the innermost job or List is."""
    depth = 0
    while depth + 2 < len(collections) and collections[depth].key == "items" and collections[depth + 1].key is None:
        depth += 2
    return depth


def _unstored(job: Collection) -> tuple[tuple[str, ...], ...]:
    is_list = isinstance(job.value, dict) and job.value.get("kind") in ("List", "PodList", "JobList")
    return (("metadata",),) if is_list else _UNSTORED


def _keys(collections: Sequence[Collection]) -> tuple[Any, ...]:
    return tuple([each.key for each in collections if each.key is not MERGE])
