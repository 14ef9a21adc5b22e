"""How ids and names become the conditions of a submission."""

import json
import random

import pytest

from berth import GroupSpec, InvalidRequestError, JobSpec, Manifest
from berth._requests import Uploads, submit_files, submit_jobs
from berth_core.errors import InputError
from berth_core.jobspec.files import files_of
from berth_core.lifecycle.dependencies import DependencyKind as Kind
from berth_core.model import Ability
from berth_submit.intake.validation import Intake
from tests.support.jobs import gang_pod, pod


def accept(request):
    return Intake(["main"], "main").read(request, frozenset(Ability))


def typed(*jobs):
    return accept(submit_jobs(jobs, None, Uploads()))


def read(*documents):
    files = [Manifest(json.dumps(each), f"{number}.json") for number, each in enumerate(documents)]
    return accept(submit_files(files, None, Uploads()))


def marks(settings):
    return {f"berth/{key.replace('_', '-')}": value for key, value in settings.items()}


def stage(name, **settings):
    document = pod(name)
    document["metadata"]["annotations"] = marks(settings)
    return document


def sweep(name, size, **settings):
    spec = {"completions": size, "template": {"spec": pod(name)["spec"]}}
    metadata = {"name": name, "annotations": marks(settings)}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def member(name, **settings):
    return gang_pod(name, "pair", 2, annotations=marks(settings))


def conditions(accepted, position):
    return [(each.kind, [*each.job_ids], [*each.positions]) for each in accepted.waits.dependencies[position]]


def test_names_reach_later_jobs_other_files_and_gangs():
    accepted = read(
        stage("last", after="pair, 7\r\nfit,\n", after_failure="8", hold="true"),
        member("left", after_any="fit"),
        sweep("fit", 3, after_each="split"),
        member("right", after_any="fit"),
        sweep("split", 3),
    )
    assert conditions(accepted, 0) == [(Kind.SUCCESS, [7], [1, 2]), (Kind.FAILURE, [8], [])]
    assert (conditions(accepted, 1), conditions(accepted, 2)) == ([(Kind.ANY, [], [2])], [(Kind.EACH, [], [3])])
    assert accepted.held == {0}


def test_what_jobs_wait_for_splits_no_template():
    from_files = read(stage("a", after="1"), stage("b", after="a", hold="true"))
    assert from_files.templates[0] is from_files.templates[1]
    jobs = typed(JobSpec(["x"]), JobSpec(["x"], after=1), JobSpec(["x"], hold=True))
    assert len(set(map(id, jobs.templates))) == 1
    assert jobs.held == {2}


def test_inputs_wait_for_success_and_need_files():
    for accepted in (
        read(stage("a", inputs="data=7"), stage("b", inputs="x = a\ny=7")),
        typed(JobSpec(["x"], name="a", inputs={"data": 7}), JobSpec(["x"], inputs={"x": "a", "y": 7})),
    ):
        assert conditions(accepted, 1) == [(Kind.SUCCESS, [7], [0])]
        assert {name: [*each.job_ids] for name, each in accepted.waits.inputs[1].items()} == {"x": [], "y": [7]}
        first, second = accepted.templates
        assert first is second
        assert files_of(first.pod).inputs
        assert Ability.FILES in first.shape.rules.needs


def test_an_input_from_a_paired_sweep_does_not_wait_for_all_of_it():
    accepted = typed(JobSpec(["x"], group=GroupSpec(2), after_each=7, inputs={"part": 7}))
    assert conditions(accepted, 0) == [(Kind.EACH, [7], [])]


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([stage("prepare"), stage("b", after="prepar")], '1.json, document 1, job "b": .*did you mean "prepare"'),
        ([stage("a"), stage("a"), stage("b", after="a")], 'several jobs here are called "a"'),
        ([stage("7"), stage("b", after="7")], "both an id and the name"),
        ([stage("a", inputs="x=a")], "which is itself"),
        ([stage("a", after="b"), stage("b", after_any="c"), stage("c", inputs="x=a")], "a -> b -> c -> a"),
        ([{"apiVersion": "v1", "kind": "List", "items": [stage("a"), stage("b", after="c")]}], r"items\[1\], job"),
        ([stage("a", after=" , ")], "names no job"),
        ([stage("a", inputs="../x=1")], "cannot name an input"),
        ([stage("a", inputs="x=1,X=2")], "two inputs"),
        ([stage("a", inputs="x")], "write x=JOB"),
        ([stage("a", after_each="7")], '"a" is not one'),
        ([sweep("a", 2), sweep("b", 3, after_each="a")], "equal sizes"),
        ([member("a", after="1"), member("b")], 'berth/after null, and its first Pod has "1"'),
        ([member("a"), member("b"), stage("c", after="b")], "wait for the gang"),
    ],
)
def test_mistakes_are_refused_with_their_place(documents, message):
    with pytest.raises(InputError, match=message):
        read(*documents)


def test_an_empty_id_does_not_mean_no_condition():
    with pytest.raises(InvalidRequestError, match="after: an id is empty"):
        typed(JobSpec(["x"], after=""))


def test_one_job_may_wait_for_100_000_and_no_more():
    assert len(typed(JobSpec(["x"], after=range(100_000))).waits.dependencies[0][0].job_ids) == 100_000
    with pytest.raises(InputError, match="limit is 100,000"):
        typed(JobSpec(["x"], after=["1"] * 100_001))


def test_a_submission_is_refused_just_if_it_has_a_cycle():
    rng, outcomes = random.Random(1), set()
    for _ in range(100):
        edges = {name: [other for other in "abcde" if other != name and rng.random() < 0.2] for name in "abcde"}
        stuck = set(edges)
        for _ in edges:
            stuck = {name for name in stuck if stuck.intersection(edges[name])}
        jobs = [JobSpec(["x"], name=name, after=after) for name, after in edges.items()]
        outcomes.add(bool(stuck))
        if stuck:
            with pytest.raises(InputError, match="break the cycle"):
                typed(*jobs)
        else:
            assert len(typed(*jobs).waits.dependencies) == sum(map(bool, edges.values()))
    assert outcomes == {True, False}
