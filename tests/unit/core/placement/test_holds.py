import random

import pytest

from berth_core.model import Hold, HostPort, PodTerm, Requirement, Rules
from berth_core.placement.diagnosis import diagnose, remedy, summarise
from berth_core.placement.reserve import take_room, take_room_together
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape, sample_all


def reserve(cache, job_id, node, shape, has_hold=False):
    conflicts = take_room(cache, REAL_FILTERS, [f"run{job_id}"], [node], [shape], 0, {job_id} if has_hold else set())
    if not conflicts:
        cache.claim([(f"run{job_id}", job_id)])
    return conflicts.get(0, "")


def test_room_is_kept_even_while_it_is_in_use_and_the_reason_names_the_holder():
    cache, small, large = make_cache([make_node("n", cpu=8)]), make_shape(cpu=1), make_shape(cpu=8)
    cache.add(["old"], ["n"], [make_shape(cpu=4)])
    cache.set_holds([Hold(7, 7, "n", large)])

    assert sample_all(cache, REAL_FILTERS, [small]).names == []
    assert reserve(cache, 1, "n", small) == "the node is kept for job 7"
    rejection_counts, _ = diagnose(REAL_FILTERS.rejections(small, cache.view(0)), cache.view(0))
    assert summarise(rejection_counts) == "no room on 1 node: 1 is kept for job 7"
    assert "behind job 7" in remedy(small, rejection_counts)
    assert reserve(cache, 7, "n", large, has_hold=True) == "the node has too little CPU free"
    cache.remove(["old"])
    assert reserve(cache, 7, "n", large, has_hold=True) == ""


def test_a_hold_does_not_count_while_its_job_has_a_reservation():
    cache = make_cache([make_node("n", cpu=8)])
    cache.set_holds([Hold(7, 7, "n", make_shape(cpu=3))])
    reserve(cache, 7, "n", make_shape(cpu=3), has_hold=True)
    cache.rename([("run7", "uid")])
    assert cache.view(0).free[0].tolist() == [5]
    cache.remove(["uid"])
    assert cache.view(0).free[0].tolist() == [5]
    assert cache.view(0, {7}).free[0].tolist() == [8]


def test_only_a_change_of_holds_wakes_the_pool():
    cache, holds = make_cache([make_node("n", cpu=8)]), [Hold(7, 7, "n", make_shape(cpu=3))]
    counters = [cache.room_counters["main"]]
    for each in (holds, holds, []):
        cache.set_holds(each)
        counters.append(cache.room_counters["main"])
    assert counters[0] < counters[1] == counters[2] < counters[3]


SHUNS_WEB = Rules("main", pod_anti_affinity=(PodTerm("zone", (Requirement("app", "In", ("web",)),)),))
WEB = Rules("main", labels=(("app", "web"),))
PORT = Rules("main", host_ports=(HostPort(80),))


@pytest.mark.parametrize(
    ("holder", "other", "left"), [(PORT, PORT, ["b", "c"]), (SHUNS_WEB, WEB, ["c"]), (WEB, SHUNS_WEB, ["c"])]
)
def test_a_job_that_would_shut_the_holder_out_is_kept_away(holder, other, left):
    cache = make_cache([make_node(name, {"zone": zone}, cpu=8) for name, zone in zip("abc", "xxy", strict=True)])
    cache.set_holds([Hold(7, 5, "a", make_shape(holder, cpu=1))])
    assert sample_all(cache, REAL_FILTERS, [make_shape(other, cpu=1)]).names == left
    assert reserve(cache, 1, "a", make_shape(other, cpu=1)) == "the node is kept for job 5"


@pytest.mark.parametrize("seed", range(20))
def test_no_reservation_overbooks_or_takes_held_room_and_a_gang_gets_all_or_nothing(seed):
    dice, names = random.Random(seed), list("abc")
    cache = make_cache([make_node(name, cpu=10) for name in names])
    running, holds = {}, {}

    def taken(node, pods):
        return sum(cpu for where, cpu in pods if where == node)

    for step in range(0, 600, 3):
        if dice.random() < 0.2:
            holds = {step + 1000 + i: (dice.choice(names), dice.randint(1, 6)) for i in range(dice.randint(0, 2))}
            cache.set_holds(Hold(job, job, node, make_shape(cpu=cpu)) for job, (node, cpu) in holds.items())
        if running and dice.random() < 0.7:
            job = dice.choice(list(running))
            del running[job]
            cache.remove([str(job)])
        waiting = {job: hold for job, hold in holds.items() if job not in running}
        gang = {step + i: (dice.choice(names), dice.randint(1, 4)) for i in range(dice.randint(1, 3))}
        if waiting and dice.random() < 0.3:
            gang, waiting = waiting, {}
        pods = [*running.values(), *waiting.values(), *gang.values()]
        fits = all(taken(node, pods) <= 10 for node, _ in gang.values())

        keys, nodes = list(map(str, gang)), [node for node, _ in gang.values()]
        shapes = [make_shape(cpu=cpu) for _, cpu in gang.values()]
        conflicts = take_room_together(cache, REAL_FILTERS, keys, nodes, shapes, 0, set(gang))
        assert len(conflicts) == (0 if fits else len(gang))
        if fits:
            cache.claim(zip(keys, gang, strict=True))
            running |= gang
        assert cache.actual(0).free[0].tolist() == [10 - taken(name, running.values()) for name in names]
