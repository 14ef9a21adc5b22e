"""What a replay shows: its progress on standard error, and its result on standard output."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from berth.cli.output import print_json, print_table
from berth.replay.playback import Observer, Outcome


class ProgressBar(Observer):
    def __init__(self, job_count: int) -> None:
        console = Console(stderr=True)
        self.display = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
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


def print_for_scripts(outcome: Outcome) -> None:
    fields = ("placed", "unplaced", "conflicts", "seconds", "gpus_allocated", "gpus_total")
    print_json({field: getattr(outcome, field) for field in fields})


def print_for_people(outcome: Outcome) -> None:
    facts = {
        "Placed:": f"{outcome.placed:,} of {outcome.placed + outcome.unplaced:,} jobs",
        "No room:": f"{outcome.unplaced:,}",
    }
    if outcome.gpus_total:
        share = outcome.gpus_allocated / outcome.gpus_total
        facts["GPUs allocated:"] = f"{outcome.gpus_allocated:,} of {outcome.gpus_total:,} ({share:.1%})"
    facts["Conflicts:"] = f"{outcome.conflicts:,}"
    facts["Time:"] = f"{outcome.seconds:.2f} s ({outcome.placements_per_second:,.0f} placements a second)"
    print_table(None, facts.items())
