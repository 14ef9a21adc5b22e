"""Pieces of messages, most of which quote what a person wrote."""

import difflib
import json
from collections.abc import Iterable

_LONGEST_QUOTE = 80
_LEAST_LIKENESS = 0.7
_SHORTEST_ABBREVIATION = 3


def shorten(text: str) -> str:
    """Return text that is safe to print on one line, however long or odd the original."""
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE] + "..."
    return text if text.isprintable() else json.dumps(text)[1:-1]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def describe(value: object) -> str:
    """Return a value of a document as an error should show it."""
    if isinstance(value, str):
        return f'"{shorten(value)}"'
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list"
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int) and value.bit_length() > 256:  # Python refuses to print the largest ones.
        return "a huge number"
    return shorten(str(value))


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` most likely misspells or abbreviates, if any is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    word = word[:_LONGEST_QUOTE].lower()
    found = difflib.get_close_matches(word, by_lower_case, n=1, cutoff=_LEAST_LIKENESS)
    if not found and len(word) >= _SHORTEST_ABBREVIATION:
        found = [candidate for candidate in by_lower_case if candidate.startswith(word)]
    return by_lower_case[found[0]] if len(found) == 1 else None
