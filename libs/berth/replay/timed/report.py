"""A timed replay's result, on standard output and in the placements file."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from berth.cli.output import print_json, print_json_array, print_table
from berth.replay.placements import COLUMNS, devices_cell, write_placements
from berth.replay.timed.figures import RESOURCE_NAMES, Waits
from berth.replay.timed.history import History
from berth.replay.timed.trial import TimedTrial

_USERS_IN_TABLE = 10
_UNITS = (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1))

Table = tuple[list[str], list[list[str]]]


def print_for_scripts(history: History, trials: Sequence[TimedTrial]) -> None:
    if len(trials) == 1:
        print_json(_fields(history, trials[0]))
    else:
        print_json_array({"config": trial.name, **_fields(history, trial)} for trial in trials)


def _fields(history: History, trial: TimedTrial) -> dict[str, object]:
    figures = trial.figures
    overall = figures.overall._asdict()
    by_period = figures.utilisation_by_period
    return {
        "placed": overall.pop("jobs"),
        "unplaced": trial.unplaced,
        "refused": trial.refused,
        "skipped": history.skipped,
        "timed_out": trial.timed_out,
        **overall,
        "seconds": trial.seconds,
        "utilisation": figures.utilisation,
        "utilisation_over_time": [
            {"start": start, "end": end, **{resource: round(shares[at], 4) for resource, shares in by_period.items()}}
            for at, (start, end) in enumerate(pairwise(figures.edges))
        ],
        "waits_by_size": [{"size": size, **waits._asdict()} for size, waits in figures.by_size.items()],
        "waits_by_user": [{"user": user, **waits._asdict()} for user, waits in figures.by_user.items()],
    }


def print_for_people(trials: Sequence[TimedTrial]) -> None:
    header, rows = results_table(trials)
    if len(trials) == 1:
        print_table(None, [(f"{label}:", cell) for label, cell in zip(header[1:], rows[0][1:], strict=True)])
    else:
        _print(header, rows)
    print()
    _print(*waits_table("Size", trials, [trial.figures.by_size for trial in trials]))
    users = len(trials[0].figures.by_user)
    if users > 1:
        print()
        _print(*waits_table("User", trials, [trial.figures.by_user for trial in trials], _USERS_IN_TABLE))
    if users > _USERS_IN_TABLE:
        print(f"These are the {_USERS_IN_TABLE} of {users:,} users with the most jobs. For all, add -o json.")


def _print(header: list[str], rows: list[list[str]]) -> None:
    print_table([label.upper().replace(" ", "-") for label in header], rows)


def results_table(trials: Sequence[TimedTrial]) -> Table:
    columns = {
        "Config": [trial.name for trial in trials],
        "Placed": [f"{trial.figures.overall.jobs:,}" for trial in trials],
    }
    for label, counts in (
        ("Never placed", [trial.unplaced for trial in trials]),
        ("Refused", [trial.refused for trial in trials]),
        ("Timed out", [trial.timed_out for trial in trials]),
    ):
        if any(counts):
            columns[label] = [f"{count:,}" for count in counts]
    for trial in trials:
        for label, cell in _cells(trial.figures.overall).items():
            columns.setdefault(label, []).append(cell)
    for resource, name in RESOURCE_NAMES.items():
        if any(shares := [trial.figures.utilisation.get(resource, 0) for trial in trials]):
            columns[f"{name} utilisation"] = [f"{share:.1%}" for share in shares]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def waits_table(
    subject: str, trials: Sequence[TimedTrial], waits: Sequence[Mapping[str, Waits]], most: int | None = None
) -> Table:
    rows = [
        {subject: group}
        | ({"Config": trial.name} if len(trials) > 1 else {})
        | {"Jobs": f"{each[group].jobs:,}", **_cells(each[group])}
        for group in list(waits[0])[:most]
        for trial, each in zip(trials, waits, strict=True)
    ]
    return list(rows[0]), [list(row.values()) for row in rows]


def _cells(waits: Waits) -> dict[str, str]:
    return {
        "Mean wait": duration(waits.mean_wait_seconds),
        "Longest wait": duration(waits.longest_wait_seconds),
        "Slowdown": f"{waits.mean_bounded_slowdown:,.1f}" if waits.jobs else "-",
    }


def duration(seconds: float | None) -> str:
    """Return the two largest units, as in 3d4h."""
    if seconds is None:
        return "-"
    whole = round(seconds)
    for (large, size), (small, part) in pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def write_runs(path: Path, trials: Sequence[TimedTrial], *, shared_gpus: bool) -> None:
    first = 0 if len(trials) > 1 else 1
    rows = (
        (trial.name, run.job.name, *place, f"{run.start:.15g}", f"{run.end:.15g}")[first:]
        + ((devices_cell(run.devices[rank]),) if shared_gpus else ())
        for trial in trials
        for run in trial.runs
        for rank, place in enumerate(run.places)
    )
    write_placements(path, rows, ("config", *COLUMNS, "start", "end")[first:] + ("gpus",) * shared_gpus)
