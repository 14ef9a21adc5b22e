"""`berth graph`. Names appear only inside quoted labels, never as identifiers."""

import graphlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from berth.cli.jobs.views.details import CONDITIONS, describe_dependencies
from berth.cli.jobs.views.groups import describe_counts
from berth.cli.jobs.views.jobs import describe_state
from berth.cli.options import GraphOutput, JobId, StateDir, connect
from berth.cli.output import dot_text, mermaid_text, print_json, print_table, tell

if TYPE_CHECKING:
    from berth import GraphJob, JobGraph

# People with any common colour blindness can tell them apart, and the labels name the state too.
_COLOURS = {"queued": "#777777", "succeeded": "#009e73", "failed": "#d55e00", "cancelled": "#cc79a7"}
_UNDER_WAY = "#0072b2"
_DEEPEST_INDENT = 12
_PARTIAL = "The pipeline is larger: this is the part nearest to the job that was asked for"


def graph(job_id: JobId, output: GraphOutput = "table", state_dir: StateDir = None) -> None:
    """Draw the pipeline that a job is part of, with each job's state."""
    with connect(state_dir) as client:
        pipeline = client.graph(job_id)
    if output == "json":
        print_json(pipeline)
    elif output == "table":
        print_table(("JOB", "NAME", "STATE", "WAITS"), as_tree(pipeline))
        if pipeline.truncated:
            tell(f"{_PARTIAL}.")
    else:
        print("\n".join(as_dot(pipeline) if output == "dot" else as_mermaid(pipeline)))


def as_tree(pipeline: "JobGraph") -> Iterator[tuple[str, str, str, str]]:
    """Yield rows. Each job hangs beneath the one that it waits for which has the longest line before it."""
    jobs = {job.id: job for job in pipeline.jobs}
    awaited = {job.id: [each for condition in job.dependencies for each in condition.jobs] for job in pipeline.jobs}
    depths: dict[str, int] = {}
    for job_id in graphlib.TopologicalSorter(awaited).static_order():
        depths[job_id] = max((depths[each] + 1 for each in awaited[job_id]), default=0)
    children: dict[str | None, list[str]] = {}
    for job_id in jobs:
        children.setdefault(max(reversed(awaited[job_id]), key=depths.__getitem__, default=None), []).append(job_id)
    stack = [(job_id, "", "") for job_id in reversed(children[None])]
    while stack:
        job_id, branch, indent = stack.pop()
        job = jobs[job_id]
        yield branch + job_id, job.name, ": ".join(_standing(job)), describe_dependencies(job.dependencies)
        for place, child in enumerate(reversed(children.get(job_id, ()))):
            deeper = "" if depths[child] >= _DEEPEST_INDENT else "|  " if place else "   "
            stack.append((child, indent + ("|- " if place else "`- "), indent + deeper))


def as_dot(pipeline: "JobGraph") -> Iterator[str]:
    yield "digraph pipeline {"
    yield "  rankdir=LR; node [shape=box, penwidth=2];"
    if pipeline.truncated:
        yield f'  label="{_PARTIAL}";'
    for job in pipeline.jobs:
        label, shape = r"\n".join(map(dot_text, _label(job))), ", shape=box3d" if job.group else ""
        yield f'  j{job.id} [label="{label}", color="{_COLOURS.get(job.state, _UNDER_WAY)}"{shape}];'
    for awaited, waiter, label in _edges(pipeline):
        yield f"  j{awaited} -> j{waiter}" + (f' [label="{label}"];' if label else ";")
    yield "}"


def as_mermaid(pipeline: "JobGraph") -> Iterator[str]:
    yield "flowchart LR"
    if pipeline.truncated:
        yield f'  caption["{mermaid_text(_PARTIAL)}"]'
    for job in pipeline.jobs:
        label = "<br>".join(map(mermaid_text, _label(job)))
        yield f'  j{job.id}[["{label}"]]' if job.group else f'  j{job.id}["{label}"]'
    for awaited, waiter, label in _edges(pipeline):
        yield f'  j{awaited} -->|"{label}"| j{waiter}' if label else f"  j{awaited} --> j{waiter}"
    for job in pipeline.jobs:
        yield f"  style j{job.id} stroke:{_COLOURS.get(job.state, _UNDER_WAY)},stroke-width:2px"


def _edges(pipeline: "JobGraph") -> Iterator[tuple[str, str, str]]:
    for job in pipeline.jobs:
        for condition in job.dependencies:
            label = "" if condition.kind == "success" else CONDITIONS.get(condition.kind, condition.kind)
            yield from ((awaited, job.id, label) for awaited in condition.jobs)


def _label(job: "GraphJob") -> list[str]:
    return [f"job {job.id}, {job.name}", *_standing(job)]


def _standing(job: "GraphJob") -> list[str]:
    return [describe_state(job), describe_counts(job.group.counts)] if job.group else [describe_state(job)]
