"""Runs the README's commands and its Python as they are written, in a scratch environment."""

import os
import re
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.programs import run

ROOT = Path(__file__).resolve().parents[3]


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)


def commands():
    return [line for block in blocks("sh") for line in block.replace("\\\n", "").splitlines() if line.strip()]


def dependencies(name, extras=()):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            yield requirement.name
            yield from dependencies(requirement.name, requirement.extras)


@pytest.fixture
def newcomer(tmp_path):
    """The variables of a shell whose Python has no Berth. To spare downloads, it borrows the declared dependencies."""
    home, borrowed = tmp_path / "venv", tmp_path / "borrowed"
    venv.create(home, symlinks=True)
    borrowed.mkdir()
    packages = map(metadata.distribution, {"pip", *dependencies("berth-scheduler")})
    tops = {Path(package.locate_file(file.parts[0])) for package in packages for file in package.files}
    for top in tops:
        if top.name not in ("..", "__pycache__"):
            (borrowed / top.name).symlink_to(top)
    (home / "lib/python{}.{}/site-packages/borrowed.pth".format(*sys.version_info)).write_text(f"{borrowed}\n")
    (home / "bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (home / "bin/pip").chmod(0o755)
    env = {"PATH": f"{home / 'bin'}:{os.defpath}", "PYTHONPATH": "", "BERTH_STATE_DIR": str(tmp_path / "state")}
    assert "No module named 'berth'" in run("python", "-c", "import berth", env=env, status=1).stderr
    yield env
    run(sys.executable, "-m", "berth", "down", env=env)


def test_the_make_targets_exist():
    targets = {line.split()[1] for line in commands() if line.startswith("make ")}
    assert {"demo", "test"} <= targets <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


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
