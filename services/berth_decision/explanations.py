"""Tells the traces of a batch's jobs why nodes were rejected, and what each score gave the winner."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from berth_api.v1.attempt_pb2 import AttemptNote
from berth_api.v1.decision_pb2 import DecideRequest
from berth_core.framework.fit import request_matrix
from berth_core.framework.gpu_shares import share_rows, take_each
from berth_core.framework.lending import start_times
from berth_core.model import Shape
from berth_core.placement import diagnosis
from berth_core.placement.decision import NONE, Choices, Source, charge_assumed, common_resources
from berth_core.placement.pipeline import Pipeline, own_fitness, room_scores
from berth_runtime.proto_codec import read_rejections
from berth_runtime.telemetry.attempt_notes import rejection_attributes
from berth_runtime.telemetry.tracing import JobSpans

log = logging.getLogger(__name__)


class Explainer:
    def __init__(
        self,
        request: DecideRequest,
        pipeline: Pipeline,
        shapes: Sequence[Shape],
        sources: Sequence[Source],
        choices: Choices,
    ) -> None:
        self._request = request
        self._pipeline = pipeline
        self._shapes = shapes
        self._sources = sources
        self._choices = choices
        self._jobs = np.array(request.batch.demand_indexes)
        self._reasons: dict[int, str] = {}  # By job.

    def describe(self, spans: JobSpans) -> None:
        choices = self._choices
        for position, job_id in enumerate(self._request.batch.job_ids):
            if job_id not in spans.traceparents:
                continue
            nodes = [node for node in choices.candidates[position].tolist() if node != NONE]
            names = [f"{self._sources[choices.sources[node]].sample.cluster}/{choices.nodes[node]}" for node in nodes]
            scores = choices.scores[position, : len(nodes)].tolist()
            name = f"decision: {names[0]}" if names else "decision: no node"
            spans.set(job_id, {"berth.candidates": names, "berth.scores": scores}, name)
            try:
                spans.set(job_id, self._explain(job_id, position))
            except Exception as error:  # No job must wait for the sake of its trace.
                log.warning("cannot explain the decision for job %d: %r", job_id, error)

    def notes(self, job_ids: Iterable[int]) -> dict[int, AttemptNote]:
        return {job_id: AttemptNote(reason=self._reasons[job_id]) for job_id in self._reasons.keys() & set(job_ids)}

    def _explain(self, job_id: int, position: int) -> dict[str, Any]:
        index, counts, fitting = int(self._jobs[position]), [], 0
        for message, (sample, indexes, _) in zip(self._request.samples, self._sources, strict=True):
            if index not in message.explanations:
                continue
            counts += read_rejections(message.explanations[index].rejections)
            members = sample.members[indexes.index(index)]
            if self._pipeline.reads_nodes and members.any():
                nodes = sample.nodes()
                found = diagnosis.diagnose(self._pipeline.rejections(self._shapes[index], nodes), nodes, members)
                counts += found.counts
                fitting += found.fitting_nodes
            else:
                fitting += int(members.sum())
        attributes: dict[str, Any] = rejection_attributes(counts)
        if self._choices.candidates[position, 0] != NONE:
            attributes |= {f"berth.score.{name}": round(part, 2) for name, part in self._parts(position).items()}
        elif fitting and self._request.batch.demands[index].gang:
            self._reasons[job_id] = "some members would fit, but no cluster has room for all at once"
        elif fitting:
            self._reasons[job_id] = "the room that it could have had went to jobs ahead of it"
        elif counts:
            self._reasons[job_id] = diagnosis.summarise(diagnosis.merge(counts))
        return attributes

    def _parts(self, position: int) -> dict[str, float]:
        """Return each plugin's part of the winner's final score."""
        choices, index = self._choices, int(self._jobs[position])
        winner, shape = choices.candidates[position, 0], self._shapes[index]
        source, message = self._sources[choices.sources[winner]], self._request.samples[choices.sources[winner]]
        sample, pipeline = source.sample, self._pipeline
        if index not in message.explanations or choices.nodes[winner] not in sample.names:  # A node yet to be added.
            return {}
        node = sample.names.index(choices.nodes[winner])
        fixed = [(name, np.frombuffer(part, "<f8")) for name, part in message.explanations[index].fixed_scores.items()]
        if pipeline.reads_nodes:
            nodes, members = sample.nodes(), sample.members[source.shape_indexes.index(index)]
            allowed = pipeline.allowed(shape, nodes)
            fixed += pipeline.fixed_parts(shape, nodes, members if allowed is None else members & allowed).items()
        earlier = self._jobs[:position][choices.candidates[:position, 0] == winner]
        found = [(name, float(scores[node if len(scores) > 1 else 0])) for name, scores in fixed]
        found += self._room_parts(source, node, [shape, *(self._shapes[each] for each in earlier.tolist())])
        scorers = [*sample.room_scorers, *pipeline.room_scorers]
        weight = sample.fixed_weight + pipeline.fixed_weight + sum(each.weight for each in scorers)
        parts: dict[str, float] = {}
        for name, part in found:
            parts[name] = parts.get(name, 0.0) + part / (weight or 1.0)
        if abs(rest := float(choices.scores[position, 0]) - sum(parts.values())) >= 0.01:
            parts["rest_of_batch"] = rest
        return parts

    def _room_parts(self, source: Source, node: int, shapes: Sequence[Shape]) -> list[tuple[str, float]]:
        """Score the first shape on the room that the others, and earlier batches, have left on a node."""
        resources = common_resources(shapes, [source], len(shapes))
        sample = source.sample.widened(resources) if share_rows(resources) else source.sample
        times = start_times(sample.lending)
        free, (requests, _) = sample.room(times).copy(), request_matrix(shapes, resources, times)
        charge_assumed(free, resources, source, times)
        if len(shapes) > 1:
            take_each(resources, free, np.full(len(shapes) - 1, node), requests[:, 1:])
        room = requests[: len(resources), :1], sample.capacity[:, [node]], free[: len(resources), [node]]
        scorers, fitness = [*sample.room_scorers, *self._pipeline.room_scorers], own_fitness(shapes[:1])
        replaced = [each for each in scorers if fitness and each.plugin.replaced_by_fitness]
        parts = [(each.name, room_scores([each], resources, *room, {})) for each in scorers if each not in replaced]
        if fitness:
            parts.append(("fitness", room_scores(replaced, resources, *room, fitness)))
        return [(name, scores.item()) for name, scores in parts]
