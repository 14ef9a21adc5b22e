"""Turns one Pod into a template."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec

from berth_core.errors import InputError
from berth_core.jobspec import known_fields as known
from berth_core.jobspec.annotations import (
    INPUTS,
    INTERACTIVE,
    PRIORITY,
    RETRIES,
    GangMark,
    Waits,
    read_settings,
    without_waits,
)
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.exported import is_export, without_cluster_additions
from berth_core.jobspec.fields import FieldError, Fields, child, choice, integer, mapping, parsed, text
from berth_core.jobspec.files import CHECKPOINT, KEEP, UPLOAD, FileSettings, with_digest
from berth_core.jobspec.labels import read_job_labels, read_labels
from berth_core.jobspec.pod_spec.affinity import pinned_to_node, read_affinity
from berth_core.jobspec.pod_spec.containers import read_containers
from berth_core.jobspec.pod_spec.host_access import check_host_access
from berth_core.jobspec.pod_spec.pod_rules import read_pod_rules
from berth_core.jobspec.pod_spec.prerequisites import read_prerequisites
from berth_core.jobspec.pod_spec.requests import as_requests, pod_requests
from berth_core.jobspec.pod_spec.resources import check_pod_resources, check_resources
from berth_core.jobspec.pod_spec.tolerations import read_tolerations
from berth_core.jobspec.presets import Preset, Presets, selector_under, with_preset_requests
from berth_core.lifecycle.time_limits import TimeLimits
from berth_core.model import (
    DEFAULT_GRACE_SECONDS,
    GPU,
    GPU_SHARE,
    WHOLE_GPU,
    Ability,
    GroupPolicy,
    Requirement,
    Rules,
    Shape,
    Template,
)
from berth_core.syntax.host_rules import HostRules
from berth_core.syntax.labels import check_dns_label, check_dns_name

MAX_NAME_LENGTH = 253
MAX_POD_BYTES = 2**20
ON_FAILURE_RETRIES = 6  # The default backoffLimit of a Kubernetes Job.

_MAX_SECONDS = 2**31 - 1
_UNSTORED_METADATA = known.SERVER_METADATA | {"name", "generateName"}
_UNSTORED_SPEC = frozenset({"nodeName", "schedulerName", "priority"})
_REFUSED_SPEC = {
    "ephemeralContainers": "these can only be added to a Pod that is already running; remove them",
    "priority": f"a cluster sets this field itself; use the annotation {PRIORITY}",
}
# Sorted keys make equal Pods equal bytes.
_ENCODER = msgspec.json.Encoder(order="deterministic", decimal_format="number")


class Fleet(NamedTuple):
    """What jobs are checked against."""

    pools: Sequence[str]
    default_pool: str
    abilities: frozenset[Ability]
    presets: Presets = Presets()
    host_rules: Mapping[str, HostRules] = {}  # By pool.
    uploads: Mapping[str, str] = {}  # The digest of each folder that the job file at hand names.
    time_limits: Mapping[str, TimeLimits] = {}  # Of the pools that have any.
    deadline_seconds: int = 0  # Of the group at hand.


class Job(NamedTuple):
    name: str
    template: Template
    warnings: tuple[str, ...]
    policy: GroupPolicy | None = None  # Set for a group, whose members all have the template.
    gang: GangMark | None = None
    held: bool = False  # It stays out of the queue until it is released.
    waits: Waits | None = None
    place: str = ""  # Where in its file a job with `waits` is.
    given_limit: str = ""  # Tells the user of a time limit that the pool gave it.


def read_pod(document: object, fleet: Fleet) -> Job:
    """Validate a Pod, which is left unchanged. Raise FieldError for the first problem."""
    pod = mapping(document, "")
    metadata, spec = mapping(pod.get("metadata"), "metadata"), mapping(pod.get("spec"), "spec")
    if exported := is_export(metadata):
        metadata, spec = without_cluster_additions(metadata, spec)
    if fleet.uploads:
        metadata = with_digest(metadata, fleet.uploads)
    review = Review(fleet.abilities, _has_image(spec))
    if review.has_image:  # No other mistake is worth fixing in a Pod that nothing here can run.
        review.need_runner("spec.containers[0]")
    review.check_keys(pod, known.POD, "")
    choice(pod.get("apiVersion"), "apiVersion", ("v1",))
    choice(pod.get("kind"), "kind", ("Pod",))
    review.check_keys(metadata, known.METADATA, "metadata")
    review.check_keys(spec, known.SPEC, "spec")
    _check_scalars(spec)
    host_ports = read_containers(spec, review)
    if not review.has_image:  # Only now is it clear that the image is absent rather than misspelt.
        review.need_runner("spec.containers[0]")
    check_pod_resources(spec, review)
    settings = read_settings(metadata.get("annotations"), fleet.pools, fleet.default_pool)
    given_limit = ""
    if settings.pool in fleet.time_limits:
        spec, given_limit = _within_time_limits(spec, settings.pool, fleet)
    if settings.files:
        _check_files(settings.files, spec, review)
    if settings.interactive:
        review.need_interactive(child("metadata.annotations", INTERACTIVE))
        if not spec["containers"][0].get("command"):
            raise FieldError("spec.containers[0].command", "an interactive job needs one, such as bash; add it")
    preset = fleet.presets.find(settings.plan) if settings.plan else None
    defaults, share = fleet.presets.default_requests, settings.gpu_share
    if share:
        _check_share(spec, preset)
        defaults = {resource: amount for resource, amount in defaults.items() if resource != GPU}
    if share == WHOLE_GPU:
        spec, share = with_preset_requests(spec, Preset("", {GPU: 1}), {}, review), 0
        metadata = metadata | {"annotations": {k: v for k, v in metadata["annotations"].items() if k != GPU_SHARE}}
    spec = with_preset_requests(spec, preset, defaults, review)
    requests = pod_requests(spec)
    if share:
        review.need_gpu_shares()
        requests = tuple(sorted([*requests, (GPU_SHARE, share)]))
    check_host_access(metadata, spec, review)
    if spec.get("priorityClassName") or spec.get("preemptionPolicy") == "PreemptLowerPriority":
        review.warnings.append(
            "priorityClassName and preemptionPolicy go to the cluster, but Berth neither orders jobs by them nor "
            f"preempts for them; to go first in the queue, set {PRIORITY}"
        )
    restart_policy, retries = _read_restarts(spec.get("restartPolicy"), settings.retries, review)
    if settings.at_most_once and (retries or restart_policy != "Never"):
        path = child("metadata.annotations", RETRIES) if settings.retries else "spec.restartPolicy"
        raise FieldError(path, "it would start the job again, but the job may run at most once; remove one of the two")

    stored_spec = {key: value for key, value in spec.items() if key not in _UNSTORED_SPEC}
    stored_spec["restartPolicy"] = restart_policy
    if exported:  # It is charged for, but the next cluster fills it in again.
        stored_spec.pop("overhead", None)
    required, preferred = read_affinity(spec.get("affinity"), review)
    if node := text(spec.get("nodeName"), "spec.nodeName"):
        # A Pod that kept its nodeName would start as soon as it was created, before its commit.
        stored_spec["affinity"] = pinned_to_node(spec.get("affinity"), node)
        required, preferred = read_affinity(stored_spec["affinity"], review)

    namespace = metadata.get("namespace")
    node_selector = read_labels(spec.get("nodeSelector"), "spec.nodeSelector")
    labels = read_job_labels(metadata.get("labels"), "metadata.labels", review)
    tolerations = read_tolerations(spec.get("tolerations"), review)
    between_pods = read_pod_rules(spec, labels, review)
    host_rules = settings.host_rules.within(fleet.host_rules.get(settings.pool))
    rules = Rules(
        pool=settings.pool,
        needs=tuple(sorted(review.needs)),
        namespace="" if namespace in (None, "") else parsed(namespace, "metadata.namespace", check_dns_label),
        labels=labels,
        cluster_selector=selector_under(preset, settings.cluster_selector, labels)
        if preset
        else settings.cluster_selector,
        plan=preset.name if preset else "",
        node_selector=tuple([Requirement(key, "In", (value,)) for key, value in node_selector]),
        required_nodes=required,
        preferred_nodes=preferred,
        tolerations=tolerations,
        host_ports=host_ports,
        pod_affinity=between_pods.affinity,
        pod_anti_affinity=between_pods.anti_affinity,
        preferred_pods=between_pods.preferred,
        spread=between_pods.spread,
        host_constraints=host_rules.constraints,
        fitness=host_rules.fitness,
        prerequisites=read_prerequisites(spec),
        runtime_class=spec.get("runtimeClassName") or "",
    )
    template = Template(
        _encode(pod, without_waits(metadata), stored_spec),
        Shape(requests, rules, _longest_stay(spec)),
        settings.priority,
        retries,
        settings.at_most_once,
    )
    name = _read_name(metadata, spec["containers"][0])
    return Job(
        name,
        template,
        tuple(review.warnings),
        gang=settings.gang,
        held=settings.held,
        waits=settings.waits,
        given_limit=given_limit,
    )


def with_resources(job: Job, before: Fields, after: Fields) -> Job | None:
    """Return what `read_pod` would if the job's only container had other amounts of the same resources.

    The Pod must have no other requests or overhead. Return None where it takes `read_pod` to tell.
    """
    template = job.template
    if job.warnings or template.shape.rules.plan:  # A default or a plan may have rewritten its requests.
        return None
    share = {resource: amount for resource, amount in template.shape.requests if resource == GPU_SHARE}
    review = Review(frozenset(), has_image=False)
    try:
        requests, limits = check_resources(after, "", review)
    except FieldError:
        return None
    if GPU in limits and GPU_SHARE.encode() in template.pod:
        return None
    old, new = (b'"resources":' + _ENCODER.encode(each) for each in (before, after))
    pod = template.pod.replace(old, new)
    if review.warnings or template.pod.count(old) != 1 or len(pod) > MAX_POD_BYTES:
        return None
    shape = msgspec.structs.replace(template.shape, requests=as_requests(limits | requests | share))
    return job._replace(template=Template(pod, shape, template.priority, template.retries, template.at_most_once))


def _longest_stay(spec: Fields) -> int:
    """Return the time limit with its grace, or 0 if there is no limit."""
    limit, grace = spec.get("activeDeadlineSeconds"), spec.get("terminationGracePeriodSeconds")
    return int(limit + (DEFAULT_GRACE_SECONDS if grace is None else grace)) if limit else 0


def _has_image(spec: Fields) -> bool:
    containers = spec.get("containers")
    return isinstance(containers, list) and any(isinstance(each, dict) and each.get("image") for each in containers)


def _check_scalars(spec: Fields) -> None:
    for key, problem in _REFUSED_SPEC.items():
        if spec.get(key) not in (None, []):
            raise FieldError(f"spec.{key}", problem)
    if spec.get("schedulerName") not in (None, "", "default-scheduler", "berth"):
        raise FieldError("spec.schedulerName", "Berth picks the node itself, so no other scheduler can; remove it")
    for key, lowest in (("activeDeadlineSeconds", 1), ("terminationGracePeriodSeconds", 0)):
        if spec.get(key) is not None:
            integer(spec[key], f"spec.{key}", lowest, _MAX_SECONDS)


def _within_time_limits(spec: Fields, pool: str, fleet: Fleet) -> tuple[Fields, str]:
    """Return the spec with the time limit that it has in the pool, and what to tell a user who stated none."""
    limits, stated = fleet.time_limits[pool], spec.get("activeDeadlineSeconds") or 0
    try:
        seconds = min(limits.for_job(stated, fleet.deadline_seconds), _MAX_SECONDS)
    except InputError as error:
        remedy = "set a shorter one, use another pool, or ask an administrator to raise its maxTimeLimitSeconds"
        raise FieldError("spec.activeDeadlineSeconds", f'in the pool "{pool}", {error}; {remedy}') from None
    if stated or seconds == fleet.deadline_seconds:  # The deadline counts from earlier, so this limit ends nothing.
        note = ""
    elif seconds == limits.greatest:
        note = f'in the pool "{pool}", a job with no time limit gets {seconds:,} s, which is the greatest allowed'
    else:
        most = f", of up to {limits.greatest:,} s" if limits.greatest else ""
        note = f'in the pool "{pool}", a job with no time limit gets {seconds:,} s; if it needs longer, set one{most}'
    return spec | {"activeDeadlineSeconds": seconds}, note


def _check_share(spec: Fields, preset: Preset | None) -> None:
    path = child("metadata.annotations", GPU_SHARE)
    if GPU in dict(pod_requests(spec)):
        raise FieldError(path, f"a job has a part of one GPU or whole ones, but this also requests {GPU}; remove one")
    if preset and preset.requests.get(GPU):
        raise FieldError(path, f'the plan "{preset.name}" requests whole GPUs; ask for no share, or use another plan')


def _check_files(files: FileSettings, spec: Fields, review: Review) -> None:
    key = UPLOAD if files.upload else KEEP if files.keep else INPUTS if files.inputs else CHECKPOINT
    review.need_files(child("metadata.annotations", key))
    if key != CHECKPOINT and spec["containers"][0].get("workingDir"):
        problem = "a job that takes or keeps files starts in a folder of its own; remove this, and use relative paths"
        raise FieldError("spec.containers[0].workingDir", problem)


def _read_restarts(value: object, retries: int | None, review: Review) -> tuple[str, int]:
    """Return the policy that the cluster gets, and how often Berth retries."""
    policy = choice(value, "spec.restartPolicy", ("Never", "OnFailure", "Always"), "Never")
    if policy == "Always":
        review.need_pod_features("spec.restartPolicy", '"Always"')
        review.warnings.append(
            f"a job with restartPolicy Always runs until it is cancelled; to retry failures only, set {RETRIES} instead"
        )
        return policy, retries or 0
    if retries is None:
        retries = ON_FAILURE_RETRIES if policy == "OnFailure" else 0
    return "Never", retries


def _read_name(metadata: Fields, container: Fields) -> str:
    for key, ending in (("name", ""), ("generateName", "-")):
        if name := text(metadata.get(key), f"metadata.{key}").rstrip(ending):
            return parsed(name, f"metadata.{key}", check_dns_name)
    command = container.get("command")
    program: str = command[0] if command else container["image"]
    name = program.rpartition("/")[2][:MAX_NAME_LENGTH]
    if not command:
        name = name.partition("@")[0].partition(":")[0]
    return name if name and name.isprintable() else "job"


def _encode(pod: Fields, metadata: Fields, spec: Fields) -> bytes:
    stored = pod | {
        "metadata": {key: value for key, value in metadata.items() if key not in _UNSTORED_METADATA},
        "spec": spec,
    }
    stored.pop("status", None)
    try:
        encoded = _ENCODER.encode(stored)
    except (ValueError, TypeError, RecursionError):
        raise FieldError("", "the Pod holds a value that JSON cannot; remove it") from None
    if len(encoded) > MAX_POD_BYTES:
        raise FieldError("", f"the job takes {len(encoded):,} bytes as JSON, and the limit is {MAX_POD_BYTES:,}")
    return encoded
