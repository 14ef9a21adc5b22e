"""What a job's page works out for itself."""

import random
import re
from datetime import UTC, datetime

import pytest

from berth import _results
from berth_api.v1 import job_pb2 as pb
from berth_api.v1.submit_pb2 import GetJobGraphResponse
from berth_api.v1.use_pb2 import LiveUse
from berth_console.pages.job.files import attachment
from berth_console.pages.job.overview import facts, pipeline
from berth_console.pages.job.timeline import MAX_RUNS, lanes, timeline
from berth_console.pages.job.use import gauges


def at(seconds):
    return None if seconds is None else {"seconds": 1_000_000 + seconds}


def run(number, recorded, started=None, ended=None, **fields):
    return pb.Run(number=number, record_time=at(recorded), start_time=at(started), end_time=at(ended), **fields)


def draw(state, runs, now, finished=None):
    job = pb.Job(state=f"JOB_STATE_{state}", submit_time=at(0), finish_time=at(finished), runs=runs)
    return timeline(_results.job(job), datetime.fromtimestamp(1_000_000 + now, UTC))


def test_waits_and_runs_are_drawn_to_scale():
    runs = [run(1, 10, 15, 40, end_reason="END_REASON_PREEMPTED"), run(2, 60, 70, 100, end_reason=1)]
    drawn = draw("SUCCEEDED", runs, 500, 100)
    assert [each.width for each in drawn.stretches] == [10, 5, 25, 20, 10, 30]
    assert [(row.waited, row.startup, row.ran, row.outcome) for row in drawn.rows] == [
        ("10s", "5s", "25s", "preempted"),
        ("20s", "10s", "30s", "completed"),
    ]


def test_a_long_wait_does_not_change_the_page_at_every_update():
    runs = [run(1, 1, 2, 3000, end_reason="END_REASON_FAILED")]
    assert draw("QUEUED", runs, 6600) == draw("QUEUED", runs, 6602) != draw("QUEUED", runs, 7200)


@pytest.mark.parametrize("seed", range(5))
def test_stretches_fill_the_width_whatever_the_nodes_clocks_say(seed):
    times = random.Random(seed)
    runs = [run(n, *(times.choice([0, n, 9999]) for _ in "abc"), end_reason=2) for n in range(1, 15 * seed + 1)]
    drawn = draw("FAILED", runs, 0, 0)
    assert all(each.width > 0 for each in drawn.stretches)
    assert drawn.stretches[-1].left + drawn.stretches[-1].width == pytest.approx(100, abs=0.02)
    assert drawn.runs_left_out == max(len(runs) - MAX_RUNS, 0)


def test_a_long_pipeline_is_drawn_around_the_job():
    jobs = [{"id": str(n), "dependencies": [{"kind": 1, "jobs": [str(n - 1)] * (n > 0)}]} for n in range(500)]
    drawn = pipeline(GetJobGraphResponse(jobs=jobs), "499")
    assert [int(box.node.id) for box in drawn.boxes] == list(range(300, 500))
    assert drawn.nodes_left_out == 300


def test_use_is_set_against_requests_and_unknown_is_not_zero():
    ended = run(1, 0, 0, 10, use={"cpu_seconds": 5, "peak_memory_bytes": 2**29, "sampled": True})
    job = pb.Job(requests={"cpu": 2000, "memory": 2**30, "berth/gpu-share": 250}, runs=[ended])
    assert [each.words for each in gauges(job, None)] == ["at least 0.5 of 2", "at least 512Mi of 1Gi", "unknown"]
    live = LiveUse(cpu_millicores=0, gpu_memory_bytes=2**30, gpu_share_bytes=2**32)
    assert [each.words for each in gauges(job, live)] == ["0 of 2", "unknown, with 1Gi requested", "1Gi of 4Gi"]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        (b"out/.bashrc", "bashrc"),
        (b'a"\r\n;\\b', "a_____b"),
        ("x\u202etxt.exe".encode(), "x_txt.exe"),
        (b"...", "file"),
    ],
)
def test_a_download_has_a_safe_name(path, name):
    assert re.fullmatch(r"attachment; filename=\"(.*)\"; filename\*=UTF-8''\1", attachment(path))[1] == name


def test_the_members_of_a_group_are_drawn_on_one_scale():
    def member(started, ended):
        runs = [run(1, started, started, ended, end_reason=1)]
        return _results.job(pb.Job(state="JOB_STATE_SUCCEEDED", submit_time=at(0), finish_time=at(ended), runs=runs))

    ran = [(lane[-1].left, lane[-1].width) for lane in lanes([member(10, 50), member(50, 200)])]
    assert ran == [pytest.approx((5, 20), abs=1), pytest.approx((25, 75), abs=1)]
    assert lanes([]) == []


def test_a_script_is_shown_as_it_was_written():
    script = "echo 'a b'\nexit 3"
    job = pb.Job(state="JOB_STATE_QUEUED", details={"containers": [{"command": ["sh", "-c"], "args": [script]}]})
    shown = dict(facts(_results.job(job)))
    assert (shown["Command"], shown["Script"], "Arguments" in shown) == ("sh -c", script, False)
