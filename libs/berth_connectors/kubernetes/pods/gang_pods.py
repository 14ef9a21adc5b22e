"""Makes a pod a member of a gang: none of its containers can start until the gang's ConfigMap exists."""

from collections.abc import Sequence
from typing import Any

from berth_connectors import gangs
from berth_connectors.interface import GangPlace, Launch
from berth_connectors.kubernetes.client import objects
from berth_core.errors import InputError

_MAP_PREFIX = "berth-gang-"
_MARKS = dict.fromkeys((gangs.RANK, *gangs.RANK_DEFAULTS), objects.GANG_RANK) | {gangs.SIZE: objects.GANG_SIZE}
_FROM_MARKS = [
    {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{mark}']"}}}
    for name, mark in _MARKS.items()
]


def map_names(launches: Sequence[Launch]) -> list[str]:
    """Return the name of each one's ConfigMap, or "". A key makes it differ from those of the gang's other tries."""
    names: dict[int, str] = {}
    return [names.setdefault(each.gang.gang_id, _MAP_PREFIX + each.key) if each.gang else "" for each in launches]


def gang_marks(place: GangPlace, config_map: str) -> dict[str, str]:
    return {objects.GANG: config_map, objects.GANG_RANK: str(place.rank), objects.GANG_SIZE: str(place.size)}


def with_gang_variables(spec: dict[str, Any], config_map: str) -> dict[str, Any]:
    """Return a copy. Raises InputError if a container sets a variable that is Berth's."""
    kinds = [kind for kind in ("initContainers", "containers") if spec.get(kind)]
    return spec | {kind: [_member(container, config_map) for container in spec[kind]] for kind in kinds}


def _member(container: dict[str, Any], config_map: str) -> dict[str, Any]:
    # An export of an earlier member still has what Berth gave it.
    env = [each for each in container.get("env") or () if each not in _FROM_MARKS and not _reads_gang_map(each)]
    sources = [each for each in container.get("envFrom") or () if not _names_gang_map(each, "configMapRef")]
    for variable in env:
        if variable.get("name") in gangs.FIXED_VARIABLES:
            raise InputError(f"Berth sets {variable['name']} for this job; remove it from env")
    address = {"name": gangs.ADDRESS, "valueFrom": {"configMapKeyRef": {"name": config_map, "key": gangs.ADDRESS}}}
    own_names = [variable.get("name") for variable in env]
    # The first source in envFrom yields to every later one and to env, which makes the rest of the map defaults.
    return container | {
        "env": [*(each for each in _FROM_MARKS if each["name"] not in own_names), address, *env],
        "envFrom": [{"configMapRef": {"name": config_map}}, *sources],
    }


def _reads_gang_map(variable: dict[str, Any]) -> bool:
    return _names_gang_map(variable.get("valueFrom"), "configMapKeyRef")


def _names_gang_map(source: object, field: str) -> bool:
    reference = source.get(field) if isinstance(source, dict) else None
    return isinstance(reference, dict) and str(reference.get("name")).startswith(_MAP_PREFIX)
