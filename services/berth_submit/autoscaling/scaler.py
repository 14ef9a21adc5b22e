"""Evaluates the rules of one pool's host groups, and acts on the advice. It runs under the pool's lease."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Mapping
from typing import NamedTuple

import grpc
from msgspec.structs import replace

from berth_api.v1 import hosts_pb2
from berth_api.v1.hosts_pb2_grpc import HostServiceStub
from berth_core.autoscaling.estimator import Machines, Waiting
from berth_core.autoscaling.evaluate import evaluate, settled_jobs
from berth_core.autoscaling.rules import Advice, History, Host, ScaleRule
from berth_core.errors import UnavailableError
from berth_core.placement.pipeline import Pipeline
from berth_core.queue.backoff import KeyQueue
from berth_ledger import scale_groups, stored_logs
from berth_ledger.scale_groups import Progress
from berth_runtime.config.autoscaling import Autoscaling
from berth_runtime.config.schema import OFFER_CONNECTORS, Config, SamplingPlugins
from berth_runtime.errors import describe
from berth_runtime.plugin_loader import Plugins
from berth_runtime.service import Service
from berth_submit.agents import Agents
from berth_submit.autoscaling.actions import Delivery, deliver
from berth_submit.autoscaling.demand import short_of_room
from berth_submit.autoscaling.host_groups import Action, Group, Report, encode, groups_in_force, rule_of
from berth_submit.autoscaling.metrics import ScalingMetrics
from berth_submit.pool.queue_cache import QueueCache

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 5.0
_LOOK_SECONDS = 0.25
_SHUTDOWN_SECONDS = 60.0  # For a host to go, after its command has ended.
_LOGS_SECONDS = 30.0  # For its last logs to be stored.


class _Cluster(NamedTuple):
    labels: Mapping[str, str] = {}
    hosts: tuple[hosts_pb2.Host, ...] = ()
    problem: str = ""


class Scaler:
    def __init__(self, service: Service, settings: Autoscaling, queue_cache: QueueCache) -> None:
        self._service = service
        self._settings = settings
        self._queue_cache = queue_cache
        self._ledger = queue_cache.store.ledger
        self._pool = queue_cache.pool.name
        self._filters = _all_filters(service.config.for_pool(self._pool))
        self._metrics = ScalingMetrics(service)

    async def run(self) -> None:
        try:
            with self._service.metrics.reporting(self._metrics.read):
                while True:
                    parked = await self._watch_queue()
                    groups = groups_in_force(self._service.config, await self._ledger.read(scale_groups.load))
                    await self._round({name: each for name, each in groups.items() if each.pool == self._pool}, parked)
        finally:
            self._metrics.show_wanted({})

    async def _watch_queue(self) -> set[KeyQueue]:
        """A key that has no room is not parked while one of its jobs is tried again, so look more than once."""
        parked: set[KeyQueue] = set()
        for _ in range(looks := math.ceil(self._settings.interval_seconds / _LOOK_SECONDS)):
            await asyncio.sleep(self._settings.interval_seconds / looks)
            parked |= self._queue_cache.queue.backoff.parked
        return {key_queue for key_queue in parked if key_queue.allowance <= 0}  # The others have found room meanwhile.

    async def _round(self, groups: Mapping[str, Group], parked: set[KeyQueue]) -> None:
        names = sorted({group.settings.cluster for group in groups.values()})
        clusters = dict(zip(names, await asyncio.gather(*map(self._cluster, names)), strict=True))
        rules, hosts, advice = [], [], []
        for name, group in groups.items():
            cluster = clusters[group.settings.cluster]
            if cluster.problem:
                advice.append(Advice(name, f'cannot scale in cluster "{group.settings.cluster}": {cluster.problem}'))
            else:
                rules.append(rule_of(group, self._service.config, cluster.labels))
                hosts += [_host(each) for each in cluster.hosts if each.attributes.get(rules[-1].attribute) == name]
        now = time.time()
        histories = {name: history for name, group in groups.items() if (history := group.history)}
        waiting = self._waiting(rules, histories, parked, now)
        # A host that two rules match by different attributes has been listed twice.
        hosts = list({(host.name, *sorted(host.attributes.items())): host for host in hosts}.values())
        verdicts, after = await asyncio.to_thread(evaluate, rules, hosts, waiting, histories, now, self._filters)
        reports = {each.group: _report(groups[each.group].report, each, now) for each in (*advice, *verdicts)}
        progress = {}
        for name, report in reports.items():
            row = groups[name].row
            step = Progress(row.history, encode(after[name]) if name in after else row.history, encode(report))
            if (step.history, step.report) != (row.history, row.report):
                progress[name] = step
        # Stored first: a crash can then lose an action, which its deadline mends, but never repeat one.
        if progress and not await self._record(progress):
            return
        self._metrics.show_wanted({each.group: each.size + each.promised + _change(each) for each in verdicts})
        acting = [each.group for each in verdicts if _change(each)]
        await asyncio.gather(*(self._act(groups[name], after[name], reports[name]) for name in acting))

    def _waiting(
        self, rules: list[ScaleRule], histories: Mapping[str, History], parked: set[KeyQueue], now: float
    ) -> list[Waiting]:
        if not parked or not self._queue_cache.active:
            return []
        machines = [Machines(rule, self._filters) for rule in rules if rule.shortfall]
        evaluated = {rule.name for rule in rules}
        settled, awaiting = settled_jobs(histories, now), set[int | str]()
        for name, history in histories.items():
            for request in history.requests:
                if request.pending and (name in evaluated or now < request.deadline):
                    (awaiting if name in evaluated else settled).update(request.jobs)
        return short_of_room(
            self._queue_cache.queue,
            parked,
            lambda job: any(each.could_run(job) for each in machines),
            settled,
            awaiting,
        )

    async def _act(self, group: Group, history: History, report: Report) -> None:
        assert report.last_action is not None
        settings, action, stored = group.settings, report.last_action, encode(history)
        direction = "up" if action.change > 0 else "down"
        if action.hosts:
            hosts = tuple([host for host in action.hosts if await self._disable(group, host)])
            action = replace(action, hosts=hosts, change=-len(hosts))
            await self._wait_for_logs(settings.cluster, list(hosts))
        values = {"id": action.id, "action": direction, "count": abs(action.change), "hosts": action.hosts}
        values |= {"group": settings.name, "attribute": settings.attribute, "reason": action.reason}
        values |= {"cluster": settings.cluster, "pool": group.pool}
        delivery = Delivery("failed", "none of the hosts could be disabled while idle, so none was removed")
        if action.change:
            delivery = await deliver(self._settings.action, values)
        message = ": ".join(filter(None, [delivery.problem, delivery.detail]))
        level = logging.INFO if delivery.outcome == "done" else logging.WARNING
        log.log(level, 'scaling "%s" by %+d (%s): %s', settings.name, action.change, action.reason, message or "done")
        self._metrics.count_action(settings.name, direction, delivery.outcome)
        # After a timeout the hosts may still come, so that request stands until its deadline.
        if direction == "up" and delivery.outcome == "failed":
            history = history.with_failure(delivery.problem, time.time())
        report = replace(report, last_action=replace(action, outcome=delivery.outcome, message=message))
        await self._record({settings.name: Progress(stored, encode(history), encode(report))})

    async def _wait_for_logs(self, cluster: str, hosts: list[str]) -> None:
        """Only briefly, so that a store which is out of order does not keep every host that has ever run a job."""
        with contextlib.suppress(TimeoutError, UnavailableError):
            async with asyncio.timeout(_LOGS_SECONDS):
                while await self._ledger.read(stored_logs.awaited_from, cluster, hosts):
                    await asyncio.sleep(_LOOK_SECONDS)

    async def _record(self, progress: Mapping[str, Progress]) -> bool:
        return await self._ledger.write(scale_groups.record, self._pool, self._queue_cache.fence, progress)

    async def _disable(self, group: Group, host: str) -> bool:
        cluster, action = group.settings.cluster, self._settings.action
        until_gone = _LOGS_SECONDS + (action.timeout_seconds if action else 0) + _SHUTDOWN_SECONDS
        seconds = max(group.settings.cooldown_seconds, until_gone)
        request = hosts_pb2.DisableHostRequest(cluster=cluster, host=host, seconds=seconds, only_if_idle=True)
        if (channel := self._service.agents.channel(cluster)) is None:
            return False
        try:
            agent = HostServiceStub(channel)
            return (await agent.DisableHost(request, timeout=_ANSWER_SECONDS)).disabled
        except grpc.aio.AioRpcError as error:
            log.warning('cannot disable the host "%s": %s', host, describe(error))
            return False

    async def _cluster(self, name: str) -> _Cluster:
        cluster = await Agents(self._service).cluster(name)
        if not cluster.ready or (channel := self._service.agents.channel(name)) is None:
            return _Cluster(problem=cluster.message or "it is not ready")
        if cluster.connector not in OFFER_CONNECTORS:
            scalable = " or ".join(f'"{each}"' for each in OFFER_CONNECTORS)
            return _Cluster(problem=f'its connector is "{cluster.connector}", and only {scalable} can be scaled')
        if cluster.cordoned:
            return _Cluster(problem="it is cordoned")
        try:
            agent = HostServiceStub(channel)
            listed = await agent.ListHosts(hosts_pb2.ListHostsRequest(cluster=name), timeout=_ANSWER_SECONDS)
        except grpc.aio.AioRpcError as error:
            return _Cluster(problem=describe(error))
        # A silent host with no runs is taken to have gone.
        hosts = (host for host in listed.hosts if host.pool == self._pool and (host.connected or host.run_count))
        return _Cluster(dict(cluster.labels), tuple(hosts))


def _host(host: hosts_pb2.Host) -> Host:
    unusable = host.HasField("disabled_until") or not host.connected
    return Host(host.name, dict(host.attributes), host.idle, dict(host.offered), unusable)


def _change(advice: Advice) -> int:
    return advice.add - len(advice.remove)


def _report(before: Report, advice: Advice, now: float) -> Report:
    if change := _change(advice):
        return Report(advice, now, Action(secrets.token_hex(8), now, change, advice.remove, advice.reason))
    return before if advice == before.advice else Report(advice, now, before.last_action)


def _all_filters(config: Config) -> Pipeline:
    """Return the filters of sampling, decision and commit as one, since a job must pass all to use a new host."""
    sampling, decision = config.sampling_plugins, config.plugins
    points = {
        "preFilter": [*sampling.pre_filter, *decision.pre_filter],
        "filter": [*sampling.filter, *decision.filter, *config.binding_plugins.check_conflicts],
        "score": [],
    }
    return Plugins(config.model_copy(update={"sampling_plugins": SamplingPlugins.model_validate(points)})).sampling()
