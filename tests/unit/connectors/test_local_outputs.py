import asyncio
import os
import re

from berth_connectors.local.log_pipe import LOG_HEAD_BYTES, LOG_TAIL_BYTES
from berth_connectors.local.outputs import Outputs
from berth_connectors.local.run_folder import Command
from berth_connectors.local.runner import ProcessRunner
from berth_core.model import EndReason

MIB = 2**20


def test_the_oldest_outputs_make_room_by_size_even_across_a_restart(tmp_path):
    def finish(uid, log, work):
        (tmp_path / uid / "work").mkdir(parents=True)
        (tmp_path / uid / "log").write_bytes(os.urandom(log * MIB))
        (tmp_path / uid / "work" / "result").write_bytes(os.urandom(work * MIB))
        outputs = Outputs(tmp_path, 100, kept_bytes=int(4.5 * MIB))
        outputs.load({uid})
        outputs.retire(uid)
        return sorted(os.listdir(tmp_path))

    assert finish("a", 0, 2) == ["a"]
    assert finish("b", 2, 0) == ["a", "b"]
    assert finish("c", 1, 0) == ["b", "c"]
    assert finish("d", 0, 6) == ["d"]


def test_a_long_log_loses_its_middle_while_the_job_runs_on(tmp_path):
    size, kept = 80 * MIB, LOG_HEAD_BYTES + LOG_TAIL_BYTES
    log = tmp_path / "output" / "u" / "log"
    trimmed = f"[ $(du -k {log} | cut -f1) -lt {(kept + 2 * MIB) // 1024} ]"
    script = f"echo first; yes | head -c {size}; until {trimmed}; do sleep 0.1; done; echo last"

    async def run():
        ended = asyncio.Queue()
        runner = ProcessRunner(tmp_path, lambda told: told["u"].reason and ended.put_nowait(told["u"].reason))
        await runner.open()
        await runner.create({"u": Command(["sh", "-c", script], {"PATH": os.defpath}, time_limit=30)})
        await runner.start(["u"])
        assert await ended.get() is EndReason.COMPLETED
        text = b"".join([piece async for piece in runner.read_log("u", 0, False)])
        await runner.close()
        return text

    text = asyncio.run(run())
    log.unlink()
    assert (text[:6], text[-5:], text.count(b"\0")) == (b"first\n", b"last\n", 0)
    assert re.findall(rb"\[berth: (.*) bytes", text) == [f"{size - kept:,}".encode()]
