"""Pickles a function and its calls, and uploads them with all that a node needs to make them."""

import hashlib
import io
import json
import marshal
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import CodeType
from typing import IO, Any, NamedTuple

import cloudpickle

from berth._errors import InvalidRequestError
from berth._executor import on_node
from berth._files.common import Call, client_errors
from berth._files.uploading import send_together, survey
from berth_api.v1.files_pb2 import FindChunksRequest
from berth_runtime.archives.packing import scan

Batch = Sequence[tuple[Sequence[object], Mapping[str, object]]]  # The arguments of each call that one job makes.

SCRIPT = f"{on_node.FOLDER}/run.py"
_LARGE_BUFFER_BYTES = 2**12


class Shipment(NamedTuple):
    digest: str
    size: int  # How many batches.
    classes: list[type]  # Those that went by value. Results name them by their place here.


def ship(call: Call, function: Callable[..., object], batches: Iterable[Batch], folder: str | None) -> Shipment:
    with tempfile.TemporaryDirectory(prefix="berth-") as temporary:
        root = Path(temporary)
        inner = root / on_node.FOLDER
        inner.mkdir()
        with open(inner / on_node.PICKLES, "wb") as pickles, open(inner / on_node.OFFSETS, "wb") as offsets:
            writer, size = _Writer(pickles, offsets), 0
            for batch in batches:
                writer.add(batch, "an argument")
                size += 1
            if not size:
                return Shipment("", 0, [])
            classes = writer.add(function, "the function, or something that it refers to,", with_classes=True)
        with client_errors("upload the function and its arguments"):
            shutil.copy2(on_node.__file__, root / SCRIPT)
            library = Path(cloudpickle.__file__).parent
            shutil.copytree(library, inner / library.name, ignore=shutil.ignore_patterns("__pycache__"))
            entries = scan(root, call("FindChunks", FindChunksRequest()).limits).entries
            # Apart from what changes, the script and the library are stored once for all calls.
            names = {os.fsencode(f"{on_node.FOLDER}/{name}") for name in (on_node.PICKLES, on_node.OFFSETS)}
            parts = [(root, [each for each in entries if (each.path in names) == changes]) for changes in (False, True)]
            if folder is not None:
                surveyed, ours = survey(call, folder), os.fsencode(on_node.FOLDER)
                theirs = [each for each in surveyed.found.entries if each.path.partition(b"/")[0] != ours]
                parts.append((surveyed.root, theirs))
            return Shipment(send_together(call, parts), size, classes)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    classes: dict[int, type]

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name, which a traceback needs.
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented:
            self.classes[id(value)] = value
        return reduced


class _Writer:
    """An array that many calls take is written once."""

    def __init__(self, pickles: IO[bytes], offsets: IO[bytes]) -> None:
        self._pickles = pickles
        self._offsets = offsets
        self._places: dict[bytes, tuple[int, int]] = {}
        self._classes: dict[int, type] = {}

    def add(self, value: object, what: str, with_classes: bool = False) -> list[type]:
        file, buffers, classes = io.BytesIO(), list[memoryview](), list[type]()

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes < _LARGE_BUFFER_BYTES:
                return True
            buffers.append(view)
            return False

        pickler = _Pickler(file, protocol=5, buffer_callback=is_small)
        pickler.classes = self._classes
        try:
            pickler.dump(value)
            if with_classes:
                pickler.dump(classes := [*self._classes.values()])
        except Exception as error:
            message = f"nothing was submitted: {what} cannot be pickled: {on_node.describe(error)}"
            raise InvalidRequestError(f"{message}. Make such an object inside the function", "UNPICKLABLE") from error
        places = [self._place(piece) for piece in (file.getbuffer(), *buffers)]
        self._offsets.write(on_node.OFFSET.pack(self._pickles.tell()))
        self._pickles.write(json.dumps(places).encode() + b"\n")
        return classes

    def _place(self, piece: memoryview) -> tuple[int, int]:
        digest = hashlib.sha256(piece).digest()
        if digest not in self._places:
            self._places[digest] = self._pickles.tell(), piece.nbytes
            self._pickles.write(piece)
        return self._places[digest]
