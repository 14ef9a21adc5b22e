"""Describes the public Python names, with their members and arguments."""

import dis
import enum
import inspect
import typing
from importlib import import_module

import msgspec

from tests.compatibility.probes.entries import entry

_MODULES = ("berth", "berth.plugins", "berth.matcher", "berth.moves")
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__call__", "__getitem__", "__iter__", "__len__")


def python():
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in _modules() for name in module.__all__}
    classes = {value for value in exported.values() if inspect.isclass(value)}
    for path, value in exported.items():
        if inspect.isclass(value):
            yield from _class(path, value, classes)
        elif inspect.isfunction(value):
            yield from _function(path, "", value)
        else:
            yield path, entry()


def _modules():
    return map(import_module, _MODULES)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("berth")


def _class(path, cls, exported):
    bases = [base.__name__ for base in cls.__mro__[1:] if base in exported or base.__module__ == "builtins"]
    yield path, entry(accepts=[f"use as {base}" for base in bases])
    if issubclass(cls, enum.Enum):
        yield from _members(path, cls, exported)
        return
    if not issubclass(cls, Exception) or inspect.isfunction(cls.__init__):
        yield from _arguments(path, inspect.signature(cls).parameters.values())
    yield from _members(path, cls, exported)


def _members(path, cls, exported):
    if issubclass(cls, enum.Enum):
        yield from ((f"{path}.{name}", entry(path, value=each.value)) for name, each in cls.__members__.items())
    for name in _attributes(cls):
        member, value = f"{path}.{name}", inspect.getattr_static(cls, name, None)
        if inspect.isfunction(value) or isinstance(value, classmethod | staticmethod):
            yield from _function(member, path, getattr(cls, name))
        elif not isinstance(value, enum.Enum):
            yield member, entry(path, kind="attribute")
    # A plugin reads the values inside a shape, such as a toleration's key, though their classes are not exported.
    for field in msgspec.structs.fields(cls) if issubclass(cls, msgspec.Struct) else ():
        for inner in set(_value_classes(field.type)) - exported:
            yield from _members(f"{path}.{field.name}", inner, exported | {inner})


def _attributes(cls):
    names = set()
    for base in filter(_is_ours, cls.__mro__):
        names |= {*vars(base), *inspect.get_annotations(base)}
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            names |= {each.argval for each in dis.get_instructions(constructor) if each.opname == "STORE_ATTR"}
    return sorted(name for name in names if not name.startswith("_") or name in _PROTOCOLS)


def _value_classes(annotation):
    if inspect.isclass(annotation) and issubclass(annotation, msgspec.Struct | enum.Enum):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _value_classes(argument)


def _function(path, within, function):
    kind = "coroutine" if inspect.iscoroutinefunction(function) else "function"
    # A new abstract method is one that every plugin would have to add.
    yield path, entry(within, required=getattr(function, "__isabstractmethod__", False), kind=kind)
    yield from _arguments(path, inspect.signature(function).parameters.values())


def _arguments(path, parameters):
    for position, parameter in enumerate(each for each in parameters if each.name != "self"):
        if parameter.kind == parameter.VAR_POSITIONAL:
            yield f"{path}(*)", entry(path, position=position)
        elif parameter.kind == parameter.VAR_KEYWORD:
            unpacked = typing.get_origin(parameter.annotation) is typing.Unpack
            for key in typing.get_args(parameter.annotation)[0].__annotations__ if unpacked else ["**"]:
                yield f"{path}({key})", entry(path, accepts=["a keyword"])
        else:
            ways = [] if parameter.kind == parameter.POSITIONAL_ONLY else ["a keyword"]
            ways += [] if parameter.kind == parameter.KEYWORD_ONLY else [f"position {position + 1}"]
            default = {} if parameter.default is parameter.empty else {"default": _describe(parameter.default)}
            yield f"{path}({parameter.name})", entry(path, required=not default, accepts=ways, **default)


def _describe(value):
    """An object goes by its class, since its repr grows with each new field."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_describe, value))}]"
    if value is None or isinstance(value, str | bytes | int | float | dict):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)
