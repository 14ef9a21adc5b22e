"""`berth clusters` and `nodes`."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from berth.cli.options import Output, StateDir, connect
from berth.cli.output import print_json_array, print_table, tell

if TYPE_CHECKING:
    from berth import Cluster, Gpu, Node

_HEADINGS = {"cpu": "CPU", "memory": "MEMORY", "nvidia.com/gpu": "GPU", "ephemeral-storage": "DISK"}
_BYTE_UNITS = (("Pi", 2**50), ("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))
_GPU, _GPU_SHARE = "nvidia.com/gpu", "berth/gpu-share"
_STRANDED_NAMED = 5


def clusters(context: typer.Context, output: Output = "table", state_dir: StateDir = None) -> None:
    """List the clusters. Shows their total, current, used and allocatable resources."""
    if hands_over(context):
        return
    with connect(state_dir) as client:
        found = client.clusters()
    if output == "json":
        print_json_array(found)
        return
    print_table(("NAME", "CONNECTOR", "NODES", "RUNS", "LABELS", "STATUS"), map(_cluster_row, found))
    if rows := [_capacity_row(cluster, name) for cluster in found for name in _resources([cluster.total_capacity])]:
        print()
        print_table(("CLUSTER", "RESOURCE", "TOTAL", "CURRENT", "USED", "ALLOCATABLE"), rows)


def nodes(
    context: typer.Context,
    cluster: Annotated[str, typer.Option(metavar="NAME", help="Only this cluster's nodes.")] = "",
    sort: Annotated[
        Literal["name", "free", "gpu", "cpu", "memory", "stranded"],
        typer.Option(help='Put the nodes with the most of this free first. "free" is GPUs, then CPU, then memory.'),
    ] = "name",
    output: Output = "table",
    state_dir: StateDir = None,
) -> None:
    """List the nodes, with what is used of what they have, their free room and their stranded GPUs."""
    if hands_over(context):
        return
    with connect(state_dir) as client:
        found = client.nodes(cluster=cluster)
    for name in found.unreachable_clusters:
        tell(f'warning: cluster "{name}" is out of contact, so its nodes are missing')
    listed = found.nodes if sort == "name" else sorted(found.nodes, key=lambda node: _room(node, sort), reverse=True)
    if output == "json":
        print_json_array(listed)
        return
    resources = _resources([node.capacity for node in listed])
    with_gpus = any(node.gpus for node in listed)
    headings = [_HEADINGS.get(name, name) for name in resources] + ["DEVICES"] * with_gpus
    free = ["FREE-CPU", "FREE-MEMORY"] + ["FREE-GPU", "STRANDED"] * with_gpus
    print_table(
        ("CLUSTER", "NAME", "POOL", "STATUS", *headings, *free, "TAINTS"),
        (_node_row(node, resources, with_gpus) for node in listed),
    )
    _tell_of_stranded(listed)


def hands_over(context: typer.Context) -> bool:
    """An option before a subcommand would be lost, and the subcommand might then act on another mesh or cluster."""
    if subcommand := context.invoked_subcommand:
        for option in context.command.params:
            if option.name in context.params and context.params[option.name] != option.default:
                raise typer.BadParameter(f'put it after "{subcommand}"', param_hint=option.opts[0])
    return subcommand is not None


def _cluster_row(cluster: "Cluster") -> tuple[object, ...]:
    labels = ",".join(f"{key}={value}" for key, value in cluster.labels.items())
    status = "ready" if cluster.ready else f"not ready: {cluster.message}"
    if cluster.cordoned:
        status = "cordoned" if cluster.ready else f"cordoned, {status}"
    node_count = cluster.node_count if cluster.connector else None  # Only its agent knows.
    return (cluster.name, cluster.connector, node_count, cluster.run_count, labels, status)


def _capacity_row(cluster: "Cluster", resource: str) -> tuple[object, ...]:
    from berth_core.syntax.quantities import format_amounts

    columns = (cluster.total_capacity, cluster.capacity, cluster.used, cluster.allocatable)
    if resource == _GPU:
        return (cluster.name, resource, *(format_amounts(amounts).get(_GPU, "0") for amounts in columns))
    return (cluster.name, resource, *(_precise(resource, amounts.get(resource, 0)) for amounts in columns))


def _node_row(node: "Node", resources: list[str], with_gpus: bool) -> tuple[object, ...]:
    usage = [part_of_whole(name, node.used, node.capacity) for name in resources] + [_devices(node.gpus)] * with_gpus
    status = ", ".join(filter(None, ("cordoned" * node.cordoned, node.problem))) or "open"
    free: list[object] = [rounded(name, node.free.get(name, 0)) for name in ("cpu", "memory")]
    if with_gpus:
        free.append(f"{_free_gpus(node):g}" if node.capacity.get(_GPU) else None)
        free.append(f"{node.stranded_gpus}({node.stranded_by})" if node.stranded_gpus else None)
    status += ", room held" * node.room_held
    return (node.cluster, node.name, node.pool, status, *usage, *free, ",".join(node.taints))


def _free_gpus(node: "Node") -> float:
    return node.free.get(_GPU, 0) + node.free.get(_GPU_SHARE, 0) / 1000


def _room(node: "Node", sort: str) -> tuple[float, ...]:
    """Room that no job can have comes last."""
    amounts = {"gpu": _free_gpus(node), "cpu": node.free.get("cpu", 0), "memory": node.free.get("memory", 0)}
    first = (node.stranded_gpus or 0) if sort == "stranded" else amounts.get(sort, 0)
    return not (node.cordoned or node.problem), first, *amounts.values()


def _tell_of_stranded(nodes: Sequence["Node"]) -> None:
    if not (
        worst := sorted((node for node in nodes if node.stranded_gpus), key=lambda node: -(node.stranded_gpus or 0))
    ):
        return
    total = sum(node.stranded_gpus or 0 for node in worst)
    places = [
        f"{node.stranded_gpus} on {node.cluster}/{node.name} (too little {node.stranded_by})"
        for node in worst[:_STRANDED_NAMED]
    ]
    if worst[_STRANDED_NAMED:]:
        places.append('and more, which "--sort stranded" puts first')
    sys.stdout.flush()
    tell(f"{total:,} free GPU{' is' if total == 1 else 's are'} stranded: {', '.join(places)}")


def _devices(gpus: Sequence["Gpu"]) -> str:
    """Such as 0=0.75,1=whole,2-7=free, or where devices have no numbers, 0.75,whole,6*free."""

    def kind(item: tuple[int, "Gpu"]) -> tuple[str, int | None]:
        index, gpu = item
        state = f"{gpu.used_thousandths / 1000:g}" if gpu.state == "shared" else gpu.state
        return state, int(gpu.id) - index if gpu.id and gpu.id.isdecimal() else None  # The same while numbers run on.

    words = []
    for (state, offset), alike in itertools.groupby(enumerate(gpus), kind):
        ids = [gpu.id for _, gpu in alike]
        if offset is None:
            words.append(f"{len(ids)}*{state}" if ids[1:] else state)
        else:
            words.append(f"{ids[0]}-{ids[-1]}={state}" if ids[1:] else f"{ids[0]}={state}")
    return ",".join(words)


def _resources(capacities: Sequence[Mapping[str, int]]) -> list[str]:
    present = {name for capacity in capacities for name, amount in capacity.items() if amount} - {"pods"}
    return [name for name in _HEADINGS if name in present] + sorted(present - _HEADINGS.keys())


def part_of_whole(resource: str, part: Mapping[str, int], whole: Mapping[str, int]) -> str | None:
    if not whole.get(resource):
        return None
    return f"{rounded(resource, part.get(resource, 0))}/{rounded(resource, whole[resource])}"


def _precise(resource: str, amount: int) -> str:
    """Return the exact amount, less any odd bytes beyond whole mebibytes."""
    from berth_core.syntax.quantities import format_amount, is_bytes

    return format_amount(resource, amount >> 20 << 20 if is_bytes(resource) and amount >> 20 else amount)


def rounded(resource: str, amount: int) -> str:
    """A machine's memory is seldom a round number, and 16310784Ki tells a reader little."""
    from berth_core.syntax.quantities import format_amount, is_bytes

    if is_bytes(resource):
        for suffix, size in _BYTE_UNITS:
            if amount >= size:
                return f"{round(amount / size, 1):g}{suffix}"
    return format_amount(resource, amount)
