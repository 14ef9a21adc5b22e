"""Host constraints and fitness in the mesh's pipelines."""

from collections import Counter

import numpy as np
import pytest

from berth_core.errors import InputError
from berth_core.model import Hold, Rules
from berth_core.placement.decision import NONE, Source, decide
from berth_core.placement.dry_run import PendingJobs
from berth_core.placement.gang_decision import decide_together
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.reserve import take_room
from berth_core.placement.sampling import Demand, SamplingOptions, take_sample
from berth_core.plugins.sampling_strategies import RandomNodes
from berth_core.syntax.host_rules import parse_constraints, parse_fitness
from berth_runtime.config.schema import Config
from berth_runtime.plugin_loader import Plugins
from tests.support.core import REAL_FILTERS, make_cache, make_node, make_shape

UNIQUE, BALANCE = "UniqueHostAttr(set=db, attribute=zone)", "BalancedHostAttr(set=db, attribute=zone)"


def shape(hard="", soft="", fitness="", cpu=1):
    constraints = parse_constraints(hard) + parse_constraints(soft, soft=True)
    own = parse_fitness(fitness) if fitness else None
    return make_shape(Rules("main", host_constraints=constraints, fitness=own), cpu=cpu)


def cluster(names="a1 a2 a3 b1 c1", **residents):
    cache = make_cache([make_node(name, {"zone": name[0]}, cpu=8) for name in names.split()])
    for node, shapes in residents.items():
        cache.add([f"{node}-{n}" for n in range(len(shapes))], [node] * len(shapes), shapes)
    return cache


def batch(cache, jobs, *, gang=False, offers=False, config=None):
    """Return each job's first choice, which the agent must then be able to reserve."""
    shapes, random = list(dict.fromkeys(jobs)), np.random.default_rng(0)
    pipeline = Plugins(Config.model_validate(config or {})).sampling(offers=offers)
    demands, indexes = [Demand(each, jobs.count(each)) for each in shapes], [shapes.index(each) for each in jobs]
    sample = take_sample(pipeline, demands, cache.view(0), SamplingOptions(RandomNodes({}), every_node=gang), random)
    sources = [Source(sample, range(len(shapes)))]
    if gang:
        choices = decide_together(Pipeline(), PendingJobs(shapes, indexes), sources, 1, random)
    else:
        choices = decide(Pipeline(), shapes, indexes, sources, 1, random)
    nodes = [None if node == NONE else choices.nodes[node] for node in choices.candidates[:, 0]]
    assert not reserve(cache, *[(node, job) for node, job in zip(nodes, jobs, strict=True) if node])
    return nodes


def reserve(cache, *runs):
    keys = [f"run{cache.counter}-{n}" for n in range(len(runs))]
    return take_room(cache, REAL_FILTERS, keys, [node for node, _ in runs], [job for _, job in runs], 0)


def per_zone(nodes):
    return Counter(node and node[0] for node in nodes)


def test_unique_holds_within_a_batch_and_across_shapes():
    assert per_zone(batch(cluster(), [shape(UNIQUE), shape(UNIQUE, cpu=2)] * 2)) == {"a": 1, "b": 1, "c": 1, None: 1}


@pytest.mark.parametrize("gang", [False, True])
@pytest.mark.parametrize("kind", ["hard", "soft"])
def test_a_balance_is_kept_within_a_batch_or_gang_even_against_bin_packing(kind, gang):
    job = shape(fitness="bin-pack", **{kind: BALANCE})
    zones = per_zone(batch(cluster(a1=[job]), [job] * 5, gang=gang))
    assert zones == {"a": 1, "b": 2, "c": 2}


def test_a_soft_constraint_never_keeps_a_job_waiting():
    nodes = batch(cluster(), [shape(soft=UNIQUE)] * 4)
    assert sorted(per_zone(nodes[:3])) == ["a", "b", "c"]
    assert nodes[3]


