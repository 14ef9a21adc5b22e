import copy
import json

import pytest

from berth_api.v1.job_pb2 import GroupSpec, JobSpec, JobTemplate, Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_core.errors import InputError
from berth_core.model import Ability, GroupPolicy
from berth_submit.intake.validation import Intake

INDEXED = {"completions": 8, "completionMode": "Indexed"}
TRUE = JobTemplate(command=["true"], retries=2)


def job(own=None, metadata=None, pod=None, **spec):
    container = {"name": "main", "command": ["true"]}
    template = {"metadata": metadata, "spec": {"restartPolicy": "Never", "containers": [container]} | (pod or {})}
    header = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "sweep"} | (own or {})}
    return header | {"spec": {"template": template} | spec}


def accept(*documents, typed=()):
    manifests = [Manifest(filename="f", content=json.dumps(document).encode()) for document in documents]
    request = SubmitJobsRequest(jobs=typed, manifests=manifests)
    return Intake(["default", "spot"], "default").read(request, frozenset(Ability))


@pytest.mark.parametrize(
    ("spec", "plan", "retries"),
    [
        ({}, GroupPolicy(1, 1, max_failed_runs=6), 6),
        ({"completions": 8, "backoffLimit": 0}, GroupPolicy(8, 1, max_failed_runs=0), 0),
        ({"completions": 2, "parallelism": 5}, GroupPolicy(2, 2, max_failed_runs=6), 6),
        ({"parallelism": 5}, GroupPolicy(5, 5, max_failed_runs=6, one_success_is_enough=True), 6),
        (INDEXED | {"activeDeadlineSeconds": 9}, GroupPolicy(8, 1, True, 6, deadline_seconds=9), 6),
        (INDEXED | {"backoffLimitPerIndex": 0, "maxFailedIndexes": 0}, GroupPolicy(8, 1, True, None, 0), 0),
        (INDEXED | {"backoffLimitPerIndex": 1, "backoffLimit": 3}, GroupPolicy(8, 1, True, 3), 1),
        (INDEXED | {"backoffLimitPerIndex": 1, "backoffLimit": 2**31 - 1}, GroupPolicy(8, 1, True), 1),
    ],
)
def test_a_batch_jobs_fields_set_its_group_policy_and_retries(spec, plan, retries):
    accepted = accept(job(**spec))
    assert (accepted.names, accepted.groups, accepted.templates[0].retries) == (["sweep"], {0: plan}, retries)


@pytest.mark.parametrize(
    ("document", "path", "words"),
    [
        (job(completions=0), "spec.completions", "from 1 to 1,000,000"),
        (job(parallelism=1_000_001), "spec.parallelism", "from 1 to 1,000,000"),
        (job(completion=3), "spec.completion", 'did you mean "completions"'),
        (job(completionMode="indexed"), "spec.completionMode", 'did you mean "Indexed"'),
        (job(completionMode="Indexed", parallelism=2), "spec.completions", "missing"),
        (job(backoffLimitPerIndex=1), "spec.backoffLimitPerIndex", "Indexed"),
        (job(maxFailedIndexes=1, **INDEXED), "spec.maxFailedIndexes", "needs backoffLimitPerIndex"),
        (job(maxFailedIndexes=9, backoffLimitPerIndex=1, **INDEXED), "spec.maxFailedIndexes", "from 0 to 8"),
        (job(suspend="true"), "spec.suspend", "true or false"),
        (job(ttlSecondsAfterFinished=0), "spec.ttlSecondsAfterFinished", "does not honour"),
        (job(selector={"matchLabels": {"a": "b"}}), "spec.selector", "does not honour"),
        (job(restartPolicy="Never"), "spec.restartPolicy", "belongs under spec.template.spec"),
        (job(pod={"backoffLimit": 1}), "spec.template.spec.backoffLimit", "under the Job's spec"),
        (job(pod={"restartPolicy": "Always"}), "spec.template.spec.restartPolicy", "Never or OnFailure"),
        (job(pod={"containers": [{}]}), "spec.template.spec.containers[0].name", "missing"),
        (job({"finalizers": ["a/b"]}), "metadata.finalizers", "does not honour"),
        (job({"labels": {"a": 1}}), "metadata.labels.a", "quotes"),
        (job({"labels": {"a": "b"}}, {"labels": {"a": "c"}}), "metadata.labels.a", "remove one"),
        (job({"namespace": "a"}, {"namespace": "b"}), "metadata.namespace", "remove one"),
        (job({"annotations": {"berth/pool": "x"}}), 'metadata.annotations["berth/pool"]', "no pool"),
        (job({"annotations": {"berth/retries": "1"}}), 'metadata.annotations["berth/retries"]', "backoffLimit"),
    ],
)
def test_refusals_name_the_field(document, path, words):
    with pytest.raises(InputError) as refusal:
        accept(document)
    assert str(refusal.value).startswith(f"f, document 1, {path}: ")
    assert words in str(refusal.value)


