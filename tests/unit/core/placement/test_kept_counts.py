"""The indexes and kept counts behind rules between pods, against a recount of every pod for every node."""

import asyncio
import itertools
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from berth_agent import pauses
from berth_api.v1.attempt_pb2 import ClusterSample
from berth_core.cache.what_if import Load, with_more, without
from berth_core.framework import pod_queries, residents
from berth_core.model import PodTerm, Rules
from berth_core.placement.reserve import take_room
from berth_core.placement.sampling import Demand, SamplingOptions, eligible_nodes, sample_in_steps
from berth_core.plugins.pod_affinity import InterPodAffinity
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.syntax.selected_labels import SelectorCounts, selectors_of
from berth_core.syntax.selectors import matches, parse_selector
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from berth_runtime.proto_codec import read_sample, write_sample
from tests.support.core import REAL_FILTERS, candidates, make_cache, make_node, make_shape, sample_all
from tests.support.random_pods import random_namespaces, random_nodes, random_pod

PLUGINS = Plugins(Config())


class Recount:
    """The rules as they are written, for one pod and one node. `pods` are pairs of node and rules."""

    def __init__(self, nodes, pods, namespaces):
        self.nodes, self.pods, self.namespaces = nodes, pods, namespaces

    def selects(self, term, owner, pod):
        namespace = pod.namespace or "default"
        if term.namespace_selector is not None:
            near = matches(term.namespace_selector, self.namespaces[namespace])
        else:
            near = namespace in (term.namespaces or [owner.namespace or "default"])
        return near and term.selector is not None and matches(term.selector, dict(pod.labels))

    def beside(self, node, key):
        return [pod for other, pod in self.pods if key in node.labels and other.labels.get(key) == node.labels[key]]

    def allows(self, job, node):
        checks = (self.has_room, self.has_ports, self.is_apart, self.is_together, self.is_level, self.meets_constraints)
        return all(check(job, node) for check in checks)

    def has_room(self, job, node):
        return len(self.beside(node, "host")) < node.capacity["cpu"]

    def has_ports(self, job, node):
        taken = [port for pod in self.beside(node, "host") for port in pod.host_ports]
        pairs = itertools.product(job.host_ports, taken)
        return not any(a.port == b.port and (a.ip == b.ip or "0.0.0.0" in (a.ip, b.ip)) for a, b in pairs)

    def is_apart(self, job, node):
        return not any(
            term.topology_key == key and self.selects(term, owner, other)
            for key in node.labels
            for pod in self.beside(node, key)
            for owner, other in ((job, pod), (pod, job))
            for term in owner.pod_anti_affinity
        )

    def is_together(self, job, node):
        def wanted(pod):
            return all(self.selects(term, job, pod) for term in job.pod_affinity)

        keys = {term.topology_key for term in job.pod_affinity}
        if wanted(job) and not any(wanted(pod) and keys & other.labels.keys() for other, pod in self.pods):
            return keys <= node.labels.keys()
        return all(any(map(wanted, self.beside(node, key))) for key in keys)

    def is_level(self, job, node):
        spreads = [spread for spread in job.spread if spread.required]
        keys = {spread.topology_key for spread in spreads}
        if not keys <= node.labels.keys():
            return False
        for spread in spreads:
            key, selector = spread.topology_key, spread.selector
            counts = {other.labels[key]: 0 for other in self.nodes if keys <= other.labels.keys()}
            for other, pod in self.pods:
                if selector and keys <= other.labels.keys() and pod.namespace == job.namespace and not pod.terminating:
                    counts[other.labels[key]] += matches(selector, dict(pod.labels))
            lowest = min(counts.values()) if len(counts) >= spread.min_domains else 0
            itself = selector is not None and matches(selector, dict(job.labels))
            if counts[node.labels[key]] + itself - lowest > spread.max_skew:
                return False
        return True

    def meets_constraints(self, job, node):
        here = self.beside(node, "host")
        for pod in (job, *here):
            if here and any(each.kind == "ExclusiveHost" and not each.soft for each in pod.host_constraints):
                return False
        for each in job.host_constraints:
            if each.soft or each.kind == "ExclusiveHost":
                continue
            if (key := each.attribute or "host") not in node.labels:
                return False
            counts = {other.labels[key]: 0 for other in self.nodes if key in other.labels}
            for other, pod in self.pods:
                if key in other.labels:
                    counts[other.labels[key]] += any(
                        theirs.set_name == each.set_name for theirs in pod.host_constraints
                    )
            own, level = counts[node.labels[key]], len(set(counts.values())) == 1
            if own if each.kind == "UniqueHostAttr" else not level and own == max(counts.values()):
                return False
        return True

    def affinity_score(self, job, node):
        total = sum(abs(term.weight) for term in job.preferred_pods)
        pull = sum(
            term.weight / total * self.selects(term, job, pod)
            for term in job.preferred_pods
            for pod in self.beside(node, term.topology_key)
        )
        pull += sum(
            (term.weight or 1) / 100 * self.selects(term, pod, job)
            for key in node.labels
            for pod in self.beside(node, key)
            for term in (*pod.preferred_pods, *pod.pod_affinity)
            if term.topology_key == key
        )
        return 50 * (1 + pull / (abs(pull) + 0.25))


