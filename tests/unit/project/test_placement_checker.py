import ast
import json
import sys
from pathlib import Path

import pytest

from tests.support import placement_checker
from tests.support.placement_checker import Fault, find_faults

NODES = ["t4,4000,4096,1,T4", "plain,2000,2048,0,"]


def judge(folder, jobs, placements, journal=None, ended=()):
    """Jobs are CSV rows; placements, and the journal where it differs, are "job,cluster,node"."""
    files = {
        "nodes.csv": ["sn,cpu_milli,memory_mib,gpu,model", *NODES],
        "jobs.csv": ["name,cpu_milli,memory_mib,num_gpu,gpu_spec", *jobs],
        "placements.csv": ["job,cluster,node", *placements],
    }
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    for uid, placement in enumerate(placements if journal is None else journal):
        job, cluster, node = placement.split(",")
        (folder / "clusters" / cluster).mkdir(parents=True, exist_ok=True)
        with open(folder / "clusters" / cluster / "journal.jsonl", "a") as stream:
            for event in ["reserve", "start", *(["end"] if job in ended else [])]:
                print(json.dumps({"event": event, "uid": uid, "name": job, "node": node}), file=stream)
    return find_faults(*(folder / name for name in files), folder)


@pytest.mark.parametrize(
    ("jobs", "placements", "expected"),
    [
        pytest.param(["a,4000,4096,1,A10|T4"], ["a,c,t4"], [], id="an exact fit"),
        pytest.param(["a,4001,1,0,", "b,1,4097,0,", "c,1,1,2,", "d,1,1,1,A10"], [], [], id="jobs with no room"),
        pytest.param(["a,4000,1,0,", "b,1,1,0,"], ["a,c,t4", "b,c,t4"], [("overbooked", "t4", "CPU")], id="CPU"),
        pytest.param(["a,1,4096,0,", "b,1,1,0,"], ["a,c,t4", "b,c,t4"], [("overbooked", "t4", "memory")], id="memory"),
        pytest.param(["a,1,1,1,", "b,1,1,1,"], ["a,c,t4", "b,c,t4"], [("overbooked", "t4", "GPUs")], id="GPUs"),
        pytest.param(["a,1,1,0,"], ["a,c,t4", "a,c,plain"], [("placed twice", "a")], id="on two nodes"),
        pytest.param(["a,1,1,0,"], ["a,c,t4", "a,c,t4"], [("placed twice", "a")], id="twice on one node"),
        pytest.param(["a,1,1,1,A10|G2"], ["a,c,t4"], [("wrong GPU model", "a", "t4")], id="another model"),
        pytest.param(["a,4000,4096,1,T4"], [], [("left out with room", "a", "t4")], id="left out of an exact fit"),
        pytest.param([], ["a,c,t4"], [("unknown job", "a")], id="an invented job"),
        pytest.param(["a,9000,1,0,"], ["a,c,huge"], [("unknown node", "huge")], id="an invented node"),
        pytest.param(
            ["a,1,1,0,", "b,1,1,0,"], ["a,c,t4", "b,d,t4"], [("node in two clusters", "t4")], id="dealt twice"
        ),
    ],
)
def test_the_checker_names_each_planted_fault(tmp_path, jobs, placements, expected):
    assert judge(tmp_path, jobs, placements) == [Fault(*fault) for fault in expected]


@pytest.mark.parametrize(("count", "expected"), [(110, []), (111, [Fault("overbooked", "t4", "pods")])])
def test_a_node_has_110_pod_slots(tmp_path, count, expected):
    names = [f"job-{index}" for index in range(count)]
    assert judge(tmp_path, [f"{name},1,1,0," for name in names], [f"{name},c,t4" for name in names]) == expected


def test_a_placement_that_no_cluster_started(tmp_path):
    assert judge(tmp_path, ["a,1,1,0,"], ["a,c,t4"], journal=[]) == [Fault("not in a journal", "a", "t4")]


def test_a_second_start_that_only_the_journal_shows(tmp_path):
    assert judge(tmp_path, ["a,1,1,1,"], ["a,c,t4"], journal=["a,c,t4", "a,c,t4"]) == [
        Fault("only in a journal", "a", "t4"),
        Fault("placed twice", "a"),
        Fault("overbooked", "t4", "GPUs"),
    ]


def test_a_run_that_ended(tmp_path):
    assert judge(tmp_path, ["a,1,1,0,"], ["a,c,t4"], ended={"a"}) == [Fault("ended", "a")]


def test_the_checker_imports_only_the_standard_library():
    tree = list(ast.walk(ast.parse(Path(placement_checker.__file__).read_text())))
    modules = {alias.name for node in tree if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in tree if isinstance(node, ast.ImportFrom)}
    assert modules <= sys.stdlib_module_names
