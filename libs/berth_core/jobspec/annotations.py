"""Checks annotations, and reads Berth's own settings from them."""

import re
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import msgspec

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError, Fields, child, did_you_mean, mapping, parsed, text
from berth_core.jobspec.files import CHECKPOINT, HAS_INPUTS, KEEP, UPLOAD, FileSettings, read_files
from berth_core.model import DEFAULT_PRIORITY, GPU, GPU_SHARE, MAX_PRIORITY, WHOLE_GPU, Selector
from berth_core.syntax.host_rules import HostRules, parse_constraints, parse_fitness
from berth_core.syntax.labels import check_dns_name, check_label_key
from berth_core.syntax.quantities import format_gpus, parse_gpus
from berth_core.syntax.selectors import parse_selector

POOL = "berth/pool"
PRIORITY = "berth/priority"
CLUSTER_SELECTOR = "berth/cluster-selector"
PLAN = "berth/plan"
RETRIES = "berth/retries"
MOVABLE = "berth/movable"
AT_MOST_ONCE = "berth/at-most-once"
INTERACTIVE = "berth/interactive"
GANG = "berth/gang"
GANG_SIZE = "berth/gang-size"
GANG_TOPOLOGY = "berth/gang-topology"
GRID = "berth/grid"
EACH = "berth/each"
HOST_CONSTRAINTS = "berth/host-constraints"
SOFT_HOST_CONSTRAINTS = "berth/soft-host-constraints"
FITNESS = "berth/fitness"
AFTER = "berth/after"
AFTER_FAILURE = "berth/after-failure"
AFTER_ANY = "berth/after-any"
AFTER_EACH = "berth/after-each"
HOLD = "berth/hold"
INPUTS = "berth/inputs"
CONDITIONS = (AFTER, AFTER_FAILURE, AFTER_ANY, AFTER_EACH)
# `berth run` sets these, and the process runner reads them.
CALLER_HOST = "berth/caller-host"
CALLER_DIR = "berth/caller-dir"
CALLER_PATH = "berth/caller-path"
ANNOTATIONS = (
    POOL,
    PRIORITY,
    CLUSTER_SELECTOR,
    PLAN,
    RETRIES,
    MOVABLE,
    AT_MOST_ONCE,
    INTERACTIVE,
    GPU_SHARE,
    GANG,
    GANG_SIZE,
    GANG_TOPOLOGY,
    GRID,
    EACH,
    HOST_CONSTRAINTS,
    SOFT_HOST_CONSTRAINTS,
    FITNESS,
    UPLOAD,
    KEEP,
    CHECKPOINT,
    *CONDITIONS,
    HOLD,
    INPUTS,
    HAS_INPUTS,
    CALLER_HOST,
    CALLER_DIR,
    CALLER_PATH,
)

MAX_RETRIES = 10_000
MAX_GANG_SIZE = 1000
MAX_INPUTS = 100
MAX_ANNOTATION_BYTES = 256 * 1024

_PREFIX = "berth/"
_PATH = "metadata.annotations"
_UNSTORED = frozenset({*CONDITIONS, HOLD, INPUTS})
_INPUT_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,62}")


class GangMark(NamedTuple):
    name: str
    size: int | None
    topology_key: str


class Waits(NamedTuple):
    """The jobs that one waits for, each by its id or its name, as they were written."""

    after: dict[str, list[str]]  # By annotation.
    inputs: dict[str, str]  # By the input's name.


class Settings(NamedTuple):
    pool: str
    priority: int = DEFAULT_PRIORITY
    cluster_selector: Selector = ()
    retries: int | None = None
    gang: GangMark | None = None
    plan: str = ""
    host_rules: HostRules = HostRules()
    at_most_once: bool = False
    files: FileSettings | None = None
    interactive: bool = False
    held: bool = False
    waits: Waits | None = None
    gpu_share: int = 0  # In thousandths, up to a whole GPU.


