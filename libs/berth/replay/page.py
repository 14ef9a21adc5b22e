"""A replay's report: one HTML page that loads nothing and runs nothing."""

import html
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from berth.cli.output import harmless
from berth.replay.inputs import ReplayInputs
from berth.replay.plots import Line, plot, swatch
from berth.replay.report import results_table
from berth.replay.trial import Trial
from berth_core.model import CPU

_STRANDED = (
    "A free GPU is stranded for a job that could not start on its node: the node has too little CPU or memory left, "
    "too few GPUs or no pod slot, has the wrong model, or is cordoned or tainted. The plot counts such GPUs for each "
    "job of the list that asks for GPUs, and shows the average. Lower is better."
)
_DEMAND = "Demand is what the jobs ask for, added up in the order of the list. Jobs never finish."


def render_page(plan: ReplayInputs, nodes_file: Path, jobs_file: Path, trials: Sequence[Trial]) -> str:
    gpus = trials[0].outcome.gpus_total
    cpus = sum(node.capacity.get(CPU, 0) for node in plan.nodes) / 1000
    end = trials[0].curve[-1]
    facts = {
        "Nodes": f"{nodes_file}: {len(plan.nodes):,}, with {_amounts(gpus, cpus)}",
        "Jobs": f"{jobs_file}: {len(plan.workload):,}, asking for {_amounts(end.gpus_asked, end.cpus_asked)}",
        "Clusters": f"{plan.cluster_count:,}",
    }
    notes = [
        *plan.workload.notes,
        *dict.fromkeys(warning for trial in trials for warning in trial.outcome.warnings),
        "Each configuration ran once. Sampling and ties are random, so small differences may be chance.",
    ]
    plots = _gpu_plots(trials, gpus) if gpus and end.gpus_asked else _cpu_plot(trials, cpus, has_gpus=gpus > 0)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Berth replay of {_text(jobs_file.name)}</title>
<style>{files("berth.replay").joinpath("page.css").read_text(encoding="utf-8")}</style>
</head>
<body>
<h1>Berth replay</h1>
<dl>{"".join(f"<dt>{name}</dt><dd>{_text(fact)}</dd>" for name, fact in facts.items())}</dl>
<h2>Results</h2>
{_table(trials)}
{plots}
<h2>Notes</h2>
<ul class="aside">{"".join(f"<li>{_text(note[:1].upper() + note[1:])}</li>" for note in notes)}</ul>
</body>
</html>
"""


def _amounts(gpus: int, cpus: float) -> str:
    whole_cpus = f"{cpus:,.1f}".removesuffix(".0")
    return f"{gpus:,} GPU{'s' * (gpus != 1)} and {whole_cpus} CPU{'s' * (whole_cpus != '1')}"


def _table(trials: Sequence[Trial]) -> str:
    header, rows = results_table(trials)
    body = ""
    for index, (name, *cells) in enumerate(rows):
        figures = (f'<td data-label="{label}">{cell}</td>' for label, cell in zip(header[1:], cells, strict=True))
        body += f'<tr><th scope="row">{swatch(index)}{_text(name)}</th>{"".join(figures)}</tr>\n'
    head = "".join(f'<th scope="col">{label}</th>' for label in header)
    return f"<table><thead><tr>{head}</tr></thead>\n<tbody>{body}</tbody></table>"


def _gpu_plots(trials: Sequence[Trial], gpus: int) -> str:
    allocated = [[(point.gpus_asked, point.gpus_allocated) for point in trial.curve] for trial in trials]
    stranded = [[(point.gpus_asked, point.gpus_stranded) for point in trial.curve] for trial in trials]
    page = _section("Allocated GPUs", f"{_DEMAND} Higher is better.", trials, allocated, "GPUs", gpus)
    # Policies part only as the fleet fills, by too little to see in the whole.
    nearly_full = 0.9 * min(trial.outcome.gpus_allocated for trial in trials)
    ends = [[point for point in line if point[0] >= nearly_full] for line in allocated]
    if nearly_full and len(ends[0]) > 10 and any(end != ends[0] for end in ends):
        words = "The end of the same lines. The axes do not start at zero."
        page += _section("Allocated GPUs, close up", words, trials, ends, "GPUs", gpus, from_zero=False)
    return page + _section("Stranded GPUs", _STRANDED, trials, stranded, "GPUs", gpus)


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
    legend = "".join(f"<li>{swatch(index)}{_text(trial.name)}</li>" for index, trial in enumerate(trials))
    figure = plot(lines, f"{title} against demand", f"Demand, in {unit}", capacity, from_zero=from_zero)
    return f'<h2>{title}</h2>\n<p>{words}</p>\n<ul class="legend">{legend}</ul>\n{figure}\n'


def _text(text: str) -> str:
    return html.escape(harmless(text))
