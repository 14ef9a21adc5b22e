"""Adds to a sample what the traces of its jobs tell: why nodes were left out, and what each score gave the rest."""

from collections.abc import Sequence

import numpy as np

from berth_agent.admission import Admission, explain
from berth_api.v1.attempt_pb2 import ClusterSample
from berth_api.v1.cluster_agent_pb2 import SampleRequest
from berth_core.framework.node_table import Nodes
from berth_core.model import decode_shape
from berth_core.placement.pipeline import Pipeline
from berth_core.placement.sampling import Sample
from berth_core.syntax.steps import Steps
from berth_runtime.proto_codec import write_rejections


def explain_sample(
    pipeline: Pipeline,
    request: SampleRequest,
    admitted: Sequence[Admission],
    nodes: Nodes,
    sample: Sample,
    message: ClusterSample,
) -> Steps[None]:
    row_of = {name: row for row, name in enumerate(nodes.catalog.names.tolist())} if sample.names else {}
    table = np.array([row_of[name] for name in sample.names], dtype=np.int64)
    for index in request.explained_indexes:
        place, explanation = request.demand_indexes[:].index(index), message.explanations[index]
        found = explain(pipeline, decode_shape(request.demands[place].shape), admitted[place], nodes)
        explanation.rejections.extend(write_rejections(found.counts))
        if sample.members[place].any():
            members = np.zeros(len(nodes), dtype=bool)
            members[table] = sample.members[place]
            for name, scores in pipeline.fixed_parts(admitted[place].shape, nodes, members).items():
                explanation.fixed_scores[name] = (scores[table] if len(scores) > 1 else scores).astype("<f8").tobytes()
        yield
