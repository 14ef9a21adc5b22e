"""Finds a node for every member of a gang at once. Decision and FindRoom share it, so they agree on what fits.

Which GPU a share gets depends on the shares before it, so they are always tried in the agent's order, which is by rank.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from berth_core.framework.fit import count_slots, fits
from berth_core.framework.gpu_shares import fractional_requests, fractional_room, share_rows, take_one
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.framework.topology_domains import NO_DOMAIN, PREFERENCES, Kind, by_label
from berth_core.placement.inter_pod_rules import BatchRule

# Given some nodes' indexes and what is free on them, returns their scores with shape (shapes, nodes).
Scorer = Callable[[Ints, Ints], Floats]
# Packing unequal members is NP-hard, so the search gives up after this many steps back.
_MAX_STEPS_BACK = 5000


@dataclass(frozen=True, slots=True)
class Space:
    """A gang, and the nodes of one cluster."""

    members: Ints  # Each member's shape, by rank.
    requests: Ints  # Shape (resources, shapes).
    eligible: Mask  # Shape (shapes, nodes).
    free: Ints
    rules: Sequence[BatchRule]
    domains: Ints  # Each node's domain, or NO_DOMAIN. The gang stays within one.
    resources: Sequence[str] = ()  # Of one block of rows. Only shared GPUs need them.

    def sharing(self) -> Mask:
        """Say which shapes ask for a share of a GPU."""
        rows = share_rows(self.resources)
        return self.requests[rows.share] > 0 if rows else np.zeros(len(self.eligible), dtype=bool)

    def counts(self) -> Ints:
        return np.bincount(self.members, minlength=len(self.eligible))

    def slots(self, columns: Ints | slice, free: Ints) -> Ints:
        """Return how many members of each shape alone these nodes would hold, with this much free."""
        slots: Ints = count_slots(self.requests, free, len(self.members), self.resources) * self.eligible[:, columns]
        return slots

    def within(self, columns: Ints) -> "Space":
        rules = [each._replace(rule=replace(each.rule, codes=each.rule.codes[columns])) for each in self.rules]
        eligible, free = self.eligible[:, columns], self.free[:, columns]
        return Space(self.members, self.requests, eligible, free, rules, self.domains[columns], self.resources)

    def taken(self, rows: Ints) -> Ints:
        """Return what an assignment takes of each node, with all its shares there as one sum."""
        totals = np.zeros_like(self.free)
        for total, amounts in zip(totals, self.requests[:, self.members], strict=True):
            np.add.at(total, rows, amounts)
        return totals


def domains_of(nodes: Nodes, topology_key: str) -> Ints:
    return by_label(nodes, topology_key).codes if topology_key else np.zeros(len(nodes), dtype=np.int64)


def assignments(space: Space, scorer: Scorer) -> Iterator[Ints]:
    """Yield a node for each member, once for each domain that holds the gang, the most promising first."""
    slots = space.slots(slice(None), space.free) * (space.domains != NO_DOMAIN)
    usable = np.flatnonzero(slots.any(axis=0))
    if not len(usable) or (slots.sum(axis=1) < space.counts()).any():
        return
    steps_back, domains = iter(range(_MAX_STEPS_BACK)), space.domains[usable].tolist()
    if len(set(domains)) > 1:
        ranked = _promising_domains(space.within(usable), scorer(usable, space.free[:, usable]))
    else:
        ranked = domains[:1]
    for domain in ranked:
        columns = usable[space.domains[usable] == domain]
        part = space.within(columns)
        rows = _by_score(part, columns, scorer)
        if rows is None or _is_out_of_turn(part, rows):
            rows = _by_search(part, steps_back)
        if rows is not None and not _is_out_of_turn(part, rows):
            yield columns[rows]


def is_valid_assignment(space: Space, rows: Ints) -> bool:
    """Say whether the members can have exactly these nodes."""
    domains = space.domains[rows]
    if domains[0] == NO_DOMAIN or (domains != domains[0]).any() or not space.eligible[space.members, rows].all():
        return False
    if space.sharing().any():
        columns, rows = np.unique(rows, return_inverse=True)
        space = space.within(columns)
    elif not fits(space.taken(rows), space.free).all():
        return False
    elif not space.rules:
        return True
    # A rule between members may let one in only after another.
    packing, waiting = _Packing(space), list(zip(space.members.tolist(), rows.tolist(), strict=True))
    while waiting:
        left = []
        for shape, row in waiting:
            if packing.open_to(shape)[row]:
                packing.put(shape, row)
            else:
                left.append((shape, row))
        if len(left) == len(waiting):
            return False
        waiting = left
    return True


def _is_out_of_turn(space: Space, rows: Ints) -> bool:
    """A rule between members can make the agent take shares in another order, in which they may not fit."""
    return bool(space.rules and space.sharing().any()) and not is_valid_assignment(space, rows)


def _promising_domains(space: Space, scores: Floats) -> list[int]:
    """Rank the domains that have enough slots for each shape by the scores of their best slots."""
    domains, codes = np.unique(space.domains, return_inverse=True)
    enough, promise = np.ones(len(domains), dtype=bool), np.zeros(len(domains))
    for count, slots, row in zip(space.counts(), space.slots(slice(None), space.free), scores, strict=True):
        totals = np.bincount(codes, slots, len(domains))
        enough &= totals >= count
        order = np.lexsort((-row, codes))
        better = np.cumsum(slots[order]) - slots[order] - (np.cumsum(totals) - totals)[codes[order]]
        promise += np.bincount(codes[order], np.clip(count - better, 0, slots[order]) * row[order], len(domains))
    ranked: list[int] = domains[enough][np.argsort(-promise[enough], kind="stable")].tolist()
    return ranked


class _Packing:
    """A space with some members in place."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self.free = space.free.copy()
        self.slots = space.slots(slice(None), self.free)
        self.waiting = space.counts()
        self.rules = [each._replace(rule=replace(each.rule, counts=each.rule.counts.copy())) for each in space.rules]
        self._before: list[Ints] = []  # The room that each member found on its node.

    def order(self) -> list[int]:
        """Return the ranks, the hardest to place first. Members that must be near others come after those."""
        follows = np.zeros(len(self.waiting), dtype=bool)
        for rule, binds, counted in self.rules:
            if rule.kind is Kind.TOGETHER and not set(binds) <= set(counted):
                follows[binds] = True
        members, ease, kinds = self._space.members, self.slots.sum(axis=1), np.arange(len(follows))
        if (sharing := self._space.sharing()).any():
            ease[sharing], kinds[sharing] = ease[sharing].min(), len(kinds)
        ranks: list[int] = np.lexsort((kinds[members], ease[members], follows[members])).tolist()
        return ranks

    def open_to(self, shape: int) -> Mask:
        nodes: Mask = self.slots[shape] > 0
        for rule, binds, _ in self.rules:
            if shape in binds and rule.kind not in PREFERENCES:
                nodes &= rule.allowed()
        return nodes

    def put(self, shape: int, row: int) -> None:
        self._before.append(self.free[:, row].copy())
        take_one(self._space.resources, self.free[:, row], self._space.requests[:, shape])
        self._count(shape, row, 1)

    def take_back(self, shape: int, row: int) -> None:
        """Undo the latest `put`."""
        self.free[:, row] = self._before.pop()
        self._count(shape, row, -1)

    def _count(self, shape: int, row: int, sign: int) -> None:
        self.waiting[shape] -= sign
        column = slice(row, row + 1)
        self.slots[:, column] = self._space.slots(column, self.free[:, column])
        for rule, _, counted in self.rules:
            if shape in counted and rule.codes[row] != NO_DOMAIN:
                rule.counts[rule.codes[row]] += sign

    def is_infeasible(self) -> bool:
        if (self.slots.sum(axis=1) < self.waiting).any():
            return True
        resources, asked = self._space.resources, self._space.requests
        room = np.maximum(self.free[:, self.slots[self.waiting > 0].any(axis=0)], 0)
        if share_rows(resources):
            needed, left = fractional_requests(resources, asked), fractional_room(resources, room)
        else:
            needed, left = asked.astype(float), room.astype(float)
        return bool((needed @ self.waiting > left.sum(axis=1) * (1 + 1e-9)).any())


