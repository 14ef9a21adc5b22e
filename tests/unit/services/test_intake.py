import json
import random

import pytest

from berth_api.v1.job_pb2 import JobSpec, JobTemplate, Manifest
from berth_api.v1.submit_pb2 import SubmitJobsRequest
from berth_core.errors import InputError
from berth_core.jobspec.annotations import is_movable
from berth_core.jobspec.presets import Presets
from berth_core.model import Ability, NodeTerm
from berth_core.syntax.selectors import parse_selector
from berth_submit.intake.validation import Intake

EVERYTHING = frozenset(Ability)
POD = "{apiVersion: v1, kind: Pod, metadata: {name: p}, spec: {containers: [{name: main, command: [x], %s}]}}\n---\n"


def read(*jobs, intake=None, abilities=EVERYTHING, **fields):
    intake = intake or Intake(["default", "spot"], "default")
    return intake.read(SubmitJobsRequest(jobs=jobs, **fields), abilities)


def job(name="", command=("x",), **fields):
    return JobSpec(name=name, template=JobTemplate(command=command, **fields))


def manifest(text):
    return Manifest(filename="f.yaml", content=text.encode())


def test_a_typed_job_becomes_a_pod():
    accepted = read(
        job(
            command=["/bin/echo", "$(A) $$"],
            env={"A": "$(B)"},
            working_dir="/w",
            requests={"cpu": "500m", "nvidia.com/gpu": "2"},
            node_selector="zone in (a,b),!spot,cores>4,tag=",
            pool="spot",
            priority=0,
            retries=3,
            time_limit_seconds=9,
        )
    )
    [template] = accepted.templates
    spec = json.loads(template.pod)["spec"]
    assert accepted.names == ["echo"]
    assert spec["containers"] == [
        {
            "name": "main",
            "command": ["/bin/echo", "$$(A) $$$$"],
            "env": [{"name": "A", "value": "$$(B)"}],
            "workingDir": "/w",
            "resources": {"requests": {"cpu": "500m", "nvidia.com/gpu": "2"}, "limits": {"nvidia.com/gpu": "2"}},
        }
    ]
    assert (spec["activeDeadlineSeconds"], list(spec["affinity"])) == (9, ["nodeAffinity"])
    assert template.shape.rules.required_nodes == (NodeTerm(parse_selector("zone in (a,b),!spot,cores>4,tag=")),)
    assert (template.shape.rules.pool, template.priority, template.retries) == ("spot", 0, 3)


def test_typed_limits_and_tolerations_are_those_of_a_job_file():
    typed = job(limits={"memory": "1Gi"}, tolerations=["gpu", "team=ml:NoSchedule"])
    tolerations = "[{key: gpu, operator: Exists}, {key: team, operator: Equal, value: ml, effect: NoSchedule}]"
    text = (POD % "resources: {limits: {memory: 1Gi}}").replace("spec: {", f"spec: {{tolerations: {tolerations}, ")
    from_fields, from_file = read(typed, manifests=[manifest(text)]).templates
    assert from_fields is from_file
    assert dict(from_fields.shape.requests)["memory"] == 2**30


def test_a_job_with_only_an_image_is_named_after_it():
    assert read(job(command=[], image="example.com:5000/team/train:v2")).names == ["train"]


def test_equal_templates_are_one_object_whichever_way_they_came():
    accepted = read(job("a"), job("b"), manifests=[manifest(POD % "" * 2)])
    assert accepted.names == ["a", "b", "p", "p"]
    assert len({id(template) for template in accepted.templates}) == 1


def test_each_warning_is_given_once():
    text = POD % "" * 3 + POD % "resources: {requests: {memory: 400m}}" * 3
    nothing, millibytes = read(manifests=[manifest(text)]).warnings
    assert "requests no resources" in nothing
    assert "400Mi" in millibytes
    assert read(job()).warnings == []


def test_a_cached_template_is_refused_once_the_fleet_cannot_run_it():
    intake = Intake(["default"], "default")
    assert read(job(image="i"), intake=intake).templates[0] is read(job(image="i"), intake=intake).templates[0]
    with pytest.raises(InputError, match="no cluster here runs containers"):
        read(job(image="i"), intake=intake, abilities=frozenset({Ability.PROCESSES}))


