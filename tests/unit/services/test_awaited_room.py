"""Which changes of a cluster its agent tells at once."""

import pytest

from berth_agent.cluster import Cluster
from berth_runtime.config.schema import KubernetesCluster
from tests.support.core import make_node, make_shape


@pytest.fixture
def cluster():
    cluster = Cluster(KubernetesCluster(name="lab", connector="kubernetes"), "main", 1)
    cluster.cache.set_nodes([make_node("a", cpu=8), make_node("b", {"berth/pool": "spare"}, cpu=8)])
    cluster.cache.add(["a1", "a2", "b1"], ["a", "a", "b"], [make_shape(cpu=1)] * 3)
    return cluster


def is_urgent(cluster, *ended):
    with cluster.watching() as changed, cluster.watching(awaited_room=True) as urgent:
        cluster.cache.remove(ended)
        cluster.changed()
        assert changed.is_set()
        return urgent.is_set()


def test_room_that_nobody_waits_for_is_not_urgent(cluster):
    assert not is_urgent(cluster, "a1")


def test_only_the_first_room_after_a_fruitless_sample_is_urgent(cluster):
    cluster.await_room("main")
    assert [is_urgent(cluster, "a1"), is_urgent(cluster, "a2")] == [True, False]


def test_other_changes_and_room_in_another_pool_leave_the_room_awaited(cluster):
    cluster.await_room("main")
    assert [is_urgent(cluster), is_urgent(cluster, "b1"), is_urgent(cluster, "a1")] == [False, False, True]
