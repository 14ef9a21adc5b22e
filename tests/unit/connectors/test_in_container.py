"""The shell around a container's command, with a real shell behind a transport that cuts output up, or short."""

import asyncio
import random

import pytest

from berth_api.v1.exec_pb2 import ExecResponse
from berth_connectors.exec.in_container import exec_in_container
from berth_connectors.exec.session import unattended
from berth_core.errors import UnavailableError


def output_through(rng, file, lost_bytes=0):
    async def plain_exec(session):
        process = await asyncio.create_subprocess_exec(*session.start.command, stdout=asyncio.subprocess.PIPE)
        output, _ = await process.communicate()
        output = output[: len(output) - lost_bytes]
        while output:
            size = rng.randint(1, 12)
            await session.send(ExecResponse(stdout=output[:size]))
            output = output[size:]
        return process.returncode

    async def send(response):
        pieces.append(response.stdout)

    pieces = []
    session = unattended('cat "$1"; exit 3', str(file))._replace(send=send)
    return asyncio.run(exec_in_container(plain_exec, session, may_lose_output=True)), b"".join(pieces)


@pytest.mark.parametrize("seed", range(20))
def test_output_arrives_unchanged_or_its_loss_is_an_error(seed, tmp_path):
    rng, file = random.Random(seed), tmp_path / "data"
    file.write_bytes(bytes(rng.choices(b"\xfe\xfe0a\n\r", k=rng.randint(0, 60))))
    assert output_through(rng, file) == (3, file.read_bytes())
    with pytest.raises(UnavailableError, match="lost the end of its output"):
        output_through(rng, file, lost_bytes=rng.randint(1, 17))
