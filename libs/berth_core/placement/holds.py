"""What holds do to other jobs: they hide room, and keep away pods that the holder could not live beside."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from berth_core.framework.fit import fits, request_matrix
from berth_core.framework.interface import Rejection
from berth_core.framework.node_table import Mask, Nodes
from berth_core.framework.topology_domains import term_matches
from berth_core.model import Rules, Shape
from berth_core.plugins.host_constraints import clashes_with_held
from berth_core.plugins.host_ports import ports_clash

KEPT_FOR = "are kept for job"


def without_holds(nodes: Nodes) -> Nodes:
    return nodes if nodes.kept is None else replace(nodes, free=nodes.free + nodes.kept.amounts, kept=None)


def hold_rejections(shape: Shape, nodes: Nodes) -> Iterator[Rejection]:
    """Yield, for each holder, the nodes that the job may not use for its sake. Ask about actual room first."""
    if nodes.kept is None:
        return
    short = ~fits(request_matrix([shape], nodes.resources)[0], nodes.free)
    rows: dict[int, list[int]] = {}
    for row, hold in nodes.kept.holds:
        if short[row]:
            rows.setdefault(hold.holder_id, []).append(row)
    for holder_id, held in rows.items():
        yield _kept_for(holder_id, _mask(nodes, held))
    yield from clashes_with_holders(shape.rules, nodes)


def clashes_with_holders(rules: Rules, nodes: Nodes) -> Iterator[Rejection]:
    """Yield the nodes where this job's rules about other jobs, or a holder's, would shut that holder out."""
    if nodes.kept is None:
        return
    for row, hold in nodes.kept.holds if rules.pod_anti_affinity or rules.host_constraints else nodes.kept.choosy:
        theirs = hold.shape.rules
        if ports_clash(rules.host_ports, theirs.host_ports):
            yield _kept_for(hold.holder_id, _mask(nodes, [row]))
        for clash in clashes_with_held(rules, theirs, row, nodes):
            yield _kept_for(hold.holder_id, clash)
        for owner, other in ((rules, theirs), (theirs, rules)):
            for term in owner.pod_anti_affinity:
                values, codes = nodes.label(term.topology_key)
                if values[codes[row]] is not None and term_matches(term, owner, other, nodes):
                    yield _kept_for(hold.holder_id, codes == codes[row])


def _mask(nodes: Nodes, rows: list[int]) -> Mask:
    mask = np.zeros(len(nodes), dtype=bool)
    mask[rows] = True
    return mask


def _kept_for(holder_id: int, mask: Mask) -> Rejection:
    if holder_id < 0:
        return Rejection(mask, "are kept for a pod that a plan moves", "It waits until that move has ended.")
    remedy = f"It waits behind job {holder_id}, for which room is kept until that job starts or is cancelled."
    return Rejection(mask, f"{KEPT_FOR} {holder_id}", remedy)
