"""Finds the jobs in a job file."""

from collections.abc import Iterator

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.jobspec import other_formats
from berth_core.jobspec.batch_job import read_batch_job
from berth_core.jobspec.capabilities import unknown_field
from berth_core.jobspec.fields import FieldError, Fields, child, choice, did_you_mean
from berth_core.jobspec.file_limits import (
    TOO_MANY_JOBS,
    JobWatcher,
    not_a_job,
    place,
    surely_has_too_many_jobs,
    unpacked,
)
from berth_core.jobspec.grids.sweeps import read_with_grid
from berth_core.jobspec.known_fields import LIST, POD
from berth_core.jobspec.pod import Fleet, Job, read_pod
from berth_core.syntax.yaml_json import decode_text, parse_documents

_KINDS = ("Pod", "Job", "List", "PodList", "JobList")
# The API server leaves the header out of these lists' items.
_ITEM_HEADERS = {"PodList": {"apiVersion": "v1", "kind": "Pod"}, "JobList": {"apiVersion": "batch/v1", "kind": "Job"}}


def read_manifest(content: bytes, filename: str, fleet: Fleet) -> Iterator[Job]:
    """Yield the file's jobs in order. An InputError names the file, the document and the path."""
    return filter(None, read_manifest_in_steps(content, filename, fleet))


def read_manifest_in_steps(content: bytes, filename: str, fleet: Fleet) -> Iterator[Job | None]:
    """Like `read_manifest`, but also yield None after each short step that gives no job."""
    try:
        yield from _read_documents(content, filename, fleet)
    except InputError:
        if other := other_formats.of_text(content):
            raise InputError(f"{filename}: {other.refusal()}") from None
        raise


def _read_documents(content: bytes, filename: str, fleet: Fleet) -> Iterator[Job | None]:
    def try_job(document: object) -> None:
        # An item may get its header from its list, whose kind can come after it.
        if not isinstance(document, dict) or document.keys() >= {"apiVersion", "kind"}:
            list(_read_object(document, fleet))

    text = decode_text(content, filename)
    yield None
    if surely_has_too_many_jobs(text):
        raise InputError(TOO_MANY_JOBS)
    documents = yield from parse_documents(text, filename, lambda: JobWatcher(filename, try_job))
    del text
    is_empty = True
    for number, document in enumerate(documents, 1):
        yield None
        try:
            for job in _read_object(unpacked(document), fleet):
                is_empty = False
                yield job._replace(place=place(filename, number, job.place)) if job.waits else job
        except FieldError as error:
            raise InputError(f"{place(filename, number, error.path)}: {error.problem}") from None
    if is_empty:
        raise InputError(f"{filename}: there is no Pod or Job in this file")


def _read_object(document: object, fleet: Fleet) -> Iterator[Job]:
    if not isinstance(document, dict):
        raise FieldError("", not_a_job(document))
    kind = document.get("kind")
    if other := other_formats.of_object(document):
        raise FieldError("", other.refusal())
    if kind in ("Pod", "Job") and isinstance(document.get("items"), list):  # Only an unknown field, after all.
        document = document | {"items": [unpacked(each) for each in document["items"]]}
    if kind == "Pod":
        yield read_with_grid(document, fleet, read_pod)
    elif kind == "Job":
        yield read_with_grid(document, fleet, read_batch_job)
    elif kind in _KINDS:
        yield from _read_list(document, fleet)
    elif kind is not None:
        advice = did_you_mean(kind, _KINDS, "use Pod, Job or List")
        raise FieldError("kind", f"Berth cannot run {describe(kind)}; {advice}")
    else:
        raise _missing_kind(document)


def _missing_kind(document: Fields) -> FieldError:
    if misspelt := nearest("kind", document.keys() - {"kind"}):
        return unknown_field(child("", misspelt), misspelt, POD)
    if document.keys().isdisjoint(("apiVersion", "spec", "items")):
        return FieldError(
            "",
            'it has no "kind", so it is not a Kubernetes manifest, and Berth reads no other format; '
            'write it as a "kind: Pod", or use "berth run -- COMMAND"',
        )
    is_job = isinstance(spec := document.get("spec"), dict) and "template" in spec
    kind = "List" if "items" in document else "Job" if is_job else "Pod"
    return FieldError("kind", f'it is missing; add "kind: {kind}"')


def _read_list(document: Fields, fleet: Fleet) -> Iterator[Job]:
    for key in document:
        if key not in LIST.read:
            raise unknown_field(child("", key), key, LIST)
    header = _ITEM_HEADERS.get(document["kind"], {})
    choice(document.get("apiVersion"), "apiVersion", (header.get("apiVersion", "v1"),))
    metadata, members = document.get("metadata"), document.get("items")
    for key in ("labels", "annotations", "namespace"):
        if isinstance(metadata, dict) and metadata.get(key):
            raise FieldError(f"metadata.{key}", "a List hands nothing down to its items; move this to each item")
    if not isinstance(members, list):
        raise FieldError("items", f"expected a list of Pods or Jobs, not {describe(members)}")
    for index, member in enumerate(map(unpacked, members)):
        if header and isinstance(member, dict):
            member = header | member
        try:
            for job in _read_object(member, fleet):
                yield job._replace(place=f"items[{index}].{job.place}".removesuffix(".")) if job.waits else job
        except FieldError as error:
            raise FieldError(f"items[{index}].{error.path}".removesuffix("."), error.problem) from None
