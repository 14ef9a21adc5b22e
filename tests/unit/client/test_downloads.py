"""What a download writes, and what it refuses to."""

import os
import random

import pytest

import berth
from berth._files.downloading import download
from berth_api.v1.files_pb2 import JobResults
from tests.support.file_service import FileService, read_files, write_files

FILES = {"out/é model.pt": random.Random(1).randbytes(15 * 2**20), "out/score.json": b"0.5", "log": b""}


@pytest.fixture
def store(tmp_path):
    store = FileService()
    store.keep(write_files(tmp_path / "kept", FILES))
    return store


def fetch(store, to, *globs, overwrite=False, progress=None):
    return download(store, 7, globs, to, overwrite, progress)


def test_files_arrive_with_their_paths_and_progress_reaches_the_total(store, tmp_path):
    seen = []
    done = fetch(store, tmp_path / "new/deep", progress=lambda *pair: seen.append(pair))
    assert read_files(tmp_path / "new/deep") == FILES
    assert set(done.paths) == {tmp_path / "new/deep" / name for name in FILES}
    assert (seen[0], seen[-1]) == ((0, done.size), (done.size, done.size))


def test_patterns_choose_files_and_one_that_matches_nothing_stops_all(store, tmp_path):
    with pytest.raises(berth.NotFoundError, match=r'"\*.json" matches none .* "out/score.json"'):
        fetch(store, tmp_path / "to", "log", "*.json")
    assert not (tmp_path / "to").exists()
    fetch(store, tmp_path / "to", "log", "**/*.json")
    assert read_files(tmp_path / "to").keys() == {"log", "out/score.json"}


@pytest.mark.parametrize("mine", [b"0.9", b"longer"])
def test_a_file_with_other_content_is_replaced_only_on_request(store, tmp_path, mine):
    to = write_files(tmp_path / "to", {"out/score.json": mine})
    os.utime(to / "out/score.json", (1, 1))
    with pytest.raises(berth.InvalidRequestError, match=r"replace 1 file .*score.json"):
        fetch(store, to)
    assert read_files(to) == {"out/score.json": mine}
    fetch(store, to, overwrite=True)
    assert read_files(to) == FILES


def test_files_with_the_same_content_are_left_alone(store, tmp_path):
    to = write_files(tmp_path / "to", FILES)
    for name in FILES:
        os.utime(to / name, (1, 1))
    assert len(fetch(store, to).paths) == len(FILES)
    assert {(to / name).stat().st_mtime for name in FILES} == {1}


def test_an_interrupted_download_goes_on_where_it_stopped(store, tmp_path):
    def interrupt(done, total):
        if done > total * 0.75:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fetch(store, tmp_path / "to", progress=interrupt)
    assert not (tmp_path / "to/out/é model.pt").exists()
    sizes = []

    def counting(method, request):
        sizes.append((response := store(method, request)).ByteSize())
        return response

    fetch(counting, tmp_path / "to")
    assert read_files(tmp_path / "to") == FILES
    assert sum(sizes) < 6 * 2**20


def test_a_damaged_chunk_never_becomes_a_file(store, tmp_path):
    digest = next(digest for digest, data in store.chunks.items() if len(data) == 2**20)
    store.chunks[digest] = bytes(2**20)
    with pytest.raises(berth.BerthError, match="is damaged"):
        fetch(store, tmp_path / "to")
    assert not (tmp_path / "to/out/é model.pt").exists()


def test_a_link_is_followed_only_if_it_is_the_folder_that_was_named(store, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "real").mkdir()
    (tmp_path / "to").symlink_to("real")
    (tmp_path / "real/out").symlink_to("../elsewhere")
    with pytest.raises(berth.InvalidRequestError, match=r'"out".* cannot be written'):
        fetch(store, tmp_path / "to", overwrite=True)
    assert not read_files(tmp_path / "elsewhere")
    (tmp_path / "real/out").unlink()
    fetch(store, tmp_path / "to")
    assert read_files(tmp_path / "real") == FILES


def test_members_go_by_index_and_those_without_results_are_named(tmp_path):
    store = FileService()
    store.results.append(JobResults(job_id="8", index=1, problem="it has not ended"))
    with pytest.raises(berth.NotFoundError, match="it has not ended"):
        fetch(store, tmp_path / "to")
    store.keep(write_files(tmp_path / "kept", {"a": "x"}), index=0)
    assert fetch(store, tmp_path / "to").missing == {1: "it has not ended"}
    assert read_files(tmp_path / "to") == {"0/a": b"x"}


def test_a_tilde_that_no_shell_has_read_is_the_home_folder(store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fetch(store, "~/results", "log")
    assert read_files(tmp_path / "home") == {"results/log": b""}
