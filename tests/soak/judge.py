"""Says which series of a soak's samples still grow. `python -m tests.soak.judge FILE` judges a saved run."""

import json
import sys
from pathlib import Path
from statistics import fmean, quantiles

MIB = 2**20
# By a series' unit, the rise that passes: this part of its level, or this amount if that is more.
TOLERANCES = {
    "memory": (0.02, 2 * MIB),
    "child-memory": (0.1, 8 * MIB),
    "children": (0, 3),
    "descriptors": (0, 4),
    "threads": (0, 2),
    "rows": (0.15, 20),
    "entries": (0.15, 20),
    "bytes": (0.15, MIB // 4),
}
RECORDS = {
    "audit": "the audit trail is kept for good",
    "accounts": "accounting has a row for each day, user, pool and cluster",
    "account_labels": "accounting keeps the labels that it sums by",
    "job_counts": "a row for each user and pool, which says that the user has submitted",
    "store_users": "a row for each user who has stored anything",
}
BY_DESIGN = {f"table {table} rows": why for table, why in RECORDS.items()} | {
    "ledger records bytes": "the tables that grow by design, with their indexes",
    "service logs bytes": "each rotates at 8 MiB",
}
_FOLLOW_THE_PACE = ("rows", "entries", "bytes")
_FEWEST_SAMPLES = 5  # In each third.
_MOST_FAILED = 0.05  # Of a kind's rounds. On a slowed machine, retention can remove a job before it is read.


def rise(middle, last):
    """The lesser rise of the troughs and the peaks. A leak lifts both, and a sawtooth or a burst does not."""
    before, after = (quantiles(values, n=10, method="inclusive") for values in (middle, last))
    return min(after[0] - before[0], after[-1] - before[-1])


def judge(samples):
    """Return the report's lines, and the problems."""
    end = samples[-1]["seconds"] if samples else 0
    middle = [each for each in samples if end / 3 <= each["seconds"] < end * 2 / 3]
    last = [each for each in samples if each["seconds"] >= end * 2 / 3]
    if min(len(middle), len(last)) < _FEWEST_SAMPLES:
        return [], [f"too short to judge: each third needs {_FEWEST_SAMPLES} samples"]
    paces = [_pace(third) for third in (middle, last)]
    speed_up = max(paces[1] / paces[0], 1) if paces[0] else 1
    lines = [f"{'series':44}{'middle third':>14}{'last third':>14}{'rise':>12}{'allowed':>12}"]
    problems = _undone(middle, last) + _restarted(samples)
    for name in sorted({name for each in last for name in each["series"]}):
        before, after = ([each["series"].get(name, 0) for each in third] for third in (middle, last))
        level, unit, risen = fmean(before), name.split()[-1], rise(before, after)
        line = f"{name:44}{level:14,.0f}{fmean(after):14,.0f}"
        if name in BY_DESIGN:
            hourly = (after[-1] - before[0]) * 3600 / (end - middle[0]["seconds"])
            lines.append(f"{line}  {hourly:+,.0f} an hour, by design: {BY_DESIGN[name]}")
            continue
        part, amount = TOLERANCES[unit]
        allowed = max(part * level, amount) + (speed_up - 1) * level * (unit in _FOLLOW_THE_PACE)
        lines.append(f"{line}{risen:+12,.0f}{allowed:12,.0f}{'  GROWS' * (risen > allowed)}")
        if risen > allowed:
            problems.append(f"{name} still grows: by {risen:,.0f}, where {allowed:,.0f} is allowed")
    final = samples[-1]
    lines.append("Rounds done: " + ", ".join(f"{kind} {count:,}" for kind, count in final["done"].items()))
    lines.append(f"{final['jobs']:,} jobs and {sum(final['failed'].values())} failed rounds in {end / 60:.0f} minutes")
    lines.append(f"Jobs a second: {paces[0]:.1f} in the middle third, {paces[1]:.1f} in the last")
    return lines, problems


def _pace(third):
    return (third[-1]["jobs"] - third[0]["jobs"]) / (third[-1]["seconds"] - third[0]["seconds"])


def _undone(middle, last):
    problems = []
    for kind, done in last[-1]["done"].items():
        if any(third[0]["done"][kind] == third[-1]["done"][kind] for third in (middle, last)):
            problems.append(f"no round of {kind} was done for a third of the run")
        elif (failed := last[-1]["failed"].get(kind, 0)) > _MOST_FAILED * (done + failed):
            problems.append(f"{failed} of {done + failed} rounds of {kind} failed")
    return problems


def _restarted(samples):
    """A new process starts with nothing, which would hide a leak."""
    first = samples[0]["pids"]
    ended = [name for name, pid in first.items() if any(each["pids"].get(name) != pid for each in samples)]
    return [f"{name} ended during the run" for name in ended]


def report(file):
    """Print the verdict, and return the exit status."""
    whole_lines = Path(file).read_text().split("\n")[:-1]
    lines, problems = judge([json.loads(line) for line in whole_lines])
    verdict = [f"FAILED: {problem}" for problem in problems] or ["All else has levelled off."]
    print(*lines, *verdict, sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1]).is_file():
        sys.exit("Name the samples.jsonl of a soak.")
    sys.exit(report(sys.argv[1]))
