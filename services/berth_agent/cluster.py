"""The agent's cluster: its node cache, whether it can be trusted, and who wants to hear of changes."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Set

from msgspec.structs import replace

from berth_agent.cluster_capacity import ClusterCapacity
from berth_api.v1 import fleet_pb2
from berth_api.v1.attempt_pb2 import CacheVersion, ClusterSummary
from berth_connectors.interface import GpuUse
from berth_core.cache.node_cache import NodeCache
from berth_core.errors import InputError, UnavailableError
from berth_core.framework.node_table import Nodes
from berth_core.model import DISABLED, SILENCES, Ability, Rules, Shape
from berth_core.scale_up.upcoming_capacity import UpcomingCapacity
from berth_core.syntax.selected_labels import EVERY_LABEL
from berth_runtime.config.schema import AnyCluster
from berth_runtime.proto_codec import write_selected

_FIRST_PASS_OVER_SECONDS, _LONGEST_PASS_OVER_SECONDS = 10.0, 300.0
_PROBLEMS = {f"are {problem}": problem for problem in (*SILENCES, DISABLED)}


class Cluster:
    def __init__(self, settings: AnyCluster, default_pool: str, incarnation: int) -> None:
        self.settings = settings
        self.incarnation = incarnation
        self.totals = ClusterCapacity(settings)
        self.cache = NodeCache(settings.name, default_pool)
        # Why the ledger does not have this as the cluster's one agent. Empty once it does.
        self.refusal = "its agent has not been accepted by a Commit service"
        self.stale = ""
        self.stale_since = 0.0
        self.scale_up = settings.scale_up()
        self.upcoming: UpcomingCapacity | None = None  # Only for a cluster whose autoscaler answers unbound pods.
        self._growth_pauses: dict[str | Shape, asyncio.TimerHandle] = {}
        self.foreign_pods: set[str] = set()  # The keys of the residents that are not Berth's runs.
        self.reads_any_label = False  # Of a job, by its admission or by a plugin that is not built in.
        self.gpus_of: Callable[[str], Sequence[GpuUse]] = lambda node: ()  # The connector's.
        self._watchers: set[asyncio.Event] = set()
        self._room_watchers: set[asyncio.Event] = set()
        self._awaited: dict[str, int | None] = {}  # By pool, its room counter when jobs began to wait.
        self._passed_over: dict[str, tuple[float, asyncio.TimerHandle]] = {}
        # By rules: the nodes to which such jobs were not bound, oldest first, those jobs, and the next review.
        self._not_bound: dict[Rules, tuple[list[str], set[int], asyncio.TimerHandle]] = {}

    @property
    def problem(self) -> str:
        """Why no reservation is taken, or nothing if they are."""
        return self.stale or self.refusal

    def require_name(self, name: str) -> None:
        if name != self.settings.name:
            raise InputError(f'the agent at its address serves the cluster "{self.settings.name}"')

    def require_ready(self) -> None:
        if self.problem:
            raise UnavailableError(self.problem)

    def set_refusal(self, refusal: str) -> None:
        self.refusal = refusal
        self.changed()

    def view(self, holders: Set[int] = frozenset()) -> Nodes:
        return self.cache.view(time.monotonic(), holders)

    def unbound_shapes(self) -> list[Shape]:
        """Return the shapes of the pods that wait for a new node."""
        return self.upcoming.waiting_shapes() if self.upcoming else []

    def version(self) -> CacheVersion:
        return CacheVersion(incarnation=self.incarnation, counter=self.cache.counter)

    def changed(self) -> None:
        for watcher in self._watchers:
            watcher.set()
        counters = self.cache.room_counters
        if gained := [pool for pool, seen in self._awaited.items() if counters.get(pool) != seen]:
            for pool in gained:
                del self._awaited[pool]
            for watcher in self._room_watchers:
                watcher.set()

    def await_room(self, pool: str) -> None:
        """Note that jobs may be set aside on the strength of what a pool has free now."""
        self._awaited.setdefault(pool, self.cache.room_counters.get(pool))

    @contextlib.contextmanager
    def watching(self, *, awaited_room: bool = False) -> Iterator[asyncio.Event]:
        """Yield an event that is set by each change, or only by the first new room after each `await_room`."""
        watcher, watchers = asyncio.Event(), self._room_watchers if awaited_room else self._watchers
        watchers.add(watcher)
        try:
            yield watcher
        finally:
            watchers.discard(watcher)

    def pass_over(self, node: str, message: str) -> None:
        """Keep jobs off a node that has refused a launch, for longer each time that it does so again soon."""
        loop = asyncio.get_running_loop()
        seconds = _FIRST_PASS_OVER_SECONDS
        if node in self._passed_over:
            before, timer = self._passed_over[node]
            if loop.time() < timer.when():
                return
            if loop.time() < timer.when() + _LONGEST_PASS_OVER_SECONDS:
                seconds = min(2 * before, _LONGEST_PASS_OVER_SECONDS)
        self._set_trouble(node, f"have just refused a launch ({message[:200]})")
        self._passed_over[node] = seconds, loop.call_later(seconds, self._set_trouble, node, "")

    def pass_over_for_run(self, node: str, uid: str, job_id: int, unsettled: Callable[[], Set[int]]) -> None:
        """Keep only jobs like this run off a node, since the cause may lie with the job.

        The nodes are remembered for as long as the job is trying another, which `unsettled` tells. Once it is not, the
        older half is forgotten every few seconds, since the cause may have passed.
        """
        rules, loop = replace(self.cache.shape_of(uid).rules, terminating=False), asyncio.get_running_loop()
        nodes, job_ids, timer = self._not_bound.get(rules) or ([], set(), None)
        if timer:
            timer.cancel()
        nodes = [*(each for each in nodes if each != node), node]
        job_ids.add(job_id)

        def remember() -> None:
            self.cache.unbound[rules] = set(nodes)
            self._not_bound[rules] = nodes, job_ids, loop.call_later(_FIRST_PASS_OVER_SECONDS, review)

        def review() -> None:
            if job_ids.isdisjoint(unsettled()):
                del nodes[: (len(nodes) + 1) // 2]
                self.cache.note_room_everywhere()
                self.changed()
            if nodes:
                remember()
            else:
                del self._not_bound[rules], self.cache.unbound[rules]

        remember()

    def pass_over_growth(self, uid: str) -> None:
        """Send no more pods after this one, for which no node came, for a while."""
        upcoming = self.upcoming
        if upcoming is None or self.scale_up is None:
            return

        def lapse(blamed: str | Shape) -> None:
            del self._growth_pauses[blamed]
            upcoming.passed_over.discard(blamed)
            self.cache.note_room_everywhere()
            self.changed()

        loop = asyncio.get_running_loop()
        for blamed in upcoming.blamed_for(uid):
            if earlier := self._growth_pauses.get(blamed):
                earlier.cancel()
            upcoming.passed_over.add(blamed)
            self._growth_pauses[blamed] = loop.call_later(self.scale_up.pause_seconds, lapse, blamed)

    def _set_trouble(self, node: str, trouble: str) -> None:
        self.cache.set_trouble(node, trouble)
        self.changed()

    def summary(self) -> ClusterSummary:
        nodes = self.cache.actual(time.monotonic())
        cluster = fleet_pb2.Cluster(
            name=self.settings.name,
            connector=self.settings.connector,
            labels=self.settings.labels,
            ready=not self.problem,
            message=self.problem,
            cordoned=self.cache.closed,
            node_count=len(nodes),
        )
        counters = self.cache.room_counters
        if counters and self.totals.is_capped(nodes):  # All pools share the stated capacity.
            counters = dict.fromkeys(counters, max(counters.values()))
        summary = ClusterSummary(cluster=cluster, room_counters=counters, known_abilities=Ability)
        selected = EVERY_LABEL if self.reads_any_label else self.cache.selected_labels()
        summary.selected_labels.CopyFrom(write_selected(selected))
        self.totals.write(nodes, summary, self.unbound_shapes())
        return summary

    def problem_of(self, node: str) -> str:
        return _PROBLEMS.get(self.cache.reported_troubles.get(node, ""), "")

    def runs_on_silent_nodes(self) -> Counter[str]:
        """Count Berth's runs, by node."""
        silent = {node for node in self.cache.reported_troubles if self.problem_of(node) in SILENCES}
        residents = self.cache.residents_on(silent) if silent else {}
        return Counter(node for key, node in residents.items() if key not in self.foreign_pods)
