"""Reads a configuration file, and says what is wrong with it in the file's own terms."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.syntax.yaml_json import load_documents
from berth_runtime.config.interoperator import read_entries
from berth_runtime.config.schema import Config
from berth_runtime.config.vela import Location, vela_keys

_MAX_PROBLEMS = 10
# A slip can put the database's URL anywhere in the file, and so into any message.
_SECRET = re.compile(r"(postgres(?:ql)?://|password=)[^\s\"]*", re.IGNORECASE)
_EXPECTED = {
    "model_type": "a mapping of keys to values",
    "model_attributes_type": "a mapping of keys to values",
    "dict_type": "a mapping of keys to values",
    "list_type": "a list",
    "string_type": "text",
    "path_type": "a path",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "string_pattern_mismatch": 'up to 63 letters, digits, ".", "_" and "-", with a letter or digit at each end',
}


def load_config(path: Path, *, joined: bool = False) -> Config:
    """Relative paths in the file are taken from its folder. An empty file is the default configuration.

    The file of a `joined` agent may name a pool that it does not define, since the pools are the mesh's.
    """
    try:
        return _load(path, joined)
    except InputError as error:
        raise InputError(_SECRET.sub(r"\1...", str(error))) from None


def _load(path: Path, joined: bool) -> Config:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the configuration {path}: {error.strerror}") from None
    documents = load_documents(content, str(path))
    if len(documents) > 1:
        raise InputError(f'{path}: it has {len(documents)} documents, but a configuration is one; remove the "---"')
    document = documents[0] if documents else {}
    context = {"folder": path.absolute().parent, "joined": joined}
    config = _validate(document, context, str(path))
    if not config.documents and not config.kubeconfigs:
        return config
    assert isinstance(document, dict)
    whole = {key: value for key, value in document.items() if key not in ("documents", "kubeconfigs")}
    for file in config.documents:
        for where, key, settings in read_entries(file, config.kubeconfigs):
            _validate({key: [settings]}, context, where, skipped=2)
            whole[key] = [*whole.get(key, ()), settings]
    return _validate(whole, context, str(path))


def _validate(document: object, context: dict[str, object], path: str, skipped: int = 0) -> Config:
    of_vela = dict(vela_keys(document))
    lines = [f"{path}: " + _at(keys, f"this key is Vela's; {remedy}") for keys, remedy in of_vela.items()]
    try:
        config = Config.model_validate(document, context=context)
    except ValidationError as error:
        explained = {*of_vela, *((*keys[:-1], "address") for keys in of_vela if keys[-1] == "baseUri")}
        problems = [problem for problem in error.errors() if problem["loc"] not in explained]
        # A misspelt key is often why another is missing, so it goes first.
        problems.sort(key=lambda problem: problem["type"] != "extra_forbidden")
        lines += [f"{path}: {_explain(problem, skipped)}" for problem in problems[:_MAX_PROBLEMS]]
        if len(problems) > _MAX_PROBLEMS:
            lines.append(f"and {len(problems) - _MAX_PROBLEMS} more problems")
    except RuntimeError as error:  # From a path that starts with the home of an unknown user.
        raise InputError(f'{path}: a path that starts with "~" cannot be resolved: {error}') from None
    if lines:
        raise InputError("\n".join(lines))
    return config


def _explain(problem: ErrorDetails, skipped: int) -> str:
    """The first `skipped` keys of its place are not in the file that is named."""
    # pydantic adds this step for a fault in a mapping's key, but an unknown key may be called so too.
    is_in_key = problem["loc"][-1:] == ("[key]",) and problem["type"] != "extra_forbidden"
    keys, section = _follow(problem["loc"][:-1] if is_in_key else problem["loc"])
    value, context = problem["input"], problem.get("ctx", {})
    match problem["type"]:
        case "extra_forbidden":
            known = [field.alias or name for name, field in section.model_fields.items()]
            guess = nearest(str(keys[-1]), known)
            text = "unknown key; " + (f'did you mean "{guess}"?' if guess else f"the keys here are: {', '.join(known)}")
        case "string_type" if keys == ("ledger",):
            text = "expected a URL, as text"
        case "missing":
            text = "this key is required"
        case "union_tag_not_found":
            keys, text = (*keys, "connector"), "this key is required"
            if near := nearest("connector", value if isinstance(value, dict) else ()):
                keys, text = (*keys[:-1], near), 'unknown key; did you mean "connector"?'
        case "union_tag_invalid":
            connectors = context["expected_tags"].replace("'", "")
            keys, text = (*keys, "connector"), f"{describe(value['connector'])} is unknown; use one of: {connectors}"
        case "value_error":
            text = str(context["error"])
        case kind if kind in _EXPECTED and value is None:
            text = f"it is empty; give it {_EXPECTED[kind]}, or remove it"
        case kind if kind in _EXPECTED:
            text = f"expected {_EXPECTED[kind]}, not {describe(value)}"
        case _:
            text = f"{problem['msg'].replace('Input should', 'it should')}, not {describe(value)}"
    return _at(keys[skipped:], text)


def _at(keys: Location, text: str) -> str:
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")
    return f"{place}: {text}" if place else text


def _follow(location: Location) -> tuple[Location, type[BaseModel]]:
    """Return the location without pydantic's own steps, and the section that its last key is in."""
    keys: list[int | str] = []
    section: type[BaseModel] = Config
    inside: list[type[BaseModel]] = [Config]
    for step in location:
        if len(inside) > 1 and isinstance(step, str):  # Among alternatives, a step names the one that was chosen.
            inside = [model for model in inside if step in get_args(model.model_fields["connector"].annotation)]
        else:
            keys.append(step)
            if len(inside) == 1:
                section = inside[0]
                if field := next((each for each in section.model_fields.values() if each.alias == step), None):
                    inside = list(_sections_in(field.annotation))
    return tuple(keys), section


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