def test_an_exclusive_job_takes_an_empty_node_and_keeps_it_to_itself():
    foreign = make_shape(Rules(), cpu=1)
    cache, plain = cluster("a1 b1", a1=[shape(cpu=7)], b1=[foreign]), shape()
    assert batch(cache, [shape("ExclusiveHost"), plain, plain]) == ["b1", "a1", None]
    assert batch(cache, [plain]) == [None]
    assert batch(cluster("a1"), [plain, shape("ExclusiveHost")]) == ["a1", None]


@pytest.mark.parametrize(
    ("first", "second", "conflict"),
    [
        (shape("ExclusiveHost"), shape(), "the node is taken by a job with ExclusiveHost"),
        (shape(), shape("ExclusiveHost"), "the node is in use, and it needs a host to itself"),
        (shape(UNIQUE), shape(UNIQUE), 'the node is in a zone that has a job of the set "db"'),
        (shape(BALANCE), shape(BALANCE), 'the node is too full to balance the set "db" over zone'),
    ],
)
def test_the_agent_checks_again_and_guards_a_hold(first, second, conflict):
    assert reserve(cluster(), ("a1", first), ("a1", second)) == {1: conflict}
    cache = cluster()
    cache.set_holds([Hold(7, 7, "a1", first)])
    assert reserve(cache, ("a1", second), ("b1", second)) == {0: "the node is kept for job 7"}


def test_a_node_without_the_attribute_fails():
    conflicts = reserve(cluster(), ("a1", shape("UniqueHostAttr(set=db, attribute=rack)")))
    assert conflicts == {0: "the node has no rack label"}


@pytest.mark.parametrize(
    ("asked", "node"),
    [
        ({"fitness": "bin-pack(cpu)"}, "h1"),
        ({"fitness": "spread(cpu)"}, "h2"),
        ({"fitness": "bin-pack(cpu)", "soft": "HostAttrValue(value=h2)"}, "h2"),
    ],
)
def test_the_worked_examples_of_fitness(asked, node):
    assert batch(cluster("h1 h2", h1=[shape(cpu=4)]), [shape(cpu=2, **asked)]) == [node]


def test_each_job_of_a_batch_has_its_own_fitness():
    assert batch(cluster("h1 h2", h1=[shape(cpu=4)]), [shape(fitness="spread"), shape()] * 2) == ["h2", "h1"] * 2


def test_a_cluster_of_offers_bin_packs_unless_told_otherwise():
    def choice(**options):
        return batch(cluster("h1 h2", h1=[shape(cpu=4)]), [shape()], **options)

    assert choice(offers=True) == ["h1"]
    assert [each.name for each in Plugins(Config()).sampling(offers=True).room_scorers] == ["HostFitness"]
    assert choice(offers=True, config={"samplingPlugins": {"score": ["ResourcesFit"]}}) == ["h2"]


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_constraints, "UniqueHost(set=a)", 'did you mean "UniqueHostAttr"'),
        (parse_constraints, "UniqueHostAttr", "needs a set"),
        (parse_constraints, "UniqueHostAttr(set=a", "cannot read"),
        (parse_constraints, "UniqueHostAttr(set=a, set=b)", "twice"),
        (parse_constraints, "HostAttrValue(value='a')", "without them"),
        (parse_constraints, "ExclusiveHost(zone)", "takes no arguments"),
        (parse_constraints, "BalancedHostAttr(set=a, expected=-1)", "number of values"),
        (parse_constraints, ",".join(f"UniqueHostAttr(set={n})" for n in range(17)), "limit is 16"),
        (parse_constraints, "x" * 5000, "limit is 4,096"),
        (parse_fitness, "binpack", "write bin-pack or spread"),
        (parse_fitness, "spread(disk)", "cpu, memory, network"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_mistakes_are_named(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_a_pools_mistake_stops_start_up():
    with pytest.raises(ValueError, match="needs a set"):
        Config.model_validate({"pools": [{"name": "default", "softHostConstraints": "UniqueHostAttr"}]})
