"""A hosts cluster: the agent's calls, and its workers' streams.

A run is recorded twice: by its host, which starts it at most once and never creates it on a start, and by the agent,
which alone decides whether it starts. So an inert run can be deleted while its host is silent, and a started one ends
only on its host's word or an operator's.
"""

import asyncio
import contextlib
import logging
import random
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path

from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.run_logs_pb2 import LogQuery, RunLog
from berth_connectors.durable import open_store
from berth_connectors.exec.session import Session
from berth_connectors.gangs import GANG_PORTS
from berth_connectors.hosts.admission import check_hello, check_inventory
from berth_connectors.hosts.credentials import Credentials
from berth_connectors.hosts.execs import HostExecs
from berth_connectors.hosts.link import Link
from berth_connectors.hosts.live_use import unknown_on
from berth_connectors.hosts.records import Records, RunRecord
from berth_connectors.hosts.registry import TAG_LENGTH, Allotment, Host, HostRegistry, tag_of
from berth_connectors.hosts.resources import write_room
from berth_connectors.hosts.runs import HostRuns
from berth_connectors.hosts.wire import read_hello, read_status
from berth_connectors.interface import ClusterEvents, Connector, FoundRun, GpuUse, Launch, Refusal, RefusalKind
from berth_connectors.local.mps import mps_check
from berth_connectors.run_logs import AWAY
from berth_core.errors import NotFoundError, RefusedError, UnavailableError
from berth_core.model import Ability, EndReason, LiveUse, Phase, RunStatus
from berth_runtime.config.schema import HostsCluster
from berth_runtime.doctor.report import Check
from berth_runtime.tasks import keep_running

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_GONE = RunStatus(Phase.GONE)
_PREPARE_SECONDS = 10.0
_TICK_SECONDS = 0.25
_MAX_REFUSAL = 2000
_HOSTS_NAMED = 20


