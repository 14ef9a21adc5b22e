"""Cluster selectors with blanks, in the part of Go's template language that plans use."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import Selector
from berth_core.syntax.labels import check_label_value
from berth_core.syntax.selectors import MAX_SELECTOR_LENGTH, parse_selector

_LABELS = r"(?:\.labels|\.instance\.metadata\.labels)"
_LABEL = re.compile(rf'{_LABELS}\.([\w./-]+)|index\s+{_LABELS}\s+"([^"]+)"')
_LITERAL = re.compile(r'"([^"\\]*)"')
_ASSIGNMENT = re.compile(r"(\$\w+)\s*:?=\s*(.+)", re.DOTALL)
_BLOCK = re.compile(r"(if|with)\s+(.+)", re.DOTALL)
_BEFORE_A_VALUE = re.compile(r"(?:[=<>]\s*+[\w.-]*+|\([^()]*+)\Z")


class _Value(NamedTuple):
    text: str | None  # None for a label that the job lacks.
    label: str = ""  # The job's label that it comes from.


class _Block(NamedTuple):
    taken: bool
    dot: _Value | None


def fill_selector(template: str, facts: Mapping[str, str], labels: Mapping[str, str] | None) -> Selector:
    """Fill in facts, by path, and a job's labels. With None for those, only check the template."""
    variables: dict[str, _Value] = {}
    blocks = [_Block(True, None)]
    filled = ""

    def evaluate(expression: str) -> _Value:
        if match := _LABEL.fullmatch(expression):
            key = match[1] or match[2]
            return _Value("0" if labels is None else labels.get(key), key)
        if match := _LITERAL.fullmatch(expression):
            return _Value(match[1])
        if expression in facts:
            return _Value(facts[expression])
        if (value := blocks[-1].dot if expression == "." else variables.get(expression)) is None:
            raise InputError(f"{describe(expression)} cannot be filled in; use .labels.KEY, {', '.join(facts)}")
        return value

    for text, action in _pieces(template):
        active = all(block.taken for block in blocks)
        filled += text if active else ""
        if action is None or action.startswith("/*"):
            continue
        if action in ("else", "end"):
            if len(blocks) == 1:
                raise InputError(f'"{action}" has no "if" or "with" before it; remove it')
            closed = blocks.pop()
            if action == "else":
                blocks.append(_Block(not closed.taken, blocks[-1].dot))
        elif match := _BLOCK.fullmatch(action):
            value = evaluate(match[2])
            blocks.append(_Block(bool(value.text), value if match[1] == "with" else blocks[-1].dot))
        elif match := _ASSIGNMENT.fullmatch(action):
            value = evaluate(match[2])
            variables[match[1]] = value if active else variables.get(match[1], _Value(""))
        else:
            value = evaluate(action)
            filled += _as_text(value, filled) if active else ""
    if len(blocks) > 1:
        raise InputError('an "if" or a "with" is not closed; add {{ end }}')
    return parse_selector(filled.strip())


def _as_text(value: _Value, before: str) -> str:
    if value.text is None:
        raise InputError(f"it needs the job's label {describe(value.label)}; add that label")
    if not value.label:
        return value.text
    # A valid label value holds no selector syntax, and in this place it cannot be read as a key or an operator.
    if not _BEFORE_A_VALUE.search(before):
        raise InputError(f'the label {describe(value.label)} can only fill in a value; put it after "=" or in "in ()"')
    return check_label_value(value.text)


def _pieces(template: str) -> Iterator[tuple[str, str | None]]:
    """Yield each stretch of text with the action that follows it."""
    if len(template) > MAX_SELECTOR_LENGTH:
        raise InputError(f"it is longer than {MAX_SELECTOR_LENGTH:,} characters; shorten it")
    text, *parts = template.split("{{")
    for part in parts:
        action, closed, after = part.partition("}}")
        if not closed:
            raise InputError('a "{{" is not closed; add "}}"')
        yield text.rstrip() if action.startswith("-") else text, action.removeprefix("-").removesuffix("-").strip()
        text = after.lstrip() if action.endswith("-") else after
    yield text, None
