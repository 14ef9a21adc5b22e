"""A node that has no room for a run's files turns the run away, which costs its job no retry."""

import asyncio
import errno
import os
from types import SimpleNamespace

import pytest

from berth_connectors.files import transfer
from berth_connectors.files.carrier import Cargo, Carrier, StoreAccess
from berth_connectors.files.keeper import RunFiles
from berth_core.model import EndReason
from berth_runtime.archives import unpacking


@pytest.mark.parametrize(
    ("code", "reason"), [(errno.ENOSPC, EndReason.REFUSED), (errno.ENAMETOOLONG, EndReason.START_FAILED)]
)
def test_only_a_file_that_no_node_could_write_fails_the_start(tmp_path, monkeypatch, code, reason):
    def write(*_):
        raise OSError(code, os.strerror(code))

    async def describe(_):
        return None

    async def loads(*_):
        yield transfer.Load(*[None] * len(transfer.Load._fields))

    monkeypatch.setattr(transfer.Transfer, "describe", describe)
    monkeypatch.setattr(transfer.Transfer, "loads", loads)
    monkeypatch.setattr(transfer, "has_loads", lambda _: True)
    monkeypatch.setattr(unpacking, "_contents", lambda *_: [(SimpleNamespace(path="data"), [])])
    monkeypatch.setattr(unpacking, "shown", str)
    monkeypatch.setattr(unpacking, "_write", write)

    async def fetch():
        carrier = Carrier(tmp_path, StoreAccess(), tmp_path / "output", lambda _: None)
        cargo = Cargo(RunFiles(1, str(tmp_path / "output/run/work"), (), "", "", ""), fetches=True)
        return await carrier.fetch("run", cargo, lambda _: None)

    (tmp_path / "output").mkdir()
    end = asyncio.run(fetch())
    assert end.reason is reason
    assert f"data cannot be written: {os.strerror(code)}" in end.message
