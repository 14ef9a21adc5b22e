"""Makes a job a sweep over a grid, from typed fields or from a job file's annotations."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from berth_core.errors import InputError
from berth_core.jobspec.annotations import EACH, GRID, MAX_ANNOTATION_BYTES
from berth_core.jobspec.fields import FieldError, Fields, child, parsed
from berth_core.jobspec.grids.placeholders import form_of, written
from berth_core.jobspec.grids.values import Table, pack, read_axes, size_of
from berth_core.jobspec.grids.written import parse_axis, parse_rows
from berth_core.jobspec.pod import Fleet, Job
from berth_core.model import Grid, GroupPolicy
from berth_core.syntax.steps import Steps, finish

MAX_MEMBER_BYTES = 64 * 2**10  # Each member's Pod is sent to its cluster on its own.
NOT_A_GANG = "a grid makes a sweep, whose members start one by one, so it cannot be a gang; remove one of the two"


def read_grid(tables: Sequence[Table], pod: bytes, warn: Callable[[str], None]) -> Steps[Grid]:
    keys = tuple(key for axis in read_axes(tables) for key in axis.keys)
    _check_size(len(pod))
    form = form_of(pod, keys)
    uses = Counter(form.keys)
    grid, longest = yield from pack(tables, uses, warn)
    _check_size(sum(map(len, form.texts)) + sum(len(written(longest[key])) * count for key, count in uses.items()))
    rest = b"\0".join(form.texts).decode()
    folded = rest.casefold()
    for key in keys:
        if f"{{{key}}}" in rest:
            warn(f"{{{key}}} stays as typed outside the command and the values of variables")
        elif key not in uses and f"{{{key.casefold()}}}" in folded:
            raise InputError(f"the job has {{{key}}} only in another case of letters; spell it as the key is spelt")
        if key not in uses:
            warn(f"the grid's key {key} is never used; write {{{key}}} in the command or in a variable")
    for key in dict.fromkeys(key for text, key in zip(form.texts, form.keys, strict=False) if text.endswith(b"$")):
        warn(f"${{{key}}} becomes a $ and then the value of {key}; write {{{key}}} for the value alone")
    return grid


def read_with_grid(document: Fields, fleet: Fleet, read: Callable[[Fields, Fleet], Job]) -> Job:
    """Read a Pod or a Job. A grid is taken out of its annotations, since no member needs the others' values."""
    found: dict[str, tuple[str, object]] = {}
    is_job = document["kind"] == "Job"
    document = _without_grid(document, "", found)
    if is_job and isinstance(spec := document.get("spec"), dict) and isinstance(spec.get("template"), dict):
        document = document | {"spec": spec | {"template": _without_grid(spec["template"], "spec.template.", found)}}
    if not found:
        return read(document, fleet)
    tables: list[Table] = []
    for name, parse in ((EACH, _parse_each), (GRID, _parse_grid)):
        if name in found:
            path, value = found[name]
            tables += parsed(value, path, parse)
    with errors_at(path):
        size = size_of(read_axes(tables))
    if is_job and isinstance(document.get("spec"), dict):
        document = document | {"spec": _with_size(document["spec"], size)}
    job = read(document, fleet)
    if job.gang:
        raise FieldError(path, NOT_A_GANG)
    warnings = list(job.warnings)
    with errors_at(path):
        grid = finish(read_grid(tables, job.template.pod, warnings.append))
    policy = replace(job.policy or GroupPolicy(size, size, indexed=True), grid=grid)
    return job._replace(policy=policy, warnings=tuple(warnings))


@contextlib.contextmanager
def errors_at(path: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise FieldError(path, str(error)) from None


def _check_size(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise InputError(
            f"a member takes {size:,} bytes as JSON, and the limit in a grid is {MAX_MEMBER_BYTES:,}; "
            "move its long arguments into a file, and upload that"
        )


def _without_grid(owner: Fields, prefix: str, found: dict[str, tuple[str, object]]) -> Fields:
    """Add to `found` the path and the value of each annotation that is taken out."""
    metadata = owner.get("metadata")
    if not isinstance(metadata, dict) or not isinstance(annotations := metadata.get("annotations"), dict):
        return owner
    if GRID not in annotations and EACH not in annotations:
        return owner
    annotations = annotations.copy()
    for name in annotations.keys() & {GRID, EACH}:
        path, value = child(f"{prefix}metadata.annotations", name), annotations.pop(name)
        if found.setdefault(name, (path, value))[1] != value:
            raise FieldError(path, "the Job's own annotation says otherwise; remove one of the two")
        if isinstance(value, str) and len(value) > MAX_ANNOTATION_BYTES:
            raise FieldError(path, f"it takes more than {MAX_ANNOTATION_BYTES:,} bytes; shorten it, or use --each")
    return owner | {"metadata": metadata | {"annotations": annotations}}


def _parse_grid(text: str) -> list[Table]:
    if not (lines := [line for line in text.split("\n") if line.strip()]):
        raise InputError("it is empty; write KEY=A,B,C on each line")
    return [parse_axis(line) for line in lines]


def _parse_each(text: str) -> list[Table]:
    return [parse_rows(text.encode(errors="surrogatepass"), "the CSV text")]


def _with_size(spec: Fields, size: int) -> Fields:
    if spec.get("completions") not in (None, size):
        raise FieldError("spec.completions", f"the grid makes {size:,} members; remove this, or make it {size}")
    if spec.get("completionMode") not in (None, "", "Indexed"):
        raise FieldError("spec.completionMode", "the members of a grid have indexes; remove this, or make it Indexed")
    return spec | {"completions": size, "completionMode": "Indexed"}
