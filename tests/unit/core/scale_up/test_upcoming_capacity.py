import random

import numpy as np
import pytest
import uvloop
from msgspec.structs import replace

from berth_agent.admission import Admission
from berth_agent.cluster import Cluster
from berth_agent.dry_run import find_room
from berth_api.v1 import cluster_agent_pb2 as pb
from berth_core.model import Ability, PodTerm, Requirement, Rules, Taint, Toleration, decode_shape
from berth_core.placement.sampling import Demand, SamplingOptions
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.scale_up.capacity import WorkerGroup
from berth_core.scale_up.upcoming_capacity import UpcomingCapacity
from berth_runtime.config.schema import KubernetesCluster
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape


def group(name, most, labels=None, taints=(), **capacity):
    return WorkerGroup(
        name, replace(make_node(name, {"group": name} | (labels or {}), **capacity), taints=taints), 0, most
    )


def offered(upcoming, shape):
    options = SamplingOptions(RandomNodes({}), spare_nodes=100)
    sample = upcoming.sample(REAL_FILTERS, [Demand(shape, 1)], options, 0, np.random.default_rng(0))
    return sample.names if sample else []


def send(upcoming, key, shape):
    """Return the template node that took the pod, if one did."""
    for name in offered(upcoming, shape)[:1]:
        (result,) = upcoming.take_room(REAL_FILTERS, [key], [name], [shape], 0)
        assert not isinstance(result, str)
        return name
    return None


def test_with_only_a_total_the_cluster_grows_by_nodes_like_its_largest():
    cache = make_cache([make_node("a", cpu=4000)])
    cache.add(["old"], ["a"], [make_shape(cpu=4000)])
    upcoming = UpcomingCapacity(cache, {"cpu": 14_000}, [], frozenset())
    assert not offered(upcoming, make_shape(cpu=5000))
    assert [bool(send(upcoming, str(key), make_shape(cpu=2000))) for key in range(5)] == [True] * 4 + [False]
    assert cache.actual(0).capacity[0].tolist() == [4000]


def test_taints_selectors_pools_and_resources_choose_the_group():
    groups = [
        group("plain", 1, cpu=4000),
        group("gpu", 1, taints=(Taint("gpu", "", "NoSchedule"),), cpu=4000, gpu=1),
        group("apart", 1, {"berth/pool": "other"}, cpu=4000),
    ]
    cache = make_cache([])
    upcoming = UpcomingCapacity(cache, {}, groups, frozenset())
    assert cache.room_counters.keys() == {"main", "other"}  # Or no news of room would reach a pool with no nodes.
    assert offered(upcoming, make_shape(cpu=1)) == ["(new plain #1)"]
    assert offered(upcoming, make_shape(Rules("other"), cpu=1)) == ["(new apart #1)"]
    assert not offered(upcoming, make_shape(gpu=1))
    tolerant = Rules("main", tolerations=(Toleration("gpu", "Exists"),))
    assert offered(upcoming, make_shape(tolerant, gpu=1)) == ["(new gpu #1)"]
    assert not offered(upcoming, make_shape(Rules("main", node_selector=(Requirement("group", "In", ("x",)),))))
    cache.set_closed(True, frozenset())
    assert not offered(upcoming, make_shape(cpu=1))


def test_pods_that_must_be_apart_get_a_new_node_each():
    term = PodTerm("kubernetes.io/hostname", (Requirement("app", "Exists"),))
    shape = make_shape(Rules("main", labels=(("app", "x"),), pod_anti_affinity=(term,)), cpu=1)
    upcoming = UpcomingCapacity(make_cache([]), {}, [group("g", 2, cpu=4000)], frozenset())
    assert [send(upcoming, key, shape) for key in "abc"] == ["(new g #1)", "(new g #2)", None]


def test_the_room_on_a_node_that_comes_is_kept_for_the_pod_that_waits():
    cache = make_cache([])
    upcoming = UpcomingCapacity(cache, {}, [group("g", 1, cpu=4000)], frozenset())
    send(upcoming, "pod", make_shape(cpu=3000))
    cache.set_nodes([make_node("fresh", {"group": "g"}, cpu=4000)])
    upcoming.settle(lambda _: REAL_FILTERS, 0)
    assert (cache.actual(0).free[0].tolist(), upcoming.waiting_shapes()) == ([1000], [])


