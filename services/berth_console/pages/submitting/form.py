"""Turns what was typed into a job. The API checks it, and its refusals are traced back to their fields."""

import math
import re
import shlex
from collections.abc import Callable, Mapping
from typing import TypeVar

import typer

from berth.cli.options import parse_duration
from berth_api.v1.job_pb2 import DEPENDENCY_KIND_SUCCESS, GridAxis, GroupSpec, JobSpec, JobTemplate
from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.grids.written import parse_axis
from berth_core.model import CPU, GPU, MEMORY

T = TypeVar("T")

RESOURCE_FIELDS = {CPU: "cpu", MEMORY: "memory", GPU: "gpus"}
_TEXTS = ("image", "pool", "working_dir", "node_selector", "cluster_selector", "plan", "upload")
_SWITCHES = ("checkpoint", "movable", "at_most_once")
_PAIRS = ("env", "labels", "annotations", "requests", "limits")
_LISTS = ("keep", "tolerations")
_MAX_NUMBER = 2**32 - 1
_MAX_COMMAND = 100_000
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", re.DOTALL)
# By the start of the path that the API names.
_FIELDS = {
    **{f"requests.{resource}": name for resource, name in RESOURCE_FIELDS.items()},
    f'requests["{GPU}"]': "gpus",
    f'limits["{GPU}"]': "gpus",
    "time_limit_seconds": "time_limit",
    "group.completions": "count",
    "group.parallelism": "parallelism",
    "group.grid": "grid",
    "group.topology_key": "topology_key",
    "group": "count",
    "dependencies": "after",
    **{name: name for name in ("name", "command", "priority", "retries", "inputs", *_TEXTS, *_PAIRS, *_LISTS)},
}


class Form:
    def __init__(self, typed: Mapping[str, str]) -> None:
        self._typed = typed
        self.errors: dict[str, str] = {}

    def job(self) -> JobSpec:
        """It is of no use if there are errors afterwards."""
        template = JobTemplate(
            command=self._read("command", _script if self._text("shell") else _words),
            priority=self._read("priority", _number),
            retries=self._read("retries", _number) or 0,
            time_limit_seconds=self._read("time_limit", _seconds) or 0,
        )
        for name in _TEXTS:
            setattr(template, name, self._text(name))
        for name in _SWITCHES:
            setattr(template, name, bool(self._text(name)))
        for name in _PAIRS:
            getattr(template, name).update(self._read(name, _pairs if name == "env" else _trimmed_pairs) or {})
        for name in _LISTS:
            getattr(template, name).extend(self._read(name, _lines) or ())
        for resource, name in RESOURCE_FIELDS.items():
            if resource in template.requests:
                self.errors["requests"] = f"{resource} has a field of its own above; write it there"
            elif amount := self._text(name):
                template.requests[resource] = amount
        if not self._text("command") and not template.image:
            self.errors["command"] = "give a command, such as python train.py, or an image"
        job = JobSpec(name=self._text("name"), template=template, group=self._group(), hold=bool(self._text("hold")))
        job.inputs.update(self._read("inputs", _trimmed_pairs) or {})
        if after := self._text("after").replace(",", " ").split():
            job.dependencies.add(kind=DEPENDENCY_KIND_SUCCESS, jobs=after)
        return job

    def note_refusal(self, message: str) -> None:
        """One that names no field is kept under the empty name."""
        place, _, problem = message.removeprefix(f"job {describe(self._text('name'))}").lstrip(",: ").partition(": ")
        name = next((name for path, name in _FIELDS.items() if re.match(rf"{re.escape(path)}($|[.\[])", place)), "")
        if name == "gpus" and not self._text(name):
            name = "limits"
        if not name and (absent := re.search(r'(?:waits for|has no job) "([^"]*)"', message)):
            name, problem = "after" if absent[1] in re.split(r"[\s,]", self._text("after")) else "inputs", ""
        is_part = name in (*_PAIRS, *_LISTS, "inputs") and place != name
        self.errors[name] = f"{place}: {problem}" if is_part else problem if name and problem else message

    def _group(self) -> GroupSpec | None:
        group = GroupSpec(
            completions=self._read("count", _number) or 0,
            parallelism=self._read("parallelism", _number) or 0,
            grid=self._read("grid", _axes),
            gang=bool(self._text("gang")),
            topology_key=self._text("topology_key"),
        )
        if group.ByteSize() and not (self._text("count") or self._text("grid")):
            self.errors["count"] = "say how many members the gang or sweep has"
        return group if group.ByteSize() or self._text("count") else None

    def _text(self, name: str) -> str:
        return self._typed.get(name, "").strip()

    def _read(self, name: str, parse: Callable[[str], T]) -> T | None:
        try:
            return parse(self._typed[name]) if self._text(name) else None
        except (InputError, typer.BadParameter) as error:
            self.errors[name] = str(error)
            return None


def _script(text: str) -> list[str]:
    return ["sh", "-c", text]


def _words(text: str) -> list[str]:
    if len(text) > _MAX_COMMAND:
        raise InputError(f"it has more than {_MAX_COMMAND:,} characters; put it in a file or a manifest")
    text = _QUOTED.sub(lambda quoted: "" if quoted[0] == "\\\n" else quoted[0], text.strip())
    try:
        words = shlex.split(text)
    except ValueError:
        raise InputError("a quote is not closed, or it ends in a backslash") from None
    if special := re.search(r"[|&;<>$`\n]", _QUOTED.sub("", text)):
        what = "a second line" if special[0] == "\n" else special[0]
        raise InputError(f'only a shell understands {what}. Choose "Run it in a shell", or put it in quotes')
    if re.match(r"[A-Za-z_]\w*=", text):
        raise InputError('only a shell sets variables before a command. Choose "Run it in a shell", or use Variables')
    return words


def _number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,10}", text.strip()) or int(text) > _MAX_NUMBER:
        raise InputError(f"{describe(text)} cannot be used; write a whole number, such as 3")
    return int(text)


def _seconds(text: str) -> int:
    if len(text) > 100 or (seconds := math.ceil(parse_duration(text.replace(" ", "")))) > _MAX_NUMBER:
        raise InputError("that is too long; leave it empty for no limit")
    return seconds


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _pairs(text: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for line in filter(str.strip, text.split("\n")):
        key, equals, value = line.partition("=")
        if not equals:
            raise InputError(f"{describe(line)} has no value; write NAME=VALUE, or remove the line")
        if (key := key.strip()) in pairs:
            raise InputError(f"{describe(key)} is there twice; remove one")
        pairs[key] = value
    return pairs


def _trimmed_pairs(text: str) -> dict[str, str]:
    return {key: value.strip() for key, value in _pairs(text).items()}


def _axes(text: str) -> list[GridAxis]:
    return [GridAxis(keys=table.keys, values=table.values) for table in map(parse_axis, _lines(text))]
