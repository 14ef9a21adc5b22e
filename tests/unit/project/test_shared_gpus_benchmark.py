import json

import pytest

from tests.benchmarks.packing import write_rows
from tests.benchmarks.shared_gpus import checker, method, plain_fgd

NODES = [
    {"sn": "a", "cpu_milli": 8000, "memory_mib": 8000, "gpu": 3, "model": "T4"},
    {"sn": "b", "cpu_milli": 1000, "memory_mib": 1000, "gpu": 1, "model": "A10"},
]


def job(name, gpus, milli, cpu=100, memory=100, models=""):
    return {
        "name": name,
        "cpu_milli": cpu,
        "memory_mib": memory,
        "num_gpu": gpus,
        "gpu_milli": milli,
        "gpu_spec": models,
    }


JOBS = [
    job("whole", 1, 1000),
    job("large", 1, 600, models="T4"),
    job("small", 1, 400),
    job("other", 1, 500),
    job("cpu", 0, 0, cpu=2000),
    job("memory", 0, 0, memory=2000),
    job("pair", 2, 1000),
]
RIGHT = {"whole": "a:0", "large": "a:1", "small": "a:1", "other": "a:2", "cpu": "a:", "memory": "a:"}


def judge(folder, reported, started=None):
    def listed(places):
        return [(name, *place.split(":")) for name, place in places.items() if place]

    files = [folder / name for name in ("nodes.csv", "jobs.csv", "placements.csv")]
    placements = [dict(zip(("job", "node", "gpus"), each, strict=True)) for each in listed(reported)]
    for file, rows in zip(files, (NODES, JOBS, placements), strict=True):
        write_rows(file, rows)
    (folder / "clusters/one").mkdir(parents=True)
    starts = [
        {"event": "start", "name": name, "node": node, "gpus": [int(each) for each in gpus.split()]}
        for name, node, gpus in listed(started or reported)
    ]
    (folder / "clusters/one/journal.jsonl").write_text("\n".join(map(json.dumps, starts)))
    return checker.judge(*files, folder)


def test_right_placements_pass_and_their_thousandths_are_counted(tmp_path):
    assert judge(tmp_path, RIGHT) == ([], 2500, 0)


@pytest.mark.parametrize(
    ("planted", "kind"),
    [
        ({"other": "a:1"}, "device overfilled"),
        ({"small": "a:0"}, "whole-GPU job on a shared device"),
        ({"cpu": "b:"}, "overbooked"),
        ({"memory": "b:"}, "overbooked"),
        ({"large": "b:0"}, "wrong GPU model"),
        ({"small": ""}, "left out with room"),
        ({"small": "a:3"}, "no such device"),
        ({"small": "a:"}, "wrong number of devices"),
        ({"pair": "b:0 0"}, "wrong number of devices"),
        ({"small": "c:0"}, "unknown job or node"),
    ],
)
def test_a_planted_fault_is_found(tmp_path, planted, kind):
    assert [fault.kind for fault in judge(tmp_path, RIGHT | planted).faults] == [kind]


def test_a_device_that_differs_from_the_journals_is_found(tmp_path):
    kinds = {fault.kind for fault in judge(tmp_path, RIGHT, RIGHT | {"small": "a:2"}).faults}
    assert kinds >= {"not in a journal", "only in a journal"}


def test_a_job_whose_room_went_to_a_later_one_is_counted(tmp_path):
    places = RIGHT | {"whole": "b:0", "large": "", "small": "a:0", "other": "a:0", "pair": "a:1 2"}
    assert judge(tmp_path, places) == ([], 3900, 1)


@pytest.mark.parametrize("copies", [1, 20])
def test_a_short_or_long_list_is_brought_to_the_demand(copies):
    jobs = method.at_demand([job("x", 1, 100), job("y", 1, 200)] * copies, NODES, seed=1)
    assert 5000 < sum(map(method.thousandths, jobs)) <= 5200
    assert len({each["name"] for each in jobs}) == len(jobs)


@pytest.mark.parametrize("seed", range(4))
def test_the_plain_rule_keeps_untouched_gpus_for_the_jobs_that_need_them(seed):
    jobs = [job("half", 1, 500), job("half", 1, 500), job("three", 3, 1000)]
    assert plain_fgd.allocated_thousandths(NODES, jobs, seed) == 4000
