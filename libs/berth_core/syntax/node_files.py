"""Reads the nodes of a simulated cluster from CSV, YAML or JSON."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.model import CPU, GPU, MEMORY, PODS, Ability, Node, Taint
from berth_core.syntax.csv_tables import Row, read_table
from berth_core.syntax.quantities import parse_quantity
from berth_core.syntax.yaml_json import decode_text, load_documents

GPU_MODEL_LABEL = "nvidia.com/gpu.product"
HOSTNAME_LABEL = "kubernetes.io/hostname"
DEFAULT_POD_SLOTS = 110
MAX_NODES = 1_000_000
SIMULATED_ABILITIES = frozenset(
    {Ability.PROCESSES, Ability.CONTAINERS, Ability.POD_FEATURES, Ability.HOST_ACCESS, Ability.GPU_SHARES}
)

_COLUMNS = ("name", "cpu_milli", "memory_mib", "cpu", "memory", "gpu", "model", "pods", "labels", "taints")
_ALIASES = {"sn": "name", GPU: "gpu"}
_TOTALS = ("Total", "TOTAL", "Totals", "Sum", "SUM")
_EFFECTS = ("NoSchedule", "PreferNoSchedule", "NoExecute")
_LIST_SEPARATOR = re.compile(r"[,;|\n]")
_LABEL_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]*")
_NODE_NAME = re.compile(r"[^\s\x00-\x1f]{1,253}")
# The first line that is not a comment tells YAML and JSON from a table.
_DOCUMENT_START = re.compile(r"""(?:\s*#.*\n)*+\s*(?:[-\[{%]|["']?\w+["']?:)""")

_T = TypeVar("_T")
_Scalar = str | bool | int | float


class _TaintEntry(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    key: str
    effect: str
    value: _Scalar = ""
    time_added: Any = None


class _NodeEntry(msgspec.Struct, forbid_unknown_fields=True):
    name: str | int
    capacity: dict[str, Any]
    count: Annotated[int, msgspec.Meta(ge=0, le=MAX_NODES)] | None = None
    labels: dict[str, _Scalar] | None = None
    taints: list[str | _TaintEntry] | None = None
    cordoned: bool = False


def read_nodes(content: bytes, filename: str) -> list[Node]:
    """Return at least one node, with names that differ. The file's ending, or else its content, tells the format."""
    ending = filename.rpartition(".")[2].lower()
    is_table = ending in ("csv", "tsv") or (
        ending not in ("yaml", "yml", "json") and not _DOCUMENT_START.match(decode_text(content, filename))
    )
    nodes: dict[str, Node] = {}
    for where, node in (_from_table if is_table else _from_documents)(content, filename):
        if not _NODE_NAME.fullmatch(node.name):
            raise InputError(f"{where}: the name is {describe(node.name)}; write 1 to 253 characters with no spaces")
        if node.name in nodes:
            raise InputError(f'{where}: the node "{node.name}" is listed twice; rename or remove one')
        if len(nodes) == MAX_NODES:
            raise InputError(f"{where}: a file holds at most {MAX_NODES:,} nodes; split it into several clusters")
        nodes[node.name] = node
    if not nodes:
        raise InputError(f"{filename} lists no nodes; add at least one")
    return list(nodes.values())


def _node(
    name: str, capacity: Mapping[str, int], labels: Mapping[str, str], taints: tuple[Taint, ...], cordoned: bool = False
) -> Node:
    return Node(name, capacity, {HOSTNAME_LABEL: name, **labels}, taints, cordoned, SIMULATED_ABILITIES)


def _from_table(content: bytes, filename: str) -> Iterator[tuple[str, Node]]:
    # A fleet has few kinds of node, so each kind is parsed once.
    kinds: dict[tuple[str, ...], tuple[dict[str, int], dict[str, str], tuple[Taint, ...]]] = {}
    capacities: dict[tuple[tuple[str, int], ...], dict[str, int]] = {}
    rows = read_table(content, filename, _COLUMNS, required=["name"], aliases=_ALIASES)
    if len(rows) > 1 and rows[-1].text("name").rstrip(":") in _TOTALS:
        raise rows[-1].error("name", "that looks like a row of sums, so remove or rename it")
    for row in rows:
        key = tuple([text for column, text in row.cells.items() if column and column != "name"])
        if key not in kinds:
            capacity = _row_capacity(row)
            kinds[key] = capacities.setdefault(tuple(capacity.items()), capacity), _row_labels(row), _row_taints(row)
        yield f"{filename}, line {row.line}", _node(row.text("name"), *kinds[key])


def _row_capacity(row: Row) -> dict[str, int]:
    capacity = {
        CPU: _row_amount(row, CPU, "cpu_milli", 1),
        MEMORY: _row_amount(row, MEMORY, "memory_mib", 2**20),
        PODS: row.integer("pods", DEFAULT_POD_SLOTS),
    }
    if gpus := row.integer("gpu", 0):
        capacity[GPU] = gpus
    return capacity


def _row_amount(row: Row, resource: str, plain_column: str, unit: int) -> int:
    if resource not in row.cells and plain_column not in row.cells:
        raise InputError(f'{row.filename}: there is no column "{resource}" or "{plain_column}"; add one')
    if row.text(resource) and row.text(plain_column):
        raise row.error(resource, f"{plain_column} is filled too, so clear one of them")
    if plain_column in row.cells and not row.text(resource):
        amount = row.integer(plain_column) * unit
        if amount >= 2**63:
            raise row.error(plain_column, "that is too large, so check its unit")
        return amount
    try:
        return parse_quantity(resource, row.text(resource))
    except InputError as error:
        raise InputError(f"{row.filename}, line {row.line}, column {resource}: {error}") from None


def _items(cell: str) -> list[str]:
    return [item.strip() for item in _LIST_SEPARATOR.split(cell) if item.strip()]


def _row_labels(row: Row) -> dict[str, str]:
    labels = {GPU_MODEL_LABEL: row.text("model")} if row.text("model") else {}
    for item in _items(row.text("labels")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or "=" in value or not value.isprintable() or not _LABEL_KEY.fullmatch(key):
            raise row.error("labels", 'write KEY=VALUE pairs with ";" between them, such as zone=a;disk=ssd')
        if labels.setdefault(key, value) != value:
            raise row.error("labels", f'the label "{key}" gets two values, so remove one')
    return labels


def _row_taints(row: Row) -> tuple[Taint, ...]:
    try:
        return tuple(parse_taint(item) for item in _items(row.text("taints")))
    except InputError as error:
        raise row.error("taints", str(error)) from None


def parse_taint(entry: str | _TaintEntry) -> Taint:
    if isinstance(entry, str):
        pair, _, effect = entry.rpartition(":")
        key, _, value = pair.partition("=")
        taint = Taint(key.strip(), value.strip(), effect.strip())
    else:
        taint = Taint(entry.key, _text(entry.value), entry.effect)
    if taint.effect not in _EFFECTS or not _LABEL_KEY.fullmatch(taint.key):
        shown = entry if isinstance(entry, str) else taint
        raise InputError(f'"{shown}" is not a taint; write KEY=VALUE:EFFECT, with one of {", ".join(_EFFECTS)}')
    return taint


def _text(value: _Scalar) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _from_documents(content: bytes, filename: str) -> Iterator[tuple[str, Node]]:
    capacities: dict[str, dict[str, int]] = {}
    items = [item for document in load_documents(content, filename) for item in _unwrap(document)]
    items.reverse()
    for number in range(1, len(items) + 1):
        item = items.pop()  # An entry is larger than its node, which can then reuse its memory.
        where = f"{filename}, entry {number}"
        try:
            entry = _convert(_flatten_kubernetes_node(item) if _is_kubernetes(item) else item, _NodeEntry)
            key = repr(entry.capacity)
            if key not in capacities:
                capacities[key] = parse_capacity(entry.capacity, defaults={PODS: DEFAULT_POD_SLOTS})
            taints = tuple(parse_taint(taint) for taint in entry.taints or ())
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        labels = {key: _text(value) for key, value in (entry.labels or {}).items()}
        names = [str(entry.name)] if entry.count is None else (f"{entry.name}-{n}" for n in range(entry.count))
        for name in names:
            yield where, _node(name, capacities[key], labels, taints, entry.cordoned)


def parse_capacity(quantities: Mapping[str, object], defaults: Mapping[str, int]) -> dict[str, int]:
    """Read quantities by resource name, where `gpu` is short for NVIDIA's."""
    capacity = dict(defaults)
    for name, quantity in quantities.items():
        if name.lower() in (CPU, MEMORY, PODS, "gpu") and not name.islower():
            raise InputError(f'unknown resource "{name}" in capacity; write "{name.lower()}"')
        resource = GPU if name == "gpu" else name
        try:
            capacity[resource] = parse_quantity(resource, quantity)
        except InputError as error:
            raise InputError(f"capacity of {name}: {error}") from None
    return capacity


def _unwrap(document: object) -> list[object]:
    if isinstance(document, dict) and document.get("kind") in ("List", "NodeList"):
        document = document.get("items")
    return [] if document is None else document if isinstance(document, list) else [document]


def _is_kubernetes(item: object) -> bool:
    return isinstance(item, dict) and ("kind" in item or "metadata" in item)


def _flatten_kubernetes_node(item: object) -> dict[str, object]:
    fields = _convert(item, dict[str, Any])
    if fields.get("kind", "Node") != "Node":
        raise InputError(f'the kind is "{fields["kind"]}"; a node file holds only Nodes')
    metadata, spec, status = (_convert(fields.get(key) or {}, dict[str, Any]) for key in ("metadata", "spec", "status"))
    capacity = status.get("allocatable") or status.get("capacity")
    if not metadata.get("name") or not capacity:
        raise InputError("a Node needs metadata.name, and status.allocatable or status.capacity")
    return {
        "name": metadata["name"],
        "capacity": capacity,
        "labels": metadata.get("labels"),
        "taints": spec.get("taints"),
        "cordoned": spec.get("unschedulable") or False,
    }


def _convert(value: object, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(
            f"{error}; write a Kubernetes Node, or a name and a capacity with any of count, labels, taints and cordoned"
        ) from None
