"""Prints all that users can name: commands, configuration keys, Python names, plugins, metrics and variables.

It finds internal objects by what they are, not by where they are, since that differs between versions.
"""

import json
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pydantic

import berth.plugins
from tests.compatibility.probes import python_names
from tests.compatibility.probes.command_line import berth_text
from tests.compatibility.probes.entries import entry

_UPPER_LIMITS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")
_LOWER_LIMITS = ("minimum", "exclusiveMinimum", "minLength", "minItems")


def commands(words=()):
    """Read from --help, which is the same however the commands are declared."""
    command, text = " ".join(["berth", *words]), berth_text(*words, "--help")
    yield command, entry(command.rpartition(" ")[0])
    for head, rest in _help_items(text, "Options"):
        names, value = re.fullmatch(r"((?:-[\w-]+(?:, | / )?)+) ?(.*)", head).groups()
        for name in re.findall(r"-[\w-]+", names):
            yield f"{command} {name}", _parameter(command, value, rest, value_count=int(bool(value)))
    for position, (head, rest) in enumerate(_help_items(text, "Arguments"), 1):
        yield f"{command} argument {position}", _parameter(command, head, rest)
        if "..." in head:
            yield f"{command} argument {position}, repeated", entry(f"{command} argument {position}")
    for name, _ in _help_items(text, "Commands"):
        yield from commands((*words, name))


def _help_items(text, heading):
    section = re.search(rf"^{heading}:\n((?:  .*\n)+)", text, re.MULTILINE)
    for item in re.split(r"^  (?=\S)", section[1] if section else "", flags=re.MULTILINE)[1:]:
        head, rest = re.split(r"  |\n", item, maxsplit=1)
        yield head, " ".join(rest.split())


def _parameter(command, value, description, **fixed):
    choices = re.search(r"[<\[{]([\w-]+(?:\|[\w-]+)+)[>\]}]", value)
    required = bool(re.search(r"[\[ ]required[;\]]", description))
    return entry(command, required=required, accepts=choices and choices[1].split("|"), **fixed)


def configuration():
    (schema,) = {
        value
        for value in _globals_of("berth_runtime")
        if isinstance(value, type) and issubclass(value, pydantic.BaseModel) and "clusters" in value.model_fields
    }
    root = schema.model_json_schema()
    return _keys("config", "", root, root["$defs"])


def _keys(path, within, schema, definitions, required=False):
    accepts, limits = [], {}
    for form in _forms(schema, definitions):
        values = form.get("enum") or ([form["const"]] if "const" in form else [])
        kind = form.get("type", "anything")
        accepts += map(repr, values) if values else ["integer", "number"] if kind == "number" else [kind]
        limits |= {name: form[name] for name in _UPPER_LIMITS if name in form}
        limits |= {name: -form[name] for name in _LOWER_LIMITS if name in form}
        properties, owner = form.get("properties", {}), path
        if connector := properties.get("connector", {}).get("const"):
            owner = f"{path}({connector})"
            yield owner, entry(path)
        for key, value in properties.items():
            yield from _keys(f"{owner}.{key}", owner, value, definitions, key in form.get("required", ()))
        for each in (form.get("items"), form.get("additionalProperties"), *form.get("patternProperties", {}).values()):
            if isinstance(each, dict):
                yield from _keys(f"{path}[]", path, each, definitions)
    yield path, entry(within, required=required, accepts=None if "anything" in accepts else accepts, limits=limits)


def _forms(schema, definitions):
    if "$ref" in schema:
        return _forms(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    choices = schema.get("anyOf") or schema.get("oneOf")
    return [form for each in choices for form in _forms(each, definitions)] if choices else [schema]


def plugins():
    def is_plugin(value):
        return isinstance(value, type) and issubclass(value, berth.plugins.Plugin)

    points = {name: value for name in berth.plugins.__all__ if is_plugin(value := getattr(berth.plugins, name))}
    for registry in _globals_of("berth_core"):
        if isinstance(registry, dict) and all(map(is_plugin, registry.values())):
            for name, plugin in registry.items():
                yield f"plugin {name}", entry(accepts=[key for key in points if issubclass(plugin, points[key])])


def metrics():
    for value in _globals_of("berth_runtime"):
        if type(value).__name__ == "Metric":
            yield f"metric {value.name}", entry(accepts=[f"the label {each}" for each in value.labels], kind=value.kind)


def variables():
    for package in pkgutil.iter_modules():
        if package.name.startswith("berth"):
            for module in Path(package.module_finder.path, package.name).rglob("*.py"):
                for name in re.findall(r"""["'](BERTH_[A-Z_]+)""", module.read_text()):
                    yield f"variable {name}", entry()


def _globals_of(package):
    for module in pkgutil.walk_packages(import_module(package).__path__, f"{package}."):
        yield from list(vars(import_module(module.name)).values())


if __name__ == "__main__":
    parts = (commands, configuration, python_names.python, plugins, metrics, variables)
    print(json.dumps({part.__name__: dict(part()) for part in parts}))
