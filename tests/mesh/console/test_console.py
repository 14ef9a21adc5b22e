"""The tests in checks/, as one module, so that they share a mesh and a browser."""

import importlib
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.mesh.console.checks")

for path in sorted(Path(__file__).with_name("checks").glob("*.py")):
    for name, check in vars(importlib.import_module(f"tests.mesh.console.checks.{path.stem}")).items():
        if name.startswith("test_"):  # With its file's name in front, `-k test_jobs__` picks those of jobs.py.
            globals()[f"test_{path.stem}__{name.removeprefix('test_')}"] = check
