"""A store in memory, for tests that drive a connector with no Submit. A test can hold it up, or have it refuse."""

import asyncio
from collections import Counter

from berth_api.v1.files_pb2 import ArchiveLimits
from berth_api.v1.store_relay_pb2 import CallStoreResponse, InputPart
from berth_core.errors import UnavailableError
from berth_runtime.archives.packing import pack, scan
from berth_runtime.archives.unpacking import list_archive, unpack

LIMITS = ArchiveLimits(max_bytes=2**30, max_entries=10_000)


class MemoryStore:
    def __init__(self, folder):
        self._folder = folder
        self._count = 0
        self.chunks = {}
        self.upload = self.checkpoint = self.notice = ""  # What any run is told. The last checkpoint to come wins.
        self.inputs = {}  # By name, the digests by folder. Each page has one.
        self.results = {}  # By UID.
        self.reads = Counter()
        self.calls = []
        self.is_away = lambda call: False
        self.refusal = ""

    def add(self, files):
        """Return the digest of an archive with these texts. A script can be run."""
        root = self._new_folder()
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
            (root / name).chmod(0o700 if text.startswith("#!") else 0o600)
        return pack(root, scan(root, LIMITS).entries, self.chunks.__setitem__)

    def texts(self, digest):
        root = self._new_folder()
        unpack(list_archive(digest, self.chunks.__getitem__), root, self.chunks.__getitem__)
        return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*") if path.is_file()}

    async def __call__(self, call):
        self.calls.append(kind := call.WhichOneof("call"))
        await asyncio.sleep(0)
        if self.is_away(call):
            raise UnavailableError("the store is away")
        if kind == "describe":
            return CallStoreResponse(
                upload=self.upload, checkpoint=self.checkpoint, inputs=self.inputs, limits=LIMITS, notice=self.notice
            )
        if kind == "list_input":
            parts = [
                InputPart(folder=at, job_id=7, digest=each) for at, each in self.inputs[call.list_input.name].items()
            ]
            end = call.list_input.start + 1
            return CallStoreResponse(parts=parts[end - 1 : end], next_start=end if end < len(parts) else 0)
        if kind == "read_digest":
            self.reads[call.read_digest] += 1
            return CallStoreResponse(data=self.chunks[call.read_digest])
        if self.refusal:
            return CallStoreResponse(problem=self.refusal, refused=True)
        if kind == "find":
            return CallStoreResponse(missing_digests=set(call.find.digests) - self.chunks.keys())
        if kind == "write":
            self.chunks[call.write.digest] = call.write.data
        elif call.record.results:
            self.results[call.uid] = call.record.results
        else:
            self.checkpoint = call.record.checkpoint
        return CallStoreResponse()

    def _new_folder(self):
        self._count += 1
        (root := self._folder / f"archive-{self._count}").mkdir()
        return root


def with_store(driver):
    """Give the driver a `store`, which each of its connectors uses."""
    driver.store, make = MemoryStore(driver.folder), driver.make_connector

    def make_connector():
        connector = make()
        connector.store_route = driver.store
        return connector

    driver.make_connector = make_connector
    return driver


def with_files(driver, pod, upload=None, keep="", checkpoint=False, inputs=None):
    annotations = pod["metadata"]["annotations"]
    if upload:
        annotations["berth/upload"] = driver.store.upload = driver.store.add(upload)
    for name, parts in (inputs or {}).items():
        annotations["berth/has-inputs"] = "true"
        driver.store.inputs[name] = {folder: driver.store.add(files) for folder, files in parts.items()}
    if keep:
        annotations["berth/keep"] = keep
    if checkpoint:
        annotations["berth/checkpoint"] = "true"
    return pod
