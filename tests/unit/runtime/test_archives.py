import os
import random
import stat

import pytest

from berth_api.v1.files_pb2 import Archive, ArchiveIndex, ArchiveLimits
from berth_core.errors import InputError, UnavailableError
from berth_core.syntax.globs import Choice, Globs
from berth_runtime.archives.index import MAX_CHUNK_BYTES, digest_of
from berth_runtime.archives.packing import pack, scan
from berth_runtime.archives.unpacking import list_archive, unpack

LIMITS = ArchiveLimits(max_bytes=2**30, max_entries=100_000)


def write(root, files):
    root.mkdir(exist_ok=True)
    for path, data in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(data)
    return root


def read(root):
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def packed(root, chunks, choose=None):
    return list_archive(pack(root, scan(root, LIMITS, choose).entries, chunks.__setitem__), chunks.__getitem__)


@pytest.mark.parametrize("seed", range(6))
def test_any_part_of_any_folder_comes_back_as_it_was(tmp_path, seed):
    chance = random.Random(seed)
    sizes = [0, 1, 700, 90_000, 2**19 - 1, 2**19, MAX_CHUNK_BYTES, MAX_CHUNK_BYTES + 1]
    folders = ["", "a/", "a/é b/", "c/"]
    files = {f"{chance.choice(folders)}f {n}": chance.randbytes(chance.choice(sizes)) for n in range(25)}
    wanted = {path: data for path, data in files.items() if seed == 0 or chance.random() < 0.5}
    chunks = {}
    listing = packed(write(tmp_path / "from", files), chunks).only(lambda path: os.fsdecode(path) in wanted)
    unpack(listing, write(tmp_path / "to", {}), chunks.__getitem__)
    assert read(tmp_path / "to") == wanted
    assert max(map(len, chunks.values())) <= MAX_CHUNK_BYTES


def test_a_very_long_chain_of_links_does_not_stop_a_folder_from_being_listed(tmp_path):
    for number in range(1100):
        (tmp_path / str(number)).symlink_to(str(number + 1))
    (tmp_path / "start").symlink_to(tmp_path / "0")
    found = scan(tmp_path, LIMITS)
    assert len(found.entries) + len(found.passed_over) == 1101


def test_modes_times_empty_folders_and_inner_links_are_kept(tmp_path):
    root, chunks = write(tmp_path / "from", {"bin/run": b"#!"}), {}
    (root / "bin/run").chmod(0o4755)
    os.utime(root / "bin/run", (5, 5))
    (root / "empty").mkdir()
    (root / "relative").symlink_to("bin/run")
    (root / "bin/absolute").symlink_to(root / "relative")
    unpack(packed(root, chunks), to := write(tmp_path / "to", {}), chunks.__getitem__)
    status = (to / "bin/run").stat()
    assert (status.st_mode & 0o4100, status.st_mtime) == (0o100, 5)
    assert (to / "empty").is_dir()
    assert (to / "relative").resolve() == (to / "bin/absolute").resolve() == to / "bin/run"


def test_links_that_lead_outside_and_pipes_are_passed_over(tmp_path):
    root = write(tmp_path / "from", {"kept": b"1"})
    write(tmp_path, {"secret": b"2"})
    for name, target in {"up": "..", "absolute": tmp_path / "secret", "here": ".", "round": "here/../secret"}.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")
    found = scan(root, LIMITS)
    assert [entry.path for entry in found.entries] == [b"here", b"kept"]
    assert [path for path, _ in found.passed_over] == [b"absolute", b"pipe", b"round", b"up"]


def test_a_folder_that_becomes_a_link_after_the_scan_is_not_followed(tmp_path):
    root = write(tmp_path / "from", {"out/file": b"mine"})
    entries = scan(root, LIMITS).entries
    (root / "out").rename(root / "aside")
    (root / "out").symlink_to(write(tmp_path / "other", {"file": b"ours"}))
    with pytest.raises(InputError, match="cannot be read"):
        pack(root, entries, lambda digest, data: None)


