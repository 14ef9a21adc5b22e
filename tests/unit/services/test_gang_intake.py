import json

import pytest

from berth_api.v1 import job_pb2, submit_pb2
from berth_core.errors import InputError
from berth_core.model import Ability, GroupPolicy
from berth_submit.intake.validation import Intake
from tests.support.jobs import gang_pod, pod


def read(*documents, **group):
    request = submit_pb2.SubmitJobsRequest()
    for document in documents:
        request.manifests.add(filename="gang.json", content=json.dumps(document).encode())
    if group:
        request.jobs.add(template=job_pb2.JobTemplate(command=["true"]), group=job_pb2.GroupSpec(**group))
    return Intake(["main", "other"], "main").read(request, frozenset(Ability))


def member(name, size=2, **settings):
    return gang_pod(name, "train", size, annotations={f"berth/{key}": value for key, value in settings.items()})


def batch_job(annotations=None, **spec):
    metadata = {"name": "train", "annotations": {"berth/gang": "train", **(annotations or {})}}
    spec = {"completions": 4, "completionMode": "Indexed", "template": {"spec": pod("any")["spec"]}, **spec}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def test_pods_of_several_files_become_one_gang_in_the_place_of_the_first():
    accepted = read(pod("before"), member("chief"), pod("between"), gang_pod("worker", "train", 2, cpu="3"))
    assert (accepted.names, accepted.groups) == (["before", "train", "between"], {1: GroupPolicy(2, 2, gang=True)})
    members = [(name, dict(template.shape.requests)["cpu"]) for name, template in accepted.members[1]]
    assert members == [("chief", 10), ("worker", 3000)]


def test_an_indexed_job_and_a_typed_group_make_the_same_gang():
    plan = GroupPolicy(4, 4, indexed=True, gang=True, topology_key="rack")
    job = batch_job({"berth/gang-topology": "rack"}, backoffLimit=2)
    accepted = read(job, completions=4, gang=True, topology_key="rack")
    assert (accepted.groups, accepted.templates[1].retries) == ({0: plan, 1: plan}, 2)


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([member("a")], "gang-size of 2, and this submission holds 1"),
        ([member("a"), member("b"), member("c")], '"c" .* is one more than'),
        ([member("a"), member("b", 3)], "gang-size .*3, and its first Pod has .*2"),
        ([member("a"), member("b", pool="other")], 'berth/pool "other"'),
        ([member("a"), member("b", priority="9")], "berth/priority"),
        ([member("a"), member("b", retries="9")], "berth/retries"),
        ([member("a", 0)], "from 1 to 1,000"),
        ([member("a", 1001)], "from 1 to 1,000"),
        ([member("a", gang="false")], "write the gang's name"),
        ([member("a", **{"gang-topology": "no good"})], "gang-topology"),
        ([pod("a") | {"metadata": {"annotations": {"berth/gang": "g"}}}], "has no berth/gang-size"),
        ([pod("a") | {"metadata": {"annotations": {"berth/gang-size": "1"}}}], "add berth/gang "),
        ([batch_job(parallelism=3)], "spec.parallelism: all 4"),
        ([batch_job(completions=1001)], "up to 1,000"),
        ([batch_job(completionMode="NonIndexed")], "completionMode: Indexed"),
        ([batch_job(backoffLimitPerIndex=1)], "use backoffLimit"),
        ([batch_job({"berth/gang-size": "5"})], "gang-size is 5"),
        ([batch_job(), member("a", 1)], "a Job is a whole gang"),
    ],
)
def test_a_faulty_gang_in_a_file_is_refused(documents, message):
    with pytest.raises(InputError, match=message):
        read(*documents)


@pytest.mark.parametrize(
    "fault", [{"completions": 1001}, {"parallelism": 1}, {"backoff_limit": 0}, {"topology_key": "no good"}]
)
def test_a_faulty_typed_gang_is_refused(fault):
    with pytest.raises(InputError, match=f"group.{next(iter(fault))}"):
        read(**{"completions": 2, "gang": True} | fault)
