"""Follows Berth's own pods, from whatever the watch or a reply shows of them, and tells the agent."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from berth_connectors.interface import ClusterEvents, FoundRun, Resident
from berth_connectors.kubernetes.cache.nodes import NodeMirror
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import Pod, decode_pod
from berth_connectors.kubernetes.gpus.reservations import Reservations
from berth_connectors.kubernetes.gpus.sharer_pod import slot_of
from berth_connectors.kubernetes.pods.admission import larger_amounts
from berth_connectors.kubernetes.pods.edits import current_shape
from berth_connectors.kubernetes.pods.rendezvous import Rendezvous
from berth_connectors.kubernetes.runs.logs import Logs
from berth_connectors.kubernetes.runs.metrics import with_use
from berth_connectors.kubernetes.runs.results import Result, Results
from berth_connectors.kubernetes.runs.run import PodFiles, Run
from berth_connectors.kubernetes.runs.statuses import GONE, PLACED, STOP, final_status, live_status, marked_cause
from berth_core.model import EndReason, Phase, RunStatus, Shape, decode_shape
from berth_runtime.tasks import Background

_GONE_REMEMBERED = 50_000
_RELEASE_SECONDS = 10.0

Json = bytes | msgspec.Raw


class _WatchEvent(NamedTuple):
    pod: Pod
    raw: Json
    deleted: bool


class Tracker:
    def __init__(
        self,
        api: Api,
        events: ClusterEvents,
        cluster: str,
        nodes: NodeMirror,
        results: Results,
        background: Background,
        logs: Logs,
        attend: Callable[[Run], PodFiles],
        reservations: Reservations,
    ) -> None:
        self.runs: dict[str, Run] = {}
        self.gone: OrderedDict[str, None] = OrderedDict()  # UIDs that the server has said are no more.
        self._api = api
        self._events = events
        self._cluster = cluster
        self._nodes = nodes
        self._results = results
        self._background = background
        self._logs = logs
        self._attend = attend
        self._reservations = reservations
        self._rendezvous = Rendezvous(api, background, self._show_obstacle)
        self._held: dict[str, list[_WatchEvent]] = {}  # By pod name.

    @property
    def held_count(self) -> int:
        return len(self._held)

    def restore(self, results: Iterable[Result]) -> None:
        found = [Run(each.pod, each.job_id, each.node, each.shape, each.status) for each in results]
        self.runs.update({run.uid: run for run in found})
        for run in filter(self._is_open, found):  # The agent has its files, and its pod may be gone.
            run.interrupted = run.pod.metadata.deletion_timestamp is not None
            self._see_files(run)
        self._tell_found(found)

    def hold(self, names: Iterable[str]) -> None:
        """Keep back what is seen of these pods, whose UIDs the agent does not have yet."""
        self._held.update({name: [] for name in names})

    def release(self, names: Iterable[str]) -> None:
        for event in [event for name in names for event in self._held.pop(name)]:
            self.see(*event)

    def see(self, pod: Pod, raw: Json, deleted: bool = False) -> bool:
        """Take in one state of a pod, and say whether the pod is Berth's."""
        metadata = pod.metadata
        run = self.runs.get(metadata.uid)
        if run is None and not self._is_marked(pod):
            return False
        if metadata.name in self._held:
            self._held[metadata.name].append(_WatchEvent(pod, raw, deleted))
        elif run is not None:
            self._update(run, pod, raw, deleted or pod.is_as_good_as_deleted)
        elif metadata.uid not in self.gone and not (deleted or pod.is_as_good_as_deleted):
            return self._adopt(pod, raw)
        return True

    def is_stray(self, pod: Pod) -> bool:
        """Say whether a pod is Berth's, and neither known nor being created."""
        uid, name = pod.metadata.uid, pod.metadata.name
        return self._is_marked(pod) and uid not in self.runs and uid not in self.gone and name not in self._held

    async def refresh(self, run: Run) -> None:
        """Read a run's pod past every cache."""
        reply = await self._api.call("GET", run.pod.path)
        if not reply.ok and not (reply.status == 404 and run.pod.metadata.name in reply.message):
            raise reply.error()  # Also for the 404 of a proxy, which does not name the pod.
        if reply.ok and (pod := decode_pod(reply.body)).metadata.uid == run.uid:
            self.see(pod, reply.body)
        elif self._is_open(run):
            self._close(run)

    def advance(self, run: Run, status: RunStatus) -> None:
        if run.status.phase <= status.phase and status != run.status:
            run.status = status
            self._reservations.see_run(run)
            self._events.runs_changed({run.uid: status})

    def show_note(self, run: Run, note: str) -> None:
        run.note = note
        if self._is_open(run):
            self.advance(run, _live_status(run))
        elif run.status.phase < Phase.ENDED:
            self.advance(run, msgspec.structs.replace(run.status, message=note))

    def show_gpu_obstacle(self, run: Run, obstacle: str) -> None:
        if obstacle != run.gpu_obstacle:
            run.gpu_obstacle = obstacle
            self._show_obstacle(run)

    def reshape(self, run: Run, node: str, shape: Shape) -> None:
        if self._is_open(run) and (node, shape) != (run.node, run.shape):
            run.node, run.shape = node, shape
            self._events.residents_changed([Resident(run.uid, node, shape)])

    def drop(self, run: Run) -> None:
        self.runs.pop(run.uid, None)
        self.note_gone(run.uid)

    def note_gone(self, uid: str) -> None:
        self.gone[uid] = None
        if len(self.gone) > _GONE_REMEMBERED:
            self.gone.popitem(last=False)

    def _tell_found(self, runs: list[Run]) -> None:
        for run in runs:
            self._reservations.see_run(run)
        self._events.runs_found(
            [FoundRun(run.uid, run.job_id, run.node, run.shape, run.status, slot_of(run.pod)) for run in runs]
        )

    def _is_open(self, run: Run) -> bool:
        return run.ending is None and run.status.phase < Phase.ENDED

    def _is_marked(self, pod: Pod) -> bool:
        metadata = pod.metadata
        return (
            metadata.labels.get(objects.CLUSTER_LABEL) == self._cluster
            and metadata.annotations.get(objects.POD_NAME) == metadata.name
        )

    def _adopt(self, pod: Pod, raw: Json) -> bool:
        marks = pod.metadata.annotations
        try:
            job_id, recorded = int(marks[objects.JOB_ID]), decode_shape(marks[objects.SHAPE].encode())
            node = pod.spec.node_name or marks[objects.NODE]
        except (KeyError, ValueError, msgspec.DecodeError):
            return False
        if not 0 < job_id < 2**48:
            return False
        actual = current_shape(recorded, raw)
        rules = msgspec.structs.replace(actual.rules, namespace=recorded.rules.namespace and pod.metadata.namespace)
        shape = msgspec.structs.replace(
            recorded, requests=larger_amounts(recorded.requests, actual.requests), rules=rules
        )
        run = self.runs[pod.metadata.uid] = Run(pod, job_id, node, shape, live_status(pod))
        run.interrupted = pod.metadata.deletion_timestamp is not None and not pod.is_terminal
        self._see_files(run)
        if pod.is_terminal:
            end = with_use(self._final_status(run), run, raw)
            run.status = RunStatus(Phase.RUNNING if end.started_at else Phase.PLACED) if run.files else end
            run.ending = self._background.start(self._end(run, end))
        self._tell_found([run])
        self._rendezvous.see(run)
        return True

    def _update(self, run: Run, pod: Pod, raw: Json, deleted: bool) -> None:
        before = run.pod
        if not self._is_open(run) or (before.spec.node_name and not pod.spec.node_name):
            return  # The watch can be behind a reply.
        run.pod = pod
        if pod.spec.node_name and run.cause and run.cause[0] is EndReason.NOT_BOUND:
            run.cause = None  # The binding has beaten the withdrawal, whose reply may never come.
        if deleted or pod.is_terminal:
            self._close(run, raw)
            return
        now, then = pod.metadata, before.metadata
        if now.deletion_timestamp is not None:
            run.interrupted = True
            self._logs.follow(run)
        node = pod.spec.node_name or run.node
        # Until a pod runs, a resize shows in its generation. Later it also moves through its status.
        if (
            pod.status.phase == "Running"
            or (now.generation, now.labels, node) != (then.generation, then.labels, run.node)
            or run.interrupted
        ):
            self.reshape(run, node, current_shape(run.shape, raw))
        self._see_files(run)
        self.advance(run, _live_status(run))
        self._rendezvous.see(run)

    def _show_obstacle(self, run: Run) -> None:
        if self._is_open(run):
            self.advance(run, _live_status(run))

    def _see_files(self, run: Run) -> None:
        if run.files is None and objects.FILES in run.pod.metadata.annotations and not run.pod.is_inert:
            run.files = self._attend(run)
        if run.files:
            run.files.see()

    def _close(self, run: Run, raw: Json = b"") -> None:
        if run.status.phase is Phase.INERT and run.pod.is_inert and run.cause is None:
            self.drop(run)
            self.advance(run, GONE)
            return
        if run.status.phase is Phase.INERT:
            run.status = PLACED
        self._see_files(run)
        run.ending = self._background.start(self._end(run, with_use(self._final_status(run), run, raw)))
        self._rendezvous.see(run)

    def _final_status(self, run: Run) -> RunStatus:
        lost = self._nodes.is_lost(run.pod.spec.node_name or run.node)
        cause = run.cause or marked_cause(run.pod) or (STOP if run.stop_asked else None)
        interrupted = run.interrupted or run.stop_asked
        return final_status(
            run.pod, time.time(), interrupted=interrupted, node_is_lost=lost, cause=cause, finished=run.finished
        )

    async def _end(self, run: Run, status: RunStatus) -> None:
        self._logs.save(run)
        self._reservations.see_run(run)
        if run.files:
            status = await run.files.settle(status)
        await asyncio.to_thread(self._results.keep, Result(run.pod, run.job_id, run.node, run.shape, status))
        if status.reason is EndReason.CANCELLED and (reservation := self._reservations.left_by(run)):
            # It may have been stopped for its device. If it ended while that is still held, more would be stopped.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(reservation.released.wait(), _RELEASE_SECONDS)
        self.advance(run, status)


def _live_status(run: Run) -> RunStatus:
    status = live_status(run.pod, run.gpu_obstacle or run.obstacle)
    return msgspec.structs.replace(status, message=run.note) if run.note else status
