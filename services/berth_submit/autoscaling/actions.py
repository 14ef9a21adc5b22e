"""Passes an action on to the operator's command or webhook."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import aiohttp

from berth_runtime.config.autoscaling import ScaleAction
from berth_submit.autoscaling.host_groups import Outcome

_DETAIL_BYTES = 400


class Delivery(NamedTuple):
    outcome: Outcome
    problem: str = ""  # Fit for any user to read.
    detail: str = ""  # The other side's own words, for administrators.


async def deliver(target: ScaleAction | None, values: Mapping[str, object]) -> Delivery:
    if target is None:
        return Delivery("done")
    kind = "command" if target.command else "webhook"
    try:
        async with asyncio.timeout(target.timeout_seconds):
            return await (_run(target.command, values) if target.command else _post(target, values))
    except TimeoutError:
        return Delivery("timed-out", f"the {kind} did not finish within {target.timeout_seconds:g} s")
    except aiohttp.ClientError as error:  # Its text can hold the address, and so a secret.
        return Delivery("failed", "the webhook did not answer", getattr(error, "strerror", "") or type(error).__name__)
    except (OSError, ValueError) as error:
        subject = target.command[0] if target.command else target.token_file
        return Delivery("failed", f"the {kind} could not be started", f"{subject}: {getattr(error, 'strerror', error)}")


async def _run(command: Sequence[str], values: Mapping[str, object]) -> Delivery:
    environment = {name: value for name, value in os.environ.items() if name != "BERTH_LEDGER"}
    for key in ("id", "action", "group", "cluster", "pool", "count"):
        environment[f"BERTH_SCALE_{key.upper()}"] = str(values[key])
    # Files, because a worker that the command leaves running would keep a pipe open.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile("a+b") as output:
        given.write(json.dumps(values).encode() + b"\n")
        given.seek(0)
        process = await asyncio.create_subprocess_exec(
            *command, stdin=given, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        try:
            status = await process.wait()
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        if not status:
            return Delivery("done")
        output.seek(max(0, output.seek(0, os.SEEK_END) - _DETAIL_BYTES))
        ending = f"exited with status {status}" if status > 0 else f"was ended by signal {-status}"
        return Delivery("failed", f"the command {ending}", _one_line(output.read(_DETAIL_BYTES)))


async def _post(target: ScaleAction, values: Mapping[str, object]) -> Delivery:
    headers = {}
    if target.token_file:
        headers["Authorization"] = f"Bearer {target.token_file.read_text('utf-8-sig').strip()}"
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
        session.post(str(target.webhook), json=values, headers=headers, allow_redirects=False) as response,
    ):
        if 200 <= response.status < 300:
            return Delivery("done")
        detail = _one_line(await response.content.read(_DETAIL_BYTES))
        return Delivery("failed", f"the webhook answered with status {response.status}", detail)


def _one_line(output: bytes) -> str:
    return " ".join(output.decode(errors="replace").split())
