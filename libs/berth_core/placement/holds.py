"""What holds do to other jobs: they hide room, and keep away pods that the holder could not live beside."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from berth_core.framework.fit import fit_with_lending, fits, request_matrix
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
    requests, lending = request_matrix([shape], nodes.resources)[0], nodes.kept.lending
    short = ~(
        fit_with_lending([shape], nodes.resources, nodes.free, lending)[0] if lending else fits(requests, nodes.free)
    )
    rows: dict[int, list[int]] = {}
    for row, hold in nodes.kept.holds:
        if short[row]:
            rows.setdefault(hold.holder_id, []).append(row)
    for holder_id, held in rows.items():
        rejection = _kept_for(holder_id, _mask(nodes, held))
        if lending and holder_id in nodes.kept.start_in:
            roomy = fits(requests, nodes.free[:, held] + lending.lent[:, held])
            longest = lending.seconds[held][roomy].max(initial=0)
            advice = _on_borrowing(shape, holder_id, nodes.kept.start_in[holder_id], longest)
            rejection = rejection._replace(remedy=rejection.remedy + advice)
        yield rejection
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


def _on_borrowing(shape: Shape, holder_id: int, start_in: float, longest: float) -> str:
    if start_in == math.inf:
        when = f" Job {holder_id} has no start time, since runs with no time limit are in its way."
    else:
        when = f" Job {holder_id} is to start {f'within {_duration(math.ceil(start_in))}' if start_in else 'now'}."
    if longest < 1:
        return when
    limit, has = _duration(int(longest)), f"; it has {_duration(shape.seconds)}" if shape.seconds else ""
    return f"{when} A time limit under {limit}, grace included, would let this job use that room{has}."


def _duration(seconds: int) -> str:
    parts = (seconds // 3600, "h"), (seconds // 60 % 60, "m"), (seconds % 60, "s")
    return "".join(f"{count}{unit}" for count, unit in parts if count)


def _mask(nodes: Nodes, rows: list[int]) -> Mask:
    mask = np.zeros(len(nodes), dtype=bool)
    mask[rows] = True
    return mask


def _kept_for(holder_id: int, mask: Mask) -> Rejection:
    if holder_id < 0:
        return Rejection(mask, "are kept for a pod that a plan moves", "It waits until that move has ended.")
    remedy = f"It waits behind job {holder_id}, for which room is kept until that job starts or is cancelled."
    return Rejection(mask, f"{KEPT_FOR} {holder_id}", remedy)
