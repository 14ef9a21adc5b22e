"""The job-file parser against a real API server's schema, validation and Pod Security admission."""

import json

import pytest

from berth_core.jobspec import known_fields as known
from berth_core.jobspec.batch_job import NOT_HONOURED
from berth_core.jobspec.foreign_pods import admitted_rules
from berth_core.jobspec.pod import read_pod
from tests.support.kubernetes.api import ApiError
from tests.support.kubernetes.objects import PODS
from tests.support.pod_cases import CONFINED, EVERY_RULE, EVERYTHING, INVALID_RULES, ODD_BUT_VALID_RULES, TAKEOVERS

KINDS = {
    "Pod": known.POD,
    "PodList": known.LIST,
    "PodTemplateSpec": known.POD_TEMPLATE,
    "JobSpec": known.JOB_SPEC,
    "ObjectMeta": known.METADATA,
    "PodSpec": known.SPEC,
    "Container": known.CONTAINER,
    "EnvVar": known.ENV,
    "ContainerPort": known.PORT,
    "ResourceRequirements": known.RESOURCES,
    "Toleration": known.TOLERATION,
    "Affinity": known.AFFINITY,
    "NodeAffinity": known.NODE_AFFINITY,
    "NodeSelector": known.NODE_SELECTOR,
    "PreferredSchedulingTerm": known.PREFERRED_TERM,
    "NodeSelectorTerm": known.TERM,
    "NodeSelectorRequirement": known.REQUIREMENT,
    "PodAffinity": known.POD_AFFINITY,
    "PodAntiAffinity": known.POD_AFFINITY,
    "WeightedPodAffinityTerm": known.WEIGHTED_POD_TERM,
    "PodAffinityTerm": known.POD_TERM,
    "LabelSelector": known.LABEL_SELECTOR,
    "LabelSelectorRequirement": known.REQUIREMENT,
    "TopologySpreadConstraint": known.SPREAD,
}
TYPES = {"array": list, "object": dict, "string": str, "boolean": bool, "integer": int}


def test_the_known_fields_are_those_of_the_servers_schema(control_plane):
    schemas = control_plane.api.get("/openapi/v3/api/v1")["components"]["schemas"]
    schemas |= control_plane.api.get("/openapi/v3/apis/batch/v1")["components"]["schemas"]
    by_kind = {name.rpartition(".")[2]: schema for name, schema in schemas.items()}
    assert set(KINDS.values()) == {value for value in vars(known).values() if isinstance(value, known.Schema)}
    for kind, schema in KINDS.items():
        fields = by_kind[kind]["properties"]
        refused = NOT_HONOURED if kind == "JobSpec" else ()
        assert sorted([*schema.known, *refused]) == sorted(fields), kind
        assert schema.passed_on == {key: TYPES[fields[key].get("type", "object")] for key in schema.passed_on}, kind


def create(control_plane, template):
    stored = json.loads(template.pod)
    stored["metadata"]["generateName"] = "job-"
    return control_plane.api.post(PODS, stored, fieldValidation="Strict")


@pytest.mark.parametrize("document", [EVERY_RULE, *ODD_BUT_VALID_RULES])
def test_the_server_merges_as_berth_does_and_its_export_is_the_same_job(control_plane, document):
    template = read_pod(document, EVERYTHING).template
    export = create(control_plane, template)
    rules, admitted = template.shape.rules, admitted_rules(export, template.shape.rules)
    for field in ("pod_affinity", "pod_anti_affinity", "preferred_pods", "spread"):
        assert getattr(admitted, field) == getattr(rules, field)
    again = create(control_plane, read_pod(export, EVERYTHING).template)
    assert again["spec"] == export["spec"]


@pytest.mark.parametrize(("document", "path"), INVALID_RULES)
def test_the_server_refuses_the_rules_that_berth_refuses(control_plane, document, path):
    with pytest.raises(ApiError) as refusal:
        control_plane.api.post(PODS, document, dryRun="All")
    assert refusal.value.status == 422
    assert path.partition("[")[0] in refusal.value.text


def test_host_access_is_what_the_pod_security_baseline_forbids(control_plane):
    labels = {"pod-security.kubernetes.io/enforce": "baseline"}
    control_plane.api.post("/api/v1/namespaces", {"metadata": {"name": "guarded", "labels": labels}})

    def is_forbidden(document):
        try:
            control_plane.api.post("/api/v1/namespaces/guarded/pods", document, dryRun="All")
        except ApiError as error:
            if "violates PodSecurity" not in error.text:
                raise
            return True
        return False

    assert [path for document, path in TAKEOVERS if not is_forbidden(document)] == []
    assert [document for document in CONFINED if is_forbidden(document)] == []
