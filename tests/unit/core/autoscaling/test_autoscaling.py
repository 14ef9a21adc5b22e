"""The autoscaling rules and the shortfall, on a set clock."""

import random
from collections import Counter

import pytest

from berth_core.autoscaling.estimator import Waiting
from berth_core.autoscaling.evaluate import evaluate
from berth_core.autoscaling.rules import History, Host, ScaleRule, advise
from berth_core.errors import InputError
from berth_core.model import HostConstraint, HostPort, Node, PodTerm, Rules, Taint, Toleration
from berth_core.syntax.selectors import parse_selector
from tests.support.core import REAL_FILTERS, make_shape

HOSTNAME = "kubernetes.io/hostname"
LONG_AGO = History(since=-1000)
COOLING = History(since=-1000, last_up=-1)


def rule(name="a", min_idle=5, max_idle=10, cooldown=300, **fields):
    return ScaleRule(name, min_idle, max_idle, cooldown, **fields)


def sized(name="a", cpu=4000, labels=None, taints=(), **fields):
    return rule(name, 1, 1, machine=Node("", {"cpu": cpu}, labels or {}, taints), **fields)


def hosts(idle, busy=0, group="a", zone=""):
    attributes = {"group": group, "zone": zone}
    return [Host(f"{group}{zone}-{number}", attributes, number < idle, {"cpu": 4000}) for number in range(idle + busy)]


def jobs(count, first=0, cpu=1000, **rules):
    return [Waiting(number, (make_shape(Rules("main", **rules), cpu=cpu),)) for number in range(first, first + count)]


def change(advice):
    return advice.add - len(advice.remove)


class Rounds:
    def __init__(self, *rules):
        self.rules, self.histories = rules, {}

    def at(self, now, waiting=(), present=()):
        self.advice, self.histories = evaluate(self.rules, present, waiting, self.histories, now, REAL_FILTERS, "main")
        return {each.group: change(each) for each in self.advice if change(each)}


@pytest.mark.parametrize(
    ("fields", "present", "history", "shortfall", "expected"),
    [
        ({}, hosts(3), LONG_AGO, 0, 7),
        ({}, hosts(13), LONG_AGO, 0, -3),
        *(({}, hosts(idle), LONG_AGO, 0, 0) for idle in range(5, 11)),
        ({}, hosts(3), COOLING, 0, 0),
        ({}, hosts(3), COOLING, 2, 2),
        ({}, hosts(3), LONG_AGO, 12, 12),
        ({}, hosts(3), LONG_AGO, 2, 7),
        ({"max_size": 24}, hosts(3, 17), LONG_AGO, 0, 4),
        ({"max_size": 24}, hosts(3, 17), LONG_AGO, 12, 4),
        ({"min_size": 12}, hosts(13), LONG_AGO, 0, -1),
        ({}, hosts(13), LONG_AGO, 1, 1),
        ({"too_small_below": {"cpu": 4001}}, hosts(13), LONG_AGO, 0, 10),
    ],
)
def test_a_rule_adds_or_removes_the_right_number_of_hosts(fields, present, history, shortfall, expected):
    assert change(advise(rule(**fields), present, history, shortfall, 0)[0]) == expected


@pytest.mark.parametrize(("cooldown", "wait"), [(300, 120), (30, 30)])
@pytest.mark.parametrize(("idle", "expected"), [(3, 7), (13, -3)])
def test_the_first_action_waits(cooldown, wait, idle, expected):
    rounds = Rounds(rule(cooldown=cooldown))
    assert [rounds.at(now, present=hosts(idle)) for now in (0, wait - 1, wait)] == [{}, {}, {"a": expected}]


def test_scaling_down_waits_after_either_action_and_scaling_up_after_its_own():
    after_down = History(since=-1000, last_down=-1)
    assert advise(rule(), hosts(3), after_down, 0, 0)[0].add == 7
    for history in (after_down, COOLING):
        assert [change(advise(rule(), hosts(13), history, 0, now)[0]) for now in (298, 299)] == [0, -3]


@pytest.mark.parametrize(("idle", "expected"), [(3, 7), (13, -3)])
def test_a_need_must_last_for_the_delay(idle, expected):
    rounds = Rounds(rule(cooldown=0, up_delay=10, down_delay=10))
    seen = [(0, idle), (9, 7), (10, idle), (19, idle), (20, idle)]
    assert [rounds.at(now, present=hosts(count)) for now, count in seen] == [{}, {}, {}, {}, {"a": expected}]


def test_hosts_go_from_the_zone_with_most_idle():
    present = [*hosts(6, zone="x"), *hosts(4, zone="y"), *hosts(1, 9, zone="z")]
    removed = advise(rule(min_idle=1, max_idle=7), present, LONG_AGO, 0, 0)[0].remove
    assert Counter(name[1] for name in removed) == {"x": 3, "y": 1}


def test_hosts_on_their_way_out_do_not_uphold_the_least_size():
    present = [*hosts(13), *(host._replace(disabled=True) for host in hosts(5, zone="x"))]
    assert change(advise(rule(min_size=12), present, LONG_AGO, 0, 0)[0]) == -1