@pytest.mark.parametrize(
    ("path", "mode", "target"),
    [
        (b"../out", stat.S_IFREG, b""),
        (b"/tmp/out", stat.S_IFREG, b""),
        (b"a/../../out", stat.S_IFDIR, b""),
        (b"link", stat.S_IFLNK, b"/etc"),
        (b"a/link", stat.S_IFLNK, b"../.."),
        (b"link", stat.S_IFLNK, b"other/.."),
        (b"device", stat.S_IFCHR, b""),
    ],
)
def test_an_archive_that_would_reach_outside_is_refused(path, mode, target):
    index = ArchiveIndex(paths=[path], modes=[mode], sizes=[0], modify_times=[0], targets=[target]).SerializeToString()
    root = Archive(index_digests=[digest_of(index)]).SerializeToString()
    with pytest.raises(InputError, match="the archive holds"):
        list_archive(digest_of(root), {digest_of(data): data for data in (index, root)}.__getitem__)


def test_unpacking_writes_through_no_link_that_is_there(tmp_path):
    chunks, outside, to = {}, write(tmp_path / "outside", {"a": b"old"}), write(tmp_path / "to", {})
    listing = packed(write(tmp_path / "from", {"a": b"new", "out/a": b"new"}), chunks)
    (to / "a").symlink_to(outside / "a")
    (to / "out").symlink_to(outside)
    with pytest.raises(InputError, match="a link is in its folder's place"):
        unpack(listing, to, chunks.__getitem__)
    assert read(outside) == {"a": b"old"}


def test_a_broken_download_leaves_no_half_file_and_resumes(tmp_path):
    files, chunks, asked = {"model": random.Random(1).randbytes(8 * MAX_CHUNK_BYTES)}, {}, []
    listing, to = packed(write(tmp_path / "from", files), chunks), write(tmp_path / "to", {})

    def breaking(digest):
        if digest == listing.content[6].digest:
            raise UnavailableError("cut")
        return chunks[digest]

    with pytest.raises(UnavailableError):
        unpack(listing, to, breaking)
    assert not (to / "model").exists()
    unpack(listing, to, lambda digest: asked.append(digest) or chunks[digest])
    assert (read(to), len(asked)) == (files, 2)


def test_a_change_to_one_file_leaves_most_chunks_as_they_were(tmp_path):
    chance, before, after = random.Random(2), {}, {}
    root = write(tmp_path, {f"{n:04}": chance.randbytes(8000) for n in range(1500)})
    packed(root, before)
    packed(write(root, {"0003": b"short"}), after)
    assert sum(len(data) for digest, data in after.items() if digest not in before) < 3 * 2**20


@pytest.mark.parametrize(
    "limits", [ArchiveLimits(max_bytes=3, max_entries=9), ArchiveLimits(max_bytes=9, max_entries=1)]
)
def test_a_folder_past_a_limit_is_refused(tmp_path, limits):
    with pytest.raises(InputError, match="which is the limit"):
        scan(write(tmp_path, {"a": b"12", "b": b"34"}), limits)


@pytest.mark.parametrize(
    ("glob", "taken"),
    [
        ("out/**", ["out/.hidden", "out/deep/m.pt"]),
        ("./out/", ["out/.hidden", "out/deep/m.pt"]),
        ("*.pt", ["m.pt"]),
        ("**/*.pt", ["m.pt", "out/deep/m.pt"]),
        ("run[1].txt", ["run[1].txt"]),
        (".", ["m.pt", "out/.hidden", "out/deep/m.pt", "run[1].txt"]),
    ],
)
def test_a_pattern_takes_what_a_shell_would(glob, taken):
    paths = ["m.pt", "out/.hidden", "out/deep/m.pt", "run[1].txt"]
    assert [path for path in paths if Globs([glob])(path.encode()) is Choice.TAKE] == taken


@pytest.mark.parametrize("glob", ["*.{pt,json}", "!out/tmp", "**.pt", "out/** *.json", "out/**,log"])
def test_a_pattern_in_the_syntax_of_another_program_is_refused_and_not_left_to_match_nothing(glob):
    with pytest.raises(InputError, match=r"braces|leave files out|within a name"):
        Globs([glob])


@pytest.mark.parametrize(("glob", "name"), [("[{]a,b}", b"{a,b}"), ("{a}", b"{a}"), ("./!a", b"!a"), ("[*][*]", b"**")])
def test_a_name_that_looks_like_such_syntax_can_still_be_matched(glob, name):
    assert Globs([glob])(name) is Choice.TAKE