def assert_agrees(view, pods, jobs):
    """`pods` are pairs of a node's index and a shape."""
    nodes = view.catalog.nodes
    recount = Recount(nodes, [(nodes[row], shape.rules) for row, shape in pods], view.namespaces)
    kept = {(rules, row): count for rules, on_nodes in view.residents.items() for row, count in on_nodes.items()}
    assert kept == Counter((shape.rules, row) for row, shape in pods)
    assert set(view.choosy) == set(filter(residents.bears_on_newcomers, view.residents))
    for job, eligible in zip(jobs, eligible_nodes(REAL_FILTERS, jobs, view)[0], strict=True):
        assert eligible.tolist() == [recount.allows(job.rules, node) for node in nodes]
        scores = np.broadcast_to(InterPodAffinity({}).score(job, view), len(nodes))
        assert np.allclose(scores, [recount.affinity_score(job.rules, node) for node in nodes])


@pytest.mark.parametrize("seed", range(20))
def test_kept_counts_equal_a_recount_as_pods_nodes_and_namespaces_change(seed, monkeypatch):
    if seed % 4 == 0:  # So that counts are dropped and made again, and none is kept by domain.
        for name, value in {"_MOST_QUERIES": 5, "_MOST_QUERIES_PER_CLUE": 2, "_SPARSE": 0}.items():
            monkeypatch.setattr(residents, name, value)
    dice = random.Random(seed)
    cache = make_cache(random_nodes(dice, 8))
    cache.namespaces = random_namespaces(dice)
    jobs, keys = [random_pod(dice) for _ in range(6)], map(str, itertools.count())
    for _ in range(12):
        for shape in (random_pod(dice), dice.choice(jobs)):
            cache.add([next(keys)], [f"n{dice.randrange(8)}"], [shape])
        cache.remove([key for key in cache.locate_all() if dice.random() < 0.15])
        match dice.randrange(12):
            case 0:
                cache.namespaces = random_namespaces(dice)
            case 1:
                cache.set_nodes([replace_zone(dice.choice(cache.view(0).catalog.nodes), dice.choice("abd"))])
            case 2:
                cache.remove_nodes([f"n{dice.randrange(8)}"])
        view, pods = cache.view(0), list(cache.locate_all().values())
        assert_agrees(view, pods, jobs)

        dice.shuffle(pods)
        coming = [(dice.randrange(len(view)), random_pod(dice))]
        supposed = with_more(without(view, Load.of(pods[:2], view.resources)), Load.of(coming, view.resources))
        assert_agrees(supposed, pods[2:] + coming, jobs[:3])
    assert_agrees(replace(view, residents=dict(view.residents)), pods, jobs)


def replace_zone(node, zone):
    return make_node(node.name, {**node.labels, "zone": zone}, cpu=node.capacity["cpu"])


@pytest.mark.parametrize("seed", range(20))
def test_a_run_is_reserved_just_if_a_recount_allows_it_after_those_before(seed):
    dice = random.Random(seed)
    nodes = random_nodes(dice, 8)
    cache = make_cache(nodes)
    cache.namespaces = random_namespaces(dice)
    shapes = [shape for _ in range(30) if REAL_FILTERS.looks_at_load(shape := random_pod(dice), cache.view(0))]
    runs = [(dice.choice(nodes), dice.choice(shapes)) for _ in range(40)]
    recount, expected = Recount(nodes, [], cache.namespaces), set()
    for index, (node, shape) in enumerate(runs):
        if recount.allows(shape.rules, node):
            recount.pods.append((node, shape.rules))
        else:
            expected.add(index)
    keys, names = list(map(str, range(len(runs)))), [node.name for node, _ in runs]
    assert take_room(cache, REAL_FILTERS, keys, names, [shape for _, shape in runs], 0).keys() == expected
    assert 0 < len(expected) < len(runs)
    assert_agrees(cache.view(0), list(cache.locate_all().values()), shapes[:2])


