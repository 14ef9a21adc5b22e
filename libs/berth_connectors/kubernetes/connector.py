"""The connector for a Kubernetes cluster. A run is a pod: created unbound, started by its binding."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence, Set
from pathlib import Path

from berth_api.v1.run_logs_pb2 import LogQuery, RunLog
from berth_connectors.durable import open_store
from berth_connectors.exec.session import Session
from berth_connectors.interface import ClusterEvents, GpuUse, Launch, Refusal
from berth_connectors.kubernetes.cache.namespaces import NamespaceMirror
from berth_connectors.kubernetes.cache.nodes import NodeMirror
from berth_connectors.kubernetes.cache.pods import WATCHED_PODS, PodMirror
from berth_connectors.kubernetes.cache.volumes import VolumeMirror
from berth_connectors.kubernetes.client.api import Api, DeniedError
from berth_connectors.kubernetes.client.credentials import load_credentials
from berth_connectors.kubernetes.client.informer import Informer, list_all
from berth_connectors.kubernetes.client.objects import CLUSTER_LABEL, decode_pod
from berth_connectors.kubernetes.client.rights import check_rights
from berth_connectors.kubernetes.files.courier import Courier
from berth_connectors.kubernetes.files.errand import Errand
from berth_connectors.kubernetes.gpus.keeper import Keeper, Surroundings
from berth_connectors.kubernetes.gpus.reservations import Reservation, Reservations
from berth_connectors.kubernetes.identity import Identity
from berth_connectors.kubernetes.pods.admission import Admission
from berth_connectors.kubernetes.pods.barred_nodes import BarredNodes
from berth_connectors.kubernetes.pods.creation import Created, Creator
from berth_connectors.kubernetes.pods.pod_builder import pod_name
from berth_connectors.kubernetes.pods.pod_writes import delete_pod
from berth_connectors.kubernetes.pods.previewer import Previewer
from berth_connectors.kubernetes.runs.actions import Actions
from berth_connectors.kubernetes.runs.deadlines import Deadlines
from berth_connectors.kubernetes.runs.execs import exec_in_pod
from berth_connectors.kubernetes.runs.log_files import LogFiles
from berth_connectors.kubernetes.runs.logs import Logs
from berth_connectors.kubernetes.runs.metrics import Metrics
from berth_connectors.kubernetes.runs.outlasting import end_outlasted_runs
from berth_connectors.kubernetes.runs.results import Results
from berth_connectors.kubernetes.runs.run import Run
from berth_connectors.kubernetes.runs.statuses import GONE, INERT
from berth_connectors.kubernetes.runs.strays import adopt_strays
from berth_connectors.kubernetes.runs.tracker import Tracker
from berth_connectors.kubernetes.workloads.scheduler import KubernetesWorkloads
from berth_connectors.previews import PreviewingConnector
from berth_core.errors import InputError, UnavailableError
from berth_core.model import Ability, LiveUse, Phase, RunStatus, Shape
from berth_runtime.config.schema import KubernetesCluster
from berth_runtime.doctor.report import Check
from berth_runtime.tasks import Background
from berth_runtime.telemetry.logs import about

log = logging.getLogger(__name__)

_FORMAT = 1
_RETRY_SECONDS = 1.0
_LOG_TRIES = 3
_CLOSE_SECONDS = 0.5
_ABILITIES = frozenset({Ability.CONTAINERS, Ability.POD_FEATURES, Ability.UNKNOWN_FIELDS, Ability.FILES})


class KubernetesConnector(PreviewingConnector):
    def __init__(self, settings: KubernetesCluster, state_dir: Path) -> None:
        self.abilities = _ABILITIES | {Ability.HOST_ACCESS} if settings.allow_host_access else _ABILITIES
        self.abilities |= {Ability.INTERACTIVE} if settings.allow_exec else set()
        self.abilities |= {Ability.GPU_SHARES} if settings.gpu_share_namespace else set()
        self._settings = settings
        self._state_dir = state_dir
        self._results = Results(state_dir / "results")
        self._log_files = LogFiles(state_dir / "logs", settings.log_limit_bytes)
        self._loops = Background()
        self._chores = Background()
        self._trusted = asyncio.Event()
        self._searching = asyncio.Lock()
        self._staleness = ""
        # Until the server proves to be the cluster that `store_id` names, it might say that every run is gone.
        self._doubt = "its API server has not answered yet"

    async def open(self, events: ClusterEvents) -> None:
        await asyncio.to_thread(open_store, self._state_dir, "kubernetes", _FORMAT)
        load = functools.partial(load_credentials, self._settings.kubeconfig, self._settings.context)
        credentials = await load()
        self._api = Api(credentials, load)
        self._courier = Courier(self._api, self.store_route, self._state_dir, self._settings.name, self._log_files)
        self._default_namespace = self._settings.namespace or credentials.namespace
        try:
            self._assemble(events, credentials.namespace)
            await asyncio.to_thread(self._log_files.load)
            await self._courier.open()
            ended = {each.pod.metadata.uid: each for each in await asyncio.to_thread(self._results.load)}
            self._tracker.restore(({uid: each.run for uid, each in self._courier.found.items()} | ended).values())
            await self._make_contact()
        except BaseException:
            await self.close()
            raise
        self._tell_staleness()
        self._loops.start(self._api.keep_credentials_fresh())
        self._loops.start(self._deadlines.enforce(self._trusted))
        self._loops.start(end_outlasted_runs(self._api, self._tracker, self._actions, self._logs, self._trusted))
        self._loops.start(
            adopt_strays(self._api, self._tracker, self._reservations, self._settings.name, self._trusted)
        )
        self._loops.start(self._metrics.keep_sampling())
        self._loops.start(self._follow())

    async def close(self) -> None:
        await self._loops.finish(0)
        await self._chores.finish(_CLOSE_SECONDS)
        await self._courier.close()
        await self._api.close()

    async def check_rights(self) -> list[Check]:
        namespaces = {account.namespace for account in self._settings.users.values()}
        if self._settings.admits_unlisted_users:
            namespaces.add(self._default_namespace)
        labels_nodes = bool(self._settings.scale_up()) and self._barred_nodes.has_karpenter()
        return await check_rights(
            self._api, namespaces, labels_nodes=labels_nodes, gpu_share_namespace=self._settings.gpu_share_namespace
        )

    def gpus_of(self, node: str) -> Sequence[GpuUse]:
        return self._reservations.gpus_of(node)

    def admit(self, shape: Shape) -> Shape | str:
        return self._admission.admit(shape)

    def expect(self, shape: Shape) -> Shape | str:
        return self._admission.admit(shape, expected=True)

    def is_in_doubt(self, shape: Shape) -> bool:
        return self._previewer.is_in_doubt(shape)

    def look_into(self, shape: Shape, *, behind_taints: bool) -> None:
        self._previewer.look_into(shape, behind_taints=behind_taints)

    async def preview(self, shapes: Iterable[Shape], seconds: float) -> set[Shape]:
        return await self._previewer.preview(shapes, seconds)

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        self._require_identity()
        names, began_at = [pod_name(launch) for launch in launches], time.monotonic()
        loop = asyncio.get_running_loop()
        self._tracker.hold(names)
        try:
            launches = await self._barred_nodes.by_label(launches)
            outcomes = await self._creator.create(launches, names, began_at)
            return [
                self._register(launch, outcome) if isinstance(outcome, Created) else outcome
                for launch, outcome in zip(launches, outcomes, strict=True)
            ]
        finally:
            self._reservations.leave(launches)
            loop.call_soon(self._tracker.release, names)  # By then the agent has the UIDs.

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        async def start(run: Run) -> None:
            await self._actions.start(run)
            self._reservations.see_run(run)

        return await self._act(start, uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        return await self._act(self._actions.abort, uids)

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        return await self._act(self._actions.stop, uids)

    async def stop_for_moves(self, uids: Sequence[str], moved: Set[str]) -> list[RunStatus]:
        async def stop(run: Run) -> None:
            if run.uid not in moved:
                await self._actions.stop(run)
            elif (denial := await self._actions.evict(run, dry_run=False)) and not denial.passing:
                raise UnavailableError(denial.message)

        return await self._act(stop, uids)

    async def forget(self, uids: Sequence[str]) -> None:
        runs = [run for uid in set(uids) if (run := self._tracker.runs.get(uid)) and run.status.phase is Phase.ENDED]
        await asyncio.gather(*map(self._remove, runs))

    async def exec(self, uid: str, session: Session) -> int:
        return await exec_in_pod(self._api, self._tracker.runs.get(uid), session)

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        return await self._metrics.measure(uids)

    def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        return self._logs.read(uid, self._tracker.runs.get(uid), offset, follow)

    async def collect_logs(self, query: LogQuery, seconds: float) -> list[RunLog]:
        return await self._logs.collect(query, self._tracker.runs, seconds)

    def _assemble(self, events: ClusterEvents, context_namespace: str) -> None:
        api, settings = self._api, self._settings
        nodes = NodeMirror(events, self.abilities)
        self._events = events
        self._barred_nodes = BarredNodes(api, nodes)
        self._identity = Identity(api, self._state_dir)
        self._admission = Admission(settings, context_namespace, events.admission_changed)
        # Also without the opt-in, since pods may be left from before it was removed.
        self._reservations = reservations = Reservations(events, settings.name, self._tend)
        self._creator = Creator(api, self._admission, reservations, settings)
        self._previewer = Previewer(self._admission, self._creator, self.abilities, self._loops)
        self._logs = Logs(api, self._log_files, self._chores)
        self._tracker = Tracker(
            api, events, settings.name, nodes, self._results, self._chores, self._logs, self._attend, reservations
        )
        self._metrics = Metrics(api, self._tracker.runs, settings.name)
        self._actions = Actions(api, self._tracker, self._logs)
        self._deadlines = Deadlines(api, self._tracker, nodes, self._actions, settings.scheduling_deadline_seconds)
        seconds = settings.scheduling_deadline_seconds
        self._surroundings = Surroundings(
            api, reservations, self._tracker, self._actions, self._logs, nodes, self._trusted, seconds
        )
        self.workloads = workloads = KubernetesWorkloads(api, self._tracker, self._actions, settings.pool or "")
        pods, tell = PodMirror(events, self._tracker, reservations, workloads), self._tell_staleness
        self._informers = [
            Informer(api, "namespaces", NamespaceMirror(events), tell),
            Informer(api, "nodes", nodes, tell),
            Informer(api, "pods", pods, tell, selectors=WATCHED_PODS),
            Informer(api, "persistentvolumes", VolumeMirror(events), tell, optional=True),
        ]

    def _attend(self, run: Run) -> Errand:
        return Errand(run, self._courier, self._tracker, self._actions, self._trusted)

    def _tend(self, reservation: Reservation) -> None:
        self._loops.start(Keeper(reservation, self._surroundings).keep())

    async def _make_contact(self) -> None:
        """Read the cluster. If that fails for a cause that may pass, go on as stale if its identity is known."""
        self.store_id = self._identity.remembered()
        try:
            self.store_id = await (self._identity.ask() if self.store_id else self._identity.ask_patiently())
            self._doubt = ""
            for informer in self._informers:
                await informer.list()
            for informer in self._informers:
                informer.problem = ""
        except DeniedError as error:
            raise InputError(f'cluster "{self._settings.name}": {error}') from None
        except UnavailableError as error:
            if not self.store_id:
                remedy = "It must answer when Berth first uses the cluster; check it with `kubectl get nodes`."
                raise InputError(f'cluster "{self._settings.name}": {error}. {remedy}') from None
            self._doubt = self._doubt and str(error)

    async def _follow(self) -> None:
        while self._doubt:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                is_same = await self._identity.ask() == self.store_id
                self._doubt = "" if is_same else "its API server now belongs to another cluster; restart its agent"
            except UnavailableError as error:
                self._doubt = str(error)
            self._tell_staleness()
        for informer in self._informers[1:]:
            self._loops.start(informer.follow())
        await self._informers[0].follow()

    def _tell_staleness(self) -> None:
        reason = self._doubt or next((informer.problem for informer in self._informers if informer.problem), "")
        (self._trusted.clear if reason else self._trusted.set)()
        if reason != self._staleness:
            self._staleness = reason
            log.info("the view of the cluster is %s", f"stale: {reason}" if reason else "current")
            self._events.staleness_changed(reason and f"its view is stale: {reason}")

    def _require_identity(self) -> None:
        if self._doubt:
            raise UnavailableError(self._doubt)

    def _register(self, launch: Launch, created: Created) -> str:
        run = Run(created.pod, launch.job_id, launch.node, launch.template.shape, INERT)
        self._tracker.runs[run.uid] = run
        self._reservations.see_run(run)
        if created.shape is not run.shape:
            asyncio.get_running_loop().call_soon(self._tracker.reshape, run, run.node, created.shape)
        return run.uid

    async def _act(self, action: Callable[[Run], Awaitable[None]], uids: Sequence[str]) -> list[RunStatus]:
        self._require_identity()
        if self._unknown(uids):
            await self._search(uids)
        runs = {uid: run for uid in uids if (run := self._tracker.runs.get(uid))}
        failures = [each for each in await asyncio.gather(*map(action, runs.values()), return_exceptions=True) if each]
        for failure in failures:
            if not isinstance(failure, UnavailableError):
                raise failure
        if failures:  # The statuses of those runs have not moved, so they are asked about again.
            log.warning("%d of %d pods did not %s: %s", len(failures), len(runs), action.__name__, failures[0])
        return [runs[uid].status if uid in runs else GONE for uid in uids]

    def _unknown(self, uids: Sequence[str]) -> list[str]:
        return [uid for uid in uids if uid not in self._tracker.runs and uid not in self._tracker.gone]

    async def _search(self, uids: Sequence[str]) -> None:
        """Find these pods or prove them gone. The server has no index by UID, and the watch may be behind."""
        async with self._searching:
            if not (wanted := set(self._unknown(uids))):
                return
            listed, _ = await list_all(
                self._api, "/api/v1/pods", labelSelector=f"{CLUSTER_LABEL}={self._settings.name}"
            )
            for raw in listed:
                if (pod := decode_pod(raw)).metadata.uid in wanted:
                    self._tracker.see(pod, raw)
            for uid in self._unknown(uids):
                self._tracker.note_gone(uid)

    async def _remove(self, run: Run) -> None:
        if run.ending:
            await asyncio.shield(run.ending)
        for _ in range(_LOG_TRIES):
            await self._trusted.wait()
            if await asyncio.shield(self._logs.save(run)):
                break
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            log.warning(
                "the log of job %d could not be fetched from the node %s", run.job_id, run.node, extra=about(run.job_id)
            )
        pause = _RETRY_SECONDS
        while True:  # Nobody asks twice for a run to be forgotten.
            try:
                await delete_pod(self._api, run.pod)
                break
            except UnavailableError as error:
                log.warning("removing the pod of job %d: %s", run.job_id, error, extra=about(run.job_id))
                await asyncio.sleep(pause)
                pause = min(2 * pause, 60)
                await self._trusted.wait()
        if run.pod.file_containers:
            await self._courier.forget(run.uid)
        await asyncio.to_thread(self._results.drop, run.uid)
        self._tracker.drop(run)
        await self._logs.retire(run)
