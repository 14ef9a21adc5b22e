import random
import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path
from queue import Queue

import pytest

from berth import InvalidRequestError
from berth.matcher import (
    BalancedHostAttr,
    ExclusiveHost,
    HostAttrValue,
    HostFailure,
    Matcher,
    Offer,
    ScaleRule,
    SchedulingService,
    Shortage,
    Task,
    UniqueHostAttr,
)

FRAMEWORK = Path(__file__).resolve().parents[3] / "examples" / "framework" / "framework.py"
PATIENCE = 60


class Rig(Matcher):
    """A matcher with a clock to set, which keeps what its callbacks get."""

    def __init__(self, **settings):
        self.now, self.rejected, self.actions = 0, [], []
        callbacks = {"on_reject": lambda offer: self.rejected.append(offer.id), "on_scale": self.actions.append}
        super().__init__(clock=lambda: self.now, **callbacks | settings)

    def at(self, now, tasks=(), offers=()):
        self.now = now
        result = self.schedule_once(tasks, offers)
        assert self.wait_for_autoscaler(PATIENCE)
        return result


def placed(result):
    return {each.task.id: host for host, assignment in result.assignments.items() for each in assignment.tasks}


def idle_hosts(count):
    return [Offer(f"o{n}", f"h{n:02}", cpu=4, attributes={"group": "web"}) for n in range(count)]


def web_rule(**settings):
    return ScaleRule("web", **{"min_idle": 5, "max_idle": 10, "cooldown": 60} | settings)


def test_port_ranges_are_joined():
    offers = [Offer("a", "h", ports=[(9020, 9280)]), Offer("b", "h", ports=[(8000, 9019)])]
    result = Matcher().schedule_once([Task("large", ports=1282), Task("exact", ports=1281)], offers)
    assert result.assignments["h"].tasks[0].ports == tuple(range(8000, 9281))
    assert result.failures["large"].hosts == {"h": HostFailure(None, (Shortage("ports", 1282, 0, 1281),))}


def test_an_assignment_uses_up_the_merged_offers():
    matcher, offers = Matcher(), (Offer("a", "h", cpu=2), Offer("b", "h", cpu=2))
    assert matcher.schedule_once([Task("t", cpu=3)], offers).assignments["h"].offers == offers
    assert matcher.schedule_once([Task("u", cpu=1)]).failures["u"].hosts == {}
    assert placed(matcher.schedule_once([Task("u", cpu=1)], offers)) == {"u": "h"}


@pytest.mark.parametrize(("reject_all", "counts"), [(False, [0, 4, 0, 2]), (True, [0, 6, 0, 0])])
def test_expired_offers_are_rejected_a_few_at_a_time_or_all_at_once(reject_all, counts):
    rig = Rig(reject_all_expired=reject_all)
    rig.at(0, offers=idle_hosts(6))
    assert [len(rig.at(now).rejected) for now in (120, 121, 200, 242)] == counts
    assert sorted(rig.rejected) == [f"o{n}" for n in range(6)]


def test_the_oldest_expire_first_and_the_rest_stay_usable():
    rig = Rig(max_offers_to_reject=1)
    rig.at(10, offers=[Offer("young", "a", cpu=1, time=5), Offer("old", "b", cpu=1, time=1)])
    assert placed(rig.at(500, [Task("t", cpu=1, soft=[HostAttrValue("b")])])) == {"t": "a"}
    assert rig.rejected == ["old"]


def test_a_new_offer_that_is_too_old_is_tried_before_it_is_rejected():
    rig = Rig()
    offers = [Offer(host, host, cpu=1, time=0) for host in "ab"]
    assert placed(rig.at(500, [Task("t", cpu=1)], offers)) == {"t": "a"}
    assert rig.rejected == ["b"]


@pytest.mark.parametrize(
    ("call", "arguments", "expected"),
    [
        ("expire_all_offers", (), "abc"),
        ("expire_host_offers", ("h1",), "ab"),
        ("expire_vm_offers", ("vm2",), "c"),
        ("expire_offer", ("b",), "b"),
        ("expire_offer", ("unknown",), ""),
    ],
)
def test_expire_calls_ignore_age_and_the_limit(call, arguments, expected):
    rig = Rig(max_offers_to_reject=0)
    rig.at(0, offers=[Offer("a", "h1"), Offer("b", "h1"), Offer("c", "h2", vm_id="vm2")])
    getattr(rig, call)(*arguments)
    getattr(rig, call)(*arguments)
    rig.at(1, offers=[Offer("later", "h1")])
    assert "".join(sorted(rig.rejected)) == expected


