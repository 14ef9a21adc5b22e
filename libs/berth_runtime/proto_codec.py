"""Converts between the core's values and the internal messages."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from berth_api.v1 import attempt_pb2, cluster_agent_pb2, job_pb2, use_pb2
from berth_api.v1.attempt_pb2 import ClusterSample, RoomScorer
from berth_api.v1.fleet_pb2 import NodeRejection
from berth_core.framework.interface import RoomScore
from berth_core.framework.lending import Lending
from berth_core.framework.node_table import Catalog, Ints
from berth_core.framework.topology_domains import DomainRule, Kind
from berth_core.model import EndReason, LiveUse, Node, Phase, RecordedUse, RunReport, RunStatus
from berth_core.placement.diagnosis import RejectionCount
from berth_core.placement.inter_pod_rules import BatchRule
from berth_core.placement.pipeline import Weighted
from berth_core.placement.sampling import Sample
from berth_core.plugins.least_stranded import LeastStranded
from berth_core.syntax.selected_labels import SelectedLabels
from berth_runtime.plugin_loader import Plugins

_DETAILS = msgspec.json.Decoder(tuple[str, list[Node]])
# So few rules go in the form that every release of Decision reads. One that misses the others only causes conflicts.
_RULES_SENT_IN_FULL = 8
_LATEST_TIME = 2**37  # Beyond it, a time is no date.
_LONGEST_NODE_NAME = 253


def write_sample(sample: Sample, message: ClusterSample) -> None:
    message.cluster = sample.cluster
    message.nodes.extend(sample.names)
    message.resources.extend(sample.resources)
    message.capacity = _write_ints(sample.capacity)
    message.free = _write_ints(sample.free)
    message.members = np.packbits(sample.members, axis=1).tobytes()
    message.fixed_scores.extend(scores.astype("<f8", copy=False).tobytes() for scores in sample.fixed_scores)
    message.fixed_weight = sample.fixed_weight
    if sample.held_nodes:
        message.held_nodes.extend(sample.held_nodes)
    if sample.lending:
        _write_lending(sample.lending, message)
    message.room_scorers.extend(map(_write_scorer, sample.room_scorers))
    if sample.rules:
        _write_rules(sample.rules, message)
    if sample.details is not None:
        catalog, idle_seconds = sample.details
        message.details = msgspec.json.encode((catalog.default_pool, catalog.nodes))
        message.idle_seconds = idle_seconds.astype("<f8", copy=False).tobytes()


def read_sample(message: ClusterSample, plugins: Plugins) -> Sample:
    names = message.nodes[:]
    columns = (len(message.resources), len(names))
    bits = np.frombuffer(message.members, dtype=np.uint8).reshape(len(message.fixed_scores), -(-len(names) // 8))
    fixed_scores = message.fixed_scores[:]
    arrays = {scores: np.frombuffer(scores, dtype="<f8") for scores in set(fixed_scores)}  # Most are equal.
    details = None
    if message.details:
        default_pool, nodes = _DETAILS.decode(message.details)
        details = Catalog(nodes, default_pool), np.frombuffer(message.idle_seconds, dtype="<f8")
    sample = Sample(
        cluster=message.cluster,
        names=names,
        resources=tuple(message.resources),
        capacity=_read_ints(message.capacity).reshape(columns),
        free=_read_ints(message.free).reshape(columns),
        members=np.unpackbits(bits, axis=1, count=len(names)).view(np.bool_),
        fixed_scores=[arrays[scores] for scores in fixed_scores],
        fixed_weight=message.fixed_weight,
        room_scorers=[plugins.room_scorer(each.name, each.weight, each.config) for each in message.room_scorers],
        rules=_read_rules(message) if message.rules or message.compact_rules else [],
        details=details,
        held_nodes=message.held_nodes,
        lending=_read_lending(message) if message.HasField("lending") else None,
    )
    for scorer, told in zip(sample.room_scorers, message.room_scorers, strict=True):
        if isinstance(scorer.plugin, LeastStranded):
            _show_cluster(scorer.plugin, told, sample)
    return sample


def _write_lending(lending: Lending, message: ClusterSample) -> None:
    columns = lending.columns()
    seconds, *room = lending.on(columns)
    message.lending.nodes.extend(columns.tolist())
    message.lending.seconds.extend(seconds.tolist())
    message.lending.lent, message.lending.spare = map(_write_ints, room)


def _read_lending(message: ClusterSample) -> Lending:
    told, shape = message.lending, (len(message.resources), len(message.nodes))
    lending = Lending(np.full(shape[1], np.inf), np.zeros(shape, dtype=np.int64), np.zeros(shape, dtype=np.int64))
    columns = told.nodes[:]
    lending.seconds[columns] = told.seconds[:]
    for room, written in ((lending.lent, told.lent), (lending.spare, told.spare)):
        room[:, columns] = _read_ints(written).reshape(shape[0], -1)
    return lending


def _write_scorer(scorer: Weighted[RoomScore]) -> RoomScorer:
    message = RoomScorer(name=scorer.name, weight=scorer.weight, config=scorer.config)
    if isinstance(scorer.plugin, LeastStranded):
        for resource, figures in scorer.plugin.usual_nodes().items():
            kinds = _write_ints(scorer.plugin.own_kinds(resource))
            message.usual_nodes.add(resource=resource, figures=figures, kinds=kinds)
    return message


def _show_cluster(plugin: LeastStranded, message: RoomScorer, sample: Sample) -> None:
    kinds = {}
    for usual in message.usual_nodes:
        plugin.see_usual_node(usual.resource, usual.figures[:])
        if usual.kinds:
            kinds[usual.resource] = _read_ints(usual.kinds).reshape(4, -1)
    plugin.see_sample(sample.cluster, sample.resources, sample.capacity, kinds)


def _write_rules(rules: Sequence[BatchRule], message: ClusterSample) -> None:
    compact = len(rules) > _RULES_SENT_IN_FULL
    topologies: dict[int, int] = {}  # By the identity of the codes, which rules share.
    for rule, binds, counted in rules:
        written = (message.compact_rules if compact else message.rules).add(
            kind=int(rule.kind),
            amount=float(rule.amount),
            lowest_is_zero=rule.lowest_is_zero,
            binds=binds,
            counted=counted,
        )
        if not compact:
            written.codes, written.counts = _write_ints(rule.codes), _write_ints(rule.counts)
            continue
        if id(rule.codes) not in topologies:
            topologies[id(rule.codes)] = len(topologies)
            message.topologies.add(codes=_write_ints(rule.codes), domains=len(rule.counts))
        written.topology = topologies[id(rule.codes)]
        if len(occupied := rule.counts.nonzero()[0]):
            written.occupied, written.counts = _write_ints(occupied), _write_ints(rule.counts[occupied])


def _read_rules(message: ClusterSample) -> list[BatchRule]:
    found = [_read_rule(each, _read_ints(each.codes), _read_ints(each.counts)) for each in message.rules]
    topologies = [(_read_ints(each.codes), np.zeros(each.domains, dtype=np.int64)) for each in message.topologies]
    for each in message.compact_rules:
        codes, counts = topologies[each.topology]  # Whoever counts on makes a copy first.
        if each.occupied:
            counts = counts.copy()
            counts[_read_ints(each.occupied)] = _read_ints(each.counts)
        found.append(_read_rule(each, codes, counts))
    return found


def _read_rule(message: attempt_pb2.DomainRule, codes: Ints, counts: Ints) -> BatchRule:
    rule = DomainRule(Kind(message.kind), codes, counts, message.amount, message.lowest_is_zero)
    return BatchRule(rule, message.binds[:], message.counted[:])


def _write_ints(numbers: Ints) -> bytes:
    return numbers.astype("<i8", copy=False).tobytes()


def _read_ints(data: bytes) -> Ints:
    return np.frombuffer(data, dtype="<i8")


@functools.lru_cache(maxsize=16)
def write_selected(selected: SelectedLabels) -> attempt_pb2.SelectedLabels:
    """The message is shared, so copy it into another."""
    pairs = sorted(f"{key}={value}" for key, value in selected.pairs)
    return attempt_pb2.SelectedLabels(everything=selected.everything, keys=sorted(selected.keys), pairs=pairs)


def read_selected(message: attempt_pb2.SelectedLabels) -> SelectedLabels:
    pairs = frozenset((key, value) for key, _, value in (pair.partition("=") for pair in message.pairs))
    return SelectedLabels(frozenset(message.keys), pairs, message.everything)


def write_rejections(counts: Iterable[RejectionCount]) -> list[NodeRejection]:
    return [
        NodeRejection(
            count=each.nodes,
            reason=each.reason,
            remedy=each.remedy,
            resource=each.resource,
            most_free=each.most_free,
            most_free_node=each.most_free_node,
            total_free=each.total_free,
            largest=each.largest,
        )
        for each in counts
    ]


def read_rejections(messages: Iterable[NodeRejection]) -> list[RejectionCount]:
    return [
        RejectionCount(each.count, *(getattr(each, field) for field in RejectionCount._fields[1:])) for each in messages
    ]


def write_use(use: RecordedUse | None) -> use_pb2.RecordedUse | None:
    return None if use is None else use_pb2.RecordedUse(**msgspec.structs.asdict(use))


def read_use(message: use_pb2.RecordedUse) -> RecordedUse:
    return RecordedUse(**_known_fields(message))


def write_live_uses(uses: Mapping[str, LiveUse]) -> dict[str, use_pb2.LiveUse]:
    return {uid: use_pb2.LiveUse(**msgspec.structs.asdict(use)) for uid, use in uses.items()}


def read_live_use(message: use_pb2.LiveUse) -> LiveUse:
    return LiveUse(**_known_fields(message))


def _known_fields(message: use_pb2.RecordedUse | use_pb2.LiveUse) -> dict[str, Any]:
    """A figure that no run can have, which another program's host might send, is unknown too."""
    fields = {field.name: value for field, value in message.ListFields()}
    return {name: each for name, each in fields.items() if isinstance(each, str) or 0 <= each < 2**62}