def _by_score(space: Space, columns: Ints, scorer: Scorer) -> Ints | None:
    """Give each member the best node that is left. For equal members with no rules between them, this never fails."""
    packing, scores = _Packing(space), scorer(columns, space.free)
    if len(scores) == 1 and not space.rules and packing.slots.max() == 1:  # No choice changes another node's score.
        best = np.argsort(-np.where(packing.slots[0], scores[0], -np.inf), kind="stable")[: len(space.members)]
        return best if packing.slots.sum() >= len(space.members) else None
    rows = np.empty_like(space.members)
    for rank in packing.order():
        shape = int(space.members[rank])
        candidates = np.where(packing.open_to(shape), scores[shape], -np.inf)
        for (rule, binds, _), at_first in zip(packing.rules, space.rules, strict=True):
            if rule.kind in PREFERENCES and shape in binds:
                candidates += rule.preference() - at_first.rule.preference()
        row = rows[rank] = int(candidates.argmax())
        if candidates[row] == -np.inf:
            return None
        packing.put(shape, row)
        if packing.slots[:, row].any():
            scores[:, row] = scorer(columns[row : row + 1], packing.free[:, row : row + 1])[:, 0]
    return rows


def _by_search(space: Space, steps_back: Iterator[int]) -> Ints | None:
    """Try the nodes in turn for each member, and go back on a choice that leaves the rest no room."""
    # The nodes that the other members have least use for come first.
    columns = np.argsort(space.slots(slice(None), space.free).sum(axis=0), kind="stable")
    space = space.within(columns)
    packing = _Packing(space)
    ranks = packing.order()
    shapes = space.members[ranks].tolist()
    bound = {shape for each in space.rules for shape in each.binds if each.rule.kind is not Kind.APART}
    traits = np.vstack([space.eligible, *(each.rule.codes for each in space.rules)])
    chosen: list[int] = []
    untried: list[Mask] = []
    while len(chosen) < len(shapes):
        depth, shape = len(chosen), shapes[len(chosen)]
        if len(untried) == depth:
            untried.append(packing.open_to(shape) & (not packing.is_infeasible()))
            if depth and shapes[depth - 1] == shape and shape not in bound:
                untried[depth][: chosen[-1]] = False  # Equal members in another order are the same assignment.
        row = int(untried[depth].argmax())
        if untried[depth][row]:
            packing.put(shape, row)
            chosen.append(row)
            continue
        if not chosen or next(steps_back, None) is None:
            return None
        untried.pop()
        row = chosen.pop()
        packing.take_back(shapes[depth - 1], row)
        alike = (packing.free == packing.free[:, [row]]).all(axis=0) & (traits == traits[:, [row]]).all(axis=0)
        untried[-1] &= ~alike
    rows = np.empty_like(space.members)
    rows[ranks] = columns[chosen]
    return rows
