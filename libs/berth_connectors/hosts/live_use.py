"""Asks one host what its runs use."""

import asyncio
import time
from collections.abc import Callable, Sequence

from berth_api.v1 import offers_pb2 as pb
from berth_core.model import LiveUse
from berth_runtime.proto_codec import read_live_use

_ANSWER_SECONDS = 2.0
_FRESH_SECONDS = 0.5
_LONGEST_PROBLEM = 200


class HostMeter:
    """However many ask, the host has one order at most. Once that is overdue, nobody waits for it."""

    def __init__(self, name: str, send: Callable[[pb.JoinResponse], None]) -> None:
        self.is_supported = False
        self._name = name
        self._send = send
        self._asked_at = float("-inf")
        self._answer = pb.HostMeasurement()
        self._answered = asyncio.Event()
        self._answered.set()

    async def measure(self, uids: Sequence[str]) -> dict[str, LiveUse]:
        if not self.is_supported:
            return unknown_on(self._name, uids, "has a worker that does not measure; upgrade it")
        if self._answered.is_set() and time.monotonic() - self._asked_at > _FRESH_SECONDS:
            self._answered.clear()
            self._asked_at = time.monotonic()
            self._send(pb.JoinResponse(measure=pb.MeasureOrder()))
        try:
            async with asyncio.timeout(self._asked_at + _ANSWER_SECONDS - time.monotonic()):
                await self._answered.wait()
        except TimeoutError:
            return unknown_on(self._name, uids, "does not answer")
        return {uid: read_live_use(self._answer.uses[uid]) for uid in uids if uid in self._answer.uses}

    def take(self, answer: pb.HostMeasurement) -> None:
        for use in answer.uses.values():
            use.problem = use.problem[:_LONGEST_PROBLEM]
        self._answer = answer
        self._answered.set()


def unknown_on(host: str, uids: Sequence[str], why: str) -> dict[str, LiveUse]:
    return dict.fromkeys(uids, LiveUse(problem=f'the host "{host}" {why}'))
