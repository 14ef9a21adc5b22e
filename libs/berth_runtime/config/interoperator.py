"""Reads Interoperator's SFPlan and SFCluster documents as entries of the configuration."""

import base64
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from berth_core.error_text import describe
from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError, Fields, choice, entries, mapping, text
from berth_core.syntax.yaml_json import load_documents


class Entry(NamedTuple):
    where: str
    key: str  # "plans" or "clusters".
    settings: Fields


def read_entries(file: Path, kubeconfigs: Mapping[str, Path]) -> Iterator[Entry]:
    """Fields that do not bear on scheduling, such as a plan's other templates, are passed over."""
    try:
        documents = load_documents(file.read_bytes(), str(file))
    except OSError as error:
        raise InputError(f"cannot read {file}, which is listed in documents: {error.strerror}") from None
    if not documents:
        raise InputError(f"{file}: there is no SFPlan or SFCluster in this file")
    for number, document in enumerate(documents, 1):
        where = f"{file}, document {number}"
        try:
            for key, settings in _read(mapping(document, ""), kubeconfigs):
                yield Entry(where, key, {name: value for name, value in settings.items() if value is not None})
        except FieldError as error:
            raise InputError(f"{', '.join(filter(None, (where, error.path)))}: {error.problem}") from None


def _read(document: Fields, kubeconfigs: Mapping[str, Path]) -> Iterator[tuple[str, Fields]]:
    kind = document.get("kind")
    metadata, spec = mapping(document.get("metadata"), "metadata"), mapping(document.get("spec"), "spec")
    if kind == "SFPlan":
        yield "plans", _plan(metadata, spec)
    elif kind == "SFCluster":
        yield "clusters", _cluster(metadata, spec, kubeconfigs)
    elif kind == "List":
        for _, item in entries(document.get("items"), "items"):
            yield from _read(item, kubeconfigs)
    else:
        raise FieldError("kind", f"expected SFPlan, SFCluster or a List of them, not {describe(kind)}")


def _plan(metadata: Fields, spec: Fields) -> Fields:
    name = metadata.get("name")
    plan_id = spec.get("id") or name
    if name is None or name == plan_id:  # Interoperator names the object after the id, which is seldom readable.
        name = spec.get("name") or plan_id
    if name is None:
        raise FieldError("metadata.name", "it is missing; give the plan a name")
    templates = entries(spec.get("templates"), "spec.templates")
    selectors = [_content(each, path) for path, each in templates if each.get("action") == "clusterSelector"]
    if len(selectors) > 1:
        raise FieldError("spec.templates", "more than one has the action clusterSelector; keep one")
    return {
        "name": name,
        "id": plan_id,
        "serviceId": spec.get("serviceId"),
        "requests": mapping(spec.get("context"), "spec.context").get("requests"),
        "clusterSelector": selectors[0] if selectors else None,
    }


def _content(template: Fields, path: str) -> str:
    choice(template.get("type"), f"{path}.type", ("gotemplate",), "gotemplate")
    if "content" in template:
        return text(template["content"], f"{path}.content")
    if "contentEncoded" not in template:
        raise FieldError(f"{path}.content", "it is missing; write the template here, since Berth fetches none")
    encoded = text(template["contentEncoded"], f"{path}.contentEncoded")
    try:
        return base64.b64decode("".join(encoded.split()), validate=True).decode()
    except ValueError:
        raise FieldError(f"{path}.contentEncoded", "it is not text in base64; encode it, or use content") from None


def _cluster(metadata: Fields, spec: Fields, kubeconfigs: Mapping[str, Path]) -> dict[str, Any]:
    if metadata.get("name") is None:
        raise FieldError("metadata.name", "it is missing; give the cluster a name")
    for key in spec.keys() - {"secretRef", "totalCapacity"}:
        raise FieldError("spec", f"the key {describe(key)} is unknown; the keys here are: secretRef, totalCapacity")
    secret = text(spec.get("secretRef"), "spec.secretRef")
    if secret not in kubeconfigs:
        problem = f"{describe(secret)} is not in kubeconfigs" if secret else "it is missing"
        raise FieldError(
            "spec.secretRef", f"{problem}; list the name under kubeconfigs in the configuration, with its file"
        )
    return {
        "name": metadata["name"],
        "connector": "kubernetes",
        "labels": metadata.get("labels"),
        "kubeconfig": kubeconfigs[secret],
        "totalCapacity": spec.get("totalCapacity"),
    }
