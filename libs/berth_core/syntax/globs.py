"""Patterns for paths within a folder, as a shell reads them. A pattern that matches a folder matches all within it."""

import fnmatch
import os
import re
from collections.abc import Iterable
from enum import Enum, auto

from berth_core.error_text import describe
from berth_core.errors import InputError

MAX_GLOB_LENGTH = 1024
# Other programs' syntax would match nothing here, and that would show only once the results were lost.
_SLIPS = (
    (re.compile(r"(?<!\[)\{[^{}]*,[^{}]*\}"), 'has a list in braces; give a pattern for each, or "[{]" for a brace'),
    (re.compile(r"^!"), 'begins with "!", but a pattern cannot leave files out; write "./!" for such a name'),
    (re.compile(r"[^/]\*\*|\*\*[^/]"), 'has "**" within a name; write it as in "**/*.pt", and give each pattern apart'),
)


class Choice(Enum):
    LEAVE = auto()
    TAKE = auto()
    LOOK_INSIDE = auto()  # If it is a folder, something within it may be taken.


def check_glob(glob: str) -> str:
    if not glob or len(glob) > MAX_GLOB_LENGTH or not glob.isprintable():
        raise InputError(f"{describe(glob)} is not a pattern of 1 to {MAX_GLOB_LENGTH:,} printable characters")
    if glob.startswith(("/", "~/")) or ".." in glob.split("/"):
        raise InputError(f'{describe(glob)} leads out of the job\'s folder; write a path within it, such as "out/**"')
    for slip, problem in _SLIPS:
        if slip.search(glob):
            raise InputError(f"{describe(glob)} {problem}")
    return glob


class Globs:
    """`*`, `?` and `[abc]` stay within one name, and match a leading dot. `**` stands for any number of folders."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = [
            [_compile(part) for part in check_glob(glob).split("/") if part not in ("", ".")] for glob in globs
        ]

    def __call__(self, path: bytes, is_folder: bool = False) -> Choice:
        names, choice = os.fsdecode(path).split("/"), Choice.LEAVE
        for parts in self._globs:
            places = _past_stars(parts, {0})  # How many parts the names so far may have used up.
            for name in names:
                if len(parts) in places:
                    break
                onward = {
                    at if part is None else at + 1 for at in places if (part := parts[at]) is None or part.match(name)
                }
                places = _past_stars(parts, onward)
            if len(parts) in places:
                return Choice.TAKE
            if places:
                choice = Choice.LOOK_INSIDE
        return choice


def _compile(part: str) -> re.Pattern[str] | None:
    """A name also matches itself, so that one with brackets needs no escapes."""
    return None if part == "**" else re.compile(rf"{fnmatch.translate(part)}|{re.escape(part)}\Z")


def _past_stars(parts: list[re.Pattern[str] | None], places: set[int]) -> set[int]:
    for at, part in enumerate(parts):
        if part is None and at in places:
            places.add(at + 1)
    return places
