"""Runs the README's commands and its Python as they are written, in a scratch environment."""

import re
from pathlib import Path

from tests.support.programs import run

ROOT = Path(__file__).resolve().parents[3]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands():
    return [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines() if line.strip()]


def test_the_make_targets_exist():
    targets = {line.split()[1] for line in commands() if line.startswith("make ")}
    assert (
        {"demo", "test-unit", "test"}
        <= targets
        <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    )


def test_the_commands_and_the_python_do_what_it_says(newcomer):
    printed = {}
    for line in commands():
        if line.startswith("make "):
            continue
        assert line.startswith(("pip install .", "berth ")), f"teach this test what the README's {line!r} needs"
        if line.startswith("berth down"):
            programs = [run("python", "-c", code, cwd=ROOT, env=newcomer).stdout for code in blocks("python")]
        promised = re.search(r"#.* exits (\d+)", line)
        done = run("sh", "-c", line, cwd=ROOT, env=newcomer, status=int(promised[1]) if promised else 0)
        printed[line.split()[1]] = done.stdout
    assert "Successfully installed berth-scheduler-" in printed["install"]
    assert printed["run"] == "hi\n"
    assert re.search(r"hello .*succeeded", printed["list"])
    assert programs == ["succeeded\n"]
    assert printed["down"] == "stopped\n"
