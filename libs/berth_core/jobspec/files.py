"""Reads which files a job takes with it, and which it leaves."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from berth_core.error_text import describe
from berth_core.jobspec.fields import FieldError, Fields, child, parsed
from berth_core.syntax.globs import check_glob

UPLOAD = "berth/upload"
KEEP = "berth/keep"
CHECKPOINT = "berth/checkpoint"
HAS_INPUTS = "berth/has-inputs"  # Berth sets it. Which inputs those are is no part of a template.
MAX_GLOBS = 100
DIGEST = re.compile(r"[0-9a-f]{64}")

_PATH = "metadata.annotations"


class FileSettings(NamedTuple):
    upload: str = ""  # The digest of an archive.
    keep: tuple[str, ...] = ()
    checkpoint: bool = False
    inputs: bool = False


def read_files(annotations: Mapping[str, str]) -> FileSettings | None:
    """Return None for a job that uses no files."""
    upload = annotations.get(UPLOAD, "")
    if upload and not DIGEST.fullmatch(upload):
        problem = (
            f'{describe(upload)} is not the digest of an upload; "berth submit" uploads a folder that a file names'
        )
        raise FieldError(child(_PATH, UPLOAD), problem)
    lines = [line.strip() for line in annotations.get(KEEP, "").splitlines() if line.strip()]
    if len(lines) > MAX_GLOBS:
        raise FieldError(child(_PATH, KEEP), f"it has {len(lines):,} patterns, and the limit is {MAX_GLOBS}")
    keep = tuple(parsed(line, child(_PATH, KEEP), check_glob) for line in lines)
    files = FileSettings(upload, keep, annotations.get(CHECKPOINT) == "true", annotations.get(HAS_INPUTS) == "true")
    return files if any(files) else None


def with_digest(metadata: Fields, uploads: Mapping[str, str]) -> Fields:
    """Return a Pod's metadata with the digest of its upload in place of the folder that its file names."""
    annotations = metadata.get("annotations")
    if isinstance(annotations, dict) and isinstance(folder := annotations.get(UPLOAD), str) and uploads.get(folder):
        return metadata | {"annotations": annotations | {UPLOAD: uploads[folder]}}
    return metadata


def files_of(pod: bytes) -> FileSettings | None:
    """Read a template's Pod."""
    if not any(key.encode() in pod for key in (UPLOAD, KEEP, CHECKPOINT, HAS_INPUTS)):
        return None
    return read_files(msgspec.json.decode(pod)["metadata"].get("annotations") or {})
