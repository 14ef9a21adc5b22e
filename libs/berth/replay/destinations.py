"""The files that a replay writes once it is over."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TextIO

from berth_core.errors import InputError


def check_destination(option: str, path: Path, inputs: Iterable[Path]) -> None:
    """Refuse now what would otherwise fail, or do harm, once the replay is over."""
    problem: str | None = None
    if os.path.isdir(path):
        problem = "it is a folder"
    elif not os.path.isdir(path.parent):
        problem = f"the folder {path.parent} does not exist"
    elif not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        problem = "permission is denied"
    elif os.path.isfile(path) and any(path.samefile(source) for source in inputs):
        problem = "it is one of the replay's inputs"
    elif not os.path.exists(path):
        problem = _why_not_made(Path(os.path.realpath(path)))
    if problem:
        raise _refusal(option, path, problem)


@contextlib.contextmanager
def writing(option: str, path: Path) -> Iterator[TextIO]:
    try:
        with open(path, "w", encoding="utf-8", newline="") as stream:
            yield stream
    except OSError as error:
        raise _refusal(option, path, error.strerror) from None


def _why_not_made(path: Path) -> str | None:
    try:
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        return error.strerror
    return None


def _refusal(option: str, path: Path, problem: str | None) -> InputError:
    return InputError(f"{option} {path} cannot be written: {problem}. Name another file.")
