import copy

import pytest
from msgspec.structs import replace

from berth_core.jobspec.foreign_pods import admitted_rules, resident_shape
from berth_core.jobspec.known_fields import REQUIRED
from berth_core.jobspec.pod import read_pod
from berth_core.model import HostPort, PodTerm, Rules, Shape
from berth_core.syntax.quantities import MAX_AMOUNT
from berth_core.syntax.selectors import matches, parse_selector
from tests.support.pod_cases import EVERY_RULE, EVERYTHING, expression, near, pod, term


def test_a_resident_keeps_only_what_matters_to_other_pods():
    resident = pod(
        {"resources": {"requests": {"cpu": "1"}}, "ports": [{"containerPort": 1}, {"containerPort": 2, "hostPort": 3}]},
        {"namespace": "shop", "labels": {"b": "2", "a": "1"}, "deletionTimestamp": "2026-01-01T00:00:00Z"},
        affinity={"podAntiAffinity": {REQUIRED: [term(matchLabelKeys=["a"])]}},
        nodeSelector={"disk": "ssd"},
        tolerations=[{"operator": "Exists"}],
        fromTheFuture={},
    ) | {"status": {"containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "2"}}]}}
    rules = Rules(
        namespace="shop",
        labels=(("a", "1"), ("b", "2")),
        host_ports=(HostPort(3),),
        pod_anti_affinity=(PodTerm("zone", parse_selector("app=web")),),
        terminating=True,
    )
    assert resident_shape(resident) == Shape((("cpu", 2000), ("pods", 1)), rules)


@pytest.mark.parametrize(("quantity", "amount"), [("9" * 300, MAX_AMOUNT), ("1e999", MAX_AMOUNT), ("-1", None)])
def test_no_quantity_is_too_odd(quantity, amount):
    resident = pod() | {"status": {"containerStatuses": [{"name": "main", "allocatedResources": {"memory": quantity}}]}}
    assert dict(resident_shape(resident).requests).get("memory") == amount


def test_an_empty_pod_takes_a_slot():
    assert resident_shape({}) == Shape((("pods", 1),))


def test_an_operator_from_the_future_matches_nothing():
    (found,) = resident_shape(near(labelSelector=expression("app", "Like", "web"))).rules.pod_affinity
    assert not matches(found.selector, {"app": "web"})


def test_admission_replaces_the_rules_that_it_can_edit_and_no_others():
    rules = read_pod(EVERY_RULE, EVERYTHING).template.shape.rules
    admitted = copy.deepcopy(EVERY_RULE)
    admitted["spec"]["nodeSelector"]["sandbox"] = "yes"
    for section in ("podAffinity", "podAntiAffinity"):
        del admitted["spec"]["affinity"][section]
    assert admitted_rules(admitted, rules) == replace(
        rules,
        node_selector=parse_selector("disk=ssd,sandbox=yes"),
        pod_affinity=(),
        pod_anti_affinity=(),
        preferred_pods=(),
    )
