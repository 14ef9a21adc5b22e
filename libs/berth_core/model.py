"""Jobs' shapes and nodes: all that scheduling looks at.

A shape's JSON is stored in the ledger, so a new field needs a default and no field may be renamed.
"""

import functools
from collections.abc import Mapping, Sequence
from enum import IntEnum, StrEnum
from typing import Literal, NamedTuple

import msgspec

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
GPU = "nvidia.com/gpu"
GPU_SHARE = "berth/gpu-share"  # A part of one GPU, in thousandths. A job asks for this or for whole ones.
WHOLE_GPU = 1000
NO_SLOT = -1  # In place of the number under which a node's runs share one GPU.
NETWORK = "berth/network"
PORTS = "berth/ports"
POOL_LABEL = "berth/pool"
TEMPLATE_NODE_PREFIX = "(new "  # No real node's name has a bracket or a space.
VOLUME_CLAIM = "persistentVolumeClaim"
DEFAULT_PRIORITY = 50
DEFAULT_GRACE_SECONDS = 30  # From SIGTERM to SIGKILL, as in Kubernetes.
MAX_MEMBERS = 1_000_000
MAX_PRIORITY = 16_000_000

# Sorted by key, so that equal content is an equal value.
Labels = tuple[tuple[str, str], ...]
Amounts = tuple[tuple[str, int], ...]
Operator = Literal["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"]


class Ability(StrEnum):
    """A kind of job that only some clusters can run."""

    PROCESSES = "processes"  # A command with no image.
    CONTAINERS = "containers"  # An image.
    POD_FEATURES = "pod-features"  # Known fields that take a kubelet: volumes, sidecars, probes and the like.
    UNKNOWN_FIELDS = "unknown-fields"  # Fields that Berth has never heard of, which the cluster must validate.
    HOST_ACCESS = "host-access"  # A pod that could take over its node: privileged, host paths, host namespaces.
    FILES = "files"  # An upload, results or a checkpoint.
    INTERACTIVE = "interactive"  # A command that a client begins and attends, through an exec.
    GPU_SHARES = "gpu-shares"  # A part of one GPU.
    USER_ACCOUNTS = "user-accounts"  # No job needs it. A cluster that has it must know whose each process is.


class JobState(IntEnum):
    """Numbered as in the protos, and stored by number."""

    QUEUED = 1
    COMMITTING = 2
    PLACED = 3
    RUNNING = 4
    SUCCEEDED = 5
    FAILED = 6
    CANCELLED = 7


class EndReason(IntEnum):
    """Why a run ended. Numbered and explained as in the protos, and stored by number."""

    COMPLETED = 1
    FAILED = 2
    CANCELLED = 3
    TIME_LIMIT = 4
    OUT_OF_MEMORY = 5
    START_FAILED = 6
    REFUSED = 7
    RESERVATION_LOST = 8
    NODE_LOST = 9
    EVICTED = 10
    DELETED = 11
    NOT_BOUND = 12
    GROUP_FAILED = 13
    GIVEN_UP = 14
    PREEMPTED = 15
    MOVED = 16
    RESULTS_NOT_STORED = 17


class Phase(IntEnum):
    """How far a run has come in its cluster. Numbered as in the protos; it only ever grows."""

    INERT = 1
    PLACED = 2
    RUNNING = 3
    ENDED = 4
    GONE = 5  # An uncached read did not find the UID.


