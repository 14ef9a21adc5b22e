"""What a simulation is given, and what it yields. All times are seconds on one clock, which may begin anywhere."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from berth_core.framework.interface import SamplingStrategy, Sort
from berth_core.model import DEFAULT_PRIORITY, Node, NodeTerm, Shape
from berth_core.placement.pipeline import Pipeline
from berth_core.queue.backoff import SchedulingKey
from berth_core.queue.fair_share import Policy
from berth_core.queue.past_usage import PastUsage


class Job(NamedTuple):
    """A single job, or a whole gang. Its time limit is in its shapes."""

    id: int  # Positive. Of two jobs that rank alike, the lower goes first.
    user: str
    key: SchedulingKey
    arrival: float = 0.0  # It has waited since then, which may be before the simulation begins.
    run_time: float = math.inf  # How long it holds its room. It is not cut at the time limit.
    priority: int = DEFAULT_PRIORITY
    not_before: float = -math.inf


class Run(NamedTuple):
    job: Job
    cluster: str
    nodes: Sequence[str]  # One for each member, by rank.
    start: float
    gpu_slots: Sequence[int] = ()  # Likewise, if any member shares a GPU. The others have NO_SLOT.

    @property
    def end(self) -> float:
        return self.start + self.job.run_time


class HeldRoom(NamedTuple):
    """The nodes that are kept for a waiting job."""

    job_id: int
    cluster: str
    nodes: Sequence[str]  # One for each member, by rank.
    passed_over: bool = True  # Otherwise it is for a preemption or a move, and stays until the job starts.


class Cluster(NamedTuple):
    """Its nodes may be of any pools. Plugins learn from jobs, so no pipeline may serve two clusters or simulations."""

    name: str
    nodes: Sequence[Node]
    default_pool: str
    sampling: Pipeline
    checks: Pipeline
    strategy: SamplingStrategy
    foreign_pods: Sequence[tuple[str, Shape]] = ()  # With their nodes. They never leave.
    # A shape as the cluster would run it, or None if its jobs may not go there.
    admit: Callable[[Shape], Shape | None] = lambda shape: shape
    namespaces: Mapping[str, Mapping[str, str]] = {}  # As in `Nodes`.
    volumes: Mapping[tuple[str, str], tuple[NodeTerm, ...]] = {}
    foreign_slots: Sequence[int] = ()  # One for each of the foreign pods, if any shares a GPU.


class Scheduler(NamedTuple):
    """One pool's settings."""

    sort: Sort
    decision: Pipeline
    keep_room_after_seconds: float
    policy: Policy = Policy()
    nodes_to_sample_bp: int = 0
    candidate_nodes: int = 3
    ranks_every_job: bool = False
    past_usage: PastUsage | None = None  # If the pool has a half-life. The simulation goes on from a copy.
