"""Puts a member's values where its Pod's command, args and env say {KEY}."""

import functools
import hashlib
import re
from typing import NamedTuple

import msgspec

from berth_core.jobspec.grids.values import Values

_DOLLAR = re.compile(r"\$\$?")
_REFERENCE_OR_DOLLAR = re.compile(r"\$\([^)]*\)|\$\$?")


class Form(NamedTuple):
    """A Pod as JSON, cut at each placeholder."""

    texts: list[bytes]
    keys: list[str]  # One between each two texts.


def fill(pod: bytes, values: Values) -> bytes:
    texts, keys = form_of(pod, tuple(values))
    parts = [texts[0]]
    for key, text in zip(keys, texts[1:], strict=True):
        parts += written(values[key]), text
    return b"".join(parts)


def written(value: str) -> bytes:
    """A Pod expands $(NAME), and reads $$ as a plain $."""
    return msgspec.json.encode(value.replace("$", "$$"))[1:-1]


@functools.lru_cache(maxsize=128)
def form_of(pod: bytes, keys: tuple[str, ...]) -> Form:
    placeholder = re.compile(rf"\{{({'|'.join(map(re.escape, keys))})\}}")
    mark = hashlib.sha256(pod).hexdigest()  # No Pod holds its own digest.

    def defuse(match: re.Match[str]) -> str:
        """No $ may join a value to make a reference. One that has a placeholder in it is plain text, as in a shell."""
        if len(match[0]) <= 2:
            return "$$"
        return match[0].replace("$", "$$") if placeholder.search(match[0]) else match[0]

    def marked(word: str) -> str:
        if not placeholder.search(word):
            return word
        end = word.rfind(")") + 1  # Beyond it, each "$(" would be a search to the end in vain.
        word = _REFERENCE_OR_DOLLAR.sub(defuse, word[:end]) + _DOLLAR.sub("$$", word[end:])
        return placeholder.sub(lambda match: f"<{mark}>{match[1]}<{mark}>", word)

    document = msgspec.json.decode(pod)
    for container in (*document["spec"]["containers"], *(document["spec"].get("initContainers") or ())):
        for field in ("command", "args"):
            if container.get(field):
                container[field] = [marked(word) for word in container[field]]
        for variable in container.get("env") or ():
            if variable.get("value"):
                variable["value"] = marked(variable["value"])
    parts = msgspec.json.encode(document).split(f"<{mark}>".encode())
    return Form(parts[::2], [key.decode() for key in parts[1::2]])