class HostsConnector(Connector):
    abilities = frozenset(
        {Ability.PROCESSES, Ability.CONTAINERS, Ability.USER_ACCOUNTS, Ability.FILES, Ability.GPU_SHARES}
    )

    def __init__(self, cluster: HostsCluster, state_dir: Path) -> None:
        self.settings = cluster
        self.state_dir = state_dir
        self.abilities |= {Ability.INTERACTIVE} if cluster.allow_exec else set()
        self._records = Records(state_dir / "hosts.db")
        self._links: dict[str, Link] = {}  # The newest stream under each name, which may owe its inventory.
        self._held_back: list[tuple[Link, pb.JoinResponse]] = []  # Orders that wait for a save to succeed.

    async def open(self, events: ClusterEvents) -> None:
        self._events = events
        self.store_id = await asyncio.to_thread(open_store, self.state_dir, "hosts", FORMAT_VERSION)
        stored = await self._records.open()
        self.credentials = Credentials(self._records, stored.credentials)
        self.execs = HostExecs(self.credentials)
        self.registry = HostRegistry(self.settings, self._records, stored, events)
        self._runs = HostRuns(self._records, self.registry, stored.runs)
        self.muster = self._runs.muster
        self.registry.show(self.registry.hosts.values())
        events.runs_found(
            [FoundRun(run.uid, run.job_id, run.host, run.shape, run.status, run.gpu_slot) for run in stored.runs]
        )
        self._ticking = asyncio.create_task(keep_running("expiring offers", self._tick))

    async def close(self) -> None:
        self._ticking.cancel()
        await asyncio.gather(self._ticking, return_exceptions=True)
        for link in list(self._links.values()):
            self.drop(link, "the agent is stopping")
        await self._records.close()

    async def save(self) -> None:
        await self._records.save()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self.registry.let_time_pass()
            await self._save_and_send_held_back()

    async def _save_and_send_held_back(self) -> None:
        orders, self._held_back = self._held_back, []
        try:
            await self.save()
        except BaseException:
            self._held_back[:0] = [(link, order) for link, order in orders if not link.closed.is_set()]
            raise
        for link, order in orders:
            link.send(order)

    async def _send_once_saved(self, host: Host, orders: Iterable[pb.JoinResponse]) -> None:
        """On a full disk they go later. Ending the stream would only bring the worker back to the same fault."""
        if host.link:
            self._held_back += [(host.link, order) for order in orders]
        with contextlib.suppress(UnavailableError):
            await self._save_and_send_held_back()

    async def create(self, launches: Sequence[Launch]) -> list[str | Refusal]:
        # The offers are taken before the first await, in one step with the agent's own check of room.
        seats = self._seats(launches)
        orders: dict[str, pb.JoinResponse] = {}
        taken = self._take_offers([each for each in launches if not each.gang or each.gang.gang_id in seats])
        answers = [self._reserve(launch, taken.get(launch.key), seats, orders) for launch in launches]
        links = {name: self._links[name] for name in orders}
        for name, order in orders.items():
            links[name].send(order)
        with contextlib.suppress(UnavailableError):  # While the hosts make their own records. It is tried again below.
            await self.save()
        if pending := [answer for answer in answers if not answer.done()]:
            await asyncio.wait(pending, timeout=_PREPARE_SECONDS)
        for launch, answer in zip(launches, answers, strict=True):
            if not answer.done():
                self.drop(links[launch.node], f"it did not prepare a run within {_PREPARE_SECONDS:g} s")
        results = [answer.result() for answer in answers]
        try:
            await self.save()
        except UnavailableError:
            self._runs.delete(self._runs.among(uid for uid in results if isinstance(uid, str)))
            raise
        return results

    def _seats(self, launches: Sequence[Launch]) -> dict[int, tuple[str, int]]:
        """Return where each gang's rank 0 listens. No two gangs get one port, since hosts may share a machine."""
        firsts = {launch.gang.gang_id: launch.node for launch in launches if launch.gang and not launch.gang.rank}
        if not firsts:
            return {}
        hosts = self.registry.hosts
        free = list(set(GANG_PORTS) - {run.gang_port for host in hosts.values() for run in host.live.values()})
        ports = random.sample(free, min(len(free), len(firsts)))
        return {
            gang_id: (hosts[name].record.address, port)
            for (gang_id, name), port in zip(firsts.items(), ports, strict=False)
            if name in hosts
        }

    def _take_offers(self, launches: Sequence[Launch]) -> dict[str, Allotment | None]:
        by_host: dict[str, list[Launch]] = {}
        for launch in launches:
            by_host.setdefault(launch.node, []).append(launch)
        return {
            launch.key: allotment
            for name, some in by_host.items()
            for launch, allotment in zip(some, self.registry.take(name, some), strict=True)
        }

    def _reserve(
        self,
        launch: Launch,
        allotment: Allotment | None,
        seats: Mapping[int, tuple[str, int]],
        orders: dict[str, pb.JoinResponse],
    ) -> asyncio.Future[str | Refusal]:
        answer: asyncio.Future[str | Refusal] = asyncio.get_running_loop().create_future()
        host, template = self.registry.hosts.get(launch.node), launch.template
        if launch.gang and launch.gang.gang_id not in seats:
            answer.set_result(Refusal(RefusalKind.BUSY, "there is no host or no free port for rank 0"))
            return answer
        if host is None or allotment is None:
            answer.set_result(Refusal(RefusalKind.CONFLICT, "the host does not offer that much now"))
            return answer
        run = RunRecord(f"{launch.key}-{tag_of(host.name)}", launch.job_id, host.name, template.shape)
        room, run.gpu_share, joins = allotment
        run.gpu_ids, run.gpu_slot = room.gpus, launch.gpu_slot
        if host.name not in orders:
            orders[host.name] = pb.JoinResponse()
        order = orders[host.name].prepare.add(
            uid=run.uid,
            job_id=launch.job_id,
            job_name=launch.job_name,
            user=template.user,
            pod=template.pod,
            in_container=Ability.CONTAINERS in template.shape.rules.needs,
            resources=write_room(room),
            completion_index=launch.completion_index if launch.completion_index >= 0 else None,
            earlier_runs=launch.facts.number - 1,
            group_size=launch.facts.group_size,
            group_deadline=launch.facts.group_deadline,
        )
        if run.gpu_share:
            order.gpu_share.CopyFrom(pb.GpuShare(thousandths=run.gpu_share, slot=run.gpu_slot, joins=joins))
        if launch.gang:
            address, run.gang_port = seats[launch.gang.gang_id]
            seat = pb.GangSeat(rank=launch.gang.rank, size=launch.gang.size, host=address, port=run.gang_port)
            order.gang.CopyFrom(seat)
        self._runs.prepare(host, run, answer)
        return answer

    async def start(self, uids: Sequence[str]) -> list[RunStatus]:
        for run in self._runs.in_phase(uids, Phase.INERT):
            # On a silent host it stays inert, and expires: the job can then go elsewhere with no operator.
            if self.registry.hosts[run.host].link:
                self._runs.set_status(run, RunStatus(Phase.PLACED))
        return await self._save_and_order(uids)

    async def abort(self, uids: Sequence[str]) -> list[RunStatus]:
        self._runs.delete(self._runs.in_phase(uids, Phase.INERT))
        statuses = self._runs.statuses(uids)
        await self.save()
        return statuses

    async def stop(self, uids: Sequence[str]) -> list[RunStatus]:
        self._runs.delete(self._runs.in_phase(uids, Phase.INERT))
        for run in self._runs.in_phase(uids, Phase.PLACED, Phase.RUNNING):
            if not run.stopping:
                run.stopping = True
                self._records.set_run(run.uid, run)
        return await self._save_and_order(uids)

    async def forget(self, uids: Sequence[str]) -> None:
        # A run that was given up stays until its worker confirms the end, or it would read as gone while it lives.
        ended = [run for run in self._runs.in_phase(uids, Phase.ENDED) if run.status.reason is not EndReason.GIVEN_UP]
        for run in ended:
            self._runs.forget(run)
        for host, runs in self._runs.by_host(ended):
            if host.link:
                self._held_back.append((host.link, pb.JoinResponse(forget_uids=[run.uid for run in runs])))
        await self._save_and_send_held_back()

    async def exec(self, uid: str, session: Session) -> int:
        host = self.registry.by_tag.get(uid.rpartition("-")[2])
        if not (host and host.link):
            raise UnavailableError("its host is out of contact")
        if Ability.INTERACTIVE not in host.record.abilities:
            raise RefusedError("NEEDS_UPGRADE", f'the worker of the host "{host.name}" is too old. Upgrade it.')
        return await self.execs.exec(host.link, uid, session)

    async def read_log(self, uid: str, offset: int, follow: bool) -> AsyncIterator[bytes]:
        tag = uid.rpartition("-")[2]
        host = self.registry.by_tag.get(tag)
        if host and host.link:
            async for piece in host.link.read_log(uid, offset, follow):
                yield piece
        elif host and uid in host.live:
            raise UnavailableError(f'the host "{host.name}" is out of contact')
        elif len(tag) == TAG_LENGTH:
            where = f'the host "{host.name}", which is out of contact' if host else "a host that has left the cluster"
            raise NotFoundError("LOG_IS_AWAY", f"it is on {where}")

    async def collect_logs(self, query: LogQuery, seconds: float) -> list[RunLog]:
        by_link: dict[Link, list[str]] = {}
        for uid in query.uids:
            host, run = self.registry.by_tag.get(uid.rpartition("-")[2]), self._runs.by_uid.get(uid)
            if host and host.link and not (run and run.status.reason is EndReason.GIVEN_UP):  # It may write yet.
                by_link.setdefault(host.link, []).append(uid)
        answers = await asyncio.gather(
            *(link.collect_logs(uids, query.most_bytes, seconds) for link, uids in by_link.items())
        )
        found = {uid: answer for some in answers for uid, answer in some.items()}
        return [found.get(uid, AWAY) for uid in query.uids]

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        async def ask(host: Host, runs: list[RunRecord]) -> dict[str, LiveUse]:
            some = [run.uid for run in runs]
            if not host.link:
                return unknown_on(host.name, some, "is out of contact")
            return await host.link.meter.measure(some)

        answers = await asyncio.gather(
            *(ask(*each) for each in self._runs.by_host(self._runs.in_phase(uids, Phase.RUNNING)))
        )
        return {uid: use for answer in answers for uid, use in answer.items()}

    async def check_mps(self) -> list[Check]:
        told = [(name, link.mps_problem) for name, link in self._links.items() if link.mps_problem is not None]
        faulty = sorted(each for each in told if each[1])
        return [mps_check(*each) for each in faulty[:_HOSTS_NAMED] or told[:1]]

    def gpus_of(self, node: str) -> Sequence[GpuUse]:
        return host.gpus() if (host := self.registry.hosts.get(node)) else ()

    async def release(self, name: str) -> None:
        """End the runs of a silent host on an operator's word. They are stopped if its worker ever returns."""
        if (host := self.registry.hosts.get(name)) is None or host.link:
            return
        given_up = RunStatus(Phase.ENDED, EndReason.GIVEN_UP, message="an operator gave up the host")
        changes = {uid: given_up if run.status.phase > Phase.INERT else _GONE for uid, run in host.live.items()}
        for uid, status in changes.items():
            self._runs.set_status(self._runs.by_uid[uid], status)
        self.registry.remove(host)
        self._events.runs_changed(changes)
        await self.save()

    async def _save_and_order(self, uids: Sequence[str]) -> list[RunStatus]:
        """Only what was decided before the save began is sure to be durable after it."""
        statuses = self._runs.statuses(uids)
        orders = self._runs.orders(self._runs.in_phase(uids, Phase.PLACED, Phase.RUNNING))
        await self.save()
        for host, order in orders:
            host.send(order)
        return statuses

    def greet(self, hello: pb.HostHello) -> Link:
        """The inventory is taken only after the welcome, so that it cannot be older than anything heard before."""
        read_hello(hello)
        check_hello(hello, self.registry.hosts.get(hello.name), self.settings.name, self.store_id)
        if earlier := self._links.get(hello.name):
            self.drop(earlier, "it has connected again")
        link = self._links[hello.name] = Link(hello.name)
        link.meter.is_supported = hello.measures
        link.send(pb.JoinResponse(welcome=pb.Welcome(cluster=self.settings.name, cluster_store_id=self.store_id)))
        return link

    async def take_inventory(self, link: Link, hello: pb.HostHello, inventory: pb.JoinRequest) -> None:
        if link.closed.is_set():
            return
        listed = {run.uid: read_status(run) for run in inventory.runs}
        check_inventory(listed, self.registry.hosts.get(link.name), self.settings.name)
        link.holds_files = inventory.holds_files
        if inventory.HasField("mps_problem"):
            link.mps_problem = inventory.mps_problem[:_MAX_REFUSAL]
        host = self.registry.connect(read_hello(hello), link)
        log.info('the host "%s" has joined, with %d runs', host.name, len(listed))
        await self._apply_update(host, inventory, dict.fromkeys(host.live, _GONE) | listed)
        if host.link is link:
            self.registry.show([host])
            orders = self._runs.orders(self._runs.in_phase(list(host.live), Phase.PLACED, Phase.RUNNING))
            await self._send_once_saved(host, [order for _, order in orders])

    async def apply_update(self, link: Link, update: pb.JoinRequest) -> None:
        if link.closed.is_set():
            return
        link.take_logs(update.logs)
        if update.HasField("holds_files"):
            link.holds_files = update.holds_files
        if update.HasField("mps_problem"):
            link.mps_problem = update.mps_problem[:_MAX_REFUSAL]
            self.registry.show([self.registry.hosts[link.name]])
        if update.HasField("measurement"):
            link.meter.take(update.measurement)
        if update.runs or update.offers or update.failures:
            statuses: dict[str, RunStatus] = {}
            for uid, status in [(run.uid, read_status(run)) for run in update.runs]:
                if uid not in statuses or status.phase >= statuses[uid].phase:
                    statuses[uid] = status
            await self._apply_update(self.registry.hosts[link.name], update, statuses)

    async def _apply_update(self, host: Host, update: pb.JoinRequest, statuses: Mapping[str, RunStatus]) -> None:
        self.registry.add_offers(host, update.offers)
        for failure in update.failures:
            kind = RefusalKind.REJECTED if failure.permanent else RefusalKind.CONFLICT
            self._runs.refuse(host, failure.uid, Refusal(kind, failure.message[:_MAX_REFUSAL]))
        changes, cleanup = self._runs.take_statuses(host, statuses)
        if changes or update.offers or update.failures:
            self.registry.show([host])
        if changes:
            self._events.runs_changed(changes)  # The host has them durably, and tells them again after any crash.
        if cleanup.ListFields():
            await self._send_once_saved(host, [cleanup])

    async def shut_out(self, name: str, reason: str) -> None:
        """After a change to a host's credential: end what the earlier one has open, and make the change durable."""
        if link := self._links.get(name):
            self.drop(link, reason)
        await self.save()

    def drop(self, link: Link, reason: str) -> None:
        link.close(reason)
        if self._links.get(link.name) is not link:
            return
        del self._links[link.name]
        if (host := self.registry.hosts.get(link.name)) and host.link is link:
            log.info('the host "%s" is out of contact: %s', host.name, reason)
            for uid in list(host.live):
                self._runs.refuse(host, uid, Refusal(RefusalKind.CONFLICT, f"the host is out of contact: {reason}"))
            self.registry.disconnect(host)
