"""A timed replay's report as one HTML page."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path

from berth.replay.layout import amounts, document, legend, table, text
from berth.replay.plots import COLOURS, plot
from berth.replay.timed.figures import PERIODS, RESOURCE_NAMES, SHORTEST_COUNTED_RUN, Waits
from berth.replay.timed.report import duration, results_table, waits_table
from berth.replay.timed.trial import TimedInputs, TimedTrial
from berth_core.error_text import counted
from berth_core.model import CPU, GPU

_MOST_BARS = 15
_MOST_ROWS = 250
_SLOWDOWN = (
    "A job's slowdown is its wait and run time together, divided by its run time. It is at least 1, and a run counts "
    f"as at least {SHORTEST_COUNTED_RUN} seconds in the divisor. The tables give the mean."
)
_TIME_UNITS = (("Days", 86_400), ("Hours", 3600), ("Minutes", 60), ("Seconds", 1))


def render_page(inputs: TimedInputs, nodes_file: Path, jobs_file: Path, trials: Sequence[TimedTrial]) -> str:
    jobs, users = inputs.history.jobs, len(trials[0].figures.by_user)
    gpus, cpu_milli = (sum(node.capacity.get(resource, 0) for node in inputs.nodes) for resource in (GPU, CPU))
    span = duration(jobs[-1].arrival - jobs[0].arrival)
    facts = {
        "Nodes": f"{nodes_file}: {len(inputs.nodes):,}, with {amounts(gpus, cpu_milli / 1000)}",
        "Jobs": f"{jobs_file}: {len(jobs):,}, of {counted(users, 'user')}, arriving over {span}",
        "Clusters": f"{inputs.cluster_count:,}",
    }
    body = f'{table(*results_table(trials))}\n<p class="aside">{_SLOWDOWN}</p>\n'
    body += "".join(_utilisation(resource, trials) for resource in RESOURCE_NAMES)
    body += _waits("job size", "Size", trials, [trial.figures.by_size for trial in trials])
    if users > 1:
        body += _waits("user", "User", trials, [trial.figures.by_user for trial in trials], _MOST_BARS)
    notes = list(inputs.history.notes)
    for trial in trials:
        notes += (f"With {trial.name}, {warning}" if len(trials) > 1 else warning for warning in trial.warnings)
    style = files("berth.replay.timed").joinpath("page.css").read_text(encoding="utf-8")
    return document(jobs_file.name, facts, body, notes, style)


def _utilisation(resource: str, trials: Sequence[TimedTrial]) -> str:
    figures = [trial.figures for trial in trials]
    if not any(resource in each.utilisation for each in figures):
        return ""
    span = max(each.edges[-1] - each.edges[0] for each in figures if each.edges)
    unit, size = next((unit for unit in _TIME_UNITS if span >= 4 * unit[1]), _TIME_UNITS[-1])
    lines = [
        [
            (((each.edges[at] + each.edges[at + 1]) / 2 - each.edges[0]) / size, round(100 * share, 2))
            for at, share in enumerate(each.utilisation_by_period.get(resource, ()))
        ]
        for each in figures
    ]
    title = f"{RESOURCE_NAMES[resource]} utilisation"
    words = f"The percentage of the fleet that running jobs have asked for, as the mean of each of {PERIODS} periods."
    figure = plot(lines, f"{title} over time", f"{unit} from the first arrival")
    return f"<h2>{title}</h2>\n<p>{words}</p>\n{legend([trial.name for trial in trials])}\n{figure}\n"


def _waits(
    title: str,
    subject: str,
    trials: Sequence[TimedTrial],
    waits: Sequence[Mapping[str, Waits]],
    most_bars: int | None = None,
) -> str:
    groups = list(waits[0])
    shown = groups[:most_bars]
    longest = max(each[group].mean_wait_seconds or 0 for each in waits for group in shown) or 1
    bars = ""
    for group in shown:
        bars += f"<dt>{text(group)}</dt><dd>"
        for index, each in enumerate(waits):
            wait = each[group].mean_wait_seconds
            style = f"width:{(wait or 0) / longest:.1%};background:var(--c{index % COLOURS})"
            bars += f'<div><i style="{style}"></i>{duration(wait)}</div>'
        bars += "</dd>\n"
    words = f"<p>The {len(shown)} of {len(groups):,} with the most jobs.</p>\n" if shown != groups else ""
    summary = "All the figures" if len(groups) <= _MOST_ROWS else f"The figures of the {_MOST_ROWS} with the most jobs"
    figures = table(*waits_table(subject, trials, waits, _MOST_ROWS), swatches=False)
    return (
        f"<h2>Mean wait by {title}</h2>\n{words}{legend([trial.name for trial in trials])}\n"
        f'<dl class="bars">{bars}</dl>\n<details><summary>{summary}</summary>{figures}</details>\n'
    )
