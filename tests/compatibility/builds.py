"""The versions of Berth that are compared: the releases, today's source, and copies of it with a planted break."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
RELEASES = re.findall(r"^[^#\s]+", (ROOT / "tools/releases.txt").read_text(), re.MULTILINE)
_SOURCE_FOLDERS = ("libs", "services")


@dataclass(frozen=True)
class Build:
    python: Path
    source: Path | None = None  # Imported in place of the Berth that the interpreter has.

    def environment(self, folder):
        """For a process whose mesh is in `folder`."""
        ignored = ("BERTH_", "OTEL_", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ignored)}
        path = [ROOT, *(self.source / part for part in _SOURCE_FOLDERS if self.source)]
        return env | {
            "BERTH_STATE_DIR": str(folder / "state"),
            "BERTH_CONTAINER_ENGINE": "none",
            "PYTHONPATH": os.pathsep.join(map(str, path)),
        }

    def run(self, folder, module, *arguments):
        """Run a module to its end, and return what it printed."""
        command = [self.python, "-m", module, *map(str, arguments)]
        env = self.environment(folder)
        done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=150)
        assert done.returncode == 0, f"{command} exited {done.returncode}:\n{done.stderr}"
        return done.stdout

    def probe(self, folder, name, *arguments):
        """Run a program of `probes` with this version of Berth, and return its JSON."""
        return json.loads(self.run(folder, f"tests.compatibility.probes.{name}", *arguments))


TODAY = Build(Path(sys.executable))


def installed(commit):
    folder = ROOT / ".releases" / commit
    if not (folder / ".ready").exists():
        pytest.skip(f"the release {commit[:7]} is not installed; run `make releases`")
    return Build(folder / "venv/bin/python")


class Edit(NamedTuple):
    """A substitution in every module of a package, so that it outlasts a move of the code."""

    package: str  # Or a pattern, such as "berth*".
    pattern: str
    replacement: str


def planted(folder, *edits):
    """Return a copy of today's source with these edits."""
    for part in _SOURCE_FOLDERS:
        shutil.copytree(ROOT / part, folder / part)
    for edit in edits:
        count = 0
        for module in folder.glob(f"*/{edit.package}/**/*.py"):
            text, found = re.subn(edit.pattern, edit.replacement, module.read_text(), flags=re.MULTILINE)
            if found:
                module.write_text(text)
                count += found
        assert count, f"{edit} no longer matches the source; plant another break of its kind"
    return Build(TODAY.python, folder)