class Value(msgspec.Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """Immutable and quick to hash, so that it can key a cache."""


class RecordedUse(Value, frozen=True):
    """What a run used from its start to its end. None is unknown."""

    cpu_seconds: float | None = None
    peak_memory_bytes: int | None = None
    peak_gpu_memory_bytes: int | None = None
    sampled: bool = False  # CPU time and peak memory are only what samples saw.


class LiveUse(Value, frozen=True):
    """What a run uses now. None is unknown."""

    cpu_millicores: int | None = None
    memory_bytes: int | None = None
    gpu_memory_bytes: int | None = None
    problem: str = ""  # Why a figure is unknown.
    gpu_share_bytes: int | None = None  # For a share of a GPU, that share of the device's memory.
    over_gpu_share: bool = False


class RunStatus(Value, frozen=True):
    """What a cluster says of a run. Times are seconds since 1970, and 0 where unknown."""

    phase: Phase
    reason: EndReason | None = None
    exit_code: int | None = None
    message: str = ""
    started_at: float = 0.0
    ended_at: float = 0.0
    node: str = ""  # Where it was bound, if it was reserved on a template node.
    use: RecordedUse | None = None  # Once it has ended.
    failed_containers: tuple[tuple[str, int], ...] = ()  # With their exit codes, by name, if the job has several.


class RunReport(NamedTuple):
    """Runs that have the same status."""

    status: RunStatus
    job_ids: Sequence[int]
    uids: Sequence[str]


class Requirement(Value, frozen=True):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()


# Every requirement must hold, so an empty selector matches everything.
Selector = tuple[Requirement, ...]


class NodeTerm(Value, frozen=True):
    """One node affinity term. An empty one matches no node."""

    labels: Selector = ()
    names: Selector = ()  # matchFields on metadata.name.
    weight: int = 0  # From 1 to 100 in a preferred term.


class Taint(Value, frozen=True):
    key: str
    value: str
    effect: str

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Value, frozen=True):
    key: str = ""
    operator: Literal["Equal", "Exists"] = "Equal"
    value: str = ""
    effect: str = ""


class HostPort(Value, frozen=True):
    port: int
    protocol: str = "TCP"
    ip: str = "0.0.0.0"


class PodTerm(Value, frozen=True):
    """One pod affinity or anti-affinity term. Keys of matchLabelKeys are already part of the selector."""

    topology_key: str
    selector: Selector | None = None  # None matches no pod.
    # With neither of these, the term looks in its own pod's namespace.
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None
    weight: int = 0  # In a preferred term: from 1 to 100, or from -1 to -100 for anti-affinity.


class Spread(Value, frozen=True):
    """One topology spread constraint. Keys of matchLabelKeys are already part of the selector."""

    topology_key: str
    max_skew: int
    selector: Selector | None = None  # None matches no pod.
    required: bool = True  # DoNotSchedule.
    min_domains: int = 1
    honour_affinity: bool = True
    honour_taints: bool = False


ConstraintKind = Literal["HostAttrValue", "UniqueHostAttr", "ExclusiveHost", "BalancedHostAttr"]


class HostConstraint(Value, frozen=True):
    kind: ConstraintKind
    attribute: str = ""  # A label of nodes. Empty stands for the host's name.
    value: str = ""  # HostAttrValue.
    set_name: str = ""  # UniqueHostAttr and BalancedHostAttr. Naming a set makes a task one of its members.
    expected: int = 0  # BalancedHostAttr: how many values there should be. With 0, as many as the hosts have.
    soft: bool = False


class Fitness(Value, frozen=True):
    """How full a host would be, as the mean over some resources. Spreading prefers the emptiest."""

    resources: tuple[str, ...] = (CPU, MEMORY)
    spread: bool = False


