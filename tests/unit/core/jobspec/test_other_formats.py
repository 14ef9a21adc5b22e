import pytest

from berth_core.errors import InputError
from berth_core.jobspec.manifest import read_manifest
from berth_core.jobspec.pod import Fleet
from berth_core.model import Ability

POD = "apiVersion: v1\nkind: Pod\nspec: {containers: [{name: main, command: [x]}]}\n"


def read(text):
    return list(read_manifest(text.encode(), "job", Fleet(["default"], "default", frozenset(Ability))))


def refusal(text):
    with pytest.raises(InputError) as caught:
        read(text)
    return str(caught.value)


def header(version, kind):
    return f"apiVersion: {version}\nkind: {kind}\nmetadata: {{name: a}}\nspec: {{}}\n"


@pytest.mark.parametrize(
    ("text", "name", "instead"),
    [
        (header("jobset.x-k8s.io/v1alpha2", "JobSet"), "a JobSet", "berth/gang"),
        (header("batch.volcano.sh/v1alpha1", "Job"), "a Volcano Job", "berth/gang"),
        (header("kubeflow.org/v1", "PyTorchJob"), "a Kubeflow PyTorchJob", "berth/gang"),
        (header("trainer.kubeflow.org/v1alpha1", "TrainJob"), "a Kubeflow TrainJob", "berth/gang"),
        (header("argoproj.io/v1alpha1", "Workflow"), "an Argo Workflow", "berth submit --wait"),
        (header("ray.io/v1", "RayJob"), "a KubeRay RayJob", "berth/gang"),
        (header("batch/v1", "CronJob"), "a CronJob", "spec.jobTemplate"),
        (header("apps/v1", "Deployment"), "a Deployment", "restartPolicy: Always"),
        (POD + "---\n" + header("v1", "ConfigMap"), "a ConfigMap", "kubectl"),
        (header("example.com/v1", "JobLot"), 'a JobLot of "example.com"', "batch/v1 Job"),
        ("#!/bin/bash\n#SBATCH --mem=8000\nsrun python a.py\n", "a Slurm batch script", "berth run"),
        ("#!/bin/bash\r\n#SBATCH -N 2\r\nif x; then\r\n echo a: b: c\r\nfi\r\n", "a Slurm batch script", "--gang"),
        ("#PBS -l nodes=1\n./a.out\n", "a PBS batch script", "berth run"),
        ("executable = a.out\nqueue 10\n", "an HTCondor submit file", "--count"),
        ('job "a" {\n  type = "batch"\n}\n', "a Nomad job", "berth run"),
        ("#!/bin/sh\necho hi\n", "a script", "berth run"),
        ("resources: {accelerators: 'V100:1'}\nrun: python a.py\n", "a SkyPilot task", "berth run"),
        ("queue: a\njobSetId: b\njobs: [{podSpec: {}}]\n", "an Armada job file", "podSpec"),
        ("services: {web: {image: nginx}}\n", "a Compose file", "berth run --image"),
    ],
)
def test_another_format_is_named_with_what_does_the_same_job(text, name, instead):
    _, found, remedy = refusal(text).partition(f"this is {name}, which Berth does not read; ")
    assert found
    assert instead in remedy


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("name: a\ncommand: [x]\n", "it is not a Kubernetes manifest, and Berth reads no other format"),
        (POD.replace("kind: Pod\n", ""), 'add "kind: Pod"'),
        ("apiVersion: batch/v1\nspec: {template: {}}\n", 'add "kind: Job"'),
        (POD.replace("kind", "Kind"), 'did you mean "kind"?'),
        (POD.replace("Pod", "pod"), 'did you mean "Pod"?'),
    ],
)
def test_a_missing_or_misspelt_kind_gets_the_remedy_that_fits_the_file(text, words):
    assert words in refusal(text)


def test_a_comment_from_a_batch_script_changes_nothing_in_a_job_file():
    assert len(read("#SBATCH --mem=8000\n" + POD)) == 1
    assert 'did you mean "command"?' in refusal("#SBATCH --mem=8000\n" + POD.replace("command", "comand"))
