"""Takes what a cluster added out of a Pod or Job that `kubectl get` exported, so that it can run again elsewhere."""

from collections.abc import Callable, Collection
from typing import Any

from berth_core.jobspec.fields import Fields

JOB_NAME_LABELS = ("batch.kubernetes.io/job-name", "job-name")

_SERVER_SPEC = ("nodeName", "priority", "preemptionPolicy", "schedulerName", "ephemeralContainers")
_SPEC_DEFAULTS = {
    "dnsPolicy": "ClusterFirst",
    "enableServiceLinks": True,
    "serviceAccount": "default",
    "serviceAccountName": "default",
}
_CONTAINER_DEFAULTS = {"terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File"}
_DEFAULT_TOLERATIONS = [
    {"key": f"node.kubernetes.io/{taint}", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}
    for taint in ("not-ready", "unreachable")
]
# With these, the controller of the original would adopt the copy, and might delete it.
_OWNERSHIP = ("ownerReferences", "finalizers")
_JOB_UID_LABELS = ("batch.kubernetes.io/controller-uid", "controller-uid")
_CONTROLLER_LABELS = (*_JOB_UID_LABELS, "controller-revision-hash", "pod-template-hash")
_LAST_APPLIED = ("kubectl.kubernetes.io/last-applied-configuration",)
FACT_MARK_PREFIX = "run.berth/told."  # With a variable's name, the annotation that Berth fills it from.
GPU_MAP_PREFIX = "berth-gpu-"  # Of the ConfigMap that names a run's shared device.
_TOKEN_VOLUME_PREFIX = "kube-api-access-"
_RULES_BETWEEN_PODS = ("affinity", "topologySpreadConstraints")
_MERGED_AS = (("mismatchLabelKeys", "NotIn"), ("matchLabelKeys", "In"))


def is_export(metadata: Fields) -> bool:
    return bool(metadata.get("uid") or metadata.get("resourceVersion") or metadata.get("managedFields"))


def without_cluster_additions(metadata: Fields, spec: Fields) -> tuple[Fields, Fields]:
    """Return cleaned copies. Whatever is malformed stays, for validation to report."""
    if isinstance(labels := metadata.get("labels"), dict):
        spec = spec | {key: _unmerged(spec[key], labels) for key in _RULES_BETWEEN_PODS if key in spec}
    metadata = _without(metadata, _OWNERSHIP)
    for section, keys in (("labels", _CONTROLLER_LABELS), ("annotations", _LAST_APPLIED)):
        if isinstance(metadata.get(section), dict):
            metadata[section] = _without(metadata[section], keys)
    spec = _without_defaults(_without(spec, _SERVER_SPEC), _SPEC_DEFAULTS)
    _drop_items(spec, "tolerations", _DEFAULT_TOLERATIONS.__contains__)
    _drop_items(spec, "volumes", _is_token_volume)
    return metadata, _with_clean_containers(spec)


def is_generated_selector(selector: object) -> bool:
    labels = selector.get("matchLabels") if isinstance(selector, dict) and len(selector) == 1 else None
    return isinstance(labels, dict) and bool(labels) and all(key in _JOB_UID_LABELS for key in labels)


def job_without_cluster_additions(
    metadata: Fields, pod_metadata: Fields, spec: Fields
) -> tuple[Fields, Fields, Fields]:
    """Return cleaned copies of a Job's metadata and its template's parts. A template gets defaults, but no node."""
    metadata, pod_metadata = _without(metadata, _OWNERSHIP), dict(pod_metadata)
    for each in (metadata, pod_metadata):
        if isinstance(each.get("labels"), dict):
            each["labels"] = _without(each["labels"], (*_JOB_UID_LABELS, *JOB_NAME_LABELS))
    return metadata, pod_metadata, _with_clean_containers(_without_defaults(spec, _SPEC_DEFAULTS))


def _with_clean_containers(spec: Fields) -> Fields:
    return spec | {
        section: [_clean_container(each) if isinstance(each, dict) else each for each in spec[section]]
        for section in ("containers", "initContainers")
        if isinstance(spec.get(section), list)
    }


def _unmerged(value: object, labels: Fields) -> object:
    """Undo the merge of label keys in every rule within `value`. A server refuses a rule that is merged twice."""
    if isinstance(value, list):
        return [_unmerged(item, labels) for item in value]
    if not isinstance(value, dict):
        return value
    selector = value.get("labelSelector")
    if not isinstance(selector, dict):
        return {key: _unmerged(item, labels) for key, item in value.items()}
    if not isinstance(selector.get("matchExpressions"), list):
        return value
    expressions = list(selector["matchExpressions"])
    # The server appended one expression for each key that the pod has, so they come off in reverse.
    for field, operator in _MERGED_AS:
        for key in reversed(keys) if isinstance(keys := value.get(field), list) else ():
            last = expressions[-1] if expressions and isinstance(expressions[-1], dict) else {}
            if isinstance(key, str) and key in labels and (last.get("key"), last.get("operator")) == (key, operator):
                expressions.pop()
    selector = _without(selector, ("matchExpressions",)) | ({"matchExpressions": expressions} if expressions else {})
    return value | {"labelSelector": selector}


def _clean_container(container: Fields) -> Fields:
    image = container.get("image")
    name = image.rpartition("/")[2] if isinstance(image, str) else ""
    is_latest = name.partition("@")[0].endswith(":latest") or ":" not in name
    defaults = _CONTAINER_DEFAULTS | {"imagePullPolicy": "Always" if is_latest else "IfNotPresent"}
    container = _without_defaults(container, defaults)
    _drop_items(container, "volumeMounts", _is_token_volume)
    _drop_items(container, "env", _is_run_fact)
    return container


def _is_run_fact(variable: object) -> bool:
    match variable:
        case {"valueFrom": {"fieldRef": {"fieldPath": str(path)}}}:
            return path.startswith(f"metadata.annotations['{FACT_MARK_PREFIX}")
        case {"name": "NVIDIA_VISIBLE_DEVICES", "valueFrom": {"configMapKeyRef": {"name": str(name)}}}:
            return name.startswith(GPU_MAP_PREFIX)
    return False


def _is_token_volume(item: object) -> bool:
    name = item.get("name") if isinstance(item, dict) else None
    return isinstance(name, str) and name.startswith(_TOKEN_VOLUME_PREFIX)


def _without(fields: Fields, keys: Collection[str]) -> Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def _without_defaults(fields: Fields, defaults: Fields) -> Fields:
    return {key: value for key, value in fields.items() if key not in defaults or value != defaults[key]}


def _drop_items(fields: Fields, key: str, is_unwanted: Callable[[Any], bool]) -> None:
    if isinstance(fields.get(key), list):
        fields[key] = [item for item in fields[key] if not is_unwanted(item)]
        if not fields[key]:
            del fields[key]
