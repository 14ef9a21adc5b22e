"""Validates the jobs of one SubmitJobs call."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from berth_api.v1 import job_pb2, submit_pb2
from berth_core.error_text import describe, shorten
from berth_core.errors import InputError
from berth_core.jobspec.fields import FieldError
from berth_core.jobspec.file_limits import MAX_JOBS as MAX_JOBS
from berth_core.jobspec.file_limits import TOO_MANY_JOBS
from berth_core.jobspec.files import HAS_INPUTS
from berth_core.jobspec.gangs import GangCollector
from berth_core.jobspec.manifest import read_manifest_in_steps
from berth_core.jobspec.pod import MAX_NAME_LENGTH, MAX_POD_BYTES, Fleet, Job
from berth_core.jobspec.presets import Presets
from berth_core.lifecycle.time_limits import TimeLimits
from berth_core.model import MAX_MEMBERS, Ability, GroupPolicy, Template
from berth_core.syntax.host_rules import HostRules
from berth_core.syntax.steps import Steps, finish
from berth_submit.intake.dependencies import DependencyCollector, Resolved
from berth_submit.intake.typed_jobs import TypedReader, check_size, read_typed, read_typed_grid, read_typed_group

MAX_REQUEST_BYTES = 16 * 2**20
MAX_REQUEST_ID_LENGTH = 128
MAX_WARNINGS = 20

# YAML aliases let a small request stand for far more than it holds.
_MAX_STORED_BYTES = 4 * MAX_REQUEST_BYTES
_MAX_CACHED_TEMPLATES = 4096
_MAX_CACHED_BYTES = 4 * 2**20
_ONE_CLIENT = "an interactive job has one client, so it cannot be a sweep or a gang; make it a single job"
_REQUESTS_NOTHING = "a job requests no resources, so a busy node may get it; set resources.requests, such as cpu: 1"
_JOBS_PER_STEP = 128


class Accepted(NamedTuple):
    names: list[str]
    templates: list[Template]  # One for each name. Equal templates are the same object.
    warnings: list[str]
    groups: dict[int, GroupPolicy]  # By position in `names`.
    members: dict[int, list[tuple[str, Template]]]  # The same, for gangs of Pods.
    held: set[int]  # Positions.
    waits: Resolved


class Intake:
    """Safe to call from several threads: at worst, a race validates a template twice or miscounts the cache."""

    def __init__(
        self,
        pools: Sequence[str],
        default_pool: str,
        presets: Presets | None = None,
        host_rules: Mapping[str, HostRules] | None = None,
        time_limits: Mapping[str, TimeLimits] | None = None,
    ) -> None:
        self._fleet = Fleet(
            tuple(pools),
            default_pool,
            frozenset(),
            presets or Presets(),
            host_rules or {},
            time_limits=time_limits or {},
        )
        self._cache: dict[bytes, Job] = {}
        self._cached_bytes = 0

    def read(self, request: submit_pb2.SubmitJobsRequest, abilities: frozenset[Ability]) -> Accepted:
        """Return every job of the request, typed ones first, or raise InputError for the first that is refused."""
        finish(check_limits(request, request.ByteSize()))
        return finish(self.read_in_steps(request, abilities))

    def read_in_steps(self, request: submit_pb2.SubmitJobsRequest, abilities: frozenset[Ability]) -> Steps[Accepted]:
        """The work of `read`, for a request that has passed `check_limits`."""
        fleet, batch = self._fleet._replace(abilities=abilities), _Batch()
        yield from self._add_typed(request.jobs, fleet, batch)
        for number, manifest in enumerate(request.manifests, 1):
            filename = _printable(manifest.filename) or f"manifest {number}"
            for job in read_manifest_in_steps(manifest.content, filename, fleet._replace(uploads=manifest.uploads)):
                yield
                if job is None:
                    continue
                batch.add(job, filename)
                asks_only_for_a_slot = len(job.template.shape.requests) == 1
                for warning in (*job.warnings, _REQUESTS_NOTHING) if asks_only_for_a_slot else job.warnings:
                    batch.warn(f"{filename}: {warning}")
                if job.given_limit:
                    batch.warn(f"{filename}: {job.given_limit}")
        return (yield from batch.finish())

    def _add_typed(self, specs: Sequence[job_pb2.JobSpec], fleet: Fleet, batch: "_Batch") -> Steps[None]:
        seen: dict[bytes | tuple[bytes, int], Job] = {}
        reader = TypedReader(fleet)
        for index, spec in enumerate(specs):
            if index % _JOBS_PER_STEP == _JOBS_PER_STEP - 1:
                yield
            name = spec.name
            template = _with_inputs(spec.template) if spec.inputs else spec.template
            key = template.SerializeToString(deterministic=True)
            try:
                if len(name) > MAX_NAME_LENGTH or not name.isprintable():
                    raise FieldError("name", f"use up to {MAX_NAME_LENGTH} printable characters on one line")
                deadline = spec.group.deadline_seconds if fleet.time_limits else 0
                variant = (key, deadline) if deadline else key
                found = seen.get(variant)
                if found is None:
                    if index:
                        yield
                    if deadline:
                        job = read_typed(template, fleet._replace(deadline_seconds=deadline))
                    else:
                        job = self._read_cached(key, template, reader)
                    found = seen[variant] = job._replace(template=batch.share(job.template))
                    for warning in job.warnings:
                        batch.warn(warning)
                    if job.given_limit:
                        batch.warn(job.given_limit)
                if spec.HasField("group"):
                    if Ability.INTERACTIVE in found.template.shape.rules.needs:
                        raise FieldError("group", _ONE_CLIENT)
                    grid = None
                    if spec.group.grid:
                        grid = yield from read_typed_grid(spec.group, found.template.pod, batch.warn)
                    batch.plan_next(read_typed_group(spec.group, grid))
            except FieldError as error:
                raise InputError(_locate(error, name, index if len(specs) > 1 else None)) from None
            if spec.hold or found.held:
                batch.held.add(index)
            if spec.dependencies or spec.inputs or found.waits:
                batch.waits.add(index, _place(name, index if len(specs) > 1 else None), found.waits, spec)
            batch.names.append(name or found.name)
            batch.templates.append(found.template)

    def _read_cached(self, key: bytes, template: job_pb2.JobTemplate, reader: TypedReader) -> Job:
        job = self._cache.get(key)
        # The fleet may have lost an ability since the template was cached.
        if job is None or not reader.fleet.abilities.issuperset(job.template.shape.rules.needs):
            job = reader.read(template)
            if len(self._cache) >= _MAX_CACHED_TEMPLATES or self._cached_bytes >= _MAX_CACHED_BYTES:
                self._cache, self._cached_bytes = {}, 0
            self._cache[key] = job
            self._cached_bytes += len(key) + len(job.template.pod)
        return job


class _Batch:
    """What has been accepted of one request so far."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.templates: list[Template] = []
        self.warnings: list[str] = []
        self.groups: dict[int, GroupPolicy] = {}
        self.held: set[int] = set()
        self.waits = DependencyCollector(self.names, self.groups)
        self._members = 0
        self._gangs = GangCollector()
        self._pod_gangs: dict[int, str] = {}  # Their names, by position.
        self._later_pods = 0  # Those that joined a gang, and so have no position.
        self._distinct: dict[Template, Template] = {}
        self._stored_bytes = 0

    def add(self, job: Job, filename: str) -> None:
        """Add a job of a file. A gang of Pods takes the position of its first."""
        if len(self.names) + self._later_pods == MAX_JOBS:
            raise InputError(TOO_MANY_JOBS)
        name, template, plan = job.name, self.share(job.template), job.policy
        if (job.gang or plan) and Ability.INTERACTIVE in template.shape.rules.needs:
            raise InputError(f"{filename}: {_ONE_CLIENT}")
        if job.gang:
            try:
                plan = self._gangs.add(job._replace(template=template))
            except InputError as error:
                raise InputError(f"{filename}: {error}") from None
            if plan is None:
                self._later_pods += 1
                return
            if job.policy is None:
                name = self._pod_gangs[len(self.names)] = job.gang.name
        if plan is not None:
            self.plan_next(plan)
        if job.held:
            self.held.add(len(self.names))
        if job.waits:
            self.waits.add(len(self.names), f"{job.place}, job {describe(name)}", job.waits)
        self.names.append(name)
        self.templates.append(template)

    def finish(self) -> Steps[Accepted]:
        self._gangs.check_complete()
        members = {
            position: [(pod.name, pod.template) for pod in self._gangs.pods[name]]
            for position, name in self._pod_gangs.items()
        }
        waits = yield from self.waits.resolve(
            {pod.name: gang for gang, pods in self._gangs.pods.items() for pod in pods}
        )
        return Accepted(self.names, self.templates, self.warnings, self.groups, members, self.held, waits)

    def share(self, template: Template) -> Template:
        """Return the first template of the batch that equals this one."""
        first = self._distinct.setdefault(template, template)
        if first is template:
            self._count_bytes(len(template.pod))
        return first

    def _count_bytes(self, size: int) -> None:
        self._stored_bytes += size
        if self._stored_bytes > _MAX_STORED_BYTES:
            raise InputError(f"the jobs take more than {_MAX_STORED_BYTES >> 20} MiB; submit them in several parts")

    def plan_next(self, plan: GroupPolicy) -> None:
        """Make a group of the job whose name is added next."""
        self._members += plan.size
        if self._members > MAX_MEMBERS:
            raise InputError(f"the groups have more than {MAX_MEMBERS:,} members in all; submit them in several parts")
        if plan.grid:
            self._count_bytes(sum(map(len, plan.grid.pieces)))
        self.groups[len(self.names)] = plan

    def warn(self, warning: str) -> None:
        if len(self.warnings) < MAX_WARNINGS and warning not in self.warnings:
            self.warnings.append(warning)


