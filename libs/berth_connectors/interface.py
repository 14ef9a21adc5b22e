"""What the agent needs of a cluster. tests/support/connector_contract.py holds every connector to it."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence, Set
from enum import IntEnum
from typing import NamedTuple, Protocol

from berth_api.v1.run_logs_pb2 import LOG_STATE_COMPLETE, LogQuery, RunLog
from berth_connectors.exec.session import Session
from berth_connectors.files.route import StoreRoute, no_store
from berth_connectors.workloads import Workloads
from berth_core.errors import RefusedError
from berth_core.model import NO_SLOT, Ability, LiveUse, Node, NodeTerm, RunStatus, Shape
from berth_runtime.doctor.report import Check

# Holds `Launch.completion_index` in a run's environment. As in Kubernetes, a pod's own value for it wins.
INDEX_VARIABLE = "JOB_COMPLETION_INDEX"
SHARE_VARIABLE = "BERTH_GPU_SHARE"  # Such as 0.25. A pod may not set it.
THREADS_VARIABLE = "OMP_NUM_THREADS"  # Without it, numeric libraries start a thread for each core of the node.
MOST_GPUS_LISTED = 256  # Of one node.
LEAST_SHM_BYTES = 64 * 2**20  # The size that container runtimes give /dev/shm.


class RunTemplate(NamedTuple):
    """What many runs have in common. Equal ones are often the same object."""

    shape: Shape
    pod: bytes  # `Template.pod`.
    user: str


class GangPlace(NamedTuple):
    """A run's part in a gang. `berth_connectors.gangs` names the variables that tell it to the run.

    All the members come in one call of `create`, by rank. The first `start` has them all, but a repeat, such as after a
    crash, may bring any of them. If one ends, the connector leaves it to the caller to stop the others.
    """

    gang_id: int
    rank: int
    size: int


class RunFacts(NamedTuple):
    """What a run is told of its job's history and group."""

    number: int = 1
    group_size: int = 0
    group_deadline: float = 0.0

    def variables(self, time_limit: float | None) -> dict[str, str]:
        """A pod's own values win. The time limit counts from a start that is yet to come, so the deadline is early."""
        variables = {"BERTH_RUN_NUMBER": str(self.number)}
        if self.group_size:
            variables["BERTH_GROUP_SIZE"] = str(self.group_size)
        if deadlines := [each for each in (self.group_deadline, time_limit and time.time() + time_limit) if each]:
            variables["BERTH_DEADLINE"] = str(int(min(deadlines)))
        return variables


class Launch(NamedTuple):
    """A run to create."""

    key: str  # Unique for all time; lower-case letters, digits and dashes, up to 48 characters.
    job_id: int
    job_name: str
    node: str
    template: RunTemplate
    completion_index: int = -1  # From 0 for a member of an indexed group.
    gang: GangPlace | None = None
    # Set if `node` is a template node. The cluster then picks a node that meets one of these, and the status names it.
    node_terms: tuple[NodeTerm, ...] = ()
    # For a share of a GPU. Runs on one node with the same slot get the same device, which nothing else has.
    gpu_slot: int = NO_SLOT
    facts: RunFacts = RunFacts()


class RefusalKind(IntEnum):
    """Numbered and explained as in the protos."""

    CONFLICT = 1
    WAIT = 2
    REJECTED = 3
    BUSY = 4


class Refusal(NamedTuple):
    kind: RefusalKind
    message: str


class FoundRun(NamedTuple):
    """A run that an earlier incarnation of the agent created and did not forget."""

    uid: str
    job_id: int
    node: str
    shape: Shape
    status: RunStatus
    gpu_slot: int = NO_SLOT


class GpuUse(NamedTuple):
    """One device of a node."""

    id: str  # Its number or UUID, or "" if that is not known.
    used: int = 0  # In thousandths, so WHOLE_GPU if one run has it.
    shared: bool = False


class Resident(NamedTuple):
    """Something that holds room on a node."""

    key: str  # A run's UID, or any other id that is unique in the cluster.
    node: str
    shape: Shape