@pytest.mark.parametrize(
    ("bad", "start"),
    [
        (job("t", requests={"cpu": "lots"}), 'jobs[1], job "t", requests.cpu: "lots" is not a quantity'),
        (job(pool="nope"), 'jobs[1], pool: there is no pool called "nope"; use one of: default, spot'),
        (job(priority=16_000_001), "jobs[1], priority: expected a whole number from 0 to 16,000,000"),
        (job(node_selector="a in b"), 'jobs[1], node_selector: "a in b" is not a label selector'),
        (job(pool="spot", annotations={"berth/pool": "default"}), "jobs[1], pool: the annotation berth/pool"),
        (job(annotations={"berth/movable": "yes"}), 'jobs[1], movable: expected "true" or "false", not "yes"'),
        (job(limits={"memory": "lots"}), 'jobs[1], limits.memory: "lots" is not a quantity'),
        (job(requests={"cpu": "2"}, limits={"cpu": "1"}), "jobs[1], requests.cpu: 2 is above the limit of 1"),
        (job(tolerations=["a", ":NoSchedule"]), 'jobs[1], tolerations[1]: ":NoSchedule" has no key'),
        (job(tolerations=["a:Never"]), 'jobs[1], tolerations[0].effect: "Never" is not allowed'),
        (job(env={"A": "\0"}), "jobs[1], env: it has a NUL"),
        (job(command=[]), "jobs[1], command: there is nothing to run"),
        (job(command=["x" * 2**20]), "jobs[1]: the job takes"),
        (job("n" * 254), 'jobs[1], job "nnn'),
    ],
)
def test_a_refusal_names_the_typed_field(bad, start):
    with pytest.raises(InputError) as refusal:
        read(job(), bad)
    assert str(refusal.value).startswith(start)


def test_a_job_is_movable_only_if_it_opts_in():
    typed = [job(movable=True), job(annotations={"berth/movable": "false"}), job(command=["berth/movable"])]
    assert [is_movable(template.pod) for template in read(*typed).templates] == [True, False, False]
    marked = "metadata: {name: p, annotations: {berth/movable: 'true'}}"
    pod = (POD % "").replace("metadata: {name: p}", marked)
    spec = "{template: {spec: {restartPolicy: Never, containers: [{name: main, command: [x]}]}}}"
    sweep = f"{{apiVersion: batch/v1, kind: Job, {marked}, spec: {spec}}}"
    for text in (pod, sweep):
        assert is_movable(read(manifests=[manifest(text)]).templates[0].pod)


def test_the_typed_field_at_most_once_is_the_annotation():
    typed, annotated, plain = job(at_most_once=True), job(annotations={"berth/at-most-once": "true"}), job()
    first, second, third = read(typed, annotated, plain).templates
    assert first is second
    assert (first.at_most_once, third.at_most_once) == (True, False)


def test_the_limits_of_a_request():
    most = [job()] * 10_000
    assert len(read(*most, request_id="r" * 128).names) == 10_000
    for jobs, fields, words in [
        ([], {}, "no jobs"),
        ([*most, job()], {}, "up to 10,000 jobs"),
        (most, {"manifests": [manifest(POD % "")]}, "up to 10,000 jobs"),
        ([job()], {"request_id": "r" * 129}, "up to 128"),
        ([], {"manifests": [manifest(" " * 2**24)]}, "16 MiB"),
    ]:
        with pytest.raises(InputError, match=words):
            read(*jobs, **fields)


@pytest.mark.parametrize("presets", [Presets(), Presets(default_requests={"memory": 2**20})])
def test_a_job_is_read_the_same_after_one_that_differs_only_in_amounts(presets):
    def outcome(*jobs):
        try:
            accepted = read(*jobs, intake=Intake(["default"], "default", presets))
        except InputError as error:
            return str(error).partition('job "last"')[2]
        return accepted.templates[-1], set(accepted.warnings)

    draw = random.Random(1)
    amounts = ["0", "1", "2", "500m", "1Gi", "0.5", "-1", "lots", "", "1e30", '"']
    for _ in range(1000):
        resources = draw.sample(["cpu", "memory", "nvidia.com/gpu", "hugepages-2Mi"], draw.randint(0, 3))
        rest = {"priority": 7, "retries": 2, "command": ['"resources":{"requests":{"cpu":"1"}}']}
        limited = draw.sample(["cpu", "memory", "nvidia.com/gpu"], draw.randint(0, 2))
        usual = {"memory": "1Gi", "hugepages-2Mi": "2Mi"}  # A first job with a warning is never built upon.
        requests, limits = ({name: usual.get(name, "1") for name in names} for names in (resources, limited))
        first = job(requests=requests, limits=limits, **rest)
        requests, limits = ({name: draw.choice(amounts) for name in names} for names in (resources, limited))
        last = job("last", requests=requests, limits=limits, **rest)
        assert outcome(first, last) == outcome(last)
