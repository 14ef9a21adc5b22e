"""Reads one file in the syntax of .gitignore."""

import codecs
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from berth_core.errors import InputError

_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\r\n",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_ANY_TEXT, _ANY_FOLDERS = "[^/]*", "(?:/.+)?"  # As pathspec writes "*" and "**".
_UNESCAPED_END = re.compile(r"((?:\\.|[^\\])*?) *", re.DOTALL)


class _Rule(NamedTuple):
    ignores: bool
    only_folders: bool
    by_name: bool  # It has no slash, so it is about the last part of a path.
    parts: list[str]


class IgnoreFile:
    """As in Git, a rule is about a path itself. What lies in an ignored folder is for the caller to leave out."""

    def __init__(self, content: bytes, prefix: bytes) -> None:
        """`prefix` is that of the paths in the file's folder."""
        self._skip = len(prefix)
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # As PowerShell's ">" writes it.
            content = content.decode("utf-16", "replace").encode()
        lines = map(_as_text, content.removeprefix(codecs.BOM_UTF8).splitlines())
        self._rules = [rule for line in lines if (rule := _read_rule(line))]
        regexes = [(at, rule, regex) for at, rule in enumerate(self._rules) if (regex := _regex(rule.parts))]
        self._matchers = [
            [
                _Matcher(
                    (at, regex)
                    for at, rule, regex in reversed(regexes)
                    if rule.by_name == by_name and (is_folder or not rule.only_folders)
                )
                for by_name in (True, False)
            ]
            for is_folder in (False, True)
        ]

    @classmethod
    def read(cls, path: Path, prefix: bytes) -> tuple["IgnoreFile", ...]:
        """Return the file, or nothing if there is none."""
        try:
            return (cls(path.read_bytes(), prefix),) if os.path.isfile(path) else ()
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror}") from None

    def ignores(self, path: bytes, is_folder: bool) -> bool | None:
        """Return what the last rule that matches says."""
        text = _as_text(path[self._skip :])
        names, paths = self._matchers[is_folder]
        last = max(names.find(text.rpartition("/")[2]), paths.find(text))
        return self._rules[last].ignores if last >= 0 else None

    def brings_back_within(self, folder: bytes) -> bool:
        """Say whether a "!" rule spells out a way into this folder."""
        names = _as_text(folder[self._skip :]).split("/")
        for rule in self._rules:
            if not rule.ignores and not rule.by_name and (len(rule.parts) > len(names) or "**" in rule.parts):
                start = rule.parts[: len(names)]
                if "**" in start:
                    start = [*start[: start.index("**")], "**", "*"]
                if _Matcher([(0, _regex(start))]).find("/".join(names)) == 0:
                    return True
        return False


class _Matcher:
    """Many rules as one expression, which is some ten times as quick as trying each."""

    def __init__(self, numbered: Iterable[tuple[int, str]]) -> None:
        pairs = list(numbered)
        self._numbers = [number for number, _ in pairs]
        self._match = _compile("|".join(rf"(?:{regex})\Z()" for _, regex in pairs) or "(?!)").match

    def find(self, path: str) -> int:
        match = self._match(f"top/{path}/end")
        return self._numbers[match.lastindex - 1] if match and match.lastindex else -1


def _as_text(data: bytes) -> str:
    """A character for each byte, which is how Git matches."""
    return data.decode("ascii", "surrogateescape")


def _read_rule(line: str) -> _Rule | None:
    trimmed = _UNESCAPED_END.fullmatch(line)
    if not trimmed or line.startswith("#"):
        return None
    pattern = trimmed[1].removeprefix("!")
    path = re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], match[0]), pattern.removesuffix("/"))
    parts = path.removeprefix("/").split("/")
    if not all(parts):
        return None
    if parts[-1] == "**":
        parts.append("*")
    return _Rule(not line.startswith("!"), pattern.endswith("/"), "/" not in path, parts)


def _regex(parts: list[str]) -> str:
    """Between two made-up names, pathspec's expressions describe whole paths. A faulty rule matches nothing."""
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    with suppress(ValueError, re.error):
        if regex := GitIgnoreSpecPattern.pattern_to_regex("/".join(["top", *parts, "end"]))[0]:
            regex = _without_backtracking(re.sub(r"\(\?P<\w+>", "(?:", regex))
            return _compile(regex).pattern if "[" in "".join(parts) else regex
    return ""


def _without_backtracking(regex: str) -> str:
    """What lies between two stars keeps the first place where it fits. Trying them all takes exponential time."""

    def settled(text: str, star: str, group: str) -> str:
        first, *rest = text.split(star)
        return first + "".join(map(group.format, rest[:-1])) + "".join(star + last for last in rest[-1:])

    runs = (settled(run, _ANY_TEXT, "(?>[^/]*?{})") for run in regex.split(_ANY_FOLDERS))
    return settled(_ANY_FOLDERS.join(runs), _ANY_FOLDERS, "(?>(?:/[^/]+)*?{}(?=/))")


def _compile(regex: str) -> re.Pattern[str]:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Of sets such as [[] and [a&&b].
        return re.compile(regex, re.DOTALL)
