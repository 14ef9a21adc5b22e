"""What the agent makes of tar that a pod sends, which a job can shape as it likes."""

import io
import os
import random
import tarfile

import pytest

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_connectors.kubernetes.files.tar_reader import TarReader
from berth_core.errors import InputError

LIMITS = ArchiveLimits(max_entries=100, max_bytes=100_000)


def entry(name, content=b"", **fields):
    header = tarfile.TarInfo(name)
    header.size = len(content)
    for field, value in fields.items():
        setattr(header, field, value)
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


def link(name, target, kind=tarfile.SYMTYPE):
    return entry(name, type=kind, linkname=target)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret").write_text("mine")
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.mark.parametrize("seed", range(10))
def test_archives_arrive_the_same_however_they_are_cut(root, seed):
    chance = random.Random(seed)
    files = {
        f"./{'é' * chance.randrange(1, 120)}/{n}": chance.randbytes(chance.choice([0, 511, 512, 3000]))
        for n in range(9)
    }
    stream = io.BytesIO(b"".join(entry(*each) + bytes(1024 * chance.randrange(2)) for each in files.items()))
    reader = TarReader(root, LIMITS)
    while piece := stream.read(chance.randrange(1, 2000)):
        reader.feed(piece)
    reader.close()
    assert reader.is_whole
    assert {f"./{each.relative_to(root)}": each.read_bytes() for each in root.glob("*/*")} == files


def test_an_archive_that_ends_within_a_file_is_not_whole(root):
    reader = TarReader(root, LIMITS)
    reader.feed(entry("a", bytes(2000))[:1024])
    reader.close()
    assert not reader.is_whole


@pytest.mark.parametrize(
    ("stream", "words"),
    [
        (entry("../secret", b"theirs"), "not a path within"),
        (entry("a/../../secret", b"theirs"), "not a path within"),
        (entry("/a", b"theirs"), "not a path within"),
        (link("up", "..") + entry("up/secret", b"theirs"), "cannot be written"),
        (link("a", "../secret") + entry("a", b"theirs"), "cannot be written"),
        (link("a", "../secret", tarfile.LNKTYPE), "not a path within"),
        (link("up", "..") + link("a", "up/secret", tarfile.LNKTYPE), "cannot be written"),
        (link("a", ""), "cannot be written"),
        (entry("a" * 5000), "over 4,096 bytes"),
        (entry("a" * 300), "cannot be written"),
        (entry("a", size=2**40), "over 100,000 bytes"),
        (entry("a", bytes(60_000)) + link("b", "a", tarfile.LNKTYPE), "over 100,000 bytes"),
        (b"".join(entry(str(n)) for n in range(101)), "over 100 files"),
        (entry("a/" * 200 + "b"), "over 128 folders deep"),
        (entry("a", b"20 path=../secret\n", type=tarfile.XHDTYPE), "not a file, a folder or a link"),
        (b"x" * 512, "not tar"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_archive_is_refused_and_reaches_nothing_outside(root, stream, words):
    with pytest.raises(InputError, match=words):
        TarReader(root, LIMITS).feed(stream)
    secret = root.parent / "secret"
    assert sorted(os.listdir(root.parent)) == ["root", "secret"]
    assert (secret.read_text(), secret.stat().st_nlink) == ("mine", 1)
