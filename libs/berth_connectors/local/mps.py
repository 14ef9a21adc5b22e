"""Holds runs to their shares of a GPU, through a daemon of NVIDIA's Multi-Process Service that the operator runs."""

import asyncio
import logging
import math
import os
import subprocess
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from berth_connectors.local.accounts import Account
from berth_connectors.local.gpus import VISIBLE_VARIABLE, gpu_sizes
from berth_core.errors import InputError
from berth_core.model import WHOLE_GPU
from berth_runtime.doctor.report import Check, fault, fine

_CONTROL = "nvidia-cuda-mps-control"
_PIPES_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
_ANSWER_SECONDS = 3.0  # Less than a reservation or `berth doctor` waits.
_PAUSE_SECONDS = 10.0
_log = logging.getLogger(__name__)


class Mps:
    def __init__(self, pipes: Path, gpu_ids: Sequence[str], accounts: Iterable[Account]) -> None:
        """Blocks, and raises InputError for settings with which no share could be enforced."""
        if len({account.uid for account in accounts}) > 1:
            raise InputError(
                "MPS serves one Unix account at a time, so the jobs of the others would hang; "
                "map all users to one account, or leave MPS off"
            )
        if ":" in str(pipes):
            raise InputError(f"a container cannot mount {pipes}, which has a colon in its path; move MPS's pipes")
        self.pipes = pipes
        self._sizes = gpu_sizes()
        if unknown := [gpu for gpu in gpu_ids if gpu not in self._sizes]:
            raise InputError(
                f"MPS needs each device's memory, and nvidia-smi does not tell that of {unknown[0]}; "
                "mend the driver, or leave MPS off, as it must be with MIG"
            )
        self.problem = ""
        self.on_change: Callable[[], None] = lambda: None
        self._probing = asyncio.Lock()

    def variables(self, gpu: str, share: int) -> dict[str, str]:
        uuid, memory_bytes = self._sizes[gpu]
        return {
            VISIBLE_VARIABLE: uuid,  # The daemon may number the devices in its own way.
            _PIPES_VARIABLE: str(self.pipes),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(math.ceil(100 * share / WHOLE_GPU)),
            "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": f"0={max(memory_bytes * share // WHOLE_GPU >> 20, 1)}MB",
        }

    async def probe(self) -> None:
        """Bring `problem` up to date. Without the daemon, CUDA would run unlimited and say nothing."""
        is_under_way = self._probing.locked()
        async with self._probing:
            if is_under_way or (problem := await asyncio.to_thread(self._ask)) == self.problem:
                return
            self.problem = problem
        if problem:
            _log.error("taking no shares of GPUs, since %s", problem)
        else:
            _log.info("taking shares of GPUs again, since the MPS daemon answers")
        self.on_change()

    async def keep_probing(self) -> None:
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await self.probe()

    def _ask(self) -> str:
        try:
            answer = subprocess.run(
                [_CONTROL],
                input="get_default_active_thread_percentage\n",
                env=os.environ | {_PIPES_VARIABLE: str(self.pipes)},
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_ANSWER_SECONDS,
            )
        except OSError as error:
            return f"{_CONTROL} cannot be run ({error.strerror}). Install it, or leave MPS off."
        except subprocess.TimeoutExpired:
            return f"the MPS daemon at {self.pipes} does not answer. Restart it."
        if answer.returncode == 0 and answer.stdout.strip()[:1].isdecimal():
            return ""
        return f'no MPS daemon answers at {self.pipes}. Start one with "{_PIPES_VARIABLE}={self.pipes} {_CONTROL} -d".'


def mps_check(node: str, problem: str) -> Check:
    if problem:
        return fault("mps", f'node "{node}" takes no shares of GPUs, since {problem}')
    return fine("mps", "the MPS daemon answers on each node that is set to use it")
