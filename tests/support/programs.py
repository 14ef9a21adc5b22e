"""Runs outside programs as a user would, with those of `make tools` on the PATH."""

import os
import subprocess

import pytest

from tests.support.kubernetes.programs import SEARCH_PATH, CannotRunError, require


def skip_without(*names):
    try:
        require(*names)
    except CannotRunError as error:
        pytest.skip(str(error))


def run(*command, cwd=None, env=None, status=0):
    """Return the CompletedProcess, with text output, of a command that must exit with `status`."""
    env = os.environ | {"PATH": SEARCH_PATH} | (env or {})
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=330
    )
    assert done.returncode == status, f"{command} exited {done.returncode}:\n{done.stdout}{done.stderr}"
    return done