class ClusterEvents(Protocol):
    """How a connector tells the agent what it sees. Call these on the event loop; none of them blocks."""

    def nodes_changed(self, nodes: Sequence[Node]) -> None:
        """These nodes are new, or differ from before."""

    def nodes_removed(self, names: Sequence[str]) -> None: ...

    def runs_found(self, runs: Sequence[FoundRun]) -> None:
        """These runs exist although no `create` of this incarnation returned them. Inert ones expire in time."""

    def runs_changed(self, statuses: Mapping[str, RunStatus]) -> None:
        """These runs, by UID, have moved on. What a method has returned need not be told again."""

    def residents_changed(self, residents: Sequence[Resident]) -> None:
        """Pods that others placed are new or differ, or the cluster has changed what one of Berth's runs takes."""

    def residents_removed(self, keys: Sequence[str]) -> None:
        """Pods that others placed hold no room any more."""

    def namespaces_changed(self, labels: Mapping[str, Mapping[str, str]]) -> None:
        """These are now all the namespaces, each with its labels."""

    def volumes_changed(self, affinities: Mapping[tuple[str, str], tuple[NodeTerm, ...]]) -> None:
        """These are now all the claims, by namespace and name, whose volumes only some nodes can reach."""

    def admission_changed(self) -> None:
        """`admit` may now take a shape that it turned away before."""

    def staleness_changed(self, reason: str) -> None:
        """The view of the cluster cannot be trusted for this reason, or can again if it is empty."""


class Connector(ABC):
    """An adapter to one kind of cluster.

    Methods take batches and may overlap, even for one UID. Each change is durable before it is returned or told.
    The agent never cancels a call, except `read_log` and `exec`. An exception settles nothing: the agent asks again.
    A connector does not check room; the agent has.
    """

    # The kinds of job that this kind of cluster can ever run.
    abilities: frozenset[Ability]
    # False if its runs never write anything, so that there are no logs to store.
    has_output = True
    # Names the place where the runs are kept, and is the same in each incarnation with the same runs. Set by `open`.
    store_id: str
    # Only where the cluster has pods and budgets of its own. Set by `open`.
    workloads: Workloads | None = None
    # How its runs' files travel. The agent sets it before `open`.
    store_route: StoreRoute = staticmethod(no_store)

    @abstractmethod
    async def open(self, events: ClusterEvents) -> None:
        """Tell every node and every run that is not forgotten, then return, and go on telling changes.

        Raises InputError for a cause that the operator must mend.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let go of the cluster. Runs go on."""

    async def check_rights(self) -> list[Check]:
        """Say whether the cluster lets the agent do what it must, where a cluster grants rights. Change nothing."""
        return []

    async def check_mps(self) -> list[Check]:
        """Say whether the nodes that are set to enforce shares of GPUs can."""
        return []

    def gpus_of(self, node: str) -> Sequence[GpuUse]:
        """List the node's devices of which the connector knows, and at least the shared ones. Only for listings.

        The agent counts the rest as whole or free, with no ids.
        """
        return ()

    def admit(self, shape: Shape) -> Shape | str:
        """Return a shape as this cluster will see it, such as in its namespace, or why it cannot go here for now.

        Called for every shape of every sample and reservation, so it must be quick. Launches carry what it returns.
        """
        return shape

    @abstractmethod
    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        """Make an inert object for each, and return its UID, which is never reused. A key is given only once."""

    @abstractmethod
    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        """Start each object that is inert, atomically and once, and return the status of all. Never create one.

        An unknown UID is GONE. INERT means that the outcome is not known yet. A run that its node turns away
        ends as REFUSED.
        """

    @abstractmethod
    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        """Delete each object that is still inert, which makes it GONE, and return the status of all."""

    @abstractmethod
    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        """Like `abort`, but also ask started runs to stop, without waiting.

        Those get their grace period, and end as CANCELLED whatever their exit code.
        """

    async def stop_for_moves(self, uids: Sequence[str], moved: Set[str]) -> list[RunStatus]:
        """Like `stop`, but those that are `moved` go on running for as long as a disruption budget needs them."""
        return await self.stop(uids)

    @abstractmethod
    async def forget(self, uids: Sequence[str]) -> None:
        """Drop these ended runs, whose results are in the ledger. Their logs stay readable."""

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        """Say what those of the runs that are running use now, within three seconds whatever a node does."""
        return dict.fromkeys(uids, LiveUse(problem="this kind of cluster measures nothing"))

    async def exec(self, uid: str, session: Session) -> int:
        """Run a command inside a running run, and return its exit code once all its output is sent.

        Cancelling the call hangs the command up. RefusedError and UnavailableError say why there is no exit code.
        """
        raise RefusedError("NO_PROCESSES", "its cluster is simulated, and has no real processes.")

    @abstractmethod
    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        """Yield the run's output from a byte offset, up to what there is or, with `follow`, until the run ends.

        A run with no log, such as an unknown one, yields nothing. Pieces are at most 256 KiB. If the log is out of
        reach, raise UnavailableError for a live run, and NotFoundError for one that has ended.
        """

    async def collect_logs(self, query: LogQuery, seconds: float) -> list[RunLog]:
        """Answer for each run, and wait no longer than this for a node. A connector with output overrides it."""
        return [RunLog(state=LOG_STATE_COMPLETE, size=0)] * len(query.uids)