def test_a_disabled_host_has_its_offers_rejected_for_a_time():
    rig, task = Rig(), Task("t", cpu=1)
    rig.at(0, offers=[Offer("a", "h", cpu=1)])
    rig.disable_host("h", 30)
    assert not placed(rig.at(29, [task], [Offer("b", "h", cpu=1)]))
    assert rig.rejected == ["a", "b"]
    assert placed(rig.at(30, [task], [Offer("c", "h", cpu=1)]))
    rig.disable_host("h", 30)
    rig.enable_host("h")
    assert placed(rig.at(31, [task], [Offer("d", "h", cpu=1)]))


def test_a_duplicate_offer_changes_nothing():
    rig = Rig()
    rig.at(0, offers=[Offer("a", "h", cpu=1), Offer("b", "g", cpu=1)])
    rig.expire_offer("b")
    with pytest.raises(InvalidRequestError, match="'a' was passed already") as refusal:
        rig.at(500, [Task("t", cpu=1)], [Offer("c", "h", cpu=1), Offer("a", "h", cpu=1)])
    assert (refusal.value.reason, rig.rejected) == ("DUPLICATE_OFFER", [])
    assert rig.at(1, [Task("t", cpu=2)]).failures["t"].hosts["h"].shortages == (Shortage("cpu", 2000, 0, 1000),)
    assert rig.rejected == ["b"]


def test_a_failing_reject_callback_loses_nothing(caplog):
    rig = Rig(on_reject=lambda offer: 1 / 0)
    rig.disable_host("off", 10)
    result = rig.at(0, [Task("t")], [Offer("a", "off"), Offer("b", "off"), Offer("c", "on")])
    assert (placed(result), len(caplog.records)) == ({"t": "on"}, 2)


@pytest.mark.parametrize(
    ("fitness", "soft", "host"),
    [("bin-pack(cpu)", [], "h1"), ("spread(cpu)", [], "h2"), ("bin-pack(cpu)", [HostAttrValue("h2")], "h2")],
)
def test_fitness_sees_running_tasks(fitness, soft, host):
    matcher = Matcher(fitness=fitness)
    matcher.assign(Task("running", cpu=4), "h1")
    offers = [Offer("a", "h1", cpu=4), Offer("b", "h2", cpu=8)]
    assert placed(matcher.schedule_once([Task("t", cpu=2, soft=soft)], offers)) == {"t": host}


@pytest.mark.parametrize("constraint", [UniqueHostAttr("db", "zone"), BalancedHostAttr("db", "zone", expected=2)])
def test_a_task_on_a_host_without_offers_counts_until_it_is_unassigned(constraint):
    rig, (first, second) = Rig(), (Task(name, hard=[constraint]) for name in "12")
    rig.at(0, [first], [Offer("a", "h1", attributes={"zone": "z"})])
    rig.assign(first, "h1")
    rig.at(1)
    result = rig.at(1000, [second], [Offer("b", "h2", attributes={"zone": "z"})])
    assert result.failures["2"].hosts == {"h2": HostFailure(constraint, ())}
    rig.unassign("1", "h1")
    assert placed(rig.at(1001, [second])) == {"2": "h2"}


@pytest.mark.parametrize(("calls", "runs"), [("aua", True), ("ua", False), ("auau", False)])
def test_a_finish_belongs_to_one_launch(calls, runs):
    matcher = Matcher()
    for call in calls:
        matcher.assign(Task("t", hard=[ExclusiveHost()]), "h") if call == "a" else matcher.unassign("t", "h")
    assert bool(matcher.schedule_once([Task("other")], [Offer("o", "h")]).failures) == runs


def test_during_a_round_only_the_assigner_and_another_round_are_refused():
    inside, go_on = threading.Event(), threading.Event()
    matcher = Matcher(clock=lambda: inside.set() or go_on.wait(PATIENCE))
    matcher.assign(Task("t", hard=[ExclusiveHost()]), "h")
    thread = threading.Thread(target=matcher.schedule_once, args=([],))
    thread.start()
    assert inside.wait(PATIENCE)
    for call in (lambda: matcher.assign(Task("u"), "h"), lambda: matcher.schedule_once([])):
        with pytest.raises(InvalidRequestError, match="a round is running"):
            call()
    matcher.unassign("t", "h")
    go_on.set()
    thread.join()
    assert placed(matcher.schedule_once([Task("u")], [Offer("o", "h")])) == {"u": "h"}


