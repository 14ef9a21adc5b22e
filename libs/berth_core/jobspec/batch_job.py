"""Turns one batch/v1 Job into a template and the policy of its group."""

from msgspec.structs import replace

from berth_core.error_text import describe
from berth_core.jobspec import known_fields as known
from berth_core.jobspec.annotations import RETRIES
from berth_core.jobspec.capabilities import unknown_field
from berth_core.jobspec.exported import JOB_NAME_LABELS, is_export, is_generated_selector, job_without_cluster_additions
from berth_core.jobspec.fields import FieldError, Fields, child, choice, did_you_mean, mapping
from berth_core.jobspec.group_policy import as_gang, read_policy, with_rules
from berth_core.jobspec.pod import Fleet, Job, read_pod

_TEMPLATE = "spec.template"
_LONGEST_LABEL = 63
_BERTH_PREFIXES = ("berth/", "simulated.berth/")
_NO_SELECTOR = "Berth keeps track of a group's members itself; remove it"
# For each field, the values that ask for nothing more than Berth does anyway, and what to do about any other.
NOT_HONOURED: dict[str, tuple[tuple[object, ...], str]] = {
    "managedBy": (("kubernetes.io/job-controller",), "Berth runs the members itself; remove it"),
    "manualSelector": ((False,), _NO_SELECTOR),
    "podReplacementPolicy": (("TerminatingOrFailed", "Failed"), "a run is replaced once it has ended; remove it"),
    "selector": (({},), _NO_SELECTOR),
    "ttlSecondsAfterFinished": ((), "Berth removes each pod once it has stored the result; remove it"),
}


def read_batch_job(job: Fields, fleet: Fleet) -> Job:
    """Validate a Job, which is left unchanged. Raise FieldError for the first problem."""
    _check_keys(job, known.POD, "")
    choice(job.get("apiVersion"), "apiVersion", ("batch/v1",))
    metadata, spec = mapping(job.get("metadata"), "metadata"), mapping(job.get("spec"), "spec")
    _check_spec(spec)
    policy, retries = read_policy(spec)
    template = mapping(spec.get("template"), _TEMPLATE)
    _check_keys(template, known.POD_TEMPLATE, _TEMPLATE)
    pod_metadata = mapping(template.get("metadata"), f"{_TEMPLATE}.metadata")
    pod_spec = mapping(template.get("spec"), f"{_TEMPLATE}.spec")
    if not pod_spec:
        raise FieldError(f"{_TEMPLATE}.spec" if template else _TEMPLATE, "it is missing; add the Pod that members run")
    choice(pod_spec.get("restartPolicy"), f"{_TEMPLATE}.spec.restartPolicy", ("Never", "OnFailure"), "Never")
    # A manifest that was tidied by hand has often lost its uid and kept its selector.
    if is_export(metadata) or is_generated_selector(spec.get("selector")):
        metadata, pod_metadata, pod_spec = job_without_cluster_additions(metadata, pod_metadata, pod_spec)
    _check_keys(metadata, known.METADATA, "metadata")
    member = _read_member(metadata, pod_metadata, pod_spec, fleet._replace(deadline_seconds=policy.deadline_seconds))
    policy = with_rules(policy, spec, pod_spec)
    if member.gang:
        policy = as_gang(policy, spec, member.gang)
    warnings = tuple(f"{_TEMPLATE}.{each}" if each.startswith("spec.") else each for each in member.warnings)
    if (suspend := spec.get("suspend")) is not None and not isinstance(suspend, bool):
        raise FieldError("spec.suspend", f"expected true or false, without quotes, not {describe(suspend)}")
    member = member._replace(held=member.held or bool(suspend))
    return member._replace(template=replace(member.template, retries=retries), warnings=warnings, policy=policy)


def _check_keys(fields: Fields, schema: known.Schema, path: str) -> None:
    for key, value in fields.items():
        if key in known.JOB_SPEC.read and key not in schema.known:
            raise FieldError(child(path, key), "this field belongs directly under the Job's spec; move it there")
        if key not in schema.known:
            raise unknown_field(child(path, key), key, schema)
        if key not in schema.read and value:
            raise FieldError(child(path, key), "Berth does not honour this field on a Job; remove it")


def _check_spec(spec: Fields) -> None:
    for key, value in spec.items():
        at = child("spec", key)
        if key in NOT_HONOURED:
            harmless, advice = NOT_HONOURED[key]
            is_harmless = value is None or any(value == each and type(value) is type(each) for each in harmless)
            if not is_harmless and not (key == "selector" and is_generated_selector(value)):
                raise FieldError(at, f"Berth does not honour this field; {advice}")
        elif key in known.JOB_SPEC.read:
            continue
        elif key in known.SPEC.known:
            raise FieldError(at, f"this field belongs under {_TEMPLATE}.spec; move it there")
        else:
            advice = did_you_mean(key, [*known.JOB_SPEC.known, *NOT_HONOURED], "remove it")
            raise FieldError(at, f"unknown field; {advice}")


def _read_member(own: Fields, metadata: Fields, spec: Fields, fleet: Fleet) -> Job:
    metadata, own_paths = _hand_down(own, metadata)
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    try:
        member = read_pod(pod, fleet)
        # Kubernetes always adds these labels. Adding them only where they are used lets sweeps share a shape.
        if b"job-name" in member.template.pod and len(name := own.get("name") or "") in range(1, _LONGEST_LABEL + 1):
            metadata["labels"] = dict.fromkeys(JOB_NAME_LABELS, name) | (metadata.get("labels") or {})
            member = read_pod(pod, fleet)
    except FieldError as error:
        if error.path in own_paths:
            raise
        advice = error.problem.replace("directly under spec", f"directly under {_TEMPLATE}.spec")
        if error.path.removeprefix("spec.") in known.JOB_SPEC.read - known.SPEC.read:
            advice = "this field belongs directly under the Job's spec; move it there"
        raise FieldError(f"{_TEMPLATE}.{error.path}".removesuffix("."), advice) from None
    return member


def _hand_down(own: Fields, template: Fields) -> tuple[Fields, set[str]]:
    """Return the members' metadata, and the paths in it that come from the Job's own."""
    paths = {"metadata.name", "metadata.generateName"}
    merged = template | {"name": own.get("name"), "generateName": own.get("generateName")}
    if own.get("namespace") not in (None, ""):
        _check_agreement(own["namespace"], template.get("namespace") or own["namespace"], "metadata.namespace")
        merged["namespace"] = own["namespace"]
        paths.add("metadata.namespace")
    for section in ("labels", "annotations"):
        path = f"metadata.{section}"
        given, present = mapping(own.get(section), path), mapping(template.get(section), f"{_TEMPLATE}.{path}")
        if section == "annotations":
            given = {key: value for key, value in given.items() if key.lower().startswith(_BERTH_PREFIXES)}
            if RETRIES in given or RETRIES in present:
                at = child(path if RETRIES in given else f"{_TEMPLATE}.{path}", RETRIES)
                raise FieldError(at, "a Job has its own limits; use spec.backoffLimit or spec.backoffLimitPerIndex")
        for key, value in given.items():
            _check_agreement(value, present.get(key, value), child(path, key))
            paths.add(child(path, key))
        if given:
            merged[section] = present | given
    return merged, paths


def _check_agreement(own: object, template: object, path: str) -> None:
    if own is not template and own != template:
        raise FieldError(
            path,
            f"the members get this from the Job, which says {describe(own)}, but {_TEMPLATE} says "
            f"{describe(template)}; remove one of the two",
        )