def check_limits(request: submit_pb2.SubmitJobsRequest, size: int) -> Steps[None]:
    """Refuse what can be told from counts and sizes alone. `size` is the request's, in bytes."""
    if not request.jobs and not request.manifests:
        raise InputError("the request has no jobs; add a job or a manifest")
    if len(request.jobs) + len(request.manifests) > MAX_JOBS:
        raise InputError(TOO_MANY_JOBS)
    if len(request.request_id) > MAX_REQUEST_ID_LENGTH or not request.request_id.isprintable():
        raise InputError(f"the request id cannot be used; write up to {MAX_REQUEST_ID_LENGTH} printable characters")
    if size > MAX_REQUEST_BYTES:
        raise InputError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB; submit its jobs in several parts")
    for index, spec in enumerate(request.jobs if size > MAX_POD_BYTES else ()):
        try:
            check_size(spec.template)
        except FieldError as error:
            raise InputError(_locate(error, spec.name, index if len(request.jobs) > 1 else None)) from None
        yield


def _printable(filename: str) -> str:
    """Unlike `shorten` alone, this keeps a long path whole."""
    return filename if len(filename) <= 4096 and filename.isprintable() else shorten(filename)


def _with_inputs(template: job_pb2.JobTemplate) -> job_pb2.JobTemplate:
    marked = job_pb2.JobTemplate()
    marked.CopyFrom(template)
    marked.annotations[HAS_INPUTS] = "true"
    return marked


def _place(name: str, index: int | None) -> str:
    return ", ".join(filter(None, ("" if index is None else f"jobs[{index}]", name and f"job {describe(name)}")))


def _locate(error: FieldError, name: str, index: int | None) -> str:
    places = [_place(name, index), error.path]
    return ": ".join(filter(None, (", ".join(filter(None, places)), error.problem)))
