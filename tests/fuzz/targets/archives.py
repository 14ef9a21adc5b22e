"""Berth's archives, and tar from a pod. An input lists the entries, since bytes alone would not pass the checksums."""

import contextlib
import os
import stat
import tarfile
import tempfile
from pathlib import Path

from berth_api.v1.files_pb2 import Archive, ArchiveIndex, ArchiveLimits
from berth_connectors.kubernetes.files.tar_reader import TarReader
from berth_runtime.archives.index import digest_of
from berth_runtime.archives.packing import pack, scan
from berth_runtime.archives.unpacking import compare, list_archive, unpack
from tests.fuzz.target import accepted, building, document_in, target

_LIMITS = ArchiveLimits(max_entries=100, max_bytes=2**20)
_DEPTH = 4
_MODES = {"file": stat.S_IFREG, "folder": stat.S_IFDIR, "link": stat.S_IFLNK, "pipe": stat.S_IFIFO}
_TYPES = {"file": b"0", "hard": b"1", "link": b"2", "folder": b"5", "pipe": b"6"}
_FOLDER = [
    {"kind": "folder", "path": "a"},
    {"kind": "file", "path": "a/b", "data": "hello", "time": 5, "mode": 0o755},
    {"kind": "link", "path": "a/c", "target": "../d"},
    {"kind": "file", "path": "d", "data": "x", "size": 1},
]
_SEEDS = [
    *(_FOLDER[:count] for count in (1, 2, 3, 4)),
    [{"kind": "link", "path": "a", "target": ".."}, {"kind": "file", "path": "a/b", "data": "x"}],
    [{"kind": "file", "path": "a/../../b", "data": "x"}],
    [{"kind": "file", "path": "/b", "data": "x"}],
]


@contextlib.contextmanager
def _guarded(data):
    """Yield a folder and the entries, and check that nothing around the folder changes.

    Even if Berth let a path out, it would stay in the temporary folder: none climbs so far, and "/" stands for it.
    """
    with tempfile.TemporaryDirectory() as top:
        root = Path(top, *"x" * _DEPTH)
        root.mkdir(parents=True)
        with building():
            entries = [{"target": "", "data": "", "time": 0, "mode": 0o644} | each for each in document_in(data)]
            assert sum((each["path"] + "/" + each["target"]).count("..") for each in entries) <= _DEPTH
            for each in entries:
                each.update({key: top + each[key] for key in ("path", "target") if each[key].startswith("/")})
                each["data"] = each["data"].encode()
                each.setdefault("size", len(each["data"]))
        try:
            yield root, entries
        finally:
            assert all(os.listdir(folder) == ["x"] for folder in root.parents[:_DEPTH]), "something landed outside"


def _travels_whole(root):
    chunks, entries = {}, scan(root, _LIMITS).entries
    with accepted():
        listing = list_archive(pack(root, entries, chunks.__setitem__), chunks.__getitem__)
        assert listing.entries == entries
        # A link's target may have been rewritten.
        files = {entry.path for entry in entries if not entry.target}
        assert files.isdisjoint(compare(listing, root, chunks.__getitem__)[1])
    for entry in entries:
        assert Path(os.path.realpath(root / os.fsdecode(entry.path))).is_relative_to(root.resolve())


@target(_SEEDS, "libs/berth_runtime/archives/*.py", is_document=True)
def archives(data):
    chunks = {}

    def stored(chunk):
        chunks[digest_of(chunk)] = chunk
        return digest_of(chunk)

    with _guarded(data) as (root, entries):
        with building():
            content = [each["data"] for each in entries if each["data"]]
            index = ArchiveIndex(
                paths=[each["path"].encode() for each in entries],
                modes=[_MODES[each["kind"]] | each["mode"] for each in entries],
                sizes=[each["size"] for each in entries],
                modify_times=[each["time"] for each in entries],
                targets=[each["target"].encode() for each in entries],
                chunk_digests=map(stored, content),
                chunk_sizes=map(len, content),
            )
        digest = stored(Archive(index_digests=[stored(index.SerializeToString())]).SerializeToString())
        listing = list_archive(digest, chunks.__getitem__)
        with contextlib.suppress(OSError):  # A download reports these, such as a name that is too long.
            compare(listing, root, chunks.__getitem__)
        unpack(listing, root, chunks.__getitem__)
        compare(listing, root, chunks.__getitem__)
        _travels_whole(root)


@target(
    [
        *_SEEDS,
        [*_FOLDER, {"kind": "hard", "path": "e" * 120, "target": "d"}, {"kind": "pipe", "path": "./f"}],
    ],
    "libs/berth_connectors/kubernetes/files/tar_reader.py",
    is_document=True,
)
def tar_from_pods(data):
    with _guarded(data) as (root, entries):
        stream = b""
        with building():
            for each in entries:
                header = tarfile.TarInfo(each["path"])
                header.type, header.linkname = _TYPES.get(each["kind"], each["kind"].encode()[:1]), each["target"]
                header.size, header.mtime, header.mode = each["size"], each["time"], each["mode"]
                stream += header.tobuf(tarfile.GNU_FORMAT) + each["data"] + bytes(-len(each["data"]) % 512)
        with contextlib.closing(TarReader(root, _LIMITS)) as reader:
            for start in range(0, len(stream), 700):
                reader.feed(stream[start : start + 700])
        _travels_whole(root)
