"""Pod affinity, anti-affinity and topology spread, against residents and within one batch."""

import random
from collections import Counter

import pytest

from berth_core.model import HostPort, PodTerm, Rules, Spread
from berth_core.placement.reserve import take_room
from berth_core.placement.sampling import eligible_nodes
from berth_core.syntax.selectors import parse_selector
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from tests.support.core import candidates, make_cache, make_node, make_shape, sample_all

WEB = parse_selector("app=web")
ZONES = {"a1": "a", "a2": "a", "b1": "b", "b2": "b", "c1": "c", "bare": None}


def pod(app="web", **rules):
    return make_shape(Rules("main", labels=(("app", app),), **rules), cpu=1)


def cluster(**residents):
    cache = make_cache(
        make_node(name, {"host": name} | ({"zone": zone} if zone else {}), cpu=64) for name, zone in ZONES.items()
    )
    for node, shapes in residents.items():
        cache.add([f"{node}-{index}" for index in range(len(shapes))], [node] * len(shapes), shapes)
    return cache


def place(cache, shapes, jobs, seed=0):
    sample = sample_all(cache, Plugins(Config()).sampling(), shapes)
    return [row[0][0] if row else None for row in candidates([sample], shapes, jobs, seed=seed)]


@pytest.mark.parametrize(
    ("job", "residents", "expected"),
    [
        pytest.param(pod("db", pod_affinity=(PodTerm("zone", WEB),)), {"a1": [pod()]}, "a1 a2", id="affinity"),
        pytest.param(pod("db", pod_affinity=(PodTerm("zone", WEB),)), {}, "", id="nothing to be near"),
        pytest.param(pod(pod_affinity=(PodTerm("zone", WEB),)), {}, "a1 a2 b1 b2 c1", id="the first of its group"),
        pytest.param(
            pod("db", pod_affinity=(PodTerm("zone", WEB),)),
            {"a1": [pod(namespace="other")]},
            "",
            id="another namespace",
        ),
        pytest.param(
            pod("db", pod_affinity=(PodTerm("zone", WEB, namespace_selector=()),)),
            {"b1": [pod(namespace="other")]},
            "b1 b2",
            id="all namespaces",
        ),
        pytest.param(
            pod(pod_anti_affinity=(PodTerm("zone", WEB),)),
            {"a1": [pod()], "bare": [pod()]},
            "b1 b2 c1 bare",
            id="anti-affinity",
        ),
        pytest.param(
            pod(),
            {"b1": [pod("db", pod_anti_affinity=(PodTerm("zone", WEB),))]},
            "a1 a2 c1 bare",
            id="a resident's anti-affinity",
        ),
        pytest.param(
            pod(spread=(Spread("zone", 1, WEB),)),
            {"a1": [pod()] * 2, "b1": [pod()] * 2, "c1": [pod()]},
            "c1",
            id="2/2/1",
        ),
        pytest.param(
            pod(spread=(Spread("zone", 1, WEB, min_domains=4),)),
            {"a1": [pod()], "b1": [pod()], "c1": [pod()]},
            "",
            id="too few domains",
        ),
        pytest.param(
            pod(spread=(Spread("zone", 1, WEB),)),
            {"a1": [pod(terminating=True)], "b1": [pod()]},
            "a1 a2 c1",
            id="terminating",
        ),
        pytest.param(
            pod(spread=(Spread("zone", 1, WEB),), node_selector=parse_selector("zone in (a,b)")),
            {"a1": [pod()], "b1": [pod()]},
            "a1 a2 b1 b2",
            id="node affinity narrows the domains",
        ),
    ],
)
def test_a_node_passes_only_if_the_rules_between_pods_allow_it(job, residents, expected):
    (row,), _ = eligible_nodes(Plugins(Config()).sampling(), [job], cluster(**residents).view(0))
    assert [name for name, passes in zip(ZONES, row, strict=True) if passes] == expected.split()


def test_a_batch_levels_an_uneven_spread_in_one_pass():
    nodes = place(cluster(a1=[pod()] * 2), [pod(spread=(Spread("zone", 1, WEB),))], [0] * 28)
    assert Counter(ZONES[node] for node in nodes) == {"a": 8, "b": 10, "c": 10}


def test_a_group_follows_its_first_job():
    nodes = place(cluster(), [pod(pod_affinity=(PodTerm("zone", WEB),))], [0] * 20)
    assert len({ZONES[node] for node in nodes}) == 1


@pytest.mark.parametrize(("weight", "zones"), [(100, {"b"}), (-100, {"a", "c", None})])
def test_a_preference_draws_a_job_to_a_resident_or_away(weight, zones):
    job = pod("db", preferred_pods=(PodTerm("zone", WEB, weight=weight),))
    assert {ZONES[place(cluster(b1=[pod()]), [job], [0], seed)[0]] for seed in range(30)} == zones


def test_a_soft_spread_counts_the_jobs_of_its_own_batch():
    nodes = place(cluster(), [pod(spread=(Spread("zone", 1, WEB, required=False),))], [0] * 3)
    assert {ZONES[node] for node in nodes} == {"a", "b", "c"}


@pytest.mark.parametrize("seed", range(30))
def test_the_agent_finds_no_conflict_in_what_decision_chose_in_order(seed):
    dice = random.Random(seed)

    def random_pod():
        key, selector = dice.choice(["zone", "host"]), parse_selector(f"app={dice.choice(['web', 'db'])}")
        rules = [
            {"pod_affinity": (PodTerm(key, selector),)},
            {"pod_anti_affinity": (PodTerm(key, selector),)},
            {"spread": (Spread(key, dice.randint(1, 2), selector),)},
            {"host_ports": (HostPort(80),)},
            {},
        ]
        return pod(dice.choice(["web", "db"]), **dice.choice(rules))

    cache = cluster(a1=[random_pod()], b2=[random_pod()])
    shapes = list({random_pod() for _ in range(4)} | {pod("other")})
    jobs = [*range(len(shapes)), *(dice.randrange(len(shapes)) for _ in range(25))]
    chosen = [(node, shapes[job]) for node, job in zip(place(cache, shapes, jobs, seed), jobs, strict=True) if node]
    checks = Plugins(Config()).check_conflicts()
    assert chosen
    assert not any(take_room(cache, checks, [str(i)], [node], [shape], 0) for i, (node, shape) in enumerate(chosen))
