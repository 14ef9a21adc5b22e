"""What a replay shows: its progress on standard error, and its result on standard output."""

from collections.abc import Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from berth.cli.output import print_json, print_json_array, print_table
from berth.replay.layout import gpu_count
from berth.replay.playback import Observer
from berth.replay.trial import Trial


class ProgressBar(Observer):
    def __init__(self, job_count: int, prefix: str = "") -> None:
        console = Console(stderr=True)
        self.display = Progress(
            SpinnerColumn(),
            TextColumn(prefix + "{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            disable=not console.is_terminal,
        )
        self._task = self.display.add_task("Starting a mesh", total=job_count)

    def starting(self) -> None:
        self.progressed(0)

    def progressed(self, placed: int) -> None:
        self.display.update(self._task, description="Placing jobs", completed=placed)

    def paused(self) -> None:
        self.display.update(self._task, description="Checking for room")


def print_for_scripts(trials: Sequence[Trial]) -> None:
    if len(trials) == 1:
        print_json(_fields(trials[0]))
        return
    print_json_array(
        {"config": trial.name, **_fields(trial), "gpus_stranded": round(trial.curve[-1].gpus_stranded, 1)}
        for trial in trials
    )


def _fields(trial: Trial) -> dict[str, object]:
    fields = ("placed", "unplaced", "conflicts", "seconds", "gpus_allocated", "gpus_total")
    result = {field: getattr(trial.outcome, field) for field in fields}
    if trial.shared_gpus:
        fields_of_curve = ("gpus_allocated", "gpus_shared", "gpus_in_fragments")
        result |= {field: getattr(trial.curve[-1], field) for field in fields_of_curve}
    return result


def print_for_people(trials: Sequence[Trial]) -> None:
    if len(trials) > 1:
        header, rows = results_table(trials)
        print_table([label.upper().replace(" ", "-") for label in header], rows)
        return
    trial = trials[0]
    outcome = trial.outcome
    facts = {
        "Placed:": f"{outcome.placed:,} of {outcome.placed + outcome.unplaced:,} jobs",
        "No room:": f"{outcome.unplaced:,}",
    }
    if outcome.gpus_total:
        share = trial.gpus_allocated / outcome.gpus_total
        facts["GPUs allocated:"] = f"{gpu_count(trial.gpus_allocated)} of {outcome.gpus_total:,} ({share:.1%})"
        if trial.shared_gpus:
            end = trial.curve[-1]
            facts["GPUs shared:"] = f"{end.gpus_shared:,}, with {gpu_count(end.gpus_in_fragments)} free in fragments"
    facts["Conflicts:"] = f"{outcome.conflicts:,}"
    facts["Time:"] = f"{outcome.seconds:.2f} s ({outcome.placements_per_second:,.0f} placements a second)"
    print_table(None, facts.items())


def results_table(trials: Sequence[Trial]) -> tuple[list[str], list[list[str]]]:
    rows = [_result(trial) for trial in trials]
    return list(rows[0]), [list(row.values()) for row in rows]


def _result(trial: Trial) -> dict[str, str]:
    outcome = trial.outcome
    row = {"Config": trial.name, "Placed": f"{outcome.placed:,}", "No room": f"{outcome.unplaced:,}"}
    if outcome.gpus_total:
        row["GPUs allocated"] = gpu_count(trial.gpus_allocated)
        row["Of fleet"] = f"{trial.gpus_allocated / outcome.gpus_total:.2%}"
        if trial.shared_gpus:
            row["GPUs shared"] = f"{trial.curve[-1].gpus_shared:,}"
            row["In fragments"] = gpu_count(trial.curve[-1].gpus_in_fragments)
        row["GPUs stranded"] = f"{trial.curve[-1].gpus_stranded:,.1f}"
    return row | {"Conflicts": f"{outcome.conflicts:,}", "Seconds": f"{outcome.seconds:.2f}"}
