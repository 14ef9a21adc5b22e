"""The shell around a container's command, with a real shell behind a transport that cuts output up, or short."""

import asyncio
import os
import random
import subprocess

import pytest

from berth_api.v1.exec_pb2 import ExecResponse
from berth_connectors.exec.in_container import exec_in_container
from berth_connectors.exec.session import unattended
from berth_core.errors import UnavailableError


def output_through(rng, file, lost_bytes=0, errors_first=False):
    async def plain_exec(session):
        env = {"PATH": f"{file.parent}:{os.defpath}"}  # Its `sleep` returns at once.
        done = subprocess.run(session.start.command, capture_output=True, env=env)
        left = {"stdout": done.stdout[: len(done.stdout) - lost_bytes], "stderr": done.stderr}
        while left:
            stream, size = min(left) if errors_first else rng.choice(sorted(left)), rng.randint(1, 12)
            await session.send(ExecResponse(**{stream: left[stream][:size]}))
            left = {name: rest for name, data in left.items() if (rest := data[size * (name == stream) :])}
        return done.returncode

    async def send(response):
        pieces.append(response)

    pieces = []
    (file.parent / "sleep").write_text("#!/bin/sh\n")
    (file.parent / "sleep").chmod(0o755)
    session = unattended('cat "$1"; cat "$1" >&2; exit 3', str(file))._replace(send=send)
    code = asyncio.run(exec_in_container(plain_exec, session))
    return code, b"".join(each.stdout for each in pieces), b"".join(each.stderr for each in pieces)


@pytest.mark.parametrize("seed", range(20))
def test_output_arrives_unchanged_or_its_loss_is_an_error(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "data"
    file.write_bytes(data := bytes(rng.choices(b"\xfe\xfe0a\n\r", k=rng.randint(0, 60))))
    assert output_through(rng, file) == (3, data, data)
    with pytest.raises(UnavailableError, match="lost the end of its output"):
        output_through(rng, file, lost_bytes=rng.randint(1, 20))


def test_errors_that_come_far_ahead_of_the_output_all_arrive(tmp_path):
    (tmp_path / "data").write_bytes(data := bytes(range(256)) * 8)
    assert output_through(random.Random(0), tmp_path / "data", errors_first=True) == (3, data, data)