def read_settings(value: object, pools: Sequence[str], default_pool: str) -> Settings:
    found = _read_annotations(value)
    if not found:
        return Settings(default_pool)
    for key in (GRID, EACH):  # Those of a job file have been taken out.
        if key in found:
            raise FieldError(child(_PATH, key), "it is for job files; set group.grid, or use --grid or --each")
    pool = found.get(POOL) or default_pool
    if pool not in pools:
        advice = did_you_mean(pool, pools, f"use one of: {', '.join(pools)}")
        raise FieldError(child(_PATH, POOL), f"there is no pool called {describe(pool)}; {advice}")
    interactive = _flag(found, INTERACTIVE)
    movable, at_most_once = _flag(found, MOVABLE), _flag(found, AT_MOST_ONCE) or interactive
    if movable and at_most_once:
        raise FieldError(child(_PATH, MOVABLE), "a move starts the job again, but it may run at most once; remove one")
    _flag(found, CHECKPOINT)
    if INPUTS in found:
        found[HAS_INPUTS] = "true"
    selector = found.get(CLUSTER_SELECTOR)
    return Settings(
        pool,
        _number(found, PRIORITY, MAX_PRIORITY) if PRIORITY in found else DEFAULT_PRIORITY,
        parsed(selector, child(_PATH, CLUSTER_SELECTOR), parse_selector) if selector else (),
        _number(found, RETRIES, MAX_RETRIES) if RETRIES in found else None,
        _read_gang(found),
        found.get(PLAN, ""),
        _read_host_rules(found),
        at_most_once,
        read_files(found),
        interactive,
        _flag(found, HOLD),
        _read_waits(found),
        parsed(found[GPU_SHARE], child(_PATH, GPU_SHARE), _parse_share) if GPU_SHARE in found else 0,
    )


def without_waits(metadata: Fields) -> Fields:
    """Return checked metadata as it is stored, so that jobs share a template whatever they wait for."""
    annotations = metadata.get("annotations")
    if not annotations or _UNSTORED.isdisjoint(annotations):
        return metadata
    kept = {key: value for key, value in annotations.items() if key not in _UNSTORED}
    if INPUTS in annotations:
        kept[HAS_INPUTS] = "true"
    rest = {key: value for key, value in metadata.items() if key != "annotations"}
    return rest | {"annotations": kept} if kept else rest


def check_inputs(pairs: Iterable[tuple[str, str]], path: str) -> dict[str, str]:
    """Each name becomes a folder, also where file names ignore case."""
    inputs: dict[str, str] = {}
    folders = set()
    for name, job in pairs:
        if not _INPUT_NAME.fullmatch(name):
            advice = 'use up to 63 letters, digits, "_", "-" and ".", and begin with none of the last two'
            raise FieldError(path, f"{describe(name)} cannot name an input; {advice}")
        if not job:
            raise FieldError(path, f"the input {describe(name)} names no job; write {name}=JOB")
        if name.lower() in folders:
            raise FieldError(path, f"two inputs are called {describe(name)}; rename one")
        if len(inputs) == MAX_INPUTS:
            raise FieldError(path, f"a job has up to {MAX_INPUTS} inputs; name a group in place of its members")
        inputs[name] = job
        folders.add(name.lower())
    return inputs


def is_movable(pod: bytes) -> bool:
    """Say whether a template's Pod has opted in to moves."""
    if MOVABLE.encode() not in pod:
        return False
    annotations = msgspec.json.decode(pod)["metadata"].get("annotations") or {}
    return annotations.get(MOVABLE) == "true"


def _parse_share(written: str) -> int:
    thousandths = parse_gpus(written)
    if thousandths > WHOLE_GPU:
        number = thousandths // WHOLE_GPU
        meant = f'for {number} thousandths, write "{format_gpus(number)}", and ' if number < WHOLE_GPU else ""
        raise InputError(f"{describe(written)} is more than one GPU; {meant}for whole GPUs, request {GPU}")
    return thousandths


