"""Changed TLS files, and the steps that replace their authority."""

import asyncio
import shutil
from datetime import UTC, datetime, timedelta

import pytest

from berth import _cert_set
from berth._cert_set import authorities_in, make_set
from berth_core.errors import InputError
from berth_runtime.config.schema import Tls
from berth_runtime.rpc.tls import HeldCredentials, expiries, load_credentials
from berth_runtime.server import tls_files


def files_in(folder):
    return Tls.model_validate({"ca": "ca.crt", "cert": "service.crt", "key": "service.key"}, context={"folder": folder})


def lasting(folder):
    """Return what issuing again leaves alone."""
    return {file.name: file.read_bytes() for file in (*folder.glob("*.key"), folder / "ca.crt")}


def test_the_old_files_stay_in_use_until_the_new_are_whole(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tls_files, "_CHECK_SECONDS", 0.005)
    used, new = tmp_path / "used", tmp_path / "new"
    make_set(used, [])
    shutil.copytree(used, new)
    make_set(new, [], "add")
    make_set(new, [], "switch")
    held, heard = HeldCredentials(load_credentials(files_in(used), "commit")), []
    held.on_change(heard.append)

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.005)

    async def scenario():
        following = asyncio.create_task(tls_files.follow_files(files_in(used), "commit", held))
        (used / "ca.crt").write_bytes((new / "ca.crt").read_bytes()[:-100])
        await until(lambda: "ca.crt breaks off" in caplog.text)
        (used / "service.key").unlink()
        shutil.copy(new / "ca.crt", used)
        await until(lambda: "tls.key: cannot read" in caplog.text)
        shutil.copy(new / "service.key", used)
        await until(lambda: "is not the key of" in caplog.text)
        assert not heard
        (used / "service.crt").write_bytes(b"\xef\xbb\xbf" + (new / "service.crt").read_bytes())
        await until(lambda: heard)
        following.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 30))
    assert heard == [held.current] == [load_credentials(files_in(new), "commit")]


def test_each_step_can_be_repeated_and_none_taken_out_of_order(tmp_path):
    with pytest.raises(InputError, match="no authority to replace"):
        make_set(tmp_path, [], "add")
    make_set(tmp_path, [])
    before, (old,) = lasting(tmp_path), authorities_in(tmp_path)
    for step, refused, remedy in (("add", "drop", "switch"), ("switch", "add", "drop"), ("drop", "switch", "add")):
        make_set(tmp_path, [], step)
        after = lasting(tmp_path)
        make_set(tmp_path, [], step)
        make_set(tmp_path, [])
        with pytest.raises(InputError, match=f"--replace-authority {remedy}"):
            make_set(tmp_path, [], refused)
        assert lasting(tmp_path) == after
        assert (old in authorities_in(tmp_path)) == (step != "drop")
        load_credentials(files_in(tmp_path), "commit")
    assert after.keys() == before.keys()
    assert not set(after.values()) & set(before.values())


def test_the_authority_that_counts_is_the_one_that_issued(tmp_path, monkeypatch):
    monkeypatch.setattr(_cert_set, "_AUTHORITY_LIFE", timedelta(days=900))
    make_set(tmp_path, [])
    monkeypatch.undo()
    for step, days in (("add", 899), ("switch", 3649)):
        make_set(tmp_path, [], step)
        assert (expiries(load_credentials(files_in(tmp_path), "commit"))["authority"] - datetime.now(UTC)).days == days
