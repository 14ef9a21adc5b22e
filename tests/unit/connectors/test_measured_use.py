"""Reading cgroups of both versions, and nvidia-smi's answers."""

import os

import pytest

from berth_connectors.usage import cgroup_figures, gpu_memory

MIB = 2**20
GPUS = "0, GPU-a, 700\n1, GPU-b, 300\n2, GPU-c, [N/A]\n"


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.stat": "usage_usec 2500000\nuser_usec 1\n", "memory.peak": "900\n", "memory.current": "700\n",
         "memory.stat": "active_file 1\ninactive_file 200\n"},
        {"cpu.stat": "nr_periods 4\n", "cpuacct.usage": "2500000000\n", "memory.max_usage_in_bytes": "900\n",
         "memory.usage_in_bytes": "700\n", "memory.stat": "inactive_file 1\ntotal_inactive_file 200\n"},
    ],
)  # fmt: skip
def test_both_versions_of_cgroups_give_the_same_figures(tmp_path, files):
    readers = cgroup_figures.cpu_seconds, cgroup_figures.peak_memory, cgroup_figures.working_set
    folders = [str(tmp_path / "removed"), str(tmp_path)]
    assert [read(folders) for read in readers] == [None, None, None]
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert [read(folders) for read in readers] == [2.5, 900, 500]


@pytest.mark.parametrize(
    ("shares_pids", "programs", "gpu_ids", "expected"),
    [
        (True, "10, GPU-a, 400\n11, GPU-b, 100\n99, GPU-a, 250\n", ["0", "1"], 500 * MIB),
        (True, "10, GPU-c, 400\n", ["MIG-x"], 400 * MIB),
        (True, "99, GPU-b, 250\n", ["0"], 700 * MIB),  # It draws, and so is no compute program.
        (True, "99, GPU-a, 250\n", ["0"], None),
        (True, "10, GPU-a, [N/A]\n", ["0"], None),
        (False, "10, GPU-b, 5\n", ["0"], 700 * MIB),  # That pid is another process's.
        (False, "", ["2"], None),
        (False, "", ["MIG-x"], None),
    ],
)
def test_gpu_memory_is_the_runs_own_or_unknown(tmp_path, monkeypatch, shares_pids, programs, gpu_ids, expected):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ncase $1 in --query-gpu=*) printf '{GPUS}';; *) printf '{programs}';; esac\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(gpu_memory, "_shares_drivers_pids", lambda: shares_pids)
    assert gpu_memory.GpuMemory().of(gpu_ids, {10, 11}) == expected
