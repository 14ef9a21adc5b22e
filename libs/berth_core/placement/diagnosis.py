"""Turns the filters' rejections into counts, and those into a sentence and a remedy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from berth_core.framework.gpu_shares import remainders
from berth_core.framework.interface import Rejection
from berth_core.framework.node_table import Mask, Nodes
from berth_core.model import GPU_SHARE, Ability, Shape
from berth_core.placement.holds import KEPT_FOR
from berth_core.plugins.pool_and_abilities import NO_GPU_SHARES
from berth_core.plugins.resources_fit import IN_PARTS, resource_noun
from berth_core.syntax.quantities import format_amount

_SINGULAR = {"have": "has", "are": "is", "do": "does", "were": "was"}
_REASONS_SHOWN = 6


class RejectionCount(NamedTuple):
    """Explained as NodeRejection in the protos."""

    nodes: int
    reason: str
    remedy: str = ""
    resource: str = ""
    most_free: int = 0
    most_free_node: str = ""
    total_free: int = 0
    largest: int = 0


class Diagnosis(NamedTuple):
    counts: list[RejectionCount]
    fitting_nodes: int  # Those that nothing rejects.


def counted(subject: str, reason: str, singular: bool) -> str:
    verb, space, rest = reason.partition(" ")
    if singular:
        verb = _SINGULAR.get(verb) or (verb if verb.endswith(("ed", "cannot")) else f"{verb}s")
    return f"{subject} {verb}{space}{rest}"


def diagnose(rejections: Iterable[Rejection], nodes: Nodes, among: Mask | None = None) -> Diagnosis:
    """Count each node under its first rejection."""
    passing = np.ones(len(nodes), dtype=bool) if among is None else among.copy()
    counts = []
    for rejection in rejections:
        rows = np.flatnonzero(rejection.nodes & passing)
        if not len(rows):
            continue
        passing[rows] = False
        found = RejectionCount(len(rows), rejection.reason, rejection.remedy, rejection.resource)
        if rejection.resource in nodes.resources:
            resource = nodes.resources.index(rejection.resource)
            free = np.maximum(nodes.free[resource, rows], 0)
            in_all = sum(free.tolist())
            if rejection.resource == GPU_SHARE:  # Its row has only the emptiest device.
                in_all = int(remainders(nodes.resources, nodes.free)[:, rows[free > 0]].sum())
            found = found._replace(
                most_free=int(free.max()),
                most_free_node=nodes.catalog.nodes[rows[free.argmax()]].name,
                total_free=min(in_all, 2**62),
                largest=int(nodes.capacity[resource, rows].max()),
            )
        counts.append(found)
    return Diagnosis(counts, int(passing.sum()))


def merge(counts: Iterable[RejectionCount]) -> list[RejectionCount]:
    """Add up several clusters' counts, and put the largest first."""
    merged: dict[str, RejectionCount] = {}
    for new in counts:
        old = merged.get(new.reason)
        if old is not None:
            new = max(old, new, key=lambda each: each.most_free)._replace(
                nodes=old.nodes + new.nodes,
                total_free=min(old.total_free + new.total_free, 2**62),
                largest=max(old.largest, new.largest),
            )
        merged[new.reason] = new
    return sorted(merged.values(), key=lambda each: -each.nodes)


def summarise(counts: Sequence[RejectionCount]) -> str:
    total = sum(each.nodes for each in counts)
    if not total:
        return "no room: there are no nodes"
    parts = [_describe(each) for each in counts[:_REASONS_SHOWN]]
    if others := sum(each.nodes for each in counts[_REASONS_SHOWN:]):
        parts.append(counted(f"{others:,}", "have other reasons", others == 1))
    return f"no room on {total:,} node{'' if total == 1 else 's'}: {', '.join(parts)}"


def remedy(shape: Shape, counts: Sequence[RejectionCount], *, in_gang: bool = False) -> str:
    """Say what would let the job start, beginning with the nodes that came closest."""
    if behind := next((each for each in counts if each.reason.startswith(KEPT_FOR)), None):
        return behind.remedy
    requests = dict(shape.requests)
    short = [each for each in counts if each.resource in requests]
    for each in short:
        if each.largest >= requests[each.resource]:
            wait = f"It starts when one node has {_amount(each.resource, requests[each.resource])} free"
            wait += " for that rank, and all others have room too." if in_gang else "."
            less = f", ask for at most {_amount(each.resource, each.most_free)}" if each.most_free else ""
            if each.reason == IN_PARTS:
                wait += " A GPU that jobs share is free only once they have all ended."
                less = less or ", ask for a part of one, such as --gpu 0.25"
            return f"{wait} Wait for other jobs to end{less}, or add nodes."
    # These nodes may have GPUs, unlike those that a share is still short on. An older agent's reason names the ability.
    if unshared := [
        each.remedy for each in counts if each.reason == NO_GPU_SHARES or Ability.GPU_SHARES in each.reason
    ]:
        return " ".join(unshared)
    if short:
        best = max(short, key=lambda each: each.largest)
        asked = f"It asks for {_amount(best.resource, requests[best.resource])} on one node"
        if not best.largest:
            return f"{asked}, and no node that it may use has any. Remove that request, or add such a node."
        largest = format_amount(best.resource, best.largest)
        return f"{asked}, and the largest that it may use has {largest}. Ask for less, or add a larger node."
    remedies = list(dict.fromkeys(each.remedy for each in counts if each.remedy))
    return " ".join(remedies[:3]) or "Add a node that can take it, or change the job."


def _amount(resource: str, amount: int) -> str:
    if resource == GPU_SHARE:
        return f"{format_amount(resource, amount)} of one GPU"
    noun = resource_noun(resource)
    if amount == 1 and noun != resource:
        noun = noun.removesuffix("s")
    return f"{format_amount(resource, amount)} {noun}"


def _describe(each: RejectionCount) -> str:
    text = counted(f"{each.nodes:,}", each.reason, each.nodes == 1)
    if not each.most_free:
        return text
    where = " on one GPU" if each.resource == GPU_SHARE else ""
    most = f"most free{where}: {format_amount(each.resource, each.most_free)}, on {each.most_free_node}"
    if each.total_free > each.most_free:
        most += f"; {format_amount(each.resource, each.total_free)} free in all"
    return f"{text} ({most})"
