"""The soak's judge, on made-up hours."""

import json
import random

import pytest

from tests.soak.judge import MIB, judge, report


def hour(size, name="submit memory", jobs=lambda seconds: 20 * seconds, **fields):
    """`size` and each of `fields` are functions of the time."""
    fields = {
        "done": lambda seconds: {"gangs": seconds},
        "failed": lambda _: {},
        "pids": lambda _: {"submit": 1},
    } | fields
    return [
        {"seconds": seconds, "jobs": jobs(seconds), "series": {name: size(seconds)}}
        | {key: value(seconds) for key, value in fields.items()}
        for seconds in range(0, 3600, 10)
    ]


def problems(*arguments, **fields):
    return judge(hour(*arguments, **fields))[1]


def plateau(seconds):
    return (60 + min(seconds, 900) / 30 + random.Random(seconds).random()) * MIB


@pytest.mark.parametrize("period", [45, 300, 700, 1100])
def test_a_leak_is_told_from_a_plateau_and_from_a_sawtooth(period):
    def sawtooth(seconds):
        return plateau(seconds) + seconds % period / period * 20 * MIB

    assert problems(plateau) == problems(sawtooth) == []
    for level in (plateau, sawtooth):
        (problem,) = problems(lambda seconds, level=level: level(seconds) + 4096 * seconds)
        assert problem.startswith("submit memory still grows")


def test_a_file_that_is_left_open_every_two_minutes_is_a_leak_and_a_late_burst_is_not():
    assert problems(lambda seconds: 30 + seconds // 120, "console descriptors")
    assert not problems(lambda seconds: 30 + 50 * (seconds > 3300), "console descriptors")


def test_rows_may_follow_the_pace_of_a_machine_that_was_slowed():
    def rows(seconds):
        return 500 if seconds < 2400 else 1000

    assert problems(rows, "table jobs rows")
    assert not problems(rows, "table jobs rows", jobs=lambda seconds: 10 * seconds + 10 * max(seconds - 2400, 0))


def test_what_grows_by_design_is_reported_with_its_rate():
    lines, found = judge(hour(lambda seconds: seconds, "table audit rows"))
    assert not found
    assert "+3,600 an hour, by design" in lines[1]


def test_a_level_run_fails_if_work_was_not_done_or_a_process_began_anew_or_it_is_too_short():
    assert "no round of gangs" in problems(plateau, done=lambda seconds: {"gangs": min(seconds, 2000)})[0]
    assert "rounds of gangs failed" in problems(plateau, failed=lambda seconds: {"gangs": seconds // 10})[0]
    assert "submit ended" in problems(plateau, pids=lambda seconds: {"submit": seconds // 2000})[0]
    assert "too short" in judge(hour(plateau)[:9])[1][0]


@pytest.mark.parametrize(("size", "status"), [(plateau, 0), (lambda seconds: seconds * MIB, 1)])
def test_a_saved_file_is_judged_even_if_its_last_line_is_torn(tmp_path, size, status):
    file = tmp_path / "samples.jsonl"
    file.write_text("".join(f"{json.dumps(each)}\n" for each in hour(size)) + '{"seconds"')
    assert report(file) == status
