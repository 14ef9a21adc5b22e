"""Patterns for jobs' names, as a shell reads them."""

import fnmatch
import re

_NO_DIGITS = str.maketrans("", "", "0123456789")


def stem(text: str) -> str:
    """Many names differ only in their digits."""
    return text.translate(_NO_DIGITS)


class NamePattern:
    """`*`, `?` and `[abc]` match within the whole name, and case counts. No `*` is tried again once the next is met."""

    def __init__(self, glob: str) -> None:
        self.matches = re.compile(fnmatch.translate(glob)).match
        self._literals = {*re.split(r"(?s)\[.*\]|[*?]", f"\n{glob}\n")}

    def may_be_among(self, lines: str) -> bool:
        """False if no name can match. Each name has a line break on both sides."""
        return all(literal in lines for literal in self._literals)

    def may_be_among_stems(self, lines: str) -> bool:
        return all(stem(literal) in lines for literal in self._literals)
