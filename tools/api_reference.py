"""Writes the public services of compiled protos, and the types that they use, as one Markdown page."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    ServiceDescriptorProto,
)

PACKAGE = ".berth.v1."
# A service is public unless its comment has this word.
INTERNAL = "Internal:"
FIRST = "SubmitService"
INTRODUCTION = """\
<!-- Generated from protos/ by "make stubs". Edit the protos' comments, not this page. -->
# API reference

The public services of the package `berth.v1`. [Other languages](../guide/api.md) shows how to call them."""


class Definition(NamedTuple):
    """A service, message or enum, with its place in its file, by which protoc files the comments."""

    proto: ServiceDescriptorProto | DescriptorProto | EnumDescriptorProto
    filename: str
    path: tuple[int, ...]
    comments: dict[tuple[int, ...], str]

    def comment(self, *below: int) -> str:
        words = " ".join(self.comments.get((*self.path, *below), "").split())
        return re.sub(r"[\\|<>*`\[\]]", r"\\\g<0>", words)


def render(compiled: FileDescriptorSet) -> str:
    known = {name: each for file in compiled.file for name, each in _definitions(file)}
    services = [
        name
        for name, each in known.items()
        if isinstance(each.proto, ServiceDescriptorProto) and INTERNAL not in each.comment()
    ]
    services.sort(key=lambda name: (name != FIRST, name))
    types = sorted(name for name in _reachable(services, known) - set(services) if not _map_entry(name, known))
    parts = [INTRODUCTION, ", ".join(map(_link, services)) + ".", "## Services"]
    parts += [_section(name, known) for name in services]
    parts += ["## Messages and enums", *(_section(name, known) for name in types)]
    return "\n\n".join(parts) + "\n"


def _definitions(file: FileDescriptorProto) -> Iterator[tuple[str, Definition]]:
    comments = {tuple(place.path): place.leading_comments for place in file.source_code_info.location}

    def walk(
        parent: FileDescriptorProto | DescriptorProto, prefix: str, path: tuple[int, ...]
    ) -> Iterator[tuple[str, Definition]]:
        for field, children in parent.ListFields():
            if field.name in ("service", "message_type", "nested_type", "enum_type"):
                for index, child in enumerate(children):
                    place = (*path, field.number, index)
                    yield prefix + child.name, Definition(child, file.name, place, comments)
                    if isinstance(child, DescriptorProto):
                        yield from walk(child, f"{prefix}{child.name}.", place)

    return walk(file, "", ())


def _reachable(roots: Sequence[str], known: dict[str, Definition]) -> set[str]:
    found: set[str] = set()
    waiting = list(roots)
    while waiting:
        name = waiting.pop().removeprefix(PACKAGE)
        if name in found or name not in known:
            continue
        found.add(name)
        match known[name].proto:
            case ServiceDescriptorProto() as service:
                waiting += [each for call in service.method for each in (call.input_type, call.output_type)]
            case DescriptorProto() as message:
                waiting += [field.type_name for field in message.field]
    return found


def _section(name: str, known: dict[str, Definition]) -> str:
    definition = known[name]
    rows: list[tuple[str, ...]]
    match definition.proto:
        case ServiceDescriptorProto() as service:
            rows = [("Call", "Request", "Response")]
            for call in service.method:
                request = "stream of " * call.client_streaming + _link(call.input_type)
                response = "stream of " * call.server_streaming + _link(call.output_type)
                rows.append((f"`{call.name}`", request, response))
        case DescriptorProto() as message:
            rows = [("Field", "Type"), *((f"`{field.name}`", _shape(field, message, known)) for field in message.field)]
        case EnumDescriptorProto() as enum:
            rows = [("Value", "Number"), *((f"`{value.name}`", str(value.number)) for value in enum.value)]
    header, *members = rows
    lines = [f"| {' | '.join(header)} | Meaning |", "|---" * (len(header) + 1) + "|"]
    # Calls, fields and values are each field 2 of their parent's descriptor.
    lines += [f"| {' | '.join(row)} | {definition.comment(2, index)} |" for index, row in enumerate(members)]
    source = f"From [{definition.filename.rpartition('/')[2]}](../../protos/{definition.filename})."
    return "\n\n".join(
        [f"### {name}", f"{definition.comment()} {source}", "\n".join(lines) if members else "No fields."]
    )


def _shape(field: FieldDescriptorProto, message: DescriptorProto, known: dict[str, Definition]) -> str:
    if entry := _map_entry(field.type_name, known):
        return f"map of {_type(entry.field[0])} to {_type(entry.field[1])}"
    if field.label == field.LABEL_REPEATED:
        return f"repeated {_type(field)}"
    if field.proto3_optional:
        return f"optional {_type(field)}"
    if field.HasField("oneof_index"):
        return f"{_type(field)}, in the oneof `{message.oneof_decl[field.oneof_index].name}`"
    return _type(field)


def _map_entry(name: str, known: dict[str, Definition]) -> DescriptorProto | None:
    found = known.get(name.removeprefix(PACKAGE))
    return found.proto if found and isinstance(found.proto, DescriptorProto) and found.proto.options.map_entry else None


def _type(field: FieldDescriptorProto) -> str:
    return _link(field.type_name) if field.type_name else field.Type.Name(field.type).removeprefix("TYPE_").lower()


def _link(full_name: str) -> str:
    name = full_name.removeprefix(PACKAGE)
    return name[1:] if name.startswith(".") else f"[{name}](#{name.replace('.', '').lower()})"
