"""Turns a template into the bodies of inert pods."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from berth_connectors.interface import Launch, RunTemplate
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.gpus.sharer_pod import as_sharer, share_of
from berth_connectors.kubernetes.pods.admission import Account
from berth_connectors.kubernetes.pods.completion_index import INDEX_ANNOTATION, with_index_variable
from berth_connectors.kubernetes.pods.file_containers import FileContainers
from berth_connectors.kubernetes.pods.gang_pods import gang_marks, with_gang_variables
from berth_connectors.kubernetes.pods.run_facts import with_fact_variables
from berth_connectors.kubernetes.pods.sizing import size_to_requests
from berth_core.errors import InputError
from berth_core.jobspec.annotations import is_movable
from berth_core.jobspec.exported import FACT_MARK_PREFIX
from berth_core.jobspec.files import files_of
from berth_core.jobspec.pod_spec.affinity import narrowed_to, pinned_to_node
from berth_core.jobspec.pod_spec.prerequisites import claims
from berth_core.syntax.edge_labels import TARGET_LOCATION

_LONGEST_NAME = 63  # A longer one would be cut short as the pod's host name.
_NOT_FOR_NAMES = re.compile(r"[^a-z0-9]+")
_encode = msgspec.json.Encoder().encode


class PodBuilder:
    """All that the pods of one template have in common. Raises InputError for a pod that may not run."""

    def __init__(
        self, template: RunTemplate, account: Account, cluster: str, allowed: Collection[str], files_image: str
    ) -> None:
        pod = msgspec.json.decode(template.pod)
        metadata, spec = pod.get("metadata") or {}, _without_nulls(pod["spec"])
        labels, self._annotations = _unmarked(metadata.get("labels")), _unmarked(metadata.get("annotations"))
        if labels.get(TARGET_LOCATION, "").startswith("-"):  # A southern latitude is no valid label there.
            self._annotations[TARGET_LOCATION] = labels.pop(TARGET_LOCATION)
        if not is_movable(template.pod):
            self._annotations = objects.NOT_TO_BE_EVICTED | self._annotations
        self._annotations[objects.SHAPE] = template.shape.encode().decode()
        self._metadata = metadata | {
            "namespace": account.namespace,
            "labels": labels | {objects.CLUSTER_LABEL: cluster},
        }
        _set_service_account(spec, account, allowed)
        size_to_requests(spec)
        self._time_limit = spec.get("activeDeadlineSeconds")
        self.files = FileContainers(spec, files, files_image) if (files := files_of(template.pod)) else None
        if self.files:
            self._annotations[objects.FILES] = _encode(self.files.mark).decode()
        spec.pop("nodeName", None)
        spec.setdefault("restartPolicy", "Never")
        gates = [gate for gate in spec.pop("schedulingGates", None) or () if gate != {"name": objects.GATE}]
        self.needs_scheduler = bool(gates or claims(spec))
        self._gated = {"schedulerName": "default-scheduler", "schedulingGates": [*gates, {"name": objects.GATE}]}
        if self.needs_scheduler:
            spec |= self._gated
        else:
            spec["schedulerName"] = objects.NO_SCHEDULER
        self.namespace = account.namespace
        self._spec = spec
        self._pod = pod | {"apiVersion": "v1", "kind": "Pod"}
        self._variants: dict[tuple[object, ...], tuple[dict[str, Any], dict[str, Any]]] = {}

    def body(self, launch: Launch, name: str, gang_map: str, reservation: str = "") -> bytes:
        marks = {objects.JOB_ID: str(launch.job_id), objects.NODE: launch.node, objects.POD_NAME: name}
        facts = launch.facts.variables(self._time_limit)
        marks |= {FACT_MARK_PREFIX + variable: value for variable, value in facts.items()}
        spec, pod = self._variant(facts, indexed=launch.completion_index >= 0)
        if launch.completion_index >= 0:
            marks[INDEX_ANNOTATION] = str(launch.completion_index)
        if launch.gang:
            marks |= gang_marks(launch.gang, gang_map)
            spec = with_gang_variables(spec, gang_map)
            pod = pod | {"spec": spec}
        if share_of(launch.template.shape):
            spec, gpu_marks = as_sharer(spec, launch, reservation)
            marks |= gpu_marks
            pod = pod | {"spec": spec}
        if self.files:  # After the variables of the gang and the GPU, for which they must not wait.
            spec = self.files.added_to(spec)
            pod = pod | {"spec": spec}
        pod = pod | {"metadata": self._metadata | {"name": name, "annotations": self._annotations | marks}}
        if launch.node_terms:
            # An autoscaler acts only on a pod that a scheduler has marked Unschedulable, and that a new node suits.
            pod["spec"] = spec | self._gated | {"affinity": narrowed_to(spec.get("affinity"), launch.node_terms)}
        elif self.needs_scheduler:
            pod["spec"] = spec | {"affinity": pinned_to_node(spec.get("affinity"), launch.node)}
        return _encode(pod)

    def _variant(self, facts: Collection[str], *, indexed: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the spec and the pod of every run that gets these variables."""
        if (key := (indexed, *facts)) not in self._variants:
            spec = with_fact_variables(self._spec, facts)
            spec = with_index_variable(spec) if indexed else spec
            self._variants[key] = spec, self._pod | {"spec": msgspec.Raw(_encode(spec))}
        return self._variants[key]


def pod_name(launch: Launch) -> str:
    stem = _NOT_FOR_NAMES.sub("-", launch.job_name.lower())[: _LONGEST_NAME - len(launch.key) - 1]
    return f"{stem.strip('-') or 'job'}-{launch.key}"


def _without_nulls(value: Any) -> Any:
    """A job may write null for an absent field."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _unmarked(fields: dict[str, str] | None) -> dict[str, str]:
    return {key: value for key, value in (fields or {}).items() if not key.startswith(objects.MARK_PREFIX)}


def _set_service_account(spec: dict[str, Any], account: Account, allowed: Collection[str]) -> None:
    own = account.service_account or "default"
    old_spelling = spec.pop("serviceAccount", None)
    named = spec.get("serviceAccountName") or old_spelling
    if named and named != own and named not in allowed:
        raise InputError(
            f'the job names the service account "{named}", but its user runs as "{own}". Remove '
            "spec.serviceAccountName, or ask an operator to list it in the cluster's allowedServiceAccounts"
        )
    if chosen := named or account.service_account:
        spec["serviceAccountName"] = chosen
