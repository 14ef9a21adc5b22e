import json

import pytest
import yaml

from berth_api.v1 import job_pb2, submit_pb2
from berth_core.errors import InputError
from berth_core.jobspec.file_limits import surely_has_too_many_jobs
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import MAX_POD_BYTES, Fleet
from berth_core.model import Ability
from berth_submit.intake.validation import Intake

FLEET = Fleet(["default"], "default", frozenset(Ability))
POD = "apiVersion: v1\nkind: Pod\nspec:\n  containers:\n  - name: a\n    image: x\n"
JSON_POD = '{"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "a", "image": "x", '
MISTAKE = '\n\t]}"'  # A parse that came this far would report it.
TOO_MANY = "one request takes up to 10,000 jobs"
ENTRIES = "it has too many entries, and the limit is 10,000"
SIZE = "the job takes too many bytes as JSON, and the limit is 1,048,576"
WORD = '"' + "w" * 40 + '",'


def read(text):
    return list(read_manifest(text.encode(), "f", FLEET))


def pod(**container):
    return {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [{"name": "a", "image": "x", **container}]}}


def as_item(text):
    return "- " + text.replace("\n", "\n  ").rstrip() + "\n"


PAST_A_LIMIT = {
    "list": (POD + "    args: [" + "a," * 12_000, f"f, document 1, spec.containers[0].args: {ENTRIES}"),
    "json list": (JSON_POD + '"args": [' + '"a",' * 12_000, f"f, document 1, spec.containers[0].args: {ENTRIES}"),
    "mapping": (
        POD + "---\nmetadata:\n  labels:\n" + "".join(f"    k{n}: v\n" for n in range(12_000)),
        f"f, document 2, metadata.labels: {ENTRIES}",
    ),
    "list in an item": (
        "items:\n" + as_item(POD) + as_item(POD + "    args: [" + "a," * 12_000),
        f"f, document 1, items[1].spec.containers[0].args: {ENTRIES}",
    ),
    "list that is passed on": (POD + "    other: [" + WORD * 30_000, f"f, document 1: {SIZE}"),
    "json list that is passed on": (JSON_POD + '"other": [' + WORD * 30_000, f"f, document 1: {SIZE}"),
    "scalar": (POD + f"    args: [{'a' * 2**21}]\n---\n", f"f, document 1: {SIZE}"),
    "aliases": (POD + f"    x: &x {'a' * 2**16}\n    y: [{'*x,' * 20}]\n---\n", f"f, document 1: {SIZE}"),
    "documents": ((POD + "---\n") * 10_001, TOO_MANY),
    "json documents": ((JSON_POD + '"args": []}]}}') * 10_001, TOO_MANY),
    "items": ("kind: List\nitems:\n" + as_item(POD) * 10_001, TOO_MANY),
    "items that are no jobs": ("kind: List\nitems: [" + "1," * 12_000, TOO_MANY),
    "documents that are no jobs": ("a\n---\n" * 1000, "f, document 1: expected a Pod"),
    "the same mistake in each job": ((POD + f"metadata: {{name: {'a' * 300}}}\n---\n") * 1000, "metadata.name"),
}


@pytest.mark.parametrize(("text", "message"), PAST_A_LIMIT.values(), ids=PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_before_its_end_is_parsed(text, message):
    with pytest.raises(InputError) as refusal:
        read(text + MISTAKE)
    assert message in str(refusal.value)


@pytest.mark.parametrize("dump", [json.dumps, lambda value: "# YAML\n" + json.dumps(value)], ids=["json", "yaml"])
def test_a_job_at_the_limits_is_accepted(dump):
    document = pod(args=["a"] * 10_000, other=[0] * 12_000, padding="")
    (job,) = read(dump(document))
    document["spec"]["containers"][0]["padding"] = "p" * (MAX_POD_BYTES - len(job.template.pod))
    long = [WORD] * 25_000
    (job,) = read(dump({"status": {"conditions": long}, "metadata": {"name": "n", "managedFields": long}} | document))
    assert len(job.template.pod) == MAX_POD_BYTES
    assert json.loads(job.template.pod)["spec"]["containers"] == document["spec"]["containers"]


@pytest.mark.parametrize(
    "dump", [json.dumps, lambda value: yaml.dump(value, Dumper=yaml.CSafeDumper)], ids=["json", "yaml"]
)
def test_a_list_may_be_larger_than_one_job_and_name_its_kind_last(dump):
    specs = [pod(args=[f"w{n:02}" * 7000])["spec"] for n in range(60)]
    jobs = read(dump({"apiVersion": "v1", "items": [{"spec": each} for each in specs], "kind": "PodList"}))
    assert [json.loads(job.template.pod)["spec"]["containers"] for job in jobs] == [s["containers"] for s in specs]


def test_overridden_keys_of_a_merge_do_not_count_towards_a_jobs_size():
    merges = "{<<: *x, k: 1}, " * 20
    (job,) = read(POD + f"    x: &x {{k: {'a' * 2**16}}}\n    y: [{merges}]\n")
    assert json.loads(job.template.pod)["spec"]["containers"][0]["y"] == [{"k": 1}] * 20


def test_the_quick_count_takes_no_text_within_a_job_for_a_job():
    quoted = POD + "    args:\n    - |\n      ---\n      kind: Pod\n"
    assert not surely_has_too_many_jobs((quoted + "---\n---\n") * 10_000)
    assert not surely_has_too_many_jobs("kind: List\nitems:\n" + as_item(quoted) * 10_000)


@pytest.mark.parametrize(
    ("template", "message"),
    [({"command": ["word"] * 500_000}, f"command: {ENTRIES}"), ({"command": ["a" * 2**21]}, SIZE)],
    ids=["entries", "size"],
)
def test_a_typed_job_far_past_a_limit_is_refused_by_its_counts(template, message):
    request = submit_pb2.SubmitJobsRequest(jobs=[job_pb2.JobSpec(template=template)])
    with pytest.raises(InputError, match=message):
        Intake(["default"], "default").read(request, FLEET.abilities)


def test_a_lists_items_never_count_towards_the_size_of_one_job():
    """The long gaps end a step of the parse before the items and after them."""
    items, gap = json.dumps([pod(args=["w" * 3000])] * 400), " " * 600
    assert len(read(f'{{{gap}"apiVersion": "v1", "items": {items}, {gap}"kind": "List"}}')) == 400


def test_what_an_export_or_a_list_has_beside_the_job_does_not_count_towards_its_size():
    large = pod(args=["a" * 1000] * 1000)
    applied = {"kubectl.kubernetes.io/last-applied-configuration": "x" * 200_000}
    assert len(read(json.dumps(large | {"metadata": {"uid": "u", "annotations": applied}}))) == 1
    shared = {"apiVersion": "v1", "kind": "List", "metadata": {"parts": [large, large]}, "items": [large]}
    assert len(read(json.dumps(shared))) == 1
