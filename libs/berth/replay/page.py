"""The report of a replay in which no job ends."""

from collections.abc import Sequence
from pathlib import Path

from berth.replay.inputs import ReplayInputs
from berth.replay.layout import amounts, document, legend, table
from berth.replay.plots import Line, plot
from berth.replay.report import results_table
from berth.replay.trial import Trial
from berth_core.model import CPU

_STRANDED = (
    "A free GPU is stranded for a job that could not start on its node: the node has too little CPU or memory left, "
    "too few GPUs or no pod slot, has the wrong model, or is cordoned or tainted. The plot counts such GPUs for each "
    "job of the list that asks for GPUs, and shows the average. Lower is better."
)
_STRANDED_FRAGMENTS = "A fragment is also stranded for a job that needs more of one GPU than the fragment has."
_FRAGMENTS = "A fragment is the free part of a shared GPU. Only a share can use it. The plot adds them up."
_DEMAND = "Demand is what the jobs ask for, added up in the order of the list. Jobs never finish."


def render_page(inputs: ReplayInputs, nodes_file: Path, jobs_file: Path, trials: Sequence[Trial]) -> str:
    gpus = trials[0].outcome.gpus_total
    cpus = sum(node.capacity.get(CPU, 0) for node in inputs.nodes) / 1000
    end = trials[0].curve[-1]
    facts = {
        "Nodes": f"{nodes_file}: {len(inputs.nodes):,}, with {amounts(gpus, cpus)}",
        "Jobs": f"{jobs_file}: {len(inputs.workload):,}, asking for {amounts(end.gpus_asked, end.cpus_asked)}",
        "Clusters": f"{inputs.cluster_count:,}",
    }
    notes = [
        *inputs.workload.notes,
        *dict.fromkeys(warning for trial in trials for warning in trial.outcome.warnings),
        "Each configuration ran once. Sampling and ties are random, so small differences may be chance.",
    ]
    plots = _gpu_plots(trials, gpus) if gpus and end.gpus_asked else _cpu_plot(trials, cpus, has_gpus=gpus > 0)
    return document(jobs_file.name, facts, f"{table(*results_table(trials))}\n{plots}", notes)


def _gpu_plots(trials: Sequence[Trial], gpus: int) -> str:
    allocated = [[(point.gpus_asked, point.gpus_allocated) for point in trial.curve] for trial in trials]
    stranded = [[(point.gpus_asked, point.gpus_stranded) for point in trial.curve] for trial in trials]
    page = _section("Allocated GPUs", f"{_DEMAND} Higher is better.", trials, allocated, "GPUs", gpus)
    # Policies part only as the fleet fills, by too little to see in the whole.
    nearly_full = 0.9 * min(trial.gpus_allocated for trial in trials)
    ends = [[point for point in line if point[0] >= nearly_full] for line in allocated]
    if nearly_full and len(ends[0]) > 10 and any(end != ends[0] for end in ends):
        words = "The end of the same lines. The axes do not start at zero."
        page += _section("Allocated GPUs, close up", words, trials, ends, "GPUs", gpus, from_zero=False)
    if not trials[0].shared_gpus:
        return page + _section("Stranded GPUs", _STRANDED, trials, stranded, "GPUs", gpus)
    fragments = [[(point.gpus_asked, point.gpus_in_fragments) for point in trial.curve] for trial in trials]
    page += _section("GPUs in fragments", _FRAGMENTS, trials, fragments, "GPUs", gpus)
    return page + _section("Stranded GPUs", f"{_STRANDED} {_STRANDED_FRAGMENTS}", trials, stranded, "GPUs", gpus)


def _cpu_plot(trials: Sequence[Trial], cpus: float, *, has_gpus: bool) -> str:
    why = "No job asks for a GPU" if has_gpus else "The fleet has no GPUs"
    lines = [[(point.cpus_asked, point.cpus_allocated) for point in trial.curve] for trial in trials]
    return _section(
        "Allocated CPUs", f"{why}, so none is allocated or stranded. {_DEMAND}", trials, lines, "CPUs", cpus
    )


def _section(
    title: str,
    words: str,
    trials: Sequence[Trial],
    lines: Sequence[Line],
    unit: str,
    capacity: float,
    *,
    from_zero: bool = True,
) -> str:
    figure = plot(lines, f"{title} against demand", f"Demand, in {unit}", capacity, from_zero=from_zero)
    return f"<h2>{title}</h2>\n<p>{words}</p>\n{legend([trial.name for trial in trials])}\n{figure}\n"
