"""Puts a pool's snapshot together from the ledger and the agents."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import grpc
import msgspec

from berth_api.v1.cluster_agent_pb2 import ReadStateRequest
from berth_core.framework.gpu_shares import has_share
from berth_core.model import GPU, GPU_SHARE, Shape, decode_shape
from berth_core.plugins.priority_sort import PrioritySort
from berth_core.queue.fair_share import Policy
from berth_core.queue.past_usage import PastUsage
from berth_core.simulation.cluster_state import ClusterState
from berth_core.simulation.forecast import Snapshot
from berth_core.simulation.model import Cluster
from berth_core.syntax.selectors import matches
from berth_ledger import scale_groups
from berth_ledger.db.database import Ledger, Transaction
from berth_ledger.jobs.reads import pool_state, queue_rows
from berth_ledger.sharing import past_usage
from berth_runtime.config.schema import Config, Pool
from berth_runtime.simulated_pool import cluster_of, scheduler_of
from berth_runtime.turns import paced
from berth_submit.agents import Agents

_ANSWER_SECONDS = 5.0
_SILENT = 'The cluster "{}" might take it, and does not answer. "berth clusters" shows why.'
_MALFORMED = 'The cluster "{}" might take it, and its agent gives a malformed answer. An operator can check it.'
_TOO_OLD = 'The cluster "{}" might take it, and its agent is too old for estimates. An operator can upgrade it.'
_CAPPED = 'The cluster "{}" might take it, and states less capacity than its nodes have, which estimates leave out.'
_GROWS = 'An autoscaler may add a node for it to the cluster "{}", and Berth cannot tell how long that takes.'


class Doubt(NamedTuple):
    """Why a forecast does not hold for the jobs that might go to some cluster."""

    words: str
    labels: Mapping[str, str] | None  # The cluster's, if they are known.
    machine: Mapping[str, int] = {}  # The size of a node that it may add, if that is known.
    is_kubernetes: bool = False  # Such a cluster grows for no gang, and for no share of a GPU.
    resource: str = ""  # If set, it concerns only the jobs that ask for this.

    def concerns(self, shape: Shape, *, gang: bool = False) -> bool:
        asked = dict((GPU, 1) if name == GPU_SHARE else (name, amount) for name, amount in shape.requests)
        if (self.is_kubernetes and (gang or has_share(shape))) or (self.resource and self.resource not in asked):
            return False
        fits = not self.machine or all(amount <= self.machine.get(name, 0) for name, amount in asked.items())
        return fits and (self.labels is None or matches(shape.rules.cluster_selector, self.labels))


class Taken(NamedTuple):
    snapshot: Snapshot
    doubts: list[Doubt]
    is_whole: bool  # No waiting job was left out.


async def take_snapshot(config: Config, ledger: Ledger, agents: Agents, pool: Pool) -> Taken:
    """Raises TooLargeError."""
    now, state, policy, past = await ledger.read(_read_pool, pool)
    names = sorted({*agents.clusters, *(run.cluster for run in state.running)})
    request = ReadStateRequest(pool=pool.name, shapes=state.shapes)
    answers = await asyncio.gather(*(_ask(agents, name, request) for name in names))

    def assemble() -> tuple[Snapshot, list[Doubt], dict[str, ClusterState]]:
        shapes, states, doubts = list(map(decode_shape, paced(state.shapes))), {}, []
        for name, answer in zip(names, answers, strict=True):
            told = _read_state(answer, len(shapes)) if isinstance(answer, bytes) else answer
            if isinstance(told, ClusterState):
                states[name] = told
                doubts += [Doubt(_GROWS.format(name), told.labels, each, is_kubernetes=True) for each in told.growth]
                doubts += [
                    Doubt(_CAPPED.format(name), told.labels, resource=each) for each in told.capped if told.nodes
                ]
            elif told:
                doubts.append(Doubt(told.format(name), _labels(config, name)))
        # A cluster that has told nothing has no nodes here, but its runs count for shares and quotas.
        clusters = [_cluster(config, pool, name, states.get(name) or ClusterState(), shapes) for name in names]
        scheduler = scheduler_of(config, pool, policy, past)
        if not state.queue_is_whole and not isinstance(scheduler.sort, PrioritySort):
            raise pool_state.TooLargeError  # The ledger cannot tell which jobs such a plugin puts first.
        running, slots = state.running, {name: told.gpu_slots for name, told in states.items() if told.gpu_slots}
        if slots:
            running = [
                run._replace(gpu_slots=[slots[run.cluster][uid]]) if uid in slots.get(run.cluster, ()) else run
                for run, uid in paced(zip(running, state.uids, strict=True))
            ]
        jobs = running, state.waiting, state.holds, state.sweeps, state.stopping, state.last_known
        return Snapshot(now, clusters, scheduler, *jobs), doubts, states

    snapshot, doubts, states = await ledger.in_turn(assemble)
    doubts += await growing_groups(config, ledger, pool.name, states)
    return Taken(snapshot, doubts, state.queue_is_whole and not state.last_known)


async def growing_groups(config: Config, ledger: Ledger, pool: str, states: Mapping[str, ClusterState]) -> list[Doubt]:
    """Return a doubt for each group of hosts that Berth's autoscaler is not known to have filled."""
    if config.autoscaling is None:
        return []
    from berth_submit.autoscaling.host_groups import groups_in_force

    def read(transaction: Transaction) -> list[Doubt]:
        doubts = []
        for rule, its_pool, _ in groups_in_force(config, scale_groups.load(transaction)).values():
            nodes = states[rule.cluster].nodes if rule.cluster in states else []
            size = sum(node.labels.get(rule.attribute) == rule.name for node in paced(nodes))
            if its_pool == pool and (rule.max_size is None or size < rule.max_size):
                labels = _labels(config, rule.cluster)
                doubts.append(Doubt(_GROWS.format(rule.cluster), labels, rule.machine.node().capacity))
        return doubts

    return await ledger.read(read)