def _read_waits(found: dict[str, str]) -> Waits | None:
    after = {key: _entries(found, key) for key in CONDITIONS if key in found}
    if INPUTS not in found:
        return Waits(after, {}) if after else None
    pairs = (entry.partition("=") for entry in _entries(found, INPUTS))
    return Waits(after, check_inputs(((name.strip(), job.strip()) for name, _, job in pairs), child(_PATH, INPUTS)))


def _entries(found: dict[str, str], key: str) -> list[str]:
    entries = list(filter(None, map(str.strip, found[key].replace(",", "\n").splitlines())))
    if not entries:  # Such as a variable that was never set. The job must not start at once.
        raise FieldError(child(_PATH, key), "it names no job; write ids or names with commas, or remove it")
    return entries


def _read_host_rules(found: dict[str, str]) -> HostRules:
    if found.keys().isdisjoint((HOST_CONSTRAINTS, SOFT_HOST_CONSTRAINTS, FITNESS)):
        return HostRules()
    hard = parsed(found.get(HOST_CONSTRAINTS), child(_PATH, HOST_CONSTRAINTS), parse_constraints)
    read_soft = partial(parse_constraints, soft=True)
    soft = parsed(found.get(SOFT_HOST_CONSTRAINTS), child(_PATH, SOFT_HOST_CONSTRAINTS), read_soft)
    fitness = parsed(found[FITNESS], child(_PATH, FITNESS), parse_fitness) if found.get(FITNESS) else None
    return HostRules(hard + soft, fitness)


def _read_gang(found: dict[str, str]) -> GangMark | None:
    if GANG not in found:
        for key in (GANG_SIZE, GANG_TOPOLOGY):
            if key in found:
                raise FieldError(child(_PATH, key), f"it is only for a gang; add {GANG} with the gang's name")
        return None
    if found[GANG] in ("", "false"):
        raise FieldError(child(_PATH, GANG), "it makes a gang, whatever it says; write the gang's name, or remove it")
    return GangMark(
        parsed(found[GANG], child(_PATH, GANG), check_dns_name),
        _number(found, GANG_SIZE, MAX_GANG_SIZE, lowest=1) if GANG_SIZE in found else None,
        parsed(found[GANG_TOPOLOGY], child(_PATH, GANG_TOPOLOGY), check_label_key) if GANG_TOPOLOGY in found else "",
    )


def _read_annotations(value: object) -> dict[str, str]:
    """Return those that are Berth's."""
    found = {}
    size = 0
    for key, raw in mapping(value, _PATH).items():
        content = raw if isinstance(raw, str) and "\0" not in raw else text(raw, child(_PATH, key))
        size += len(key) + len(content.encode(errors="replace"))
        if key in ANNOTATIONS:
            found[key] = content
        elif key.lower().startswith(_PREFIX):
            guess = nearest(key[len(_PREFIX) :], [known.removeprefix(_PREFIX) for known in ANNOTATIONS])
            advice = f'did you mean "{_PREFIX}{guess}"?' if guess else f"use one of: {', '.join(ANNOTATIONS)}"
            raise FieldError(child(_PATH, key), f"Berth has no such setting; {advice}")
        else:
            parsed(key.lower(), child(_PATH, key), check_label_key)  # Unlike a label's, the prefix may have capitals.
    if size > MAX_ANNOTATION_BYTES:
        raise FieldError(_PATH, f"they take {size:,} bytes, and the limit is {MAX_ANNOTATION_BYTES:,}; shorten them")
    return found


def _flag(found: dict[str, str], key: str) -> bool:
    if found.get(key, "false") not in ("true", "false"):
        raise FieldError(child(_PATH, key), f'expected "true" or "false", not {describe(found[key])}')
    return found.get(key) == "true"


def _number(found: dict[str, str], key: str, highest: int, lowest: int = 0) -> int:
    digits = found[key]
    if not (digits.isascii() and digits.isdigit() and len(digits) < 20 and lowest <= int(digits) <= highest):
        problem = f"expected a whole number from {lowest} to {highest:,}, not {describe(digits)}"
        raise FieldError(child(_PATH, key), problem)
    return int(digits)
