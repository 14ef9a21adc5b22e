"""Shares of GPUs in a cluster's totals, on template nodes and on the hosts that Berth's autoscaler adds."""

import numpy as np
import pytest
from msgspec.structs import replace

from berth.cli.fleet.listing import _capacity_row
from berth_agent.cluster_capacity import ClusterCapacity
from berth_api.v1.attempt_pb2 import ClusterSummary
from berth_core.autoscaling.estimator import Machines, Waiting
from berth_core.autoscaling.rules import ScaleRule
from berth_core.model import GPU, GPU_SHARE, Ability, Rules
from berth_core.placement.cluster_load import Load, Outline, total_requests
from berth_core.placement.diagnosis import summarise
from berth_core.placement.sampling import Demand, SamplingOptions
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.scale_up.capacity import WorkerGroup
from berth_core.scale_up.upcoming_capacity import UpcomingCapacity
from berth_runtime.config.autoscaling import MachineSettings
from berth_runtime.config.schema import LocalCluster
from tests.support.core import REAL_FILTERS, make_cache
from tests.support.devices import gpu_node, gpu_shape


def job(size):
    return replace(gpu_shape(size), rules=Rules("main", needs=(Ability.GPU_SHARES,) * (size < 1000)))


def requests(*sizes):
    return total_requests((job(size).requests, 1) for size in sizes)


def test_a_share_counts_as_its_part_of_a_gpu_against_a_stated_capacity():
    cache, summary = make_cache([gpu_node("a", 8)]), ClusterSummary()
    cache.add(list("wxyz"), ["a"] * 4, [gpu_shape(size) for size in (1000, 600, 600, 100)])
    totals = ClusterCapacity(
        LocalCluster.model_validate({"name": "a", "connector": "local", "totalCapacity": {GPU: 4}})
    )
    totals.write(cache.actual(0), summary)
    cluster = summary.cluster
    gpus = [(each.get(GPU), each.get(GPU_SHARE)) for each in (cluster.used, cluster.allocatable, cluster.largest_room)]
    assert gpus == [(1, 1300), (1, 700), (5, 1000)]
    assert _capacity_row(cluster, GPU)[2:] == ("4", "8", "2.3", "1.7")
    assert not any("slot" in name for name in (*cluster.capacity, *cluster.used, *cluster.largest_room))
    load = totals.load(cache.actual(0), 4)
    assert [load.lacks(requests(*each)) for each in ([1000, 700], [1000, 701], [900, 800], [2000])] == ["", GPU] * 2
    load.charge(requests(400), 2)
    assert [load.lacks(requests(size)) for size in (900, 901, 1000)] == ["", GPU, GPU]


def test_a_cluster_that_has_met_no_share_has_room_for_one_and_ranks_by_its_gpus():
    fresh, used = Load("fresh", {GPU: 2}, 9), Load("used", {GPU: 1, GPU_SHARE: 900}, 0)
    assert fresh.rank(requests(500)) < used.rank(requests(500))
    assert Outline(fresh, [{GPU: 1, "pods": 1}]).has_room(requests(500))
    assert not Outline(used, [{GPU: 0, GPU_SHARE: 400, "pods": 1}]).has_room(requests(500))


def test_a_cluster_grows_for_a_whole_gpu_and_says_that_it_does_not_for_a_share():
    cache = make_cache([gpu_node("a", 1)])
    cache.add(["x"], ["a"], [gpu_shape(900)])
    upcoming = UpcomingCapacity(cache, {}, [WorkerGroup("g", gpu_node("g", 2), 0, 4)], frozenset(Ability))
    how = SamplingOptions(RandomNodes({})), 0, np.random.default_rng(0)
    assert upcoming.sample(REAL_FILTERS, [Demand(job(1000), 1)], *how)
    assert not upcoming.refusals(job(1000), 0)
    assert upcoming.sample(REAL_FILTERS, [Demand(job(500), 1)], *how) is None
    assert "3 are yet to be added by an autoscaler, and no cluster" in summarise(upcoming.refusals(job(500), 0))


def hosts_for(waiting, gpus):
    machine = MachineSettings.model_validate({"cpu": 64, "memory": "64Gi", "resources": {GPU: gpus}}).node()
    machines = Machines(ScaleRule("a", 1, 1, 300, machine=machine), REAL_FILTERS, "main")
    return max(machines.pack(list(filter(machines.could_run, waiting))).values(), default=0)


@pytest.mark.parametrize(
    ("sizes", "gpus", "hosts"),
    [
        ([400] * 10, 1, 5),
        ([600] * 6, 2, 3),
        ([300, 700] * 4 + [1000] * 2, 2, 3),
        ([500] * 64, 16, 2),
        ([500], 0, 0),
    ],
)
def test_waiting_shares_are_packed_on_the_devices_of_new_hosts(sizes, gpus, hosts):
    assert hosts_for([Waiting(number, (job(size),)) for number, size in enumerate(sizes)], gpus) == hosts


@pytest.mark.parametrize(("sizes", "hosts"), [([500] * 4, 1), ([600] * 3, 0), ([1000, 500, 500], 1)])
def test_a_gang_of_shares_on_one_host_needs_the_devices_that_the_agent_would_take(sizes, hosts):
    assert hosts_for([Waiting(0, tuple(map(job, sizes)), "kubernetes.io/hostname")], 2) == hosts
