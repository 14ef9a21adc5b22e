"""Finds and runs the programs that a cluster is made of."""

import os
import shutil
import subprocess
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[3]
SEARCH_PATH = os.pathsep.join([str(PROJECT / ".tools" / "bin"), os.environ.get("PATH", os.defpath)])


class CannotRunError(Exception):
    """This machine lacks something that the cluster needs. The message says what."""


def find(name):
    if path := shutil.which(name, path=SEARCH_PATH):
        return path
    raise CannotRunError(f"{name} is not installed; run `make tools`, and see .ci/run for the Debian packages")


def require(*names):
    for name in names:
        find(name)


def run(name, *arguments):
    subprocess.run([find(name), *map(str, arguments)], check=True, capture_output=True, timeout=60)


def spawn(folder, name, *arguments):
    """Start a daemon that logs to NAME.log. It dies with the calling thread, so a killed test leaves none."""
    command = [find("setpriv"), "--pdeathsig", "KILL", find(name), *map(str, arguments)]
    with (folder / f"{name}.log").open("ab") as log:
        return subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def ends_of_logs(folder):
    return "\n".join(f"{log.name}: {log.read_text(errors='replace')[-800:]}" for log in sorted(folder.glob("*.log")))