def test_the_jobs_own_metadata_reaches_its_members():
    own = {"namespace": "team", "labels": {"a": "1"}, "annotations": {"berth/pool": "spot", "note": "the Job's"}}
    (template,) = accept(job(own, {"labels": {"a": "1", "b": "2"}})).templates
    rules = template.shape.rules
    assert (rules.namespace, rules.labels, rules.pool) == ("team", (("a", "1"), ("b", "2")), "spot")
    assert json.loads(template.pod)["metadata"]["annotations"] == {"berth/pool": "spot"}


def test_a_template_that_refers_to_the_job_name_label_gets_it():
    rule = {"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    rule["labelSelector"] = {"matchLabels": {"job-name": "sweep"}}
    (template,) = accept(job(pod={"topologySpreadConstraints": [rule]})).templates
    assert ("job-name", "sweep") in template.shape.rules.labels


def test_an_export_is_the_job_that_was_written():
    written = job(pod={"nodeName": "big"}, **INDEXED)
    exported = copy.deepcopy(written) | {"status": {"active": 1}}
    uid = {"batch.kubernetes.io/controller-uid": "u"}
    labels = uid | {"controller-uid": "u", "job-name": "sweep", "batch.kubernetes.io/job-name": "sweep"}
    exported["metadata"] |= {"uid": "u", "labels": labels, "ownerReferences": [{"kind": "CronJob"}]}
    exported["spec"] |= {"selector": {"matchLabels": uid}, "suspend": False, "manualSelector": False}
    exported["spec"] |= {"podReplacementPolicy": "TerminatingOrFailed", "parallelism": 1, "backoffLimit": 6}
    template = exported["spec"]["template"]
    template["metadata"] = {"creationTimestamp": None, "labels": labels}
    template["spec"] |= {"dnsPolicy": "ClusterFirst", "schedulerName": "default-scheduler", "securityContext": {}}
    template["spec"]["containers"][0]["terminationMessagePolicy"] = "File"
    accepted = accept(written, exported)
    assert accepted.groups[0] == accepted.groups[1]
    assert accepted.templates[0].shape == accepted.templates[1].shape


def test_groups_are_keyed_by_position():
    listed = {"apiVersion": "batch/v1", "kind": "JobList", "items": [{"spec": job(completions=4)["spec"]}]}
    typed = [JobSpec(template=TRUE), JobSpec(template=TRUE, group=GroupSpec(completions=3, backoff_limit=0))]
    accepted = accept({"apiVersion": "v1", "kind": "List", "items": [job()]}, listed, typed=typed)
    assert accepted.groups == {
        1: GroupPolicy(3, 3, True, 0),
        2: GroupPolicy(1, 1, False, 6),
        3: GroupPolicy(4, 1, False, 6),
    }
    assert accepted.templates[1].retries == 2


def test_members_are_limited_per_group_and_per_request():
    with pytest.raises(InputError, match=r"group\.completions: expected a whole number from 1"):
        accept(typed=[JobSpec(template=TRUE, group=GroupSpec())])
    assert accept(job(completions=1_000_000)).groups[0].size == 1_000_000
    with pytest.raises(InputError, match="more than 1,000,000 members"):
        accept(job(completions=1_000_000), job())