def test_caps_count_running_tasks_and_spare_other_groups():
    matcher = Matcher()
    matcher.set_group_caps("capped", {"disk": "3Ki"})
    matcher.assign(Task("0", disk="1Ki", group="capped"), "elsewhere")
    tasks = [Task(name, disk="2Ki", group=group) for name, group in [("1", "capped"), ("2", "capped"), ("3", "free")]]
    result = matcher.schedule_once(tasks, [Offer("a", "h", disk="1Gi")])
    assert placed(result) == {"1": "h", "3": "h"}
    assert result.failures["2"].over_cap == (Shortage("disk", 2048, 3072, 3072),)
    matcher.set_group_caps("capped", {})
    assert not matcher.schedule_once(tasks, [Offer("a", "h", disk="1Gi")]).failures


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Task("t", memory="4GB"), "memory of task 't'.*did you mean 4Gi"),
        (lambda: Task("t", cpu=-1), "negative"),
        (lambda: Task("t", cpu=float("nan")), "not a quantity"),
        (lambda: Task("t", resources={"cpu": 1}), "give it as cpu="),
        (lambda: Task("t", resources={"berth/gpu-share": 0.5}), "does not share GPUs"),
        (lambda: Task("t", hard=ExclusiveHost()), "not a list"),
        (lambda: Task("t", hard=[ExclusiveHost]), "not a valid constraint"),
        (lambda: Task(7), "as text"),
        (lambda: Offer("o", "h", ports=(8000, 8099)), "give ranges"),
        (lambda: Offer("o", "h", ports=[(8000, 70000)]), "within 1-65535"),
        (lambda: Offer("o", "h", attributes={"rack": 1}), "as text"),
        (lambda: Matcher(fitness="tight"), "bin-pack or spread"),
        (lambda: Matcher(offer_expiry=0), "above 0"),
        (lambda: Matcher().schedule_once([Task("t"), Task("t")]), "two tasks"),
        (lambda: Matcher().schedule_once([Offer("o", "h")], [Task("t")]), "not a task"),
        (lambda: Matcher().set_scale_rule(web_rule()), "on_scale"),
        (lambda: web_rule(max_idle=4), "max_idle is 4"),
    ],
)
def test_bad_input_names_its_cause(make, message):
    with pytest.raises(InvalidRequestError, match=message):
        make()


@pytest.mark.parametrize("seed", range(25))
def test_each_offer_is_used_rejected_or_held_exactly_once(seed):
    rng = random.Random(seed)
    rig = Rig(max_offers_to_reject=rng.randrange(5), reject_all_expired=seed % 5 == 0, fitness="spread")
    rig.set_scale_rule(ScaleRule("web", min_idle=1, max_idle=2, cooldown=50))
    hosts, given, used = [f"h{n}" for n in range(8)], ["none"], []
    calls = [
        lambda: rig.expire_host_offers(rng.choice(hosts)),
        lambda: rig.expire_vm_offers("vm-" + rng.choice(hosts)),
        lambda: rig.expire_offer(rng.choice(given[-10:])),
        lambda: rig.disable_host(rng.choice(hosts), rng.randrange(1, 100)),
        lambda: rig.enable_host(rng.choice(hosts)),
        lambda: rng.random() < 0.2 and rig.expire_all_offers(),
    ]
    for step in range(50):
        for call in rng.sample(calls, rng.randrange(3)):
            call()
        offers = [
            Offer(f"{step}-{n}", host, cpu=rng.randrange(4), vm_id=f"vm-{host}", attributes={"group": "web"})
            for n, host in enumerate(rng.choices(hosts, k=rng.randrange(6)))
        ]
        tasks = [Task(str(n), cpu=rng.randrange(1, 8)) for n in range(rng.randrange(3))]
        if held := sorted(set(given[1:]) - set(used) - set(rig.rejected)):
            with pytest.raises(InvalidRequestError):
                rig.schedule_once(tasks, [*offers, Offer(rng.choice(held), "h0")])
        result = rig.at(rig.now + rng.randrange(60), tasks, offers)
        given += [offer.id for offer in offers]
        assert sorted([*placed(result), *result.failures]) == [task.id for task in tasks]
        for host, assignment in result.assignments.items():
            assert {offer.host for offer in assignment.offers} == {host}
            assert sum(each.task.cpu for each in assignment.tasks) <= sum(offer.cpu for offer in assignment.offers)
            used += [offer.id for offer in assignment.offers]
    rig.expire_all_offers()
    rig.at(rig.now)
    assert used
    assert Counter(used + rig.rejected) == Counter(given[1:])


