"""Shows a pod its run's number, deadline and group size. Annotations hold them, so that pods can share a spec."""

from collections.abc import Iterable
from typing import Any

from berth_core.jobspec.exported import FACT_MARK_PREFIX


def with_fact_variables(spec: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return a copy whose containers have the variables first, so that the rest of `env` can refer to them."""
    paths = {name: f"metadata.annotations['{FACT_MARK_PREFIX}{name}']" for name in names}
    variables = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in paths.items()]

    def told(container: dict[str, Any]) -> dict[str, Any]:
        env = container.get("env") or []
        own = {variable.get("name") for variable in env}
        return container | {"env": [*(each for each in variables if each["name"] not in own), *env]}

    return spec | {kind: list(map(told, spec[kind])) for kind in ("initContainers", "containers") if spec.get(kind)}
