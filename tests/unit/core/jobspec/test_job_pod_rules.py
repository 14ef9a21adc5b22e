import copy
import json

import pytest

from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.known_fields import REQUIRED
from berth_core.jobspec.pod import read_pod
from berth_core.model import Ability, PodTerm, Spread
from berth_core.syntax.selectors import parse_selector
from tests.support.pod_cases import (
    EVERY_RULE,
    EVERYTHING,
    INVALID_RULES,
    TAKEOVERS,
    WEB,
    expression,
    near,
    pod,
    spread,
    term,
)


def test_rules_become_terms_with_the_pods_own_labels_merged_in():
    rules = read_pod(EVERY_RULE, EVERYTHING).template.shape.rules
    web = parse_selector("app=web")
    assert rules.pod_affinity == (PodTerm("zone", parse_selector("app=web,run=7,team!=a"), ("a", "b")),)
    assert rules.pod_anti_affinity == (PodTerm("zone", parse_selector("team,team!=a")),)
    assert rules.preferred_pods == (
        PodTerm("zone", parse_selector("run=7"), weight=5),
        PodTerm("zone", web, (), (), -9),
    )
    assert rules.spread == (
        Spread("zone", 1, parse_selector("app=web,run=7"), min_domains=3, honour_affinity=False, honour_taints=True),
        Spread("zone", 2, web, required=False),
    )


def test_the_stored_pod_is_left_for_the_server_to_merge():
    assert json.loads(read_pod(copy.deepcopy(EVERY_RULE), EVERYTHING).template.pod)["spec"] == EVERY_RULE["spec"]


def test_a_plain_process_may_have_every_rule():
    process = pod({"image": None, "command": ["true"]}, affinity=EVERY_RULE["spec"]["affinity"])
    assert read_pod(process, EVERYTHING).template.shape.rules.needs == (Ability.PROCESSES,)


@pytest.mark.parametrize("key", ["run", "pod-template-hash"])
def test_an_export_has_its_merge_undone(key):
    merged = term(labelSelector=WEB | expression(key, "In", "7"), matchLabelKeys=[key])
    export = pod(metadata={"uid": "1", "labels": {key: "7"}}, affinity={"podAffinity": {REQUIRED: [merged]}})
    stored = json.loads(read_pod(export, EVERYTHING).template.pod)
    assert stored["spec"] == near(matchLabelKeys=[key])["spec"]
    assert merged["labelSelector"]["matchExpressions"]


@pytest.mark.parametrize(("document", "path"), INVALID_RULES)
def test_an_invalid_rule_is_refused_at_its_field(document, path):
    with pytest.raises(FieldError) as refusal:
        read_pod(document, EVERYTHING)
    assert refusal.value.path == path


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (near(labelSelector=None), "matches no pod"),
        (spread(fromTheFuture=1), "picks the node without this field"),
        (pod(priorityClassName="high"), "berth/priority"),
    ],
)
def test_what_will_not_steer_placement_gets_a_warning(document, words):
    (warning,) = read_pod(document, EVERYTHING).warnings
    assert words in warning


def with_one_part_replaced(value, odd):
    yield odd
    if isinstance(value, dict):
        for key, part in value.items():
            yield from (value | {key: changed} for changed in with_one_part_replaced(part, odd))
    elif isinstance(value, list):
        for index, part in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in with_one_part_replaced(part, odd))


@pytest.mark.parametrize("odd", [None, True, -1, "", [], [[]], {}, {"a": {}}])
def test_a_value_of_the_wrong_type_is_refused_or_harmless(odd):
    export = EVERY_RULE | {"metadata": EVERY_RULE["metadata"] | {"uid": "1"}}
    refused = 0
    for document in [EVERY_RULE, export, *(document for document, _ in TAKEOVERS)]:
        for changed in with_one_part_replaced(document, odd):
            try:
                read_pod(changed, EVERYTHING)
            except FieldError:
                refused += 1
    assert refused