def test_rules_change_at_run_time_and_removed_hosts_are_disabled():
    rig = Rig(offer_expiry=1000)
    rig.set_scale_rule(web_rule(max_idle=20))
    rig.at(0, offers=idle_hosts(13))
    rig.at(60)
    assert rig.actions == []
    rig.set_scale_rule(web_rule())
    rig.at(61)
    [down] = rig.actions
    rig.remove_scale_rule("web")
    result = rig.at(62, [Task(str(n), cpu=4) for n in range(13)])
    assert len(down.hosts) == 3
    assert sorted(offer.host for offer in result.rejected) == sorted(down.hosts)
    assert (len(result.assignments), rig.actions) == (10, [down])


@pytest.mark.parametrize(
    ("machine", "hard", "hosts"), [({"cpu": 8}, [], 3), ({}, [], 20), ({"cpu": 8}, [ExclusiveHost()], 20)]
)
def test_shortfall_packs_tasks_counts_them_once_and_leaves_out_the_capped(machine, hard, hosts):
    rig = Rig()
    rig.set_scale_rule(web_rule(machine=machine))
    rig.set_group_caps("capped", {"cpu": 0})
    tasks = [Task(f"{group}{n}", cpu=1, group=group, hard=hard) for group in ("free", "capped") for n in range(20)]
    rig.at(0, tasks)
    rig.at(1, tasks)
    assert [(action.rule, action.count) for action in rig.actions] == [("web", hosts)]


def test_rounds_do_not_wait_for_the_autoscaler_and_a_host_used_meanwhile_is_not_removed():
    actions, go_on = Queue(), threading.Event()
    rig = Rig(on_scale=lambda action: actions.put(action) or go_on.wait(PATIENCE))
    rig.set_scale_rule(ScaleRule("empty", min_idle=1, max_idle=1, cooldown=0))
    rig.set_scale_rule(web_rule(cooldown=0))
    rig.schedule_once([], idle_hosts(13))
    assert actions.get(timeout=PATIENCE).rule == "empty"
    assert len(rig.schedule_once([Task(str(n), cpu=4) for n in range(13)]).assignments) == 13
    assert not rig.wait_for_autoscaler(0)
    go_on.set()
    assert rig.wait_for_autoscaler(PATIENCE)
    assert [getattr(action, "hosts", None) for action in actions.queue] == [None]


def test_the_service_queues_assigns_and_rejects_what_it_holds_when_it_closes():
    rig, results = Rig(), Queue()

    def next_result():
        return results.get(timeout=PATIENCE)

    with SchedulingService(rig, results.put, poll_interval=0.005) as service:
        assert not next_result().failures
        service.queue_tasks(Task(name, hard=[ExclusiveHost()]) for name in "123")
        assert list(next_result().failures) == ["1", "2", "3"]
        service.add_offers([Offer("a", "h")])
        assert placed(next_result()) == {"1": "h"}
        assert (service.remove_task("1"), service.remove_task("2")) == (False, True)
        service.add_offers([Offer("b", "h")])
        assert next_result().failures["3"].hosts["h"].constraint == ExclusiveHost()
        with pytest.raises(InvalidRequestError, match="passed already"):
            service.add_offers([Offer("b", "h")])
        with pytest.raises(InvalidRequestError, match="two tasks"):
            service.queue_tasks([Task("3")])
        rig.now = 5
        assert list(next_result().failures) == ["3"]
        rig.unassign("1", "h")
        assert placed(next_result()) == {"3": "h"}
        service.add_offers([Offer("c", "h")])
    assert rig.rejected == ["c"]
    with pytest.raises(InvalidRequestError, match="closed"):
        service.queue_tasks([Task("4")])


def test_the_example_framework_runs_real_commands_and_shares_no_port(tmp_path):
    command = 'mkdir "$PORT" && echo "$HOST" && sleep 0.05 && rmdir "$PORT"'
    arguments = [sys.executable, FRAMEWORK, *[command] * 9, "exit 3"]
    done = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)
    *hosts, summary = done.stdout.splitlines()
    assert (set(hosts), summary) == ({"east-1", "west-1"}, "9 of 10 commands succeeded")
    assert (done.returncode, done.stderr) == (1, "")


def test_the_client_does_not_pay_for_the_matcher():
    code = "import sys, berth, berth.cli; berth.Client; print({'numpy', 'berth.matcher'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
