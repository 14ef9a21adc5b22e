"""Every example is run by a test. This file says by which, and runs those that have no better home."""

import csv
import os
from pathlib import Path

from tests.support.mesh import Mesh

TESTS = Path(__file__).resolve().parents[2]
EXAMPLES = TESTS.parent / "examples"
MADE_BY_TOOLS = {"__pycache__", "gen", "node_modules"}
RUN_BY = {
    "mesh/examples/test_demo.py::test_the_demo_runs_from_any_folder_and_cleans_up": "demo.py berth.yaml",
    "mesh/examples/test_example_plugin.py::test_the_plugin_ranks_and_filters_nodes_and_gives_its_reason": (
        "plugin/berth_node_price.py plugin/pyproject.toml"
    ),
    "mesh/examples/test_examples.py::test_the_example_jobs_are_replayed_on_the_example_nodes": "jobs.csv nodes.csv",
    "mesh/examples/test_examples.py::test_the_example_shares_go_on_numbered_devices": "shares.csv",
    "mesh/examples/test_other_languages.py::test_grpcurl_finds_the_api_by_reflection_and_runs_a_job": (
        "grpcurl/calls.sh"
    ),
    "mesh/examples/test_other_languages.py::test_the_clients_print_a_jobs_output_through_a_restart": (
        "node/client.js node/buf.gen.yaml node/package.json node/package-lock.json "
        "go/main.go go/debian.go go/generate.sh"
    ),
    "mesh/examples/test_pipeline.py::test_the_example_picks_the_best_model_through_a_restart_of_the_whole_mesh": (
        "pipeline/pipeline.yaml pipeline/prepare.py pipeline/model.py pipeline/train.py pipeline/pick.py"
    ),
    "mesh/examples/test_readme.py::test_the_commands_and_the_python_do_what_it_says": "jobs/hello.yaml",
    "mesh/jobs/test_sweep.py::test_the_example_prints_every_square": "jobs/sweep.yaml",
    "unit/client/test_matcher_library.py::test_the_example_framework_runs_real_commands_and_shares_no_port": (
        "framework/framework.py"
    ),
    "unit/client/test_timed_replay.py::test_the_example_history_is_replayed_on_the_example_nodes": "history.csv",
    "unit/core/moves/test_move_file.py::test_the_example_as_a_table_and_as_json_saved_on_windows": "moves.yaml",
    "unit/ledger/test_declared_state.py::test_the_example_is_applied_and_no_part_of_it_removes_a_limit": "teams.yaml",
}


def example_files():
    for folder, below, names in os.walk(EXAMPLES):
        below[:] = [name for name in below if name not in MADE_BY_TOOLS and not name.startswith(".")]
        for name in names:
            if name != "README.md" and not name.startswith("."):
                yield str(Path(folder, name).relative_to(EXAMPLES))


def test_every_example_has_a_test():
    listed = {name for names in RUN_BY.values() for name in names.split()}
    assert set(example_files()) == listed, "write a test that runs each new example, and name it in RUN_BY"
    for test in RUN_BY:
        file, name = test.split("::")
        assert f"\ndef {name}(" in (TESTS / file).read_text(), f"{test} is gone"


def test_the_example_jobs_are_replayed_on_the_example_nodes(tmp_path):
    files = ("--nodes", EXAMPLES / "nodes.csv", "--jobs", EXAMPLES / "jobs.csv", "--placements", "placements.csv")
    result = Mesh(tmp_path).json("replay", *files)
    assert (result["placed"], result["unplaced"], result["gpus_allocated"]) == (4, 1, 14)
    with open(tmp_path / "placements.csv") as stream:
        assert {row["job"]: row["node"] for row in csv.DictReader(stream)}["pretrain"] == "gpu-3"


def test_the_example_shares_go_on_numbered_devices(tmp_path):
    files = ("--nodes", EXAMPLES / "nodes.csv", "--jobs", EXAMPLES / "shares.csv", "--placements", "placements.csv")
    result = Mesh(tmp_path).json("replay", "--shared-gpus", *files)
    with open(EXAMPLES / "shares.csv") as jobs, open(tmp_path / "placements.csv") as placements:
        asked = {row["name"]: (int(row["num_gpu"]), int(row["gpu_milli"])) for row in csv.DictReader(jobs)}
        devices = {row["job"]: len(row["gpus"].split()) for row in csv.DictReader(placements)}
    assert devices == {name: count for name, (count, _) in asked.items()}
    assert result["gpus_allocated"] == sum(count * milli for count, milli in asked.values()) / 1000
