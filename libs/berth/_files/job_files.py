"""Finds the folders that a job file asks to have uploaded."""

from collections.abc import Iterator
from typing import Any

from berth_core.errors import InputError
from berth_core.jobspec.file_limits import JobWatcher, unpacked
from berth_core.jobspec.files import DIGEST, UPLOAD
from berth_core.syntax.yaml_json import load_documents


def named_folders(content: bytes) -> list[str]:
    """Return none for a file that cannot be read, since the server says what is wrong with it."""
    try:
        documents = load_documents(content, "", lambda: JobWatcher("", lambda _: None))
    except InputError:
        return []
    names = (name for name in _uploads(documents) if isinstance(name, str))
    return [name for name in dict.fromkeys(names) if name and "\0" not in name and not DIGEST.fullmatch(name)]


def _uploads(documents: object) -> Iterator[object]:
    for document in map(unpacked, documents if isinstance(documents, list) else ()):
        yield _at(document, "metadata", "annotations", UPLOAD)
        yield _at(document, "spec", "template", "metadata", "annotations", UPLOAD)
        yield from _uploads(_at(document, "items"))


def _at(value: Any, *keys: str) -> object:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value
