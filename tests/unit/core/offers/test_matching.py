import random
from collections import Counter
from fractions import Fraction

import pytest

from berth_core.model import NETWORK, PORTS, Fitness, HostConstraint
from berth_core.offers.matching import Host, HostFailure, Shortage, Task, match
from berth_core.syntax.host_rules import parse_constraints, parse_fitness


def task(name="t", hard="", soft="", group="", ports=0, **requests):
    constraints = parse_constraints(hard) + parse_constraints(soft, soft=True)
    return Task(name, tuple(sorted({**requests, PORTS: ports}.items())), group, constraints)


def placed(result):
    return {each.task.id: host for host, assigned in result.assignments.items() for each in assigned}


def scores(wanted, hosts, **options):
    """Return the task's score on each host, found by letting only that one offer."""
    found = {}
    for host in hosts:
        others = [Host(each.name, None, (), each.attributes, each.running) for each in hosts if each is not host]
        for assigned in match([wanted], [host, *others], **options).assignments.values():
            found[host.name] = round(assigned[0].score, 3)
    return found


BUSY_AND_EMPTY = [Host("h1", {"cpu": 4}, running=[task(cpu=4)]), Host("h2", {"cpu": 8})]


def test_bin_packing_takes_the_fuller_host_and_spreading_the_emptier():
    pack, spread = parse_fitness("bin-pack(cpu)"), parse_fitness("spread(cpu)")
    expected = {"h1": round((50 + 35 * 0.75) / 85, 3), "h2": round((50 + 35 * 0.25) / 85, 3)}
    assert scores(task(cpu=2), BUSY_AND_EMPTY, fitness=pack) == expected
    assert placed(match([task(cpu=2)], BUSY_AND_EMPTY, fitness=pack)) == {"t": "h1"}
    assert placed(match([task(cpu=2)], BUSY_AND_EMPTY, fitness=spread)) == {"t": "h2"}
    assert placed(match([task(cpu=8)], BUSY_AND_EMPTY, fitness=spread)) == {"t": "h2"}  # Fitness 0 only ranks low.


def test_a_soft_constraint_outweighs_bin_packing():
    wanted, pack = task(cpu=2, soft="HostAttrValue(value=h2)"), parse_fitness("bin-pack(cpu)")
    assert scores(wanted, BUSY_AND_EMPTY, fitness=pack) == {"h1": 0.309, "h2": 0.691}
    assert placed(match([wanted], BUSY_AND_EMPTY, fitness=pack)) == {"t": "h2"}


BALANCE = "BalancedHostAttr(set=db, attribute=zone, expected=3)"


def zones(*counts):
    return [
        Host(zone, {}, attributes={"zone": zone}, running=[task(soft=BALANCE)] * count)
        for zone, count in zip("abc", counts, strict=True)
    ]


@pytest.mark.parametrize(("counts", "allowed"), [((2, 1, 0), "bc"), ((1, 1, 0), "c"), ((1, 1, 1), "abc")])
def test_hard_balance_allows_only_zones_that_keep_the_balance(counts, allowed):
    assert list(scores(task(hard=BALANCE), zones(*counts))) == list(allowed)


def test_soft_balance_scores_emptier_zones_higher():
    expected = {zone: round((50 * soft + 35) / 85, 3) for zone, soft in zip("abc", (1 / 3, 2 / 3, 1), strict=True)}
    assert scores(task(soft=BALANCE), zones(2, 1, 0)) == expected


def test_ports_go_lowest_first_and_a_failure_tells_how_things_stood_at_its_turn():
    tasks = [task("a", ports=3), task("b", ports=3), task("c", ports=2)]
    result = match(tasks, [Host("h", {}, [(80, 81), (8000, 8002)]), Host("silent", None)])
    assert [each.ports for each in result.assignments["h"]] == [(80, 81, 8000), (8001, 8002)]
    assert [dict(each) for each in result.failures] == [{"h": HostFailure(None, (Shortage(PORTS, 3, 3, 5),))}]


def test_a_cap_counts_running_tasks_and_binds_only_its_group():
    hosts = [Host("h", {"cpu": 100}), Host("gone", None, running=[task(cpu=2, group="g")])]
    result = match([task(name, cpu=2, group=name[0]) for name in ("g1", "g2", "x")], hosts, caps={"g": {"cpu": 5}})
    assert list(placed(result)) == ["g1", "x"]
    assert [(each.over_cap, dict(each)) for each in result.failures] == [((Shortage("cpu", 2, 4, 5),), {})]


def test_no_hosts_and_endless_requests_are_plain_failures():
    assert [dict(each) for each in match([task(cpu=1)], []).failures] == [{}]
    (failure,) = match([task(cpu=10**30)], [Host("h", {"cpu": 8})], fitness=Fitness()).failures
    assert failure["h"].shortages == (Shortage("cpu", 10**30, 0, 8),)


