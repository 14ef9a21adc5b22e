import csv
import json
import os
import random
import signal
import subprocess
import sys
import time
import uuid

import psutil
import pytest

from tests.benchmarks.shared_gpus.checker import judge
from tests.support import traces
from tests.support.placement_checker import find_faults

REPLAY = [sys.executable, "-P", "-m", "berth", "replay"]
NODES = ["sn,cpu_milli,memory_mib,gpu,model", "small,4000,4096,0,", "large,8000,8192,2,T4"]
JOBS = ["name,cpu_milli,memory_mib,num_gpu", "=1+1,1000,1024,2", "too-large,1000,1024,3"]


def write(path, lines):
    path.write_text("\n".join(lines) + "\n")
    return path


def replay(*options, env=None):
    return subprocess.run([*REPLAY, *map(str, options)], capture_output=True, text=True, env=env)


def checked_replay(folder, nodes, jobs, *options):
    placements, state = folder / "placements.csv", folder / "state"
    options += ("--placements", placements, "--state-dir", state, "-o", "json")
    done = replay("--nodes", nodes, "--jobs", jobs, *options)
    assert done.returncode == 0, done.stderr
    assert find_faults(nodes, jobs, placements, state) == []
    result = json.loads(done.stdout)
    assert result["placed"] == len(placements.read_text().splitlines()) - 1
    assert result["placed"] + result["unplaced"] == len(jobs.read_text().splitlines()) - 1
    return result, done.stderr


def generated_lists(folder, seed):
    """A mixed fleet, and jobs that run it out of GPUs, CPU and memory, with enough tiny ones to fill pod slots."""
    draw = random.Random(seed)
    sizes = ["16000,65536,0,", "32000,131072,2,T4", "64000,262144,4,A10", "96000,393216,8,V100"]
    nodes = [f"node-{index},{draw.choice(sizes)}" for index in range(60)]
    jobs = []
    for index in range(2500):
        cpu, memory = draw.choice([(10, 16)] * 4 + [(2000, 4096), (8000, 8192), (4000, 65536)])
        gpus = draw.choice([0, 0, 0, 0, 1, 1, 2, 8])
        share = 1000 if gpus > 1 else gpus * draw.choice([250, 1000])
        models = draw.choice(["", "", "T4", "A10|V100", "H100"]) if gpus else ""
        jobs.append(f"job-{index},{cpu},{memory},{gpus},{share},{models}")
    return (
        write(folder / "nodes.csv", [NODES[0], *nodes]),
        write(folder / "jobs.csv", ["name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec", *jobs]),
    )


class Sandbox:
    """A temporary folder and a mark in the environment, which show whatever a replay leaves behind."""

    def __init__(self, folder):
        self.temporary = folder / "temporary"
        self.temporary.mkdir()
        self.env = os.environ | {"TMPDIR": str(self.temporary), "REPLAY_TEST_MARK": uuid.uuid4().hex}
        self.inputs = ["--nodes", write(folder / "nodes.csv", NODES), "--jobs", write(folder / "jobs.csv", JOBS)]

    def processes(self):
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("REPLAY_TEST_MARK") == self.env["REPLAY_TEST_MARK"]
        ]

    def leftovers(self):
        return [*self.processes(), *self.temporary.iterdir()]


@pytest.fixture
def sandbox(tmp_path):
    return Sandbox(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("{}", id="default settings"),
        pytest.param(
            "{percentageOfClustersToSample: 1, nodesToSampleBp: 1, commitCandidateNodes: 1}", id="tiny samples"
        ),
    ],
)
def test_more_demand_than_room(tmp_path, settings):
    config = write(tmp_path / "settings.yaml", [settings])
    result, notes = checked_replay(tmp_path, *generated_lists(tmp_path, seed=7), "--clusters", 3, "--config", config)
    assert result["unplaced"] > 0
    assert result["gpus_allocated"] > 0
    assert {"conflicts", "seconds"} <= result.keys()
    assert "gpu_milli is rounded up" in notes
    assert len(list(tmp_path.glob("state/clusters/*/journal.jsonl"))) == 3


