"""Pieces of error messages that quote what a person wrote."""

import difflib
import json
from collections.abc import Iterable

_LONGEST_QUOTE = 80


def shorten(text: str) -> str:
    """Return text that is safe to print on one line, however long or odd the original."""
    if len(text) > _LONGEST_QUOTE:
        text = text[:_LONGEST_QUOTE] + "..."
    return text if text.isprintable() else json.dumps(text)[1:-1]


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


def nearest(word: str, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    """Return the known word that `word` most likely misspells."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    found = difflib.get_close_matches(word[:_LONGEST_QUOTE].lower(), by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[found[0]] if found else None
