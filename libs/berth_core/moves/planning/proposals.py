"""Chooses the moves that drain nodes, make room for a waiting job, or empty as many nodes as they can."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from berth_core.error_text import describe, nearest
from berth_core.errors import InputError
from berth_core.framework.fit import fits
from berth_core.framework.gpu_shares import share_rows
from berth_core.framework.node_table import Mask
from berth_core.framework.topology_domains import NO_DOMAIN
from berth_core.model import Hold
from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant, Step
from berth_core.moves.planning.relocation import Reach, Relocator
from berth_core.placement.diagnosis import counted, diagnose
from berth_core.placement.dry_run import DryRun, PendingJobs
from berth_core.placement.gang_packing import domains_of

_DOMAINS_TRIED = 16
_NODES_COMPARED = 64  # Once there is a way to make room, this many more nodes may offer a shorter one.
_NAMES_SHOWN = 5


class Proposal(NamedTuple):
    gain: str  # With no steps, why nothing would be gained.
    steps: Sequence[Step] = ()  # Each fits at its turn. Those of a swap leave together.
    unmoved: Sequence[tuple[Occupant, str]] = ()  # What stays in the way, and why.
    emptied: Sequence[str] = ()
    seeker_nodes: Sequence[str] = ()


def drain(layout: ClusterSnapshot, names: Collection[str], budgets: Mapping[str, int]) -> Proposal:
    """Move all that can be moved off these nodes, even if something else has to stay."""
    for name in sorted(set(names).difference(layout.names)):
        guess = nearest(name, layout.names)
        advice = f"did you mean {describe(guess)}?" if guess else "berth nodes lists them"
        raise InputError(f'the cluster "{layout.nodes.cluster}" has no node called {describe(name)}; {advice}')
    drained = layout.mask(names)
    present = [each for each in layout.occupants if drained[each.row]]
    movable = [each for each in present if not each.fixed]
    stuck = Relocator(layout, budgets).move_most(movable, ~drained, Reach.CHAIN)
    unmoved = [(each, _why_stuck(layout, each, ~drained)) for each in stuck] + _fixed(present)
    staying = [each for each, _ in unmoved if not each.part_of_node]
    occupied = {each.row for each in staying}
    emptied = [layout.names[row] for row in np.flatnonzero(drained).tolist() if row not in occupied]
    rest = f"{_count(len(staying), 'job or pod', 'jobs or pods')} cannot leave {_some(_names(layout, occupied))}"
    if not layout.steps:
        return Proposal(rest if staying else f"there is nothing to move off {_some(emptied)}", unmoved=unmoved)
    gain = f"empties {_some(emptied)}" if emptied else "empties no node"
    return Proposal(f"{gain}; {rest}" if staying else gain, layout.steps, unmoved, emptied)


def consolidate(layout: ClusterSnapshot, budgets: Mapping[str, int]) -> Proposal:
    """Empty the least used nodes first, each wholly or not at all, onto nodes that stay in use."""
    present = [each for each in layout.occupants if not each.part_of_node]
    in_use = np.zeros(len(layout.names), dtype=bool)
    in_use[[each.row for each in present]] = True
    before = int(in_use.sum())
    held = {row for row, _ in layout.holds()}
    pinned = held | {each.row for each in present if each.fixed}
    in_use[list(held)] = True

    def burden(row: int) -> tuple[float, int]:
        occupants = layout.movable_on(row)
        return sum(map(layout.share, occupants)), len(occupants)

    candidates = sorted((row for row in np.flatnonzero(in_use).tolist() if row not in pinned), key=burden)
    relocator, emptied = Relocator(layout, budgets), []
    for reach in (Reach.DIRECT, Reach.CHAIN):
        for row in candidates:
            # Nothing moves twice, so a node that has taken something in stays.
            if in_use[row] and not layout.has_received(row) and not relocator.is_spent(reach):
                in_use[row] = not relocator.move_all(layout.movable_on(row), in_use, reach)
                if not in_use[row]:
                    emptied.append(row)
    if emptied:
        gain = f"empties {len(emptied):,} of the {before:,} nodes in use: {_some(_names(layout, emptied))}"
        return Proposal(gain, layout.steps, _fixed(present), _names(layout, emptied))
    if before < 2:
        reason = "no more than one node is in use"
    elif candidates:
        reason = "no node was found whose work all fits on the other nodes in use"
    else:
        reason = "every node in use has something that may not be moved, or room that is kept for a job"
    return Proposal(reason, unmoved=_fixed(present))


def make_room(layout: ClusterSnapshot, pending: PendingJobs, budgets: Mapping[str, int]) -> Proposal:
    """Open nodes to a job or a whole gang. The layout must not have its own holds."""
    pipeline, others_holds = layout.pipeline_of(pending.shapes[0].rules.pool), layout.holds()

    def room_among(rows: Mask) -> Sequence[str]:
        barred = frozenset(_names(layout, np.flatnonzero(~rows).tolist()))
        return DryRun(pipeline, pending, layout.with_holds(others_holds), barred).now().nodes

    def is_sure(nodes: Sequence[str]) -> bool:
        """The members may have other nodes than those that were cleared for each."""
        if not share_rows(layout.nodes.resources):
            return True
        rows = list(map(layout.names.index, nodes))
        own = [(row, Hold(0, 0, "", pending.shapes[index])) for row, index in zip(rows, pending.members, strict=True)]
        with layout.what_if():
            layout.replace_holds([*others_holds, *own])
            return all(map(layout.is_sure, set(rows)))

    usable = np.logical_and.reduce([layout.open_to(shape) for shape in pending.shapes])
    if nodes := room_among(usable):
        return Proposal(f"it already has room on {_some(sorted(set(nodes)))}; berth why says what it waits for")
    relocator = Relocator(layout, budgets)
    members = sorted(
        (pending.shapes[index] for index in pending.members), key=lambda shape: shape.requests, reverse=True
    )
    domains = domains_of(layout.nodes, pending.topology_key)
    promising = [int(domains[row]) for _, row in relocator.clearable(members[0], usable & (domains != NO_DOMAIN))]
    best: Proposal | None = None
    for domain in islice(dict.fromkeys(promising), _DOMAINS_TRIED):
        with layout.what_if():
            taken = np.zeros(len(layout.names), dtype=bool)
            holds = (Hold(0, 0, "", shape) for shape in members)
            if not all(_clear_for(layout, relocator, hold, usable & (domains == domain), taken) for hold in holds):
                continue
            if (
                (best is None or len(layout.steps) < len(best.steps))
                and (nodes := room_among(taken))
                and is_sure(nodes)
            ):
                gain = f"makes room on {_some(sorted(set(nodes)))}"
                in_the_way = _fixed(each for each in layout.occupants if taken[each.row] and not each.part_of_node)
                best = Proposal(gain, layout.steps[:], in_the_way, seeker_nodes=nodes)
    return best or _no_room(layout, pending, bool(promising))


def _clear_for(layout: ClusterSnapshot, relocator: Relocator, hold: Hold, among: Mask, taken: Mask) -> bool:
    """Hold a node for one job and make the fewest moves found that clear it, with a swap only as the last resort."""
    anywhere, start = np.ones(len(layout.names), dtype=bool), len(layout.steps)
    candidates = relocator.clearable(hold.shape, among)
    best: tuple[int, list[Step]] | None = None
    for reach in Reach:
        if best and reach is Reach.SWAP:
            break
        detour, compared = int(reach > Reach.DIRECT), 0
        for fewest, row in candidates:
            compared += best is not None
            if relocator.is_spent(reach) or (best and (fewest + detour >= len(best[1]) or compared > _NODES_COMPARED)):
                break
            for occupants in relocator.clearings(hold.shape, row):
                if best and len(occupants) + detour >= len(best[1]):
                    break
                with layout.what_if():
                    layout.hold(hold, row)
                    moved = relocator.move_all(occupants, anywhere, reach) and layout.is_sure(row)
                    if moved and (best is None or len(layout.steps) - start < len(best[1])):
                        best = row, layout.steps[start:]
    if best is None:
        return False
    layout.hold(hold, best[0])
    taken[best[0]] = True
    for occupant, target in best[1]:
        layout.lift(occupant)
        layout.put(occupant, target)
    return True


def _no_room(layout: ClusterSnapshot, pending: PendingJobs, could_be_cleared: bool) -> Proposal:
    suitable = np.zeros(len(layout.names), dtype=bool)
    for shape in pending.shapes:
        large_enough = fits(layout.amounts(shape), layout.nodes.capacity)
        suitable |= large_enough if layout.looks_at_load(shape) else large_enough & layout.passing(shape)
    if could_be_cleared:
        reason = "no other place was found for the work that is in its way"
    elif suitable.any():
        reason = "no node would take it even without all that may be moved"
    else:
        reason = "no node is both large enough and open to it; berth why says more"
    return Proposal(reason, unmoved=_fixed(each for each in layout.occupants if suitable[each.row]))


def _why_stuck(layout: ClusterSnapshot, occupant: Occupant, targets: Mask) -> str:
    shape = occupant.shape
    with layout.what_if():
        layout.lift(occupant)
        rejections = layout.pipeline_of(shape.rules.pool).rejections(shape, layout.nodes)
        rejection_counts, _ = diagnose(rejections, layout.nodes, targets & layout.open_to(shape))
    causes = [counted(_count(each.nodes, "node", "nodes"), each.reason, each.nodes == 1) for each in rejection_counts]
    return f"no other node can take it: {'; '.join(causes)}" if causes else "no other node is open to it"


def _fixed(occupants: Iterable[Occupant]) -> list[tuple[Occupant, str]]:
    return [(each, each.fixed) for each in occupants if each.fixed]


def _names(layout: ClusterSnapshot, rows: Iterable[int]) -> list[str]:
    return sorted(layout.names[row] for row in rows)


def _count(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
