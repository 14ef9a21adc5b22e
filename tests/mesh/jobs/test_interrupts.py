"""A program goes on using its client after Ctrl-C, as a notebook does and as `berth run` does to cancel its job."""

import subprocess
import sys

import pytest

from tests.support.jobs import shell

# Python runs a signal's handler as a function begins or a built-in one returns. This tries each such moment at a lock.
PROGRAM = """
import itertools, sys, threading, traceback
from berth import Client

def interrupt_at(moment):
    moments = itertools.count()
    def hook(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename == threading.__file__:
            callers = (each.f_code.co_name for each, _ in traceback.walk_stack(frame))
            if "__del__" not in callers and next(moments) == moment:
                raise KeyboardInterrupt
    sys.setprofile(hook)

state_dir, job, call = sys.argv[1:]
for moment in itertools.count():
    with Client(state_dir=state_dir) as client:
        client.get(job)
        try:
            interrupt_at(moment)
            client.get(job) if call == "single" else list(client.logs(job))
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            print(b"".join(chunk.data for chunk in client.logs(job)).decode(), end="", flush=True)
"""


@pytest.mark.parametrize("call", ["single", "stream"])
def test_a_client_works_and_closes_wherever_ctrl_c_lands_in_a_call(mesh, call):
    client = mesh.client()
    job = client.wait(client.submit(shell("echo read")), timeout=60)

    command = [sys.executable, "-c", PROGRAM, mesh.state_dir, job.id, call]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert result.returncode == 0, result.stderr
    assert set(result.stdout.splitlines()) == {"read"}