def test_a_pod_that_may_be_at_fault_does_not_stop_the_growth_for_others():
    upcoming = UpcomingCapacity(make_cache([]), {}, [group("g", 2, cpu=4000)], frozenset(Ability))
    plain, gated = make_shape(cpu=1), make_shape(Rules("main", needs=(Ability.POD_FEATURES,)), cpu=1)
    gated = replace(gated, seconds=60)
    send(upcoming, "gated", gated)
    upcoming.passed_over |= upcoming.blamed_for("gated")
    assert not offered(upcoming, gated)
    assert send(upcoming, "plain", plain)
    upcoming.passed_over |= upcoming.blamed_for("plain")
    assert not offered(upcoming, make_shape(cpu=2))


def test_a_job_that_is_passed_over_is_offered_no_growth_when_sampled_without_its_time_limit():
    upcoming = UpcomingCapacity(make_cache([]), {}, [group("g", 2, cpu=4000)], frozenset(Ability))
    gated = make_shape(Rules("main", needs=(Ability.POD_FEATURES,)), cpu=1)
    send(upcoming, "gated", replace(gated, seconds=60))
    upcoming.passed_over |= upcoming.blamed_for("gated")
    assert not offered(upcoming, gated)


@pytest.mark.parametrize(("cpu", "members", "possible"), [(4000, 1, True), (4001, 1, False), (4000, 2, False)])
def test_a_job_that_fits_after_growth_is_not_infeasible(cpu, members, possible):
    cluster = Cluster(KubernetesCluster(name="lab", connector="kubernetes"), "main", 1)
    cluster.upcoming = UpcomingCapacity(cluster.cache, {}, [group("g", 2, cpu=4000)], frozenset())
    cluster.upcoming.passed_over.add("g")
    seeker = pb.Seeker(job_ids=[0] * members, shapes=[make_shape(cpu=cpu).encode()], shape_indexes=[0] * members)
    request = pb.FindRoomRequest(question=pb.ROOM_QUESTION_EVER, seekers=[seeker])
    (room,) = uvloop.run(
        find_room(cluster, REAL_FILTERS, lambda shape: Admission(decode_shape(shape)), request, lambda _: {})
    )
    assert bool(room.nodes) == possible


@pytest.mark.parametrize("seed", range(20))
def test_no_more_pods_wait_than_the_growth_could_hold(seed):
    chance = random.Random(seed)
    size, most, total = chance.randint(2, 8), chance.randint(1, 4), chance.randint(8, 30)
    cache = make_cache([make_node("a", cpu=3)])
    cache.add(["old"], ["a"], [make_shape(cpu=3)])
    upcoming = UpcomingCapacity(cache, {"cpu": total}, [group("g", most, cpu=size)], frozenset())
    waiting = {}
    for step in range(30):
        # Any names, as from a Decision whose sample is out of date.
        keys, asked = [f"{step}-{n}" for n in range(3)], [chance.randint(1, 5) for _ in range(3)]
        names = [f"(new g #{chance.randint(1, 5)})" for _ in keys]
        results = upcoming.take_room(REAL_FILTERS, keys, names, [make_shape(cpu=cpu) for cpu in asked], 0)
        waiting |= {keys[i]: (names[i], asked[i]) for i in range(3) if not isinstance(results[i], str)}
        taken = {name for name, _ in waiting.values()}
        assert len(taken) <= most
        assert all(sum(cpu for name, cpu in waiting.values() if name == each) <= size for each in taken)
        assert 3 + sum(cpu for _, cpu in waiting.values()) <= total
        if waiting and chance.random() < 0.5:
            cache.remove([key := chance.choice(sorted(waiting))])
            del waiting[key]
    cache.remove(waiting)
    assert bool(offered(upcoming, make_shape(cpu=1))) == (3 + size <= total)
