"""Knows the job formats that Berth does not read, and what does the same job here."""

import re
from typing import NamedTuple

from berth_core.error_text import describe
from berth_core.jobspec.fields import Fields

_GANG = 'write a batch/v1 Job with "completionMode: Indexed" and the annotation berth/gang'
_ROLES = "give each role's Pods the annotations berth/gang and berth/gang-size"
_TOGETHER = f"for pods that start together, {_GANG}, or if they differ, {_ROLES}"
_STEPS = 'write each step as a Pod or a Job, and submit them in order with "berth submit --wait"'
_FOR_EVER = 'write its spec.template as a Pod with "restartPolicy: Always", which runs until it is cancelled'
_ALREADY_THERE = "create it in the cluster with kubectl, and leave it out of this file"
_SCRIPT = '"berth run --cpu N --memory SIZE --gpu N --time-limit 1h -- bash FILE", adding --count N for an array'
_READ_SIZE = 64 * 1024


class Format(NamedTuple):
    name: str
    instead: str

    def refusal(self) -> str:
        return f"this is {self.name}, which Berth does not read; {self.instead}"


# By the end of the API group. The first that matches wins.
_GROUPS = {
    "jobset.x-k8s.io": Format("a {kind}", _TOGETHER),
    "leaderworkerset.x-k8s.io": Format("a {kind}", _TOGETHER),
    "scheduling.x-k8s.io": Format("a coscheduling {kind}", f"remove it, and {_ROLES}"),
    "kueue.x-k8s.io": Format("a Kueue {kind}", "remove it; a job picks its queue with the annotation berth/pool"),
    "scheduling.volcano.sh": Format("a Volcano {kind}", "remove it; use the annotations berth/pool and berth/gang"),
    "volcano.sh": Format("a Volcano {kind}", _TOGETHER),
    "kubeflow.org": Format("a Kubeflow {kind}", _TOGETHER),
    "ray.io": Format("a KubeRay {kind}", f"{_GANG}, in which rank 0 starts Ray's head and the others join it"),
    "sparkoperator.k8s.io": Format("a {kind} of the Spark operator", "run spark-submit as the command of a Pod"),
    "argoproj.io": Format("an Argo {kind}", _STEPS),
    "tekton.dev": Format("a Tekton {kind}", _STEPS),
}
_KINDS = {
    "CronJob": 'submit its spec.jobTemplate as a "kind: Job" each time that it should run',
    "JobSet": _TOGETHER,
    **dict.fromkeys(("Deployment", "ReplicaSet", "ReplicationController", "StatefulSet"), _FOR_EVER),
    "DaemonSet": "apply it with kubectl, or write a Pod with a nodeName for each node",
    **dict.fromkeys(("ConfigMap", "Secret", "Service", "ServiceAccount", "PersistentVolumeClaim"), _ALREADY_THERE),
}
# By a key that the format has at the top, with no kind.
_KEYS = {
    "jobSetId": Format("an Armada job file", 'write each podSpec as the spec of a "kind: Pod"'),
    "run": Format(
        "a SkyPilot task",
        'give its commands to "berth run --cpu N --gpu N -- sh -c COMMANDS", with --gang N for num_nodes',
    ),
    "containerProperties": Format("an AWS Batch job definition", 'use "berth run --image IMAGE -- COMMAND"'),
    "taskGroups": Format("a Google Cloud Batch job", 'use "berth run --image IMAGE --count N -- COMMAND"'),
}
_COMPOSE = Format("a Compose file", 'run a service with "berth run --image IMAGE -- COMMAND", or write it as a Pod')
# By a line that the format has. These are not YAML, or only by chance.
_LINES = {
    rb"^#SBATCH\s": Format("a Slurm batch script", f"in place of sbatch, use {_SCRIPT} or --gang N for --nodes"),
    rb"^#PBS\s": Format("a PBS batch script", f"in place of qsub, use {_SCRIPT}"),
    rb"^#BSUB\s": Format("an LSF batch script", f"in place of bsub, use {_SCRIPT}"),
    rb"^#\$ -": Format("a Grid Engine batch script", f"in place of qsub, use {_SCRIPT}"),
    rb"^[Ee]xecutable *=": Format("an HTCondor submit file", 'use "berth run --count N -- COMMAND"'),
    rb'^job "[^"\n]*" *\{': Format("a Nomad job", 'write each task as a Pod, or use "berth run -- COMMAND"'),
    rb"\A#!": Format("a script", 'run it with "berth run -- ./FILE"'),
}


def of_object(document: Fields) -> Format | None:
    kind, version = document.get("kind"), document.get("apiVersion")
    if kind is None:
        return _without_kind(document) if version is None else None
    if not (isinstance(kind, str) and kind.isidentifier()):
        return None
    if isinstance(version, str) and "." in (group := version.partition("/")[0]):
        shown = describe(kind).strip('"')
        for ending, (name, instead) in _GROUPS.items():
            if f".{group}".endswith(f".{ending}"):
                return Format(name.format(kind=shown), instead)
        return Format(f"a {shown} of {describe(group)}", "write the work as a v1 Pod or a batch/v1 Job")
    return Format(f"a {kind}", _KINDS[kind]) if kind in _KINDS else None


def of_text(content: bytes) -> Format | None:
    """Ask this only of a file that was refused, since a job file may have any comment."""
    start = content[:_READ_SIZE].removeprefix(b"\xef\xbb\xbf")
    if re.search(rb"^(kind|apiVersion):", start, re.MULTILINE):
        return None
    return next((found for line, found in _LINES.items() if re.search(line, start, re.MULTILINE)), None)


def _without_kind(document: Fields) -> Format | None:
    services = document.get("services")
    if isinstance(services, dict) and any(
        isinstance(each, dict) and ("image" in each or "build" in each) for each in services.values()
    ):
        return _COMPOSE
    return next((found for key, found in _KEYS.items() if key in document), None)
