import os
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.programs import run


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
