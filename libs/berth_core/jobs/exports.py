"""Takes what a cluster added out of a Pod that `kubectl get` exported, so that it can run again elsewhere."""

from collections.abc import Callable, Collection
from typing import Any

from berth_core.jobs.fields import Fields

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
_CONTROLLER_LABELS = (
    "batch.kubernetes.io/controller-uid",
    "controller-uid",
    "controller-revision-hash",
    "pod-template-hash",
)
_LAST_APPLIED = ("kubectl.kubernetes.io/last-applied-configuration",)
_TOKEN_VOLUME_PREFIX = "kube-api-access-"


def is_export(metadata: Fields) -> bool:
    return bool(metadata.get("uid") or metadata.get("resourceVersion") or metadata.get("managedFields"))


def without_cluster_additions(metadata: Fields, spec: Fields) -> tuple[Fields, Fields]:
    """Return cleaned copies. Whatever is malformed stays, for validation to report."""
    metadata = _without(metadata, _OWNERSHIP)
    for section, keys in (("labels", _CONTROLLER_LABELS), ("annotations", _LAST_APPLIED)):
        if isinstance(metadata.get(section), dict):
            metadata[section] = _without(metadata[section], keys)
    spec = _without_defaults(_without(spec, _SERVER_SPEC), _SPEC_DEFAULTS)
    _drop_items(spec, "tolerations", _DEFAULT_TOLERATIONS.__contains__)
    _drop_items(spec, "volumes", _is_token_volume)
    for section in ("containers", "initContainers"):
        if isinstance(spec.get(section), list):
            spec[section] = [_clean_container(each) if isinstance(each, dict) else each for each in spec[section]]
    return metadata, spec


def _clean_container(container: Fields) -> Fields:
    image = container.get("image")
    name = image.rpartition("/")[2] if isinstance(image, str) else ""
    is_latest = name.partition("@")[0].endswith(":latest") or ":" not in name
    defaults = _CONTAINER_DEFAULTS | {"imagePullPolicy": "Always" if is_latest else "IfNotPresent"}
    container = _without_defaults(container, defaults)
    _drop_items(container, "volumeMounts", _is_token_volume)
    return container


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
