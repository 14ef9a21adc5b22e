"""Which labels set a waiting job's scheduling key apart."""

import random

import pytest

from berth_core.model import Hold, PodTerm, Rules, decode_shape
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.label_keys import LabelKeys
from berth_core.syntax.edge_labels import MIN_BATTERY_LEVEL
from berth_core.syntax.selected_labels import EVERY_LABEL, NO_LABEL, SelectedLabels, SelectorCounts, selectors_of
from berth_core.syntax.selectors import parse_selector
from tests.support.core import make_cache, make_node, make_shape
from tests.support.random_pods import random_pod


def shape(avoids="", **labels):
    terms = (PodTerm("zone", parse_selector(avoids)),) if avoids else ()
    return make_shape(Rules("main", labels=tuple(sorted(labels.items())), pod_anti_affinity=terms), cpu=1)


def key(avoids="", **labels):
    return SchedulingKey((shape(avoids, **labels).encode(),))


def waiting(*keys, reported=NO_LABEL):
    label_keys = LabelKeys()
    if reported is not None:
        label_keys.report(reported)
    for job_id, each in enumerate(keys):
        label_keys.add(job_id, each)
    return label_keys, [label_keys.key_of(job_id) for job_id in range(len(keys))]


def test_jobs_that_differ_only_in_labels_that_no_rule_selects_share_a_key():
    _, keys = waiting(key(app="a"), key(app="b", run="1"), key(app="web"), key("app=web"))
    assert keys == [key(), key(), key(app="web"), key("app=web")]


def test_a_gang_s_members_that_differ_only_in_such_labels_are_one_shape():
    members = [shape(rank="0").encode(), shape(rank="1").encode()]
    _, keys = waiting(SchedulingKey(tuple(members), (0, 1), gang=True))
    assert keys == [SchedulingKey((shape().encode(),), (0, 0), gang=True)]


def test_every_label_counts_until_the_fleet_has_said_which_do():
    label_keys, keys = waiting(key(app="a"), reported=None)
    assert keys == [key(app="a")]
    label_keys.report(NO_LABEL)
    assert list(label_keys.changes(10)) == [(0, key())]


def test_a_label_that_a_built_in_plugin_reads_always_counts():
    assert waiting(key(app="a", **{MIN_BATTERY_LEVEL: "50"}))[1] == [key(**{MIN_BATTERY_LEVEL: "50"})]


def test_a_label_counts_from_when_a_rule_selects_it_until_that_rule_is_gone():
    label_keys, _ = waiting(key(app="a"), key(app="b"))
    label_keys.add(7, key("app=b"))
    assert list(label_keys.changes(10)) == [(1, key(app="b"))]
    label_keys.remove([7])
    assert list(label_keys.changes(10)) == [(1, key())]


def test_a_key_with_very_many_selected_values_counts_as_a_whole():
    counts = SelectorCounts()
    counts.add([parse_selector(f"group=g{number}") for number in range(1000)], 1)
    assert counts.selected() == SelectedLabels(keys=frozenset({"group"}))


def test_an_agent_names_the_labels_that_its_residents_and_holders_select():
    cache = make_cache([make_node("n", cpu=4)])
    cache.add(["pod"], ["n"], [shape("app=web", own="label")])
    cache.set_holds([Hold(1, 1, "n", shape("!tier"))])
    assert cache.selected_labels() == SelectedLabels(frozenset({"tier"}), frozenset({("app", "web")}))
    cache.remove(["pod"])
    cache.set_holds([])
    assert cache.selected_labels() == NO_LABEL


@pytest.mark.parametrize("seed", range(10))
def test_keys_that_are_changed_a_few_at_a_time_end_as_if_made_anew(seed):
    dice = random.Random(seed)
    shapes = [random_pod(dice) for _ in range(15)]
    label_keys, reported, jobs, keys = LabelKeys(), EVERY_LABEL, {}, {}
    for _ in range(100):
        job_id = dice.randrange(10)
        if dice.random() < 0.15:
            reported = dice.choice([NO_LABEL, NO_LABEL, EVERY_LABEL, SelectedLabels(pairs=frozenset({("run", "1")}))])
            label_keys.report(reported)
        elif dice.random() < 0.5:
            jobs[job_id] = dice.choice(shapes)
            label_keys.add(job_id, SchedulingKey((jobs[job_id].encode(),)))
            keys[job_id] = label_keys.key_of(job_id)
        elif jobs.pop(job_id, None):
            label_keys.remove([job_id])
            del keys[job_id]
        keys.update(label_keys.changes(dice.choice([1, 2, 100])))
        if not label_keys.pending:
            own = SelectorCounts()
            own.add([each for job in jobs.values() for each in selectors_of(job.rules)], 1)
            expected = {each: (own.selected() | reported).reduce(job) for each, job in jobs.items()}
            assert {each: decode_shape(found.shapes[0]) for each, found in keys.items()} == expected
