"""Shows a pod its index. Only an annotation holds it: a label would give every member a shape of its own."""

from typing import Any

import msgspec

from berth_connectors.interface import INDEX_VARIABLE

INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"

_FROM_ANNOTATION = {"fieldPath": f"metadata.annotations['{INDEX_ANNOTATION}']"}
_FROM_LABEL = {"fieldPath": f"metadata.labels['{INDEX_ANNOTATION}']"}
_VARIABLE = {"name": INDEX_VARIABLE, "valueFrom": {"fieldRef": _FROM_ANNOTATION}}


def with_index_variable(spec: dict[str, Any]) -> dict[str, Any]:
    """Return a copy whose containers have the variable first, so that the rest of `env` can refer to it."""
    # A pod that reads the label, in env or in a volume, is pointed at the annotation.
    label, annotation = (msgspec.json.encode(field)[1:-1] for field in (_FROM_LABEL, _FROM_ANNOTATION))
    copy: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(spec).replace(label, annotation))
    for container in (*copy["containers"], *(copy.get("initContainers") or ())):
        env = container.get("env") or []
        if all(variable.get("name") != INDEX_VARIABLE for variable in env):
            container["env"] = [_VARIABLE, *env]
    return copy