@pytest.mark.parametrize("fields", [{"min_idle": 0}, {"max_idle": 4}, {"min_size": 3, "max_size": 2}, {"cooldown": -1}])
def test_a_senseless_rule_is_refused(fields):
    with pytest.raises(InputError):
        rule(**fields)


def test_a_hundred_small_jobs_are_packed_unless_the_machine_is_unknown():
    assert Rounds(sized()).at(0, jobs(100, cpu=100)) == {"a": 3}
    assert Rounds(rule()).at(0, jobs(100, cpu=100)) == {"a": 100}
    assert Rounds(sized(shortfall=False)).at(0, jobs(100)) == {}
    assert Rounds(sized()).at(0, [*jobs(3), *jobs(3, 3, cpu=3000)]) == {"a": 3}


def test_packing_obeys_rules_between_jobs():
    def apart(key):
        return {"labels": (("app", "x"),), "pod_anti_affinity": (PodTerm(key, parse_selector("app=x")),)}

    assert Rounds(sized()).at(0, jobs(5, cpu=1, host_ports=(HostPort(80),))) == {"a": 5}
    assert Rounds(sized()).at(0, jobs(5, cpu=1, **apart(HOSTNAME))) == {"a": 5}
    assert Rounds(sized(labels={"zone": "x"})).at(0, jobs(5, cpu=1, **apart("zone"))) == {"a": 1}
    exclusive = jobs(2, cpu=1, host_constraints=(HostConstraint("ExclusiveHost"),))
    assert Rounds(sized()).at(0, [*exclusive, *jobs(3, 2)]) == {"a": 3}


def test_a_gang_counts_with_all_its_members():
    members = jobs(1, cpu=3000)[0].shapes * 3
    assert Rounds(sized()).at(0, [Waiting(1, members)]) == {"a": 3}
    assert Rounds(sized()).at(0, [Waiting(1, members, "rack")]) == {}
    assert Rounds(sized(), sized("b", 9000)).at(0, [Waiting(1, members, HOSTNAME)]) == {"b": 1}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"b": 1}),
        ({"tolerations": (Toleration("spot", "Exists"),)}, {"a": 1}),
        ({"cpu": 5000}, {"c": 1}),
        ({"node_selector": parse_selector("group=c")}, {"c": 1}),
        ({"cluster_selector": parse_selector("site=far")}, {"c": 1}),
        ({"cpu": 9000}, {}),
    ],
)
def test_a_job_counts_towards_the_first_group_that_could_run_it(fields, expected):
    tainted = sized("a", taints=(Taint("spot", "", "NoSchedule"),))
    rounds = Rounds(sized("c", 8000, cluster_labels={"site": "far"}), sized("b"), tainted)
    assert rounds.at(0, jobs(1, **fields)) == expected


def test_a_job_counts_once_in_ten_minutes():
    rounds = Rounds(sized(cooldown=9999))
    assert rounds.at(0, jobs(8)) == {"a": 2}
    assert [rounds.at(now, jobs(8), hosts(0, joined)) for now, joined in ((1, 0), (2, 1), (3, 2), (599, 2))] == [{}] * 4
    assert rounds.at(600, jobs(8), hosts(0, 2)) == {"a": 2}


def test_later_jobs_fill_the_hosts_that_are_promised():
    rounds = Rounds(sized())
    assert [rounds.at(count, jobs(count)) for count in range(1, 7)] == [{"a": 1}, {}, {}, {}, {"a": 1}, {}]


def test_jobs_beyond_the_greatest_size_count_once_it_is_raised():
    rounds = Rounds(sized(max_size=1))
    assert [rounds.at(0, jobs(12)), rounds.at(1, jobs(12))] == [{"a": 1}, {}]
    assert "maxSize 1" in rounds.advice[0].reason
    rounds.rules = [sized(max_size=9)]
    assert rounds.at(2, jobs(12)) == {"a": 2}


def test_after_a_deadline_old_and_new_jobs_go_to_the_next_group():
    rounds = Rounds(sized("a", arrival=10), sized("b", arrival=10))
    assert [rounds.at(now, jobs(1)) for now in (0, 9, 10, 19)] == [{"a": 1}, {}, {"b": 1}, {}]
    assert rounds.at(19.5, jobs(5)) == {"b": 1}
    assert rounds.at(100, jobs(1)) == {}


@pytest.mark.parametrize("seed", range(20))
def test_no_sequence_of_events_breaks_the_bounds(seed):
    draw = random.Random(seed)
    rounds, present, coming = Rounds(sized(cooldown=20, min_size=2, max_size=9, arrival=10**6)), {}, 0
    for step in range(60):
        if coming and draw.random() < 0.6:
            present[f"h{step}"], coming = True, coming - 1
        present = {name: draw.random() < 0.6 for name in present}
        waiting = jobs(draw.choice([0, 0, 0, 7]), step * 7, draw.choice([500, 3000]))
        rounds.at(step * 10, waiting, [Host(name, {"group": "a"}, idle) for name, idle in present.items()])
        (advice,) = rounds.advice
        coming += advice.add
        for name in advice.remove:
            assert present.pop(name)
        assert len(present) + coming <= 9
        assert not advice.remove or (len(present) >= 2 and not waiting)