@pytest.mark.parametrize("seed", range(20))
def test_a_job_without_the_labels_that_no_rule_selects_is_judged_alike(seed):
    dice = random.Random(seed)
    cache = make_cache(random_nodes(dice, 8))
    cache.namespaces = random_namespaces(dice)
    for key in range(6):
        cache.add([str(key)], [f"n{key}"], [random_pod(dice)])
        cache.remove([str(dice.randrange(12))])
        job, own = random_pod(dice), SelectorCounts()
        own.add(selectors_of(job.rules), 1)
        reduced = (cache.selected_labels() | own.selected()).reduce(job)
        assert "run" not in dict(reduced.rules.labels)
        full, bare = (sample_all(cache, PLUGINS.sampling(), [shape]) for shape in (job, reduced))
        assert (full.names, full.fixed_scores[0].tolist()) == (bare.names, bare.fixed_scores[0].tolist())


@pytest.mark.parametrize("seed", range(10))
def test_decision_chooses_the_same_from_a_sample_that_has_been_sent(seed):
    dice = random.Random(seed)
    cache = make_cache(random_nodes(dice, 12))
    cache.namespaces = random_namespaces(dice)
    cache.add(list("abcd"), ["n0", "n1", "n2", "n3"], [random_pod(dice) for _ in range(4)])
    shapes = [random_pod(dice) for _ in range(3 if seed % 2 else 30)]
    sample, message = sample_all(cache, PLUGINS.sampling(), shapes), ClusterSample()
    write_sample(sample, message)
    assert len(message.compact_rules if len(sample.rules) > 8 else message.rules) == len(sample.rules)
    jobs = list(range(len(shapes))) * 2
    assert candidates([read_sample(message, PLUGINS)], shapes, jobs) == candidates([sample], shapes, jobs)


def group(number):
    term = PodTerm("host", parse_selector(f"app=store,group=g{number}"))
    return make_shape(
        Rules("main", labels=(("app", "store"), ("group", f"g{number}")), pod_anti_affinity=(term,)), cpu=1
    )


def hosts(count):
    return make_cache(make_node(f"n{index}", {"host": f"n{index}"}, cpu=64) for index in range(count))


def test_a_group_s_rule_is_not_tested_against_the_other_groups(monkeypatch):
    cache, tested, selects = hosts(50), [], pod_queries.ByLabels.selects
    cache.add(list(map(str, range(500))), [f"n{each % 50}" for each in range(500)], list(map(group, range(500))))
    monkeypatch.setattr(pod_queries.ByLabels, "selects", lambda *given: tested.append(given) or selects(*given))
    shapes = list(map(group, range(450, 550)))
    sample_all(cache, PLUGINS.sampling(), shapes)
    assert not take_room(
        cache, REAL_FILTERS, [f"new-{n}" for n in range(50)], [f"n{n}" for n in range(50)], shapes[50:], 0
    )
    assert len(tested) < 20 * len(shapes)


def test_a_sample_names_each_node_s_domain_once_for_all_its_rules():
    message = ClusterSample()
    write_sample(sample_all(hosts(500), PLUGINS.sampling(), list(map(group, range(100)))), message)
    assert (len(message.compact_rules), len(message.topologies)) == (100, 1)
    assert max(rule.ByteSize() for rule in message.compact_rules) < 50


def test_runs_are_reserved_while_a_long_sample_is_taken(monkeypatch):
    monkeypatch.setattr(pauses, "_WORK_SECONDS", -1)
    cache, shapes = hosts(3), list(map(group, range(4)))
    options = SamplingOptions(RandomNodes({}))
    demands, view = [Demand(shape, 1) for shape in shapes], cache.view(0)

    async def both():
        steps = sample_in_steps(PLUGINS.sampling(), demands, view, options, np.random.default_rng(0))
        sampling = asyncio.create_task(pauses.with_pauses(steps))
        await asyncio.sleep(0)
        assert not sampling.done()
        assert not take_room(cache, REAL_FILTERS, ["run"], ["n1"], shapes[3:], 0)
        cache.remove_nodes(["n0"])
        cache.view(0)
        return await sampling

    sample = asyncio.run(both())
    assert sample.names == ["n0", "n1", "n2"]
    assert sample.members.tolist() == [[True] * 3] * 3 + [[True, False, True]]