class Naive:
    """The rules as they are written, one host at a time and in exact arithmetic."""

    def __init__(self, hosts, fitness):
        self.hosts, self.fitness = sorted(hosts, key=lambda host: host.name), fitness
        self.assigned = {host.name: [] for host in hosts}

    def on(self, host):
        return [*host.running, *self.assigned[host.name]]

    def judge(self, rule, host):
        def value(host):
            return host.attributes.get(rule.attribute) if rule.attribute else host.name

        if rule.kind == "ExclusiveHost":
            return not self.on(host)
        if value(host) is None:
            return False
        if rule.kind == "HostAttrValue":
            return value(host) == rule.value
        counts = Counter(
            value(each)
            for each in self.hosts
            for other in self.on(each)
            if value(each) is not None and rule.set_name in [theirs.set_name for theirs in other.constraints]
        )
        if rule.kind == "UniqueHostAttr":
            return not counts[value(host)]
        if rule.soft:
            return 1 - Fraction(counts[value(host)], counts.total() or 1)
        expected = rule.expected or len({value(each) for each in self.hosts} - {None})
        levels = [*counts.values(), *[0] * (expected - len(counts))]
        return min(levels) == max(levels) or counts[value(host)] < max(levels)

    def failure(self, wanted, host):
        for rule in wanted.constraints:
            if not rule.soft and not self.judge(rule, host):
                return HostFailure(rule)
        if any(HostConstraint("ExclusiveHost") in other.constraints for other in self.on(host)):
            return HostFailure(HostConstraint("ExclusiveHost"))
        offered = {**host.offered, PORTS: sum(last + 1 - first for first, last in host.ports)}
        amounts = [
            Shortage(name, asked, total(self.assigned[host.name], name), offered.get(name, 0))
            for name, asked in wanted.requests
        ]
        short = tuple(each for each in amounts if each.asked + each.used > each.offered)
        return HostFailure(None, short) if short else None

    def score(self, wanted, host):
        soft = [Fraction(self.judge(rule, host)) for rule in wanted.constraints if rule.soft] or [Fraction(1)]
        fitness = 1
        if self.fitness:
            parts = [
                Fraction(total([*self.on(host), wanted], name), total(host.running, name) + host.offered[name] or 1)
                for name in self.fitness.resources
            ]
            fitness = abs(self.fitness.spread - sum(parts) / len(parts))
        return (50 * sum(soft) / len(soft) + 35 * fitness) / 85

    def place(self, wanted, level):
        failures = {host.name: self.failure(wanted, host) for host in self.hosts if host.offered is not None}
        ranked = {host.name: self.score(wanted, host) for host in self.hosts if failures.get(host.name, 1) is None}
        if not ranked:
            return failures
        good = [name for name, score in ranked.items() if level and score >= level]
        name = good[0] if good else max(ranked, key=ranked.get)
        self.assigned[name].append(wanted)
        return name


def total(tasks, resource):
    return sum(dict(each.requests).get(resource, 0) for each in tasks)


CONSTRAINTS = [
    "ExclusiveHost",
    "HostAttrValue(value=h3)",
    "HostAttrValue(attribute=zone, value=a)",
    "UniqueHostAttr(set=x)",
    "UniqueHostAttr(set=y, attribute=zone)",
    "BalancedHostAttr(set=x, attribute=zone)",
    "BalancedHostAttr(set=y, attribute=zone, expected=2)",
    "BalancedHostAttr(set=z)",
]


@pytest.mark.parametrize("seed", range(150))
def test_it_agrees_with_a_naive_matcher(seed):
    rng = random.Random(seed)

    def some_task(name):
        hard, soft = (", ".join(rng.sample(CONSTRAINTS, rng.choice([0, 0, 0, 1, 2]))) for _ in range(2))
        amounts = {"cpu": rng.randint(0, 3), "memory": rng.choice([1, 4]), NETWORK: rng.choice([0, 0, 1])}
        return task(name, hard, soft, ports=rng.choice([0, 0, 2]), **amounts)

    def some_host(name):
        offered = {"cpu": rng.choice([4, 9]), "memory": rng.choice([6, 12]), NETWORK: rng.choice([0, 3])}
        attributes = {"zone": rng.choice("abc")} if rng.random() < 0.85 else {}
        running = [some_task("old") for _ in range(rng.choice([0, 0, 1, 2]))]
        return Host(name, offered if rng.random() < 0.9 else None, [(10, rng.randint(10, 15))], attributes, running)

    hosts = [some_host(f"h{number}") for number in rng.sample(range(12), rng.randint(1, 9))]
    tasks = [some_task(f"t{number}") for number in range(30)]
    fitness = rng.choice([None, *map(parse_fitness, ["bin-pack", "spread", "bin-pack(cpu, memory, network)"])])
    level = rng.choice([None, None, 0.7123])

    result, naive = match(tasks, hosts, fitness=fitness, good_enough=level), Naive(hosts, fitness)
    outcome = placed(result) | {each.task.id: dict(each) for each in result.failures}
    assert outcome == {each.id: naive.place(each, level) for each in tasks}
    for assigned in result.assignments.values():
        ports = [port for each in assigned for port in each.ports]
        assert ports == list(range(10, 10 + total([each.task for each in assigned], PORTS)))


def test_more_kinds_of_request_than_one_table_holds():
    hosts = [Host(f"h{number}", {"cpu": 300_000 + number, "memory": 0}) for number in range(3)]
    tasks = [task(f"t{number}", cpu=number * 7 % 1500) for number in range(1500)]
    result = match(tasks, hosts, fitness=Fitness())
    free = {host.name: host.offered["cpu"] for host in hosts}
    expected = {}
    for each in tasks:
        cpu = total([each], "cpu")
        if fitting := [host for host in hosts if free[host.name] >= cpu]:
            best = min(fitting, key=lambda host: Fraction(free[host.name] - cpu, host.offered["cpu"]))
            expected[each.id] = best.name
            free[best.name] -= cpu
    assert placed(result) == expected
    assert match([], hosts) == ({}, [])
