"""The contracts between Berth and its plugins. A plugin subclasses one or more of the classes here.

Every method works on all nodes at once, and must neither block nor change its arguments. Not fitting is a value
that a plugin returns; an exception is a fault.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from berth_core.errors import InputError
from berth_core.framework.node_table import Floats, Ints, Mask, Nodes
from berth_core.model import Shape


class Rejection(NamedTuple):
    """Nodes that cannot take a job, for one reason."""

    nodes: Mask  # True for each node that is rejected.
    reason: str  # Follows a count of nodes, in the plural: "are cordoned".
    remedy: str = ""  # A sentence on what would let the job use them.
    resource: str = ""  # The resource that they are short of, if that is the reason.


class QueuedJob(NamedTuple):
    id: int  # An older job has a lower one.
    priority: int
    user: str
    shape: Shape


class Candidate(NamedTuple):
    job_id: int
    shape: Shape
    cluster: str
    node: str


class Plugin:
    """Made once in each process that uses it, with its entry of `pluginsConfig`."""

    # Set this if answers depend only on `shape.rules` and on the nodes' names, labels, taints, cordon and abilities.
    # Berth then caches them until a node changes.
    static: ClassVar[bool] = False
    # Set this if answers may depend on which resources a job requests, but not on how much of them. Berth then asks
    # once for all the jobs of a batch that differ only in amounts. It is not inherited: a subclass may look at more.
    ignores_amounts: ClassVar[bool] = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.ignores_amounts = vars(cls).get("ignores_amounts", False)

    def __init__(self, config: Mapping[str, Any]) -> None:
        """Raise ValueError for a setting that cannot be used, and start-up stops with its message."""
        if config:
            raise InputError(f"it takes no settings, but was given {', '.join(config)}")

    def learn(self, shapes: Sequence[Shape], counts: Sequence[int]) -> None:
        """For a score plugin: hear how many jobs of each shape a batch had, once that batch has been scored."""


class Sort(Plugin, ABC):
    @abstractmethod
    def sort_key(self, job: QueuedJob) -> Any:
        """Return the job's place in the queue: lower goes first, and ties go to the older job."""


class SampleNodes(Plugin, ABC):
    @abstractmethod
    def choose_clusters(
        self, shape: Shape, clusters: Sequence[str], count: int, random: np.random.Generator
    ) -> Sequence[str]:
        """Return which of the clusters to ask first. `count` is how many the configuration calls for."""


class SamplingStrategy(Plugin, ABC):
    @abstractmethod
    def pick(self, eligible: Mask, count: int, random: np.random.Generator) -> Ints:
        """Return the indexes of `count` different eligible nodes, or of all if there are fewer."""


class PreFilter(Plugin, ABC):
    @abstractmethod
    def pre_filter(self, shape: Shape) -> str | None:
        """Do the work that depends on the job alone. Return a reason to reject every node, or None to go on."""


class Filter(Plugin, ABC):
    """Serves the Filter points, and the agent's CheckConflicts."""

    def applies(self, shape: Shape, nodes: Nodes) -> bool:
        """Return False where `filter` would reject nothing, so that such jobs pay nothing for this plugin."""
        return True

    @abstractmethod
    def filter(self, shape: Shape, nodes: Nodes) -> Iterable[Rejection]:
        """Say which nodes cannot take the job. A node in no rejection passes."""


class PreScore(Plugin, ABC):
    @abstractmethod
    def pre_score(self, shape: Shape, nodes: Nodes, sample: Ints) -> None:
        """See the indexes of the nodes that passed the filters, before they are scored."""


class Score(Plugin, ABC):
    @abstractmethod
    def score(self, shape: Shape, nodes: Nodes) -> Floats | float:
        """Return a number for each node, or one for all. Higher is better."""

    def normalize_scores(self, scores: Floats) -> Floats:
        """Bring the numbers of the sampled nodes into the range from 0 to 100."""
        return scores


class RoomScore(Plugin, ABC):
    """A score that depends on requests and room alone. Decision works it out again after each job of a batch.

    If an agent uses one, the Decision service must have it installed too.
    """

    # Set this if a job that names its own fitness is to be scored by that instead, with this plugin's weight.
    replaced_by_fitness: ClassVar[bool] = False

    @abstractmethod
    def score_room(self, resources: tuple[str, ...], requests: Ints, capacity: Ints, free: Ints) -> Floats:
        """Return scores from 0 to 100, with shape (jobs, nodes). Those of pairs that do not fit are ignored.

        `requests` has shape (resources, jobs); `capacity` and `free` have shape (resources, nodes).
        """


class Reserve(Plugin, ABC):
    @abstractmethod
    def reserve(self, candidate: Candidate) -> None:
        """Note that Decision has sent this candidate to be committed."""

    @abstractmethod
    def unreserve(self, candidate: Candidate) -> None:
        """Undo `reserve` for a candidate that was not used."""
