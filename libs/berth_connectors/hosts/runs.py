"""The agent's record of a hosts cluster's runs. Nothing here waits, and the connector does the saving."""

import asyncio
import logging
import time
from collections.abc import Iterable, Mapping, Sequence

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.files.muster import Muster
from berth_connectors.hosts.records import Records, RunRecord
from berth_connectors.hosts.registry import Host, HostRegistry
from berth_connectors.hosts.wire import is_news
from berth_connectors.interface import Refusal
from berth_core.errors import UnavailableError
from berth_core.model import EndReason, Phase, RunStatus

log = logging.getLogger(__name__)

_GONE = RunStatus(Phase.GONE)


class HostRuns:
    def __init__(self, records: Records, registry: HostRegistry, stored: Iterable[RunRecord]) -> None:
        self._records = records
        self._registry = registry
        self.muster = Muster(self._unstarted_in_gang)
        self.by_uid = {run.uid: run for run in stored}  # From when they are prepared until they are forgotten.
        self._preparing: dict[str, asyncio.Future[str | Refusal]] = {}
        for run in self.by_uid.values():
            if run.status.phase < Phase.ENDED:
                registry.hosts[run.host].hold(run)

    def prepare(self, host: Host, run: RunRecord, answer: asyncio.Future[str | Refusal]) -> None:
        """The answer is set once the host has its own record of the run, or will have none."""
        host.hold(run)
        self._records.set_run(run.uid, run)
        self._preparing[run.uid] = answer

    def forget(self, run: RunRecord) -> None:
        del self.by_uid[run.uid]
        self._records.set_run(run.uid, None)

    def among(self, uids: Iterable[str]) -> list[RunRecord]:
        return [self.by_uid[uid] for uid in uids if uid in self.by_uid]

    def orders(self, runs: Iterable[RunRecord]) -> list[tuple[Host, pb.JoinResponse]]:
        """Return what the hosts may yet have to do about these runs."""
        return [
            (
                host,
                pb.JoinResponse(
                    start_uids=[run.uid for run in some if run.status.phase is Phase.PLACED and not run.stopping],
                    stop_uids=[run.uid for run in some if run.stopping],
                ),
            )
            for host, some in self.by_host(runs)
        ]

    def in_phase(self, uids: Sequence[str], *phases: Phase) -> list[RunRecord]:
        return [run for uid in dict.fromkeys(uids) if (run := self.by_uid.get(uid)) and run.status.phase in phases]

    def _unstarted_in_gang(self, uid: str) -> set[str]:
        if (run := self.by_uid.get(uid)) is None or not run.gang_port or run.status.phase >= Phase.ENDED:
            raise UnavailableError("the run is no live member of a gang in this cluster")
        unstarted = (each for each in self.by_uid.values() if each.status.phase < Phase.RUNNING)
        return {each.uid for each in unstarted if each.gang_port == run.gang_port}

    def statuses(self, uids: Sequence[str]) -> list[RunStatus]:
        return [self.by_uid[uid].status if uid in self.by_uid else _GONE for uid in uids]

    def by_host(self, runs: Iterable[RunRecord]) -> list[tuple[Host, list[RunRecord]]]:
        groups: dict[str, list[RunRecord]] = {}
        for run in runs:
            groups.setdefault(run.host, []).append(run)
        return [(self._registry.hosts[name], some) for name, some in groups.items() if name in self._registry.hosts]

    def set_status(self, run: RunRecord, status: RunStatus) -> None:
        run.status = status
        self._records.set_run(run.uid, None if status.phase is Phase.GONE else run)
        if status.phase >= Phase.ENDED and (host := self._registry.hosts.get(run.host)):
            host.release(run)
            self.muster.forget(run.uid)
        if status.phase is Phase.GONE:
            del self.by_uid[run.uid]

    def delete(self, inert: Sequence[RunRecord]) -> None:
        for run in inert:
            self.set_status(run, _GONE)
        for host, runs in self.by_host(inert):
            host.send(pb.JoinResponse(stop_uids=[run.uid for run in runs]))
            self._registry.show([host])

    def refuse(self, host: Host, uid: str, refusal: Refusal) -> None:
        if uid in host.live and uid in self._preparing:
            host.release(host.live[uid])
            self._records.set_run(uid, None)
            self._preparing.pop(uid).set_result(refusal)

    def take_statuses(
        self, host: Host, statuses: Mapping[str, RunStatus]
    ) -> tuple[dict[str, RunStatus], pb.JoinResponse]:
        """Take a host's word. Return what is news, and what the host is to stop or forget."""
        changes, cleanup = {}, pb.JoinResponse()
        for uid, status in statuses.items():
            if (run := host.live.get(uid)) is None:
                if (known := self.by_uid.get(uid)) and known.host != host.name:
                    continue
                if status.phase < Phase.ENDED:  # Aborted while the host was silent, never recorded, or given up.
                    cleanup.stop_uids.append(uid)
                    if status.phase > Phase.INERT:
                        cause = "was given up" if known else "this agent has no record of"
                        log.warning('stops the run %s on the host "%s", which %s', uid, host.name, cause)
                elif known is None or known.status.reason is EndReason.GIVEN_UP:
                    if status.phase is Phase.ENDED:
                        cleanup.forget_uids.append(uid)
                    if known:
                        self.set_status(known, _GONE)
            elif uid in self._preparing:
                if status.phase is Phase.INERT:
                    self.by_uid[uid] = run
                    self._preparing.pop(uid).set_result(uid)
            elif is_news(status, run.status):
                changes[uid] = _vanished(run) if status.phase is Phase.GONE else status
                self.set_status(run, changes[uid])
        return changes, cleanup


def _vanished(run: RunRecord) -> RunStatus:
    """Return what it means that the run's own host has no record of it."""
    if run.status.phase is Phase.INERT:
        return _GONE
    if run.stopping:
        return RunStatus(
            Phase.ENDED, EndReason.CANCELLED, message="it was stopped before it started", ended_at=time.time()
        )
    return RunStatus(Phase.ENDED, EndReason.NODE_LOST, message="its host has no record of it", ended_at=time.time())
