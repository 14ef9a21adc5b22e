"""A Submit uses only the store that holds its ledger's files, and a backup's copy of it is whole."""

import asyncio
import re
import shutil
import threading
from types import SimpleNamespace

import pytest

from berth_api.v1.status_pb2 import VERDICT_FAULT
from berth_core.errors import InputError, NotFoundError
from berth_ledger.db.sqlite import SqliteLedger
from berth_runtime.archives.index import digest_of
from berth_runtime.blobs import folder as folder_blobs
from berth_runtime.blobs.backup import copy_store, deleting_nothing
from berth_runtime.blobs.folder import FolderBlobs
from berth_runtime.config.schema import Config
from berth_runtime.turns import served_user
from berth_submit.files import own_store
from berth_submit.files.chunks import Chunks
from berth_submit.files.own_store import OwnStore, WrongStoreError


def submit(ledger, folder, **settings):
    config = Config.model_validate({"store": {"keepFree": 0} | settings})
    store = OwnStore(FolderBlobs(folder, 0), ledger, config.store)
    store.chunks = Chunks(SimpleNamespace(config=config), ledger, store)
    return store


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(books, store):
    """Return what every kind of call, and the doctor, says."""
    said = set()
    for call in (lambda: store.put("new", b"2"), lambda: store.get("a"), lambda: store.delete(["a"])):
        with pytest.raises(WrongStoreError) as raised:
            books.run(call())
        said.add(str(raised.value))
    (message,) = said
    assert [check.message for check in books.run(store.check()) if check.verdict == VERDICT_FAULT] == [message]
    return message


def test_of_copies_that_start_at_once_only_those_that_share_one_folder_are_let_in(books, tmp_path):
    copies = [submit(books.ledger, tmp_path / name) for name in "aabbcc"]

    async def race():
        return await asyncio.gather(*(copy.put("a", b"1") for copy in copies), return_exceptions=True)

    outcomes = books.run(race())
    (winner,) = {copy.place for copy, outcome in zip(copies, outcomes, strict=True) if outcome is None}
    for copy in copies:
        if copy.place == winner:
            assert books.run(copy.get("a")) == b"1"
        else:
            assert f"those were stored in {winner}" in refusal(books, copy)
    assert len(list(tmp_path.glob("?/a"))) == 1


def test_the_store_of_another_ledger_is_left_alone(books, tmp_path):
    async def fill():
        other = SqliteLedger(tmp_path / "other.db")
        await submit(other, tmp_path / "store").put("a", b"theirs")
        await other.close()

    books.run(fill())
    before = files(tmp_path / "store")
    assert "another ledger" in refusal(books, submit(books.ledger, tmp_path / "store"))
    assert files(tmp_path / "store") == before


def test_a_store_that_goes_is_not_taken_for_a_lost_blob_and_works_wherever_it_is_put(books, tmp_path):
    store = submit(books.ledger, tmp_path / "store")
    books.run(store.put("a", b"1"))
    with pytest.raises(NotFoundError):
        books.run(store.get("b"))
    (tmp_path / "store").rename(tmp_path / "moved")
    with pytest.raises(WrongStoreError):
        books.run(store.get("a"))
    assert "it was emptied" in refusal(books, store)
    assert books.run(submit(books.ledger, tmp_path / "moved").get("a")) == b"1"
    (tmp_path / "moved").rename(tmp_path / "store")
    assert books.run(store.get("a")) == b"1"


def test_a_lost_store_is_given_up_once_and_senders_are_then_asked_for_their_chunks(books, tmp_path, monkeypatch):
    monkeypatch.setattr(own_store, "_TRUST_SECONDS", 0)
    store, digest = submit(books.ledger, tmp_path / "store"), digest_of(b"1")
    books.run(store.chunks.write("ann", digest, b"1"))
    assert books.run(store.chunks.missing("ann", [digest])) == []
    shutil.rmtree(tmp_path / "store")
    for call in (lambda: store.chunks.missing("ann", [digest]), lambda: store.chunks.write("ann", digest, b"1")):
        with pytest.raises(WrongStoreError):
            books.run(call())
    lost = re.search(r"replaces: ([\w-]+)", refusal(books, store))[1]
    refusal(books, submit(books.ledger, tmp_path / "store", replaces="store-other"))

    store = submit(books.ledger, tmp_path / "store", replaces=lost)
    assert books.run(store.chunks.missing("ann", [digest])) == [digest]
    books.run(store.chunks.write("ann", digest, b"1"))
    assert books.run(store.chunks.read("ann", digest)) == b"1"
    assert lost not in refusal(books, submit(books.ledger, tmp_path / "unshared", replaces=lost))


def test_the_doctor_marks_no_store(books, tmp_path):
    assert "has not been used yet" in books.run(submit(books.ledger, tmp_path / "store").check())[0].message
    assert not (tmp_path / "store").exists()


def test_a_deletion_waits_for_a_backup_and_writes_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_blobs, "_BACKUP_POLL_SECONDS", 0)

    async def scenario():
        blobs = FolderBlobs(tmp_path / "store", 0)
        await blobs.put("old", b"1")
        with deleting_nothing(tmp_path / "store"):
            deleting = asyncio.create_task(blobs.delete(["old"]))
            for number in range(10):
                await blobs.put(f"new/{number}", b"2")
            copy_store(tmp_path / "store", tmp_path / "copy")
        await deleting

    asyncio.run(scenario())
    assert len(files(tmp_path / "copy")) == len(files(tmp_path / "store")) + 1 == 11


def test_a_backup_adds_to_its_own_earlier_copy_and_to_no_other_folder(tmp_path):
    store, copy = tmp_path / "store", tmp_path / "copy"
    blobs = FolderBlobs(store, 0)
    for key, data in [("marks/ledger", b"ours"), ("a/b", b"1"), ("a/c", b"2"), ("a/b", b"longer")]:
        asyncio.run(blobs.put(key, data))
        copy_store(store, copy)
        assert files(copy) == files(store)
    assert {path.stat().st_mode & 0o077 for path in (copy, *copy.rglob("*"))} == {0}
    (copy / "marks/ledger").write_text("theirs")
    for target, words in [(copy, "not a copy"), (tmp_path, "not a copy"), (store / "in", "inside the store")]:
        with pytest.raises(InputError, match=words):
            copy_store(store, target)


def test_a_user_whose_reads_are_slow_keeps_nobody_from_the_store(books, tmp_path):
    store, release = submit(books.ledger, tmp_path / "store"), threading.Event()

    async def call(user, work):
        served_user.set(user)
        await work

    async def scenario():
        slow = asyncio.gather(call("ana", books.ledger.in_turn(release.wait)), call("ana", store.put("a", b"1")))
        try:
            await asyncio.wait_for(asyncio.create_task(call("bob", store.put("b", b"2"))), 30)
        finally:
            release.set()
            await slow
        return await store.get("b")

    assert books.run(scenario()) == b"2"
