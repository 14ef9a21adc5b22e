"""What a target is, and where its seeds come from."""

import contextlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import typer

from berth_core.errors import InputError
from berth_core.syntax.yaml_json import load_documents

ROOT = Path(__file__).resolve().parents[2]
CLEAR_ERRORS = (InputError, typer.BadParameter)


class Target(NamedTuple):
    read: Callable[[bytes], object]
    seeds: list[bytes]
    sources: Sequence[str]  # Globs of the parser's modules, whose literals are its dictionary.
    is_document: bool  # Its input is also mutated as a tree.

    def accepts(self, data):
        """Anything that this raises is a finding."""
        try:
            self.read(data)
        except CLEAR_ERRORS as error:
            message = str(error)
        else:
            return True
        assert message.encode(), "a refusal must be text that can be sent"
        return False


TARGETS: dict[str, Target] = {}


def target(seeds, *sources, is_document=False):
    """A seed is bytes, text, or a document to write as JSON."""

    def register(read):
        texts = [seed if isinstance(seed, str | bytes) else json.dumps(seed) for seed in seeds]
        encoded = [text if isinstance(text, bytes) else text.encode() for text in texts]
        TARGETS[read.__name__] = Target(read, encoded, sources, is_document)
        return read

    return register


def as_text(data):
    return data.decode(errors="replace")


def each_of(value, *parsers):
    """Give it to every parser, and refuse it only if all do."""
    refusals = []
    for parse in parsers:
        try:
            parse(value)
        except CLEAR_ERRORS as error:
            refusals.append(error)
    if len(refusals) == len(parsers):
        raise refusals[0]


@contextlib.contextmanager
def accepted():
    """Within this, even a clear error is a finding."""
    try:
        yield
    except CLEAR_ERRORS as error:
        raise AssertionError(f"what was accepted is now refused: {error}") from error


@contextlib.contextmanager
def building():
    """Within this, a failure means that the fuzzer's input describes nothing to give to the parser."""
    try:
        yield
    except Exception as error:
        raise InputError(f"not an input: {type(error).__name__}") from None


def document_in(data):
    with building():
        return load_documents(data, "input")[0]


def examples(*globs):
    return [path.read_bytes() for glob in globs for path in sorted((ROOT / "examples").glob(glob))]


def in_the_manual(pattern):
    """Return the manual's YAML examples that have a line which starts so."""
    pages = (page.read_text() for page in sorted((ROOT / "docs").rglob("*.md")))
    blocks = (block for page in pages for block in re.findall(r"(?ms)^```yaml\n(.*?)^```", page))
    return [block for block in blocks if re.search(f"(?m)^(?:{pattern})", block)]
