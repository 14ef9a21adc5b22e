"""Takes plainly valid values of options as they are.

Typer checks every value with pydantic, even an absent one, and pydantic takes longer to import than gRPC. Whatever is
not plainly valid still goes to Typer, so its conversions and messages hold.
"""

import os
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

_UNSURE = object()


def skip_needless_checks(command: Any) -> None:
    get_params = command.get_params  # Unlike `params`, it includes --help.

    def with_shortcuts(context: Any) -> Any:
        parameters = get_params(context)
        for parameter in parameters:
            if not isinstance(parameter.get_runtime_param, _Shortcut):
                parameter.get_runtime_param = _Shortcut(parameter.get_runtime_param)
        return parameters

    command.get_params = with_shortcuts
    for subcommand in getattr(command, "commands", {}).values():
        skip_needless_checks(subcommand)


class _Shortcut:
    """Stands in for a parameter's `get_runtime_param`, and for what that returns."""

    def __init__(self, full_check: Any) -> None:
        self._full_check = full_check

    def __call__(self) -> "_Shortcut":
        return self

    def coerce(self, value: Any, param: Any, ctx: Any) -> Any:
        plain = _plain(value, param)
        return self._full_check().coerce(value, param=param, ctx=ctx) if plain is _UNSURE else plain


def _plain(value: Any, parameter: Any) -> Any:
    kind, rules = parameter.type_descriptor.validation_annotation, parameter.type_descriptor.parameter_info
    if value is None:
        return () if parameter.multiple or parameter.nargs == -1 else None
    if rules.parser is not None:
        return _UNSURE
    if kind in (int, float) and type(value) is kind and value == parameter.default:
        return value
    if kind == list[str] and isinstance(value, list | tuple) and all(map(_is_text, value)):
        return list(value)
    if not _is_text(value):
        return _UNSURE
    if kind is str or (get_origin(kind) is Literal and value in get_args(kind)):
        return value
    if kind is Path and _takes_any_path(rules) and os.access(value, os.R_OK):
        return Path(value)
    return _UNSURE


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _takes_any_path(rules: Any) -> bool:
    return bool(rules.file_okay and rules.dir_okay and not (rules.writable or rules.resolve_path or rules.path_type))