class Rules(Value, frozen=True):
    """All that decides where a job may go, apart from its requests."""

    pool: str = ""
    needs: tuple[Ability, ...] = ()
    namespace: str = ""  # Empty leaves the choice to the cluster.
    labels: Labels = ()
    cluster_selector: Selector = ()
    node_selector: Selector = ()
    required_nodes: tuple[NodeTerm, ...] | None = None  # Any one must match. None sets no rule.
    preferred_nodes: tuple[NodeTerm, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    pod_affinity: tuple[PodTerm, ...] = ()
    pod_anti_affinity: tuple[PodTerm, ...] = ()
    preferred_pods: tuple[PodTerm, ...] = ()
    spread: tuple[Spread, ...] = ()
    host_constraints: tuple[HostConstraint, ...] = ()
    fitness: Fitness | None = None
    user: str = ""  # Set where a cluster may map it: to a namespace for an image, or to a Unix account.
    terminating: bool = False  # Of a resident that is being deleted, which topology spread does not count.
    plan: str = ""  # A job under a plan tries the most allocatable cluster first.
    # The kind and name of each claim, disk and gate for which the cluster's own scheduler must bind the pod.
    prerequisites: tuple[tuple[str, str], ...] = ()
    runtime_class: str = ""  # Admission adds its overhead, selector and tolerations.


class Shape(Value, frozen=True):
    """Jobs of one shape can take each other's place, so they are sampled together."""

    # CPU in millicores and the rest in whole units. Holds one `pods` slot, and no zeros.
    requests: Amounts
    rules: Rules = Rules()
    seconds: int = 0  # The longest that a run holds its room: its time limit with its grace. 0 is no limit.

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


class _ShapeParts(msgspec.Struct, gc=False):
    requests: Amounts
    rules: msgspec.Raw = msgspec.Raw(b"{}")
    seconds: int = 0


_SHAPE_PARTS = msgspec.json.Decoder(_ShapeParts)


@functools.lru_cache(maxsize=4096)
def decode_shape(encoded: bytes) -> Shape:
    parts = _SHAPE_PARTS.decode(encoded)
    return Shape(parts.requests, _decode_rules(bytes(parts.rules)), parts.seconds)


@functools.lru_cache(maxsize=1024)
def _decode_rules(encoded: bytes) -> Rules:
    """Shapes mostly differ in requests alone. If they share their rules, look-ups by those compare no fields."""
    return msgspec.json.decode(encoded, type=Rules)


class Hold(Value, frozen=True):
    """Room on a node that is kept for one job, even while others still use it."""

    job_id: int
    holder_id: int  # The job's gang, or the job itself.
    node: str
    shape: Shape
    lends: bool = False  # Other jobs may use the room if that does not put off the holder's start.


# The troubles that last. On a silent node, what was last heard of a run may no longer be true.
OUT_OF_CONTACT, NOT_READY, DISABLED = "out of contact", "not ready", "disabled for a time"
SILENCES = (OUT_OF_CONTACT, NOT_READY)


class Node(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """A machine, without its load. Nodes may share their mappings, so nothing may change one."""

    name: str
    capacity: Mapping[str, int]  # What it can allocate, `pods` slots included.
    labels: Mapping[str, str] = {}
    taints: tuple[Taint, ...] = ()
    cordoned: bool = False
    abilities: frozenset[Ability] = frozenset()
    users: frozenset[str] | None = None  # Whose jobs it has a Unix account for. None means everybody's.
    trouble: str = ""  # Why it takes no jobs for now, to follow a count of nodes: "are not ready".


class Template(Value, frozen=True):
    """A validated job without its name. Jobs with equal templates share one row of the ledger."""

    pod: bytes  # The Pod as JSON, with defaults filled in and no name.
    shape: Shape
    priority: int = DEFAULT_PRIORITY
    retries: int = 0
    at_most_once: bool = False


class FailureRule(Value, frozen=True):
    """A rule of podFailurePolicy. Without exit codes, it is about the condition DisruptionTarget."""

    action: str  # FailJob, FailIndex, Ignore or Count.
    exit_codes: tuple[int, ...] = ()
    not_in: bool = False
    container: str = ""  # Empty for any.


class SuccessRule(Value, frozen=True):
    """A rule of successPolicy: `count` of the indexes in the `ranges` have succeeded."""

    ranges: tuple[tuple[int, int], ...]  # Each has its first and its last index. In ascending order.
    count: int


class Axis(Value, frozen=True):
    """One key of a grid, or several whose values change together."""

    keys: tuple[str, ...]
    length: int


class Grid(Value, frozen=True):
    axes: tuple[Axis, ...]
    pieces: tuple[bytes, ...] = ()  # The values, on their way to the ledger. It stores them apart from the policy.


class GroupPolicy(Value, frozen=True):
    """How a group runs its members, whose own retries are their template's. Stored in the ledger as JSON."""

    size: int
    parallelism: int  # From 1 to size.
    indexed: bool = False
    max_failed_runs: int | None = None  # backoffLimit.
    max_failed_members: int | None = None  # maxFailedIndexes.
    deadline_seconds: int = 0
    one_success_is_enough: bool = False  # A work queue: after it, failures are neither retried nor held against it.
    gang: bool = False  # Its members start together or not at all, and are retried and preempted together.
    topology_key: str = ""  # A gang's nodes all have one value of this label.
    grid: Grid | None = None
    failure_rules: tuple[FailureRule, ...] = ()
    success_rules: tuple[SuccessRule, ...] = ()
