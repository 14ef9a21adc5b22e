import numpy as np
import pytest

from berth_core.framework.node_table import Catalog, Nodes
from berth_core.model import Ability, HostPort, Node, NodeTerm, Requirement, Rules, Shape, Taint, Toleration
from berth_core.plugins.battery_level import BatteryLevel
from berth_core.plugins.geo_location import GeoLocation
from berth_core.plugins.host_ports import NodePorts, ports_clash
from berth_core.plugins.least_recently_used import LeastRecentlyUsedNode
from berth_core.plugins.node_affinity import NodeAffinity, node_affinity_mask
from berth_core.plugins.pool_and_abilities import NodeAbilities, NodePool
from berth_core.plugins.taints import NodeUnschedulable, TaintToleration
from berth_core.syntax import edge_labels as edge
from berth_core.syntax.selectors import parse_selector


def cluster(*nodes, idle=None, residents=None):
    room = np.ones((1, len(nodes)), dtype=np.int64)
    catalog = Catalog([Node(f"n{index}", {}, **fields) for index, fields in enumerate(nodes)], "default")
    idle_seconds = np.array(idle or [0] * len(nodes), dtype=np.float64)
    return Nodes("c", catalog, ("pods",), room, room, idle_seconds, residents or {})


def labelled(*labels):
    return cluster(*({"labels": each} for each in labels))


def shape(**rules):
    return Shape((("pods", 1),), Rules(**rules))


def reasons(plugin_class, job, nodes):
    """Return each node's first reason for rejection, or None."""
    plugin = plugin_class({})
    rejections = list(plugin.filter(job, nodes)) if plugin.applies(job, nodes) else []
    assert all(rejection.remedy for rejection in rejections)
    return [next((each.reason for each in rejections if each.nodes[index]), None) for index in range(len(nodes))]


def passes(plugin_class, job, nodes):
    return [reason is None for reason in reasons(plugin_class, job, nodes)]


def term(selector, weight=0):
    return NodeTerm(parse_selector(selector), weight=weight)


ZONES = labelled({"zone": "a", "ssd": ""}, {"zone": "b"}, {})


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({}, [True, True, True]),
        ({"node_selector": parse_selector("zone=b")}, [False, True, False]),
        ({"required_nodes": (term("zone=a"), term("!zone"))}, [True, False, True]),
        ({"required_nodes": (term("zone,!ssd"),)}, [False, True, False]),
        ({"required_nodes": (term("ssd"),), "node_selector": parse_selector("zone=b")}, [False, False, False]),
        ({"required_nodes": ()}, [False, False, False]),
        ({"required_nodes": (NodeTerm(),)}, [False, False, False]),
        ({"required_nodes": (NodeTerm(names=(Requirement("metadata.name", "In", ("n2",)),)),)}, [False, False, True]),
        ({"preferred_nodes": (term("zone=c", 100),)}, [True, True, True]),
    ],
)
def test_node_selector_and_affinity(rules, expected):
    assert passes(NodeAffinity, shape(**rules), ZONES) == expected
    assert node_affinity_mask(Rules(**rules), ZONES).tolist() == expected


def test_preferred_terms_add_their_weights():
    job = shape(preferred_nodes=(term("zone", 10), term("ssd", 30)))
    assert NodeAffinity({}).score(job, ZONES).tolist() == [100, 25, 0]


@pytest.mark.parametrize("plugin_class", [NodeAffinity, TaintToleration, GeoLocation, LeastRecentlyUsedNode])
@pytest.mark.parametrize("nodes", [ZONES, cluster()])
def test_no_preference_is_one_score_of_100(plugin_class, nodes):
    assert plugin_class({}).score(shape(), nodes) == 100.0


@pytest.mark.parametrize(
    ("toleration", "covered"),
    [
        (Toleration(operator="Exists"), True),
        (Toleration("a", value="b"), True),
        (Toleration("a"), False),
        (Toleration("a", "Exists", effect="NoExecute"), False),
    ],
)
def test_which_tolerations_cover_a_taint(toleration, covered):
    nodes = cluster({"taints": (Taint("a", "b", "NoSchedule"),)}, {})
    expected = None if covered else "have the taint a=b:NoSchedule"
    assert reasons(TaintToleration, shape(tolerations=(toleration,)), nodes) == [expected, None]


def test_every_hard_taint_must_be_covered_and_a_soft_one_only_lowers_the_rank():
    hard = (Taint("a", "", "NoSchedule"), Taint("b", "", "NoExecute"))
    nodes = cluster({"taints": hard}, {"taints": (Taint("c", "", "PreferNoSchedule"),)}, {})
    job = shape(tolerations=(Toleration("a"),))
    assert reasons(TaintToleration, job, nodes) == ["have the taint b:NoExecute", None, None]
    assert TaintToleration({}).score(job, nodes).tolist() == [100, 50, 100]