def write_reports(
    job_ids: Sequence[int], uids: Sequence[str], statuses: Sequence[RunStatus]
) -> list[cluster_agent_pb2.RunReport]:
    groups: dict[RunStatus, list[int]] = {}
    for index, status in enumerate(statuses):
        groups.setdefault(status, []).append(index)
    return [
        cluster_agent_pb2.RunReport(
            job_ids=[job_ids[index] for index in indexes],
            uids=[uids[index] for index in indexes],
            phase=cluster_agent_pb2.RunPhase.ValueType(status.phase),
            end_reason=job_pb2.EndReason.ValueType(status.reason or 0),
            exit_code=status.exit_code,
            message=status.message,
            start_time=status.started_at,
            end_time=status.ended_at,
            node=status.node,
            use=write_use(status.use),
            failed_containers=dict(status.failed_containers) or None,
        )
        for status, indexes in groups.items()
    ]


def read_reports(reports: Iterable[cluster_agent_pb2.RunReport]) -> list[RunReport]:
    return [
        RunReport(
            RunStatus(
                Phase(report.phase),
                EndReason(report.end_reason) if report.end_reason else None,
                report.exit_code if report.HasField("exit_code") else None,
                report.message,
                # Whoever lists jobs reads these, so they must not keep other clusters' jobs from being shown.
                report.start_time if 0 < report.start_time < _LATEST_TIME else 0.0,
                report.end_time if 0 < report.end_time < _LATEST_TIME else 0.0,
                report.node[:_LONGEST_NODE_NAME].replace("\0", " "),
                read_use(report.use) if report.HasField("use") else None,
                tuple(sorted(report.failed_containers.items())) if report.exit_code else (),
            ),
            report.job_ids[:],
            report.uids[:],
        )
        for report in reports
    ]
