import itertools
import random
from collections import Counter

import pytest

from berth_core.model import NO_SLOT
from berth_core.moves.planning.cluster_snapshot import ClusterSnapshot, Occupant
from berth_core.moves.planning.proposals import consolidate, drain, make_room
from berth_core.moves.planning.validation import check_moves
from berth_core.placement.dry_run import PendingJobs
from tests.support.core import REAL_FILTERS, make_cache
from tests.support.devices import accepts, free_on_devices, gpu_node, gpu_shape


class Cluster:
    """A node lists its devices, and a device its jobs' thousandths. "A1.0" is the first job on A's second."""

    def __init__(self, fixed=(), **nodes):
        self.nodes, self.fixed, self.sizes = nodes, fixed, {}
        self.cache = make_cache([gpu_node(name, len(devices)) for name, devices in nodes.items()])
        self.cache.expect([gpu_shape(1)])
        for name, devices in nodes.items():
            for slot, sizes in enumerate(devices):
                for number, size in enumerate(sizes):
                    self.sizes[uid := f"{name}{slot}.{number}"] = size
                    self.cache.add([uid], [name], [gpu_shape(size)], slots=[slot if size < 1000 else NO_SLOT])

    def layout(self):
        occupants = [
            Occupant(uid, row, shape, shape, uid, "pinned" * (uid in self.fixed), gpu_slot=self.cache.slot_of(uid))
            for uid, (row, shape) in self.cache.locate_all().items()
        ]
        return ClusterSnapshot(self.cache.view(0), occupants, lambda _: REAL_FILTERS)

    def room_for(self, *sizes):
        kinds = sorted(set(sizes))
        return make_room(self.layout(), PendingJobs(list(map(gpu_shape, kinds)), list(map(kinds.index, sizes))), {})

    def moves(self, proposal):
        return {each.uid: list(self.nodes)[target] for each, target in proposal.steps}

    def problems(self, moves):
        layout = self.layout()
        return check_moves(layout, [(each, moves[each.uid]) for each in layout.occupants if each.uid in moves])


def test_the_shares_of_one_device_leave_to_make_room_for_a_whole_gpu():
    cluster = Cluster(A=[[100, 100, 300], [200, 300]], B=[[500]], fixed={"B0.0"})
    assert cluster.moves(cluster.room_for(1000)) == {"A1.0": "B", "A1.1": "B"}


def test_the_least_crowded_device_is_cleared_however_many_share_it():
    cluster = Cluster(A=[[50] * 9, [60] * 7, [40] * 8], B=[[500]], fixed={"B0.0"})
    assert cluster.moves(cluster.room_for(1000)) == {f"A1.{number}": "B" for number in range(7)}


def test_two_devices_that_moves_would_half_free_are_no_gpu():
    cluster = Cluster(A=[[500, 500], [500, 500]], B=[[500], [500]], fixed={"A0.0", "A1.0", "B0.0", "B1.0"})
    assert cluster.room_for(1000).gain == "no node would take it even without all that may be moved"


def test_room_for_a_share_is_made_on_one_device():
    cluster = Cluster(A=[[300, 200], [400, 200]], B=[[800]], fixed={"A0.0", "A1.0", "B0.0"})
    assert cluster.moves(cluster.room_for(700)) == {"A0.1": "B"}


def test_a_drain_keeps_untouched_gpus_whole_and_sends_no_whole_gpu_to_two_halves():
    cluster = Cluster(A=[[300]], B=[[]], C=[[500], [], [], []])
    assert cluster.moves(drain(cluster.layout(), ["A"], {})) == {"A0.0": "C"}
    cluster = Cluster(A=[[1000]], B=[[500], [500]])
    assert not drain(cluster.layout(), ["A"], {}).steps
    assert "too few whole GPUs" in cluster.problems({"A0.0": "B"})[0]


def test_moves_that_fit_only_in_some_orders_are_refused():
    cluster = Cluster(A=[[400, 300, 200]], B=[[500], [600]])
    assert "only if they came in a certain order" in cluster.problems(dict.fromkeys(["A0.0", "A0.1", "A0.2"], "B"))[2]
    assert len(drain(cluster.layout(), ["A"], {}).steps) == 2


def draw_device(dice):
    sizes = dice.choices([100, 200, 300, 400, 500, 700, 1000], k=dice.choice([0, 1, 1, 2, 2, 3, 3]))
    return [size for size, total in zip(sizes, itertools.accumulate(sizes), strict=True) if total <= 1000]


@pytest.mark.parametrize("purpose", ["drain", "consolidate", "room"])
def test_every_plan_fits_each_device_in_whatever_order_its_jobs_arrive(purpose):
    dice, planned = random.Random(purpose), Counter()
    for _ in range(40):
        cluster = Cluster(**{name: [draw_device(dice) for _ in range(dice.randint(1, 3))] for name in "ABCD"})
        cluster.fixed = {uid for uid in cluster.sizes if dice.random() < 0.1}
        wanted = dice.choice([[1000, 1000], [1000], [900, 800], [1000, 600, 500]]) if purpose == "room" else []
        if purpose == "room":
            proposal = cluster.room_for(*wanted)
        else:
            proposal = drain(cluster.layout(), ["A"], {}) if purpose == "drain" else consolidate(cluster.layout(), {})
        moves = cluster.moves(proposal)
        assert cluster.fixed.isdisjoint(moves)
        assert not any(cluster.problems(moves))
        for name, devices in cluster.nodes.items():
            free = free_on_devices(cluster.cache, name, len(devices), but=moves)
            seekers = [size for size, node in zip(wanted, proposal.seeker_nodes, strict=False) if node == name]
            coming = [cluster.sizes[uid] for uid, target in moves.items() if target == name]
            assert all(accepts(free, [*order, *seekers]) for order in itertools.permutations(coming)), cluster.nodes
        planned[bool(moves)] += 1
    assert planned[True] >= 10
