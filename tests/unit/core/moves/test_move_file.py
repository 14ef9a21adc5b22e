import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from berth_core.errors import InputError
from berth_core.moves.ordering import move_file
from berth_core.moves.ordering.batches import order
from berth_core.moves.ordering.move_file import read_move_file

EXAMPLE = Path(__file__).parents[4] / "examples" / "moves.yaml"
ONE = "moves: [{pod: p, workload: w, from: a, to: b}]\n"


def berth(*arguments, given=b""):
    command = [sys.executable, "-P", "-m", "berth", "moves", "order", *arguments]
    done = subprocess.run(command, input=given, capture_output=True, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_example_as_a_table_and_as_json_saved_on_windows():
    _, table, _ = berth(EXAMPLE)
    assert table.splitlines()[2].split() == ["2", "web/2", "web", "node-b", "node-c", "1"]
    saved = json.dumps(yaml.safe_load(EXAMPLE.read_text()), indent=2).replace("\n", "\r\n").encode("utf-16")
    status, answer, errors = berth("-", "-o", "json", given=saved)
    assert (status, json.loads(answer), errors) == (0, {"batches": [["db/2"], ["web/2", "db/1"], ["web/1"]]}, "")


def test_no_order_prints_the_ring_and_no_plan():
    status, answer, errors = berth("-", given=EXAMPLE.read_bytes().replace(b"Batch: 3", b"Batch: 1"))
    assert (status, answer) == (1, "")
    assert "ring of web/2 (node-b > node-c), db/1 (node-c > node-b)" in errors
    assert "per batch is 1" in errors
    assert "Traceback" not in errors


def test_names_that_look_alike_get_a_warning():
    moves, constraints = read_move_file(EXAMPLE.read_bytes().replace(b"to: node-b", b"to: Node-B", 1), "f")
    assert list(move_file.doubts(moves, constraints)) == [
        '"Node-B" and "node-b" look alike, and are taken as two nodes'
    ]


def test_a_budget_that_names_no_moving_workload_gets_a_warning():
    status, _, errors = berth("-", given=f"{ONE}limits: {{perWorkload: {{W: 0}}}}".encode())
    assert status == 0
    assert 'no move: "W"' in errors


@pytest.mark.parametrize(
    ("limits", "sizes"),
    [
        (None, [4, 2]),
        ({"perWorkload": {"w": 5}}, [4, 2]),
        ({"movesPerBatch": None}, [6]),
        ({"movesPerBatch": "5"}, [5, 1]),
    ],
)
def test_the_limit_is_four_unless_it_is_set(limits, sizes):
    moves = [{"pod": f"p{pod}", "workload": "w", "from": "a", "to": "b"} for pod in range(6)]
    ordered = order(*read_move_file(json.dumps({"moves": moves, "limits": limits}).encode(), "f"))
    assert list(map(len, ordered.batches)) == sizes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "f is empty"),
        (f"{ONE}---\n{ONE}", "has 2 documents"),
        ("[]", "must be a mapping with the keys moves, limits"),
        ("limits: {}", 'no "moves"'),
        (ONE + "limit: {}", 'unknown key "limit"; did you mean "limits"'),
        (ONE.replace("from", "form"), 'move 1 has the unknown key "form"; did you mean "from"'),
        (ONE.replace(", to: b", ""), 'move 1 has no "to"'),
        (ONE.replace("to: b", "to: 010"), "put the name in quotes"),
        (ONE.replace("to: b", "to: 'b '"), "stray space"),
        (ONE.replace("to: b", "to: " + "b" * 513), "longer than 512"),
        (ONE + "limits: {movesPerBatch: 0}", "1 or more, not 0; null means no limit"),
        (ONE + "limits: {perWorkload: 1}", "must map workloads to numbers"),
        (ONE + "limits: {perWorkload: {w: 25%}}", 'budget of "w" must be a whole number'),
        (ONE + "limits: {perWorkload: {w: true}}", "not true"),
    ],
)
def test_bad_files_are_refused_by_cause(text, message):
    with pytest.raises(InputError, match=message):
        read_move_file(text.encode(), "f")


def test_oversized_files_are_refused():
    with pytest.raises(InputError, match="larger than 32 MiB"):
        read_move_file(b" " * (move_file.MAX_BYTES + 1), "f")
    with pytest.raises(InputError, match="250,001 moves"):
        read_move_file(json.dumps({"moves": [None] * (move_file.MAX_MOVES + 1)}).encode(), "f")


@pytest.mark.parametrize(
    ("imported", "unwanted"),
    [("berth.cli.app", "berth_core.moves berth.moves yaml"), ("berth.moves", "grpc numpy yaml")],
)
def test_nobody_pays_for_what_they_do_not_use(imported, unwanted):
    listed = subprocess.check_output(
        [sys.executable, "-P", "-c", f"import sys, {imported}; print(*sys.modules)"], text=True
    )
    assert not set(listed.split()) & set(unwanted.split())
