"""An agent's picture of its cluster: the nodes, and all that holds room on them."""

import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping, Sequence, Set
from dataclasses import replace

import msgspec
import numpy as np

from berth_core.cache.ends import Ends, Timeline
from berth_core.cache.hold_book import HoldBook
from berth_core.cache.timetable import Timetable
from berth_core.cache.what_if import InSlot, Load, keeping, without
from berth_core.framework.fit import MAX_COLUMN_AMOUNT, request_matrix
from berth_core.framework.gpu_shares import (
    MOST_SLOTS,
    has_share,
    in_slots,
    is_share_row,
    plus,
    share_rows,
    take_each,
    widened,
    with_slots,
)
from berth_core.framework.node_table import Catalog, Ints, Kept, Mask, Nodes
from berth_core.framework.residents import Residents
from berth_core.model import CPU, GPU, MEMORY, NO_SLOT, PODS, POOL_LABEL, Hold, Node, NodeTerm, Rules, Shape
from berth_core.syntax.selected_labels import SelectedLabels

_CONDITION_TAINTS = "node.kubernetes.io/"  # Kubernetes sets these while a node is cordoned or unwell.
_FIRST_SLOTS = 8


class NodeCache:
    """The nodes and residents are the truth. The columns follow them, and are laid out anew when nodes come or go."""

    def __init__(self, cluster: str, default_pool: str) -> None:
        self.counter = 0  # Grows with every change.
        self.room_counters: dict[str, int] = {}  # By pool, the last change that may have made room.
        self.namespaces: Mapping[str, Mapping[str, str]] = {}
        self.volumes: Mapping[tuple[str, str], tuple[NodeTerm, ...]] = {}
        self.unbound: dict[Rules, set[str]] = {}
        self.awaits_arrival = False  # A job waits that another pod's coming could let in.
        self.closed = False  # By an operator, as a whole.
        self.reported_troubles: dict[str, str] = {}  # The connector's own, by node. In a view a cordon hides them.
        self._growing_pools: set[str] = set()
        self._cluster = cluster
        self._default_pool = default_pool
        self._nodes: dict[str, Node] = {}
        self._troubles: dict[str, str] = {}
        self._closed_nodes: frozenset[str] = frozenset()
        self._residents: dict[str, tuple[str, Shape]] = {}  # The node may be one that is not known.
        self._slots: dict[str, int] = {}  # Of the residents that share a GPU.
        self._slots_wanted = 0  # How many get a row, if some node has so many GPUs. None until a share is met.
        self.holds: dict[int, Hold] = {}  # By job.
        self._held = HoldBook()
        self._ends = Ends()

        self._best_catalog: tuple[Catalog, Catalog] | None = None  # After the catalog that it was made from.
        self._laid_out = True
        self._rows: dict[str, int] = {}
        self._catalog: Catalog | None = None
        self._resources: tuple[str, ...] = (CPU, MEMORY, PODS)
        self._capacity = np.zeros((len(self._resources), 0), dtype=np.int64)
        self._used = self._capacity.copy()
        self._last_used = np.zeros(0)  # NaN until the node is first looked at.
        self._by_rules = Residents()
        self._ends.lay_out(len(self._resources))

    def set_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            before = self._nodes.get(node.name)
            if before == node:
                continue
            self._nodes[node.name] = node
            self.reported_troubles.pop(node.name, None)
            if node.trouble:
                self.reported_troubles[node.name] = node.trouble
            self._catalog = None
            if before is None or before.capacity != node.capacity:
                self._laid_out = False
            self._note_room([node.name])

    def remove_nodes(self, names: Sequence[str]) -> None:
        self._note_room(names)  # One domain less can satisfy a rule between pods.
        for name in names:
            self._nodes.pop(name, None)
            self.reported_troubles.pop(name, None)
        self._laid_out = False

    def set_trouble(self, name: str, trouble: str) -> None:
        """Keep jobs off a node for this reason, or let them on again if it is empty."""
        if trouble:
            self._troubles[name] = trouble
        else:
            self._troubles.pop(name, None)
        self._catalog = None
        self._note_room([name])

    def set_closed(self, whole: bool, nodes: frozenset[str]) -> None:
        """Take the operators' cordons, which unlike a cluster's own no job can tolerate."""
        self.closed, self._closed_nodes = whole, nodes
        self._catalog = None
        self.note_room_everywhere()

    def is_closed(self, name: str) -> bool:
        return self.closed or name in self._closed_nodes

    def set_holds(self, holds: Iterable[Hold]) -> None:
        """Replace all the holds of jobs."""
        self._replace_holds([*holds, *(hold for hold in self.holds.values() if hold.job_id < 0)])

    def set_pod_holds(self, holds: Iterable[Hold]) -> None:
        """Replace all the holds of the cluster's own pods, which have negative ids."""
        self._replace_holds([*(hold for hold in self.holds.values() if hold.job_id >= 0), *holds])

    def _replace_holds(self, holds: Iterable[Hold]) -> None:
        changed = self._held.replace(holds)
        self.holds = self._held.by_job
        if changed:
            if any(has_share(hold.shape) for hold in changed):
                self.expect_held(self.holds.values())
            self._note_room([hold.node for hold in changed])

    def expect_held(self, holds: Collection[Hold]) -> None:
        self.expect_on([hold.node for hold in holds], [hold.shape for hold in holds])

    def claim(self, keys: Iterable[tuple[str, int]]) -> None:
        """Take new reservations with their jobs. A job's hold does not count for as long as that resident stays."""
        if claimed := self._held.claim(keys):
            self._note_room([hold.node for hold in claimed])

    def expect(self, shapes: Iterable[Shape], together: int = 1) -> bool:
        """Give later views the rows that these need, if so many may come to one node. Say whether any is a share."""
        if not any(map(has_share, shapes)):
            return False
        if not self._slots_wanted:
            self._want_slots(_FIRST_SLOTS)
        self._lay_out()
        if (rows := share_rows(self._resources)) and rows.slots < self._most_gpus():
            in_use = np.count_nonzero(self._used[rows.share + 1 :], axis=0)
            needed = int(np.minimum(in_use + together, self._capacity[rows.gpu]).max())
            if min(needed, MOST_SLOTS) > rows.slots:
                self._want_slots(max(needed, 2 * rows.slots))
        return True

    def _want_slots(self, count: int) -> None:
        self._slots_wanted, self._laid_out = count, False
        self.counter += 1

    def expect_on(self, nodes: Sequence[str], shapes: Sequence[Shape]) -> bool:
        """Like `expect`, for runs whose nodes are known."""
        if not (shares := set(filter(has_share, set(shapes)))):
            return False
        counts = Counter(node for node, shape in zip(nodes, shapes, strict=True) if shape in shares)
        return self.expect(shares, max(counts.values()))

    def add(
        self,
        keys: Sequence[str],
        nodes: Sequence[str],
        shapes: Sequence[Shape],
        now: float | None = None,
        slots: Sequence[int] | None = None,
    ) -> None:
        """Charge new residents to their nodes. With `now` they start then, and without it they have no known end.

        Without `slots`, shares get theirs by the usual rule. One with NO_SLOT has a device to itself.
        """
        if slots is None:
            slots = self._pick_slots(nodes, shapes) if self.expect_on(nodes, shapes) else ()
        elif slots and self.expect(set(shapes), 0) and (shares := share_rows(self._resources)):
            self._laid_out = self._laid_out and not any(shares.slots <= slot < MOST_SLOTS for slot in slots)
        if slots:
            self._slots.update((key, slot) for key, slot in zip(keys, slots, strict=True) if slot != NO_SLOT)
        self._residents.update(zip(keys, zip(nodes, shapes, strict=True), strict=True))
        self.counter += 1
        rows = self._charge(nodes, shapes, 1, slots)
        if now is not None:
            self._last_used[rows] = now
            for key, shape in zip(keys, shapes, strict=True):
                if shape.seconds:
                    self._ends.put(key, now + shape.seconds)
        elif self.holds:
            self._note_start_times(nodes)
        if keys:
            self._note_arrival()

    def _pick_slots(self, nodes: Sequence[str], shapes: Sequence[Shape]) -> list[int]:
        rows, slots = self.rows(nodes), np.full(len(nodes), NO_SLOT)
        touched, places = np.unique(rows[rows >= 0], return_inverse=True)
        free, requests = self._capacity[:, touched] - self._used[:, touched], request_matrix(shapes, self._resources)[0]
        slots[rows >= 0] = take_each(self._resources, free, places, requests[:, rows >= 0])
        picked: list[int] = slots.tolist()
        return picked

    @property
    def resources(self) -> tuple[str, ...]:
        """The rows of the next view."""
        self._lay_out()
        return self._resources

    @property
    def has_slots(self) -> bool:
        return bool(self._slots)

    def slot_of(self, key: str) -> int:
        return self._slots.get(key, NO_SLOT)

    def slot_beyond_rows(self, node: str) -> int:
        """Return a number that no resident of the node has, and that no view hands out."""
        rows = share_rows(self._resources)
        taken = {slot for key, slot in self._slots.items() if self._residents[key][0] == node}
        return next(slot for slot in itertools.count(rows.slots if rows else 0) if slot not in taken)

    def add_one(self, key: str, node: str, shape: Shape, amounts: Ints, now: float, slot: int = NO_SLOT) -> None:
        """Like `add`, for a node of the latest view and requests that are laid out for it."""
        row = self._rows[node]
        self._residents[key] = node, shape
        self.counter += 1
        self._by_rules.add(shape.rules, {row: 1})
        if slot != NO_SLOT:
            self._slots[key] = slot
        if self._slots_wanted:
            self._use(np.array([row]), in_slots(self._resources, amounts[:, None], [slot]))
        else:
            self._used[:, row] += amounts
        self._last_used[row] = now
        if shape.seconds:
            self._ends.put(key, now + shape.seconds)
        self._note_arrival()

    def set_starts(self, starts: Mapping[str, float]) -> None:
        """Count these residents' time limits from other moments, on the clock of `now`. Others' keys are ignored."""
        nodes = []
        for key, start in starts.items():
            if (resident := self._residents.get(key)) and resident[1].seconds:
                self._ends.put(key, start + resident[1].seconds)
                nodes.append(resident[0])
        if nodes:
            self.counter += 1
            self._note_start_times(nodes)

    def start_of(self, key: str) -> float | None:
        """Return the moment from which a resident's time limit counts, if it has one."""
        end = self._ends.times.get(key)
        return None if end is None else end - self.shape_of(key).seconds

    def _note_start_times(self, nodes: Iterable[str]) -> None:
        """A change on a held node may put its holder's start off, and so let longer jobs in."""
        if held := {hold.node for hold in self.holds.values() if hold.lends}.intersection(nodes):
            self._note_room(held)

    def _note_arrival(self) -> None:
        if self.awaits_arrival:
            self.awaits_arrival = False
            self.note_room_everywhere()

    def rename(self, keys: Sequence[tuple[str, str]]) -> None:
        """Give residents new keys, as pairs of old and new."""
        residents = self._residents
        for old, new in keys:
            residents[new] = residents.pop(old)
        if slots := self._slots:
            slots.update([(new, slots.pop(old)) for old, new in keys if old in slots])
        if self._ends.times:
            for old, new in keys:
                self._ends.rename(old, new)
        self._held.rename(keys)

    def remove(self, keys: Iterable[str]) -> None:
        """Free the room of those that hold any."""
        if self._ends.times:
            for key in (keys := list(keys)):
                self._ends.remove(key)
        slots = []
        if self._slots:
            keys = [key for key in dict.fromkeys(keys) if key in self._residents]
            slots = [self._slots.pop(key, NO_SLOT) for key in keys]
        gone = [resident for key in keys if (resident := self._residents.pop(key, None)) is not None]
        if gone:
            nodes, shapes = zip(*gone, strict=True)
            self._note_room(nodes)
            self._charge(nodes, shapes, -1, slots)
            if lapsed := self._held.end_claims(self._residents):
                self._note_room([hold.node for hold in lapsed])

    def note_room_everywhere(self) -> None:
        self.counter += 1
        self.room_counters = dict.fromkeys(self.room_counters, self.counter)

    def grow_in(self, pools: Set[str]) -> None:
        """Take pools that may get new nodes. Their room depends on the whole cluster's, and they may have no node."""
        for pool in pools - self._growing_pools:
            self._growing_pools.add(pool)
            self.room_counters[pool] = self.counter

    def rows(self, names: Sequence[str]) -> Ints:
        """Return each node's index in the view, or -1 if it is not known."""
        self._lay_out()
        rows = self._rows
        return np.array([rows.get(name, -1) for name in names], dtype=np.int64)

    def view(
        self, now: float, holders: Set[int] = frozenset(), newer: Sequence[Hold] = (), gone: Collection[str] = ()
    ) -> Nodes:
        """Return the nodes with held room hidden, except that of these jobs. A view is good until the next change.

        The residents that are `gone` are left out, but holders' start times stay as they are.
        """
        if newer:
            self.expect_held(newer)
        nodes = actual = self.actual(now)
        if gone:
            nodes = without(actual, Load.of(list(self.locate(gone).values()), self._resources))
        if not (self.holds or newer):
            return nodes
        nodes = keeping(nodes, self.kept(holders, newer))
        if (kept := nodes.kept) and (timetable := self._current_timetable(actual)):
            start_in = dict(zip(timetable.holder_ids, np.maximum(timetable.starts - now, 0).tolist(), strict=True))
            spent = {*holders, *(hold.job_id for hold in newer)}
            staying = self.timeline(timetable.held, gone) if gone else None
            lending = timetable.lending(nodes.free, kept, now, spent, staying)
            return replace(nodes, kept=kept._replace(lending=lending, start_in=start_in))
        return nodes

    def timeline(self, among: Mask, but: Iterable[str] = ()) -> Timeline:
        """Return the runs that have a known end, on some nodes of the latest view, less some that are named."""
        return self._ends.timeline(self.locate, self._resources, among, but)

    def _current_timetable(self, actual: Nodes) -> Timetable | None:
        timetable = self._held.timetable(self._rows, self._resources)
        if timetable and timetable.counter != self.counter:
            timetable.update(actual.free, self.timeline(timetable.held), self.counter)
        return timetable

    def kept(self, holders: Set[int] = frozenset(), newer: Sequence[Hold] = ()) -> Kept | None:
        """Return what is kept for all but these jobs. Each of the `newer` holds replaces any other of its job."""
        self._lay_out()
        return self._held.kept(self._rows, self._resources, holders, newer)

    def held_rows(self, job_ids: Sequence[int]) -> list[int]:
        """Return the index of the node that is kept for each job, or nothing unless all have one."""
        rows: list[int] = self.rows([self.holds[each].node for each in job_ids if each in self.holds]).tolist()
        return rows if len(rows) == len(job_ids) and -1 not in rows else []

    def locate(self, keys: Iterable[str]) -> dict[str, tuple[int, Shape]]:
        """Return the node's index and the shape of those residents that hold room on a known node."""
        self._lay_out()
        residents, rows = self._residents, self._rows
        pods = {key: (rows[found[0]], found[1]) for key in keys if (found := residents.get(key)) and found[0] in rows}
        if slots := self._slots:
            pods.update({key: InSlot.of(*pod, slots[key]) for key, pod in pods.items() if key in slots})
        return pods

    def locate_all(self) -> dict[str, tuple[int, Shape]]:
        return self.locate(self._residents)

    def residents_on(self, nodes: Container[str]) -> dict[str, str]:
        """Return the node of each resident of these nodes."""
        return {key: node for key, (node, _) in self._residents.items() if node in nodes}

    def at_best(self, now: float) -> Nodes:
        """Return the nodes with no holds, no cordons and no passing troubles."""
        nodes = self.actual(now)
        if self._best_catalog is None or self._best_catalog[0] is not nodes.catalog:
            self._best_catalog = nodes.catalog, Catalog(list(map(_healed, nodes.catalog.nodes)), self._default_pool)
        return replace(nodes, catalog=self._best_catalog[1], unbound={})

    def actual(self, now: float) -> Nodes:
        """Return the nodes as they are now, with no regard to holds."""
        self._lay_out()
        if self._catalog is None:
            nodes = list(self._nodes.values())
            closed = dict.fromkeys(self._nodes if self.closed else self._closed_nodes, "are cordoned by an operator")
            for name, trouble in (self._troubles | closed).items():
                if (row := self._rows.get(name)) is not None:
                    nodes[row] = msgspec.structs.replace(nodes[row], trouble=trouble)
            self._catalog = Catalog(nodes, self._default_pool)
            self._last_used[np.isnan(self._last_used)] = now
        free = self._capacity - self._used
        idle = now - self._last_used
        pods = self._by_rules, self._by_rules.choosy, self.namespaces, self.unbound
        return Nodes(
            self._cluster, self._catalog, self._resources, self._capacity, free, idle, *pods, volumes=self.volumes
        )

    def selected_labels(self) -> SelectedLabels:
        """Return the labels of a newcomer that the rules of residents and holders look at."""
        self._lay_out()
        return self._by_rules.selectors.selected() | self._held.selectors.selected()

    def resident_shapes(self) -> Iterable[Shape]:
        return (shape for _, shape in self._residents.values())

    def shape_of(self, key: str) -> Shape:
        return self._residents[key][1]

    def node_of(self, key: str) -> str:
        """Return the name of a resident's node, or nothing if there is no such resident."""
        return self._residents[key][0] if key in self._residents else ""

    def pool_of(self, node: Node) -> str:
        return node.labels.get(POOL_LABEL, self._default_pool)

    def _note_room(self, names: Iterable[str]) -> None:
        self.counter += 1
        if self._by_rules.choosy or self.awaits_arrival:  # Rules between pods reach across pools.
            self.note_room_everywhere()
        for pool in self._growing_pools:
            self.room_counters[pool] = self.counter
        for name in names:
            if (node := self._nodes.get(name)) is not None:
                self.room_counters[self.pool_of(node)] = self.counter

    def _charge(self, nodes: Sequence[str], shapes: Sequence[Shape], sign: int, slots: Sequence[int]) -> list[int]:
        if not self._laid_out:
            return []
        rows, columns = [], []
        distinct: dict[Shape, int] = {}
        changes: dict[Rules, dict[int, int]] = {}
        for name, shape in zip(nodes, shapes, strict=True):
            row = self._rows.get(name)
            if row is None:
                continue
            rows.append(row)
            columns.append(distinct.setdefault(shape, len(distinct)))
            counts = changes.get(shape.rules)
            if counts is None:
                counts = changes[shape.rules] = {}
            counts[row] = counts.get(row, 0) + sign
        for rules, counts in changes.items():
            self._by_rules.add(rules, counts)
        # A resource that no node lists needs no column: a node that brings one causes a new layout.
        requests, _ = request_matrix(list(distinct), self._resources)
        amounts = np.minimum(requests, MAX_COLUMN_AMOUNT)[:, columns]
        if self._slots_wanted:
            known = [slot for name, slot in zip(nodes, slots, strict=False) if name in self._rows]
            amounts = in_slots(self._resources, amounts, known or [NO_SLOT] * len(rows))
        self._use(np.array(rows, dtype=np.int64), sign * amounts)
        return rows

    def _use(self, rows: Ints, amounts: Ints) -> None:
        if not self._slots_wanted:
            for used, amount in zip(self._used, amounts, strict=True):
                np.add.at(used, rows, amount)
            return
        touched, places = np.unique(rows, return_inverse=True)
        capacity, freed = self._capacity[:, touched], np.zeros((len(amounts), len(touched)), dtype=np.int64)
        np.subtract.at(freed.T, places, amounts.T)
        self._used[:, touched] = capacity - plus(self._resources, capacity - self._used[:, touched], freed)

    def _most_gpus(self) -> int:
        return int(self._capacity[self._resources.index(GPU)].max(initial=0))

    def _lay_out(self) -> None:
        if self._laid_out:
            return
        nodes = list(self._nodes.values())
        listed = {resource for node in nodes for resource in node.capacity}
        others = itertools.filterfalse(is_share_row, listed - {CPU, MEMORY, PODS})
        self._resources = (CPU, MEMORY, PODS, *sorted(others))
        columns = [[min(node.capacity.get(name, 0), MAX_COLUMN_AMOUNT) for node in nodes] for name in self._resources]
        self._capacity = np.array(columns, dtype=np.int64)
        if self._slots_wanted and GPU in listed:
            highest = max((slot for slot in self._slots.values() if slot < MOST_SLOTS), default=0)
            wider = with_slots(
                self._resources, max(min(self._slots_wanted, self._most_gpus(), MOST_SLOTS), highest + 1)
            )
            self._resources, self._capacity = wider, widened(self._resources, self._capacity, wider)
        self._used = np.zeros_like(self._capacity)
        self._last_used = np.append(self._last_used, np.nan)[[self._rows.get(name, -1) for name in self._nodes]]
        self._rows = {name: row for row, name in enumerate(self._nodes)}
        self._catalog = None
        self._by_rules = Residents()
        self._held.forget_sums()
        self._ends.lay_out(len(self._resources))
        self._laid_out = True
        residents = self._residents.values()
        slots = list(map(self.slot_of, self._residents)) if self._slots else []
        self._charge([node for node, _ in residents], [shape for _, shape in residents], 1, slots)


def _healed(node: Node) -> Node:
    if not (node.trouble or node.cordoned or node.taints):
        return node
    taints = tuple(taint for taint in node.taints if not taint.key.startswith(_CONDITION_TAINTS))
    return msgspec.structs.replace(node, trouble="", cordoned=False, taints=taints)
