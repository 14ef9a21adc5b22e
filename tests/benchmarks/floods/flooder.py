"""Runs a flood in a process of its own, so that it does not share an interpreter with the clock."""

import multiprocessing
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import grpc

from tests.benchmarks.figures import Figure, WrongResultError
from tests.benchmarks.floods.scene import Caller, Flood

_PATIENCE_SECONDS = 120
_ROOT = Path(__file__).resolve().parents[3]


class Flooder:
    def __init__(self, flood: Flood, caller: Caller, prepared: Any) -> None:
        self._name = flood.name
        self._news, theirs = multiprocessing.Pipe()
        program = f"from {__name__} import pour; pour({theirs.fileno()})"
        self._process = subprocess.Popen([sys.executable, "-c", program], cwd=_ROOT, pass_fds=[theirs.fileno()])
        theirs.close()
        self._orders = flood, caller, prepared

    def start(self) -> None:
        """Return once the load is on."""
        self._news.send(self._orders)
        if self._receive() is not None:
            raise WrongResultError(f"the flood of {self._name} ended before it began")

    def stop(self) -> None:
        if self._news.poll():
            self._receive()
            raise WrongResultError(f"the flood of {self._name} ended before the timing did")
        self._news.send("stop")

    def figures(self) -> list[Figure]:
        return self._receive() or []

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _receive(self) -> list[Figure] | None:
        try:
            news = self._news.recv() if self._news.poll(_PATIENCE_SECONDS) else "it hangs"
        except EOFError:
            news = "its process died"
        if isinstance(news, str):
            raise WrongResultError(f"the flood of {self._name} failed: {news}")
        return news


def pour(descriptor: int) -> None:
    """Send None once the load is on, and then the figures or a failure's words."""
    news = Connection(descriptor)
    flood, caller, prepared = news.recv()
    begun = False

    def going() -> bool:
        nonlocal begun
        if not begun:
            begun = True
            news.send(None)
        return not news.poll()

    try:
        news.send(flood.pour(caller, prepared, going))
    except (WrongResultError, grpc.RpcError) as error:
        news.send(str(error))
