"""What the agent needs of a cluster that has pods and disruption budgets of its own, as Kubernetes does."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from berth_core.model import Shape


class WorkloadPod(NamedTuple):
    """A pod that is not one of Berth's runs, but names Berth as its scheduler. Once bound, it is also a resident."""

    uid: str
    name: str  # "NAMESPACE/NAME".
    workload: str  # For people, such as "Deployment shop/web".
    lineage: str  # Equal for a pod and whatever replaces it.
    node: str  # Empty until it is bound.
    shape: Shape  # With all its rules and its pool, unlike the resident's.
    ready: bool = False
    leaving: bool = False
    fixed: str = ""  # Why no plan may move it, if none may.
    obstacle: str = ""  # Why Berth cannot choose a node for it, if it cannot.
    priority: int = 0


class FixedPod(NamedTuple):
    """A resident that no plan may move."""

    uid: str
    name: str
    node: str
    reason: str
    part_of_node: bool = False  # Like a DaemonSet's, it comes and goes with its node, which is empty without it.


class Budget(NamedTuple):
    name: str  # For people, such as "PodDisruptionBudget shop/web".
    allowed: int  # How many more of its pods may be disrupted now.
    healthy: int
    desired: int  # How many must stay healthy.
    expected: int
    uids: tuple[str, ...]  # The runs and workload pods that it covers.


class Denial(NamedTuple):
    """Why a pod was not evicted."""

    message: str
    passing: bool = False  # Asking again may help.
    budget: str = ""  # The name of the budget that refused, if one did.


class Workloads(ABC):
    """A method that cannot reach the cluster raises UnavailableError."""

    # By UID, without those that have ended. Read these, and never write to them.
    pods: Mapping[str, WorkloadPod]
    unbound: Mapping[str, WorkloadPod]  # Those of `pods` that wait for a node, the oldest first.
    on_change: Callable[[], None]  # Called after either has changed.

    @abstractmethod
    def fixed(self) -> list[FixedPod]:
        """Return every resident that is neither a run, nor movable, nor already leaving."""

    @abstractmethod
    async def budgets(self) -> list[Budget]:
        """Read the budgets that cover a run or a workload pod. Raises InputError if the agent may not."""

    @abstractmethod
    async def bind(self, uid: str, node: str) -> str:
        """Bind a pod, or return why the cluster forbids that. Only `pods` tells for sure where the pod went."""

    @abstractmethod
    async def explain(self, uid: str, message: str) -> None:
        """Tell a pod's owner why it has no node."""

    @abstractmethod
    async def evict(self, uids: Sequence[str], *, dry_run: bool = False) -> dict[str, Denial]:
        """Ask workload pods or runs to leave if their budgets allow, and return the denials by UID.

        A run that leaves this way ends as one that was stopped.
        """
