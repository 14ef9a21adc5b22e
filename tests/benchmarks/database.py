"""A PostgreSQL ledger whose writes are as durable as SQLite's."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from berth.replay.work_folder import is_in_memory
from tests.benchmarks.figures import UnavailableError
from tests.support.postgres import Postgres


@contextlib.contextmanager
def new_ledger(folder: Path) -> Iterator[str]:
    """Yield its URL."""
    with new_server(folder) as server:
        yield server.new_database()


@contextlib.contextmanager
def new_server(folder: Path) -> Iterator[Postgres]:
    try:
        server = Postgres(folder)
    except pytest.skip.Exception as reason:
        raise UnavailableError(str(reason)) from None
    with server:
        if is_in_memory(server.home):
            raise UnavailableError(f"PostgreSQL's data would be in memory in {server.home}; set TMPDIR to a disk")
        yield server