def _read_pool(transaction: Transaction, pool: Pool) -> tuple[float, pool_state.PoolState, Policy, PastUsage | None]:
    _, shares, quotas = queue_rows.policy(transaction, pool.name)
    policy = Policy(shares, quotas, pool.dru_mode)
    past = past_usage.load(transaction, pool.name) if pool.usage_half_life_seconds else None
    return transaction.now, pool_state.read(transaction, pool.name), policy, past


async def _ask(agents: Agents, name: str, request: ReadStateRequest) -> bytes | str:
    """Return a cluster's state, or else the words of a doubt. One that is no longer configured takes no job."""
    if name not in agents.clusters:
        return ""
    try:
        return (await agents.stub(name).ReadState(request, timeout=_ANSWER_SECONDS)).state
    except grpc.aio.AioRpcError as error:
        return _TOO_OLD if error.code() is grpc.StatusCode.UNIMPLEMENTED else _SILENT


def _read_state(answer: bytes, shape_count: int) -> ClusterState | str:
    """Return the words of a doubt for a state that would fail the forecast of all clusters."""
    try:
        state = msgspec.json.decode(answer, type=ClusterState)
    except (msgspec.DecodeError, UnicodeError):
        return _MALFORMED
    names = {node.name for node in state.nodes}
    amounts = [amount for node in paced(state.nodes) for amount in node.capacity.values()]
    amounts += [amount for shape, _ in state.foreign_pods for _, amount in shape.requests]
    amounts += [amount for shape in state.admitted.values() if shape for _, amount in shape.requests]
    is_whole = (
        len(names) == len(state.nodes)
        and all(0 <= amount < 2**63 for amount in amounts)
        and all(0 <= index < shape_count for index in state.admitted)
        and len(state.foreign_slots) in (0, sum(len(nodes) for _, nodes in state.foreign_pods))
    )
    return state if is_whole else _MALFORMED


def _labels(config: Config, name: str) -> Mapping[str, str] | None:
    return next((cluster.labels for cluster in config.clusters if cluster.name == name), None)


def _cluster(config: Config, pool: Pool, name: str, state: ClusterState, shapes: Sequence[Shape]) -> Cluster:
    changed = {shapes[index]: shape for index, shape in state.admitted.items()}
    return cluster_of(config, pool, name, state.nodes, state.default_pool, offers=state.takes_offers)._replace(
        foreign_pods=[(node, shape) for shape, nodes in state.foreign_pods for node in nodes],
        admit=lambda shape: changed.get(shape, shape) if matches(shape.rules.cluster_selector, state.labels) else None,
        namespaces=state.namespaces,
        volumes=dict(state.volumes),
        foreign_slots=state.foreign_slots,
    )
