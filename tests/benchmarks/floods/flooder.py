"""Runs a flood in a process of its own, so that it does not share an interpreter with the clock."""

import multiprocessing
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from typing import Any

import grpc

from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods.scene import Caller, Flood

_PATIENCE_SECONDS = 120
_SPAWN = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.


class Flooder:
    def __init__(self, flood: Flood, caller: Caller, prepared: Any) -> None:
        self._name, self._stop = flood.name, _SPAWN.Event()
        self._news, theirs = _SPAWN.Pipe(duplex=False)
        self._process = _SPAWN.Process(target=_pour, args=(flood, caller, prepared, self._stop, theirs))
        self._process.start()
        theirs.close()

    def await_load(self) -> None:
        if self._receive() is not None:
            raise WrongResultError(f"the flood of {self._name} ended before it began")

    def stop(self) -> None:
        if self._news.poll():
            self._receive()
            raise WrongResultError(f"the flood of {self._name} ended before the timing did")
        self._stop.set()

    def figures(self) -> list[Figure]:
        return self._receive() or []

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self) -> list[Figure] | None:
        try:
            news = self._news.recv() if self._news.poll(_PATIENCE_SECONDS) else "it hangs"
        except EOFError:
            news = "its process died"
        if isinstance(news, str):
            raise WrongResultError(f"the flood of {self._name} failed: {news}")
        return news


def _pour(flood: Flood, caller: Caller, prepared: Any, stop: Event, news: Connection) -> None:
    """Send None once the load is on, and then the figures or a failure's words."""
    begun = False

    def going() -> bool:
        nonlocal begun
        if not begun:
            begun = True
            news.send(None)
        return not stop.is_set()

    try:
        news.send(flood.pour(caller, prepared, going))
    except (WrongResultError, grpc.RpcError) as error:
        news.send(str(error))