def test_shared_gpus_pass_the_checker_of_each_device_and_are_counted_in_thousandths(tmp_path):
    draw, sizes = random.Random(7), ["1,250", "1,460", "1,810", "1,1000", "2,1000"]
    rows = [f"job-{index},500,512,{draw.choice(sizes)}" for index in range(40)]
    nodes = write(tmp_path / "nodes.csv", [*NODES, "a,8000,8192,8,A10", "b,4000,8192,8,A10"])
    jobs = write(tmp_path / "jobs.csv", [f"{JOBS[0]},gpu_milli", *rows])
    files = [nodes, jobs, tmp_path / "placements.csv", tmp_path / "state"]
    options = [
        f"--{name}={file}" for name, file in zip(("nodes", "jobs", "placements", "state-dir"), files, strict=True)
    ]
    done = replay("--shared-gpus", *options, "--report", tmp_path / "report.html", "-o", "json")
    assert done.returncode == 0, done.stderr
    result, verdict = json.loads(done.stdout), judge(*files)
    assert (verdict.faults, result["gpus_allocated"]) == ([], verdict.allocated / 1000)
    assert result["unplaced"] > 0
    assert result["gpus_shared"] > result["gpus_in_fragments"]
    assert "GPUs in fragments" in (tmp_path / "report.html").read_text()


@pytest.mark.skipif(not traces.NODES.exists(), reason=traces.ABSENT)
@pytest.mark.parametrize("name", ["default", "gpuspec10"])
def test_a_replay_of_the_production_trace_passes_the_checker(tmp_path, name):
    result, _ = checked_replay(tmp_path, traces.NODES, traces.job_list(name), "--clusters", 4)
    assert result["gpus_total"] == 6212


def test_table_for_people_and_placements_for_spreadsheets(tmp_path, sandbox):
    env = sandbox.env | {"BERTH_LEDGER": "a replay that used this would fail"}
    done = replay(*sandbox.inputs, "--clusters", 2, "--placements", tmp_path / "out.csv", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 of 2 jobs" in done.stdout
    assert "2 of 2 (100.0%)" in done.stdout
    rows = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert rows == [["job", "cluster", "node"], ["'=1+1", "cluster-2", "large"]]
    assert sandbox.leftovers() == []


@pytest.mark.parametrize(
    ("option", "value", "complaint"),
    [
        ("--nodes", "{folder}/absent.csv", "absent.csv cannot be read"),
        ("--jobs", "{folder}/nodes.csv", 'unknown column "sn"'),
        ("--clusters", "3", "too few nodes (2)"),
        ("--placements", "{folder}/absent/out.csv", "does not exist"),
        ("--placements", "{folder}", "it is a folder"),
        ("--placements", "{folder}/jobs.csv", "one of the replay's inputs"),
        ("--state-dir", "{folder}", "is not empty"),
        ("--config", "{folder}/fleet.yaml", "cannot honour clusters, stateDir"),
        ("--config", "{folder}/plugin.yaml", "NoSuchPlugin"),
    ],
)
def test_a_bad_option_is_refused_and_leaves_nothing_behind(tmp_path, sandbox, option, value, complaint):
    write(tmp_path / "fleet.yaml", ["clusters: [{name: here, connector: local}]", "stateDir: state"])
    write(tmp_path / "plugin.yaml", ["plugins: {score: [NoSuchPlugin]}"])
    done = replay(*sandbox.inputs, option, value.format(folder=tmp_path), env=sandbox.env)
    assert done.returncode != 0
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
    assert sandbox.leftovers() == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=lambda ending: ending.name)
def test_an_interrupted_replay_leaves_nothing_behind(sandbox, ending):
    with subprocess.Popen(
        [*REPLAY, *sandbox.inputs],
        env=sandbox.env,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores Ctrl-C, and passes that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while len(sandbox.processes()) < 4:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(ending)
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + ending
    assert sandbox.leftovers() == []
