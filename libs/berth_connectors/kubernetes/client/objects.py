"""The few parts of a pod that Berth follows. Decoding skips the rest, which is most of it."""

from datetime import datetime

import msgspec

# Not "berth/", where the job parser refuses unknown keys: an export of one of these pods must be a valid job.
MARK_PREFIX = "run.berth/"
CLUSTER_LABEL = MARK_PREFIX + "cluster"
JOB_ID = MARK_PREFIX + "job-id"
NODE = MARK_PREFIX + "node"
SHAPE = MARK_PREFIX + "shape"
POD_NAME = MARK_PREFIX + "pod-name"  # Tells Berth's pod from a copy that someone made of it.
GANG = MARK_PREFIX + "gang"  # The name of the gang's ConfigMap.
GANG_RANK = MARK_PREFIX + "gang-rank"
GANG_SIZE = MARK_PREFIX + "gang-size"
GANG_ADDRESS = MARK_PREFIX + "gang-address"
STOPPED = MARK_PREFIX + "stopped"  # Tells a later agent that the deletion was Berth's.
FILES = MARK_PREFIX + "files"  # Only on a pod that has the file containers.
GPU_SLOT = MARK_PREFIX + "gpu-slot"  # On a sharer and on a reservation pod.
GPU_RESERVATION = MARK_PREFIX + "gpu-reservation"  # The namespace, name and UID of a sharer's reservation pod.
GPU_MAP = MARK_PREFIX + "gpu-map"  # The name of a sharer's ConfigMap.
GPU_DEVICE = MARK_PREFIX + "gpu-device"  # Once that exists.
RESERVATION_NAME = MARK_PREFIX + "reservation-name"  # As POD_NAME, for a reservation pod.
GATE = MARK_PREFIX + "reserved"
NO_SCHEDULER = "berth-reserved"
# The first is an init container, which waits for the run's files. The second keeps the pod until they are fetched.
FILE_CONTAINERS = FETCHER, WAITER = "berth-fetch", "berth-wait"
# Node autoscalers evict pods to empty a node. Each of these tells one of them not to.
NOT_TO_BE_EVICTED = {"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}


class Part(msgspec.Struct, frozen=True, rename="camel", gc=False):
    pass


class Owner(Part, frozen=True):
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False


class Metadata(Part, frozen=True):
    name: str
    uid: str
    namespace: str = ""
    resource_version: str = ""
    generation: int = 0
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    deletion_timestamp: datetime | None = None  # When the grace period ends.
    deletion_grace_period_seconds: int | None = None
    owner_references: tuple[Owner, ...] = ()


class Condition(Part, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""


class Container(Part, frozen=True):
    name: str = ""
    image: str = ""
    restart_policy: str = ""


class Spec(Part, frozen=True):
    node_name: str = ""
    scheduler_name: str = ""
    scheduling_gates: tuple[dict[str, str], ...] = ()
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    termination_grace_period_seconds: int = 30
    host_network: bool = False
    restart_policy: str = ""


class StateDetails(Part, frozen=True):
    reason: str = ""
    message: str = ""
    exit_code: int = 0
    started_at: datetime | None = None
    finished_at: datetime | None = None


class ContainerState(Part, frozen=True):
    waiting: StateDetails | None = None
    running: StateDetails | None = None
    terminated: StateDetails | None = None


class ContainerStatus(Part, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()

    @property
    def has_started(self) -> bool:
        ended = self.state.terminated or self.last_state.terminated
        return bool(self.state.running or (ended and ended.reason != "ContainerStatusUnknown"))


class Status(Part, frozen=True):
    phase: str = ""
    reason: str = ""
    message: str = ""
    nominated_node_name: str = ""
    start_time: datetime | None = None
    pod_ip: str = msgspec.field(default="", name="podIP")
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Part, frozen=True):
    metadata: Metadata
    spec: Spec = Spec()
    status: Status = Status()

    @property
    def path(self) -> str:
        return pod_path(self.metadata.namespace, self.metadata.name)

    @property
    def is_terminal(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def is_gated(self) -> bool:
        return {"name": GATE} in self.spec.scheduling_gates

    @property
    def is_inert(self) -> bool:
        return not self.spec.node_name and (self.spec.scheduler_name == NO_SCHEDULER or self.is_gated)

    @property
    def is_as_good_as_deleted(self) -> bool:
        """Only a finalizer can be keeping it. It will never be bound, and nobody waits for its kubelet."""
        return self.metadata.deletion_timestamp is not None and not self.metadata.deletion_grace_period_seconds

    @property
    def container_statuses(self) -> tuple[ContainerStatus, ...]:
        """Without those of the file containers."""
        statuses = self.status.init_container_statuses + self.status.container_statuses
        if FILES in self.metadata.annotations:
            return tuple(each for each in statuses if each.name not in FILE_CONTAINERS)
        return statuses

    @property
    def file_containers(self) -> list[str]:
        if FILES not in self.metadata.annotations:
            return []
        return [each.name for each in self.spec.init_containers + self.spec.containers if each.name in FILE_CONTAINERS]

    def condition(self, kind: str, status: str) -> Condition | None:
        return next((each for each in self.status.conditions if each.type == kind and each.status == status), None)


decode_pod = msgspec.json.Decoder(Pod).decode


def pod_path(namespace: str, name: str) -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}"