def test_many_different_taints_all_reject_under_few_reasons():
    nodes = cluster(*({"taints": (Taint("owner", str(index), "NoSchedule"),)} for index in range(50)))
    found = set(reasons(TaintToleration, shape(), nodes))
    assert None not in found
    assert len(found) == 9


def test_a_cordon_can_be_tolerated():
    nodes = cluster({"cordoned": True}, {})
    tolerant = shape(tolerations=(Toleration("node.kubernetes.io/unschedulable", "Exists"),))
    assert reasons(NodeUnschedulable, shape(), nodes) == ["are cordoned", None]
    assert passes(NodeUnschedulable, tolerant, nodes) == [True, True]


@pytest.mark.parametrize(
    ("a", "b", "clash"),
    [
        (HostPort(80), HostPort(80), True),
        (HostPort(80), HostPort(81), False),
        (HostPort(80), HostPort(80, "UDP"), False),
        (HostPort(80, ip="10.0.0.1"), HostPort(80, ip="10.0.0.2"), False),
        (HostPort(80, ip="10.0.0.1"), HostPort(80), True),
        (HostPort(0), HostPort(0), False),
    ],
)
def test_host_ports_clash_when_number_protocol_and_address_overlap(a, b, clash):
    assert ports_clash((a,), (b,)) == ports_clash((b,), (a,)) == clash


def test_a_resident_holds_its_port():
    nodes = cluster({}, {}, {}, residents={Rules(host_ports=(HostPort(80),)): {0: 1, 1: 0}, Rules(): {2: 1}})
    assert reasons(NodePorts, shape(host_ports=(HostPort(80),)), nodes) == ["have host port 80/TCP in use", None, None]


def test_geo_location_refuses_far_nodes_and_prefers_near_ones():
    places = ["48.2_16.4", "48.245_16.4", "48.3_16.4", "vienna"]
    nodes = labelled(*({edge.LOCATION: place} for place in places), {})
    job = shape(labels=((edge.TARGET_LOCATION, "48.2_16.4"),))
    far, unknown = "are more than 10 km from the job's target", "have no valid location"
    assert reasons(GeoLocation, job, nodes) == [None, None, far, unknown, unknown]
    assert GeoLocation({}).score(job, nodes).tolist() == [100, 51, 0, 0, 0]
    wider = shape(labels=((edge.MAX_DISTANCE, "12"), *job.rules.labels))
    assert passes(GeoLocation, wider, nodes) == [True, True, True, False, False]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (((edge.MIN_BATTERY_LEVEL, "50"),), [True, False, True, False, False]),
        (((edge.MIN_BATTERY_CAPACITY, "4000"),), [True, True, True, False, False]),
        (((edge.MIN_BATTERY_CAPACITY, "4001"),), [False, False, True, False, False]),
        ((), [True] * 5),
    ],
)
def test_battery_level_refuses_nodes_below_the_jobs_minimum(labels, expected):
    def battery(level):
        return {edge.BATTERY_LEVEL: level, edge.BATTERY_CAPACITY: "4000"}

    nodes = labelled(battery("50"), battery("49"), {}, {edge.BATTERY_LEVEL: "90"}, battery("full"))
    assert passes(BatteryLevel, shape(labels=labels), nodes) == expected


def test_the_node_that_was_idle_longest_scores_highest():
    plugin = LeastRecentlyUsedNode({})
    scores = plugin.score(shape(), cluster({}, {}, {}, idle=[10, 30, 60]))
    assert plugin.normalize_scores(scores).tolist() == [16, 50, 100]
    assert plugin.normalize_scores(np.zeros(2)).tolist() == [100, 100]


def test_a_node_with_no_pool_label_is_in_the_default_pool():
    nodes = labelled({}, {"berth/pool": "default"}, {"berth/pool": "spot"})
    assert passes(NodePool, shape(pool="default"), nodes) == [True, True, False]
    assert passes(NodePool, shape(pool="spot"), nodes) == [False, False, True]


def test_a_node_must_have_every_ability_that_a_job_needs():
    nodes = cluster({"abilities": frozenset({Ability.PROCESSES})}, {"abilities": frozenset(Ability)})
    job = shape(needs=(Ability.CONTAINERS, Ability.POD_FEATURES))
    assert reasons(NodeAbilities, job, nodes) == ["do not run containers", None]
