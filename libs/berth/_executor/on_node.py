"""The script that makes one job's calls. It travels in the upload, and imports nothing of Berth's.

Any Python from 3.6 must get as far as saying that it is the wrong one.
"""

import io
import json
import os
import pickle
import struct
import sys
import traceback
from typing import Any

FOLDER = ".berth-calls"
# PICKLES holds pickles, their large buffers, and for each pickle a line of JSON with the places of its pieces.
# OFFSETS has the place of each such line: one for each member, and last the function's.
PICKLES = "pickles"
OFFSETS = "offsets"
OFFSET = struct.Struct("<Q")
OUTCOME = "outcome"  # A line of JSON, then the pickle of the values or of the exception.
FAILED = 1

_HERE = os.path.dirname(os.path.abspath(__file__))


def python_version() -> str:
    """Pickled code runs only on the version that compiled it."""
    return f"{sys.implementation.name}-{sys.version_info[0]}.{sys.version_info[1]}"


def describe(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)).strip()


def _unpickler(number: int) -> pickle.Unpickler:
    with open(os.path.join(_HERE, OFFSETS), "rb") as offsets, open(os.path.join(_HERE, PICKLES), "rb") as pickles:
        offsets.seek(number * OFFSET.size, os.SEEK_END if number < 0 else os.SEEK_SET)
        pickles.seek(OFFSET.unpack(offsets.read(OFFSET.size))[0])
        pieces = []
        for offset, size in json.loads(pickles.readline()):
            pieces.append(bytearray(size))
            pickles.seek(offset)
            pickles.readinto(pieces[-1])
    return pickle.Unpickler(io.BytesIO(pieces[0]), buffers=pieces[1:])


def _dumps(value: object, classes: Any) -> bytes:
    import cloudpickle

    # The caller's classes go back by number. By value, they would replace its methods with copies.
    numbers = {id(each): number for number, each in enumerate(classes)}

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, each: object) -> Any:
            return numbers.get(id(each))

    file = io.BytesIO()
    (Pickler if classes else cloudpickle.Pickler)(file).dump(value)
    return file.getvalue()


def _finish(pickled: bytes = b"", reason: str = "", problem: str = "", trace: str = "") -> int:
    sys.stdout.flush()
    sys.stderr.write(trace + (f"berth: {problem}\n" if problem else ""))
    path = os.path.join(_HERE, OUTCOME)
    with open(f"{path}.new", "wb") as file:
        file.write(json.dumps({"reason": reason, "problem": problem, "traceback": trace}).encode() + b"\n")
        file.write(pickled)
    os.replace(f"{path}.new", path)
    return FAILED if problem or trace else 0


def _main(callers_version: str, member: int) -> int:
    if python_version() != callers_version:
        problem = (
            f"the node's Python, {sys.executable}, is {python_version()}, and the caller's is {callers_version}. "
            "They must be the same: name another in the JobSpec's command, or use an image that has it"
        )
        return _finish(reason="PYTHON_MISMATCH", problem=problem)
    sys.path.insert(0, _HERE)
    import cloudpickle  # noqa: F401  Before the upload is on the path, where a file may hide a module that it needs.

    sys.path.insert(0, os.path.dirname(_HERE))
    try:
        calls = _unpickler(member).load()
        shared = _unpickler(-1)  # Last, so that the function and the classes' methods have the same globals.
        function, classes = shared.load(), shared.load()
        del shared
    except ModuleNotFoundError as error:
        problem = (
            f'the node\'s Python, {sys.executable}, has no module "{error.name}". Install it there or in an image, '
            "or if it is your own, name its folder as the JobSpec's upload"
        )
        return _finish(reason="MISSING_MODULE", problem=problem, trace=traceback.format_exc())
    except Exception as error:
        problem = f"the function or its arguments cannot be unpickled on the node: {describe(error)}"
        return _finish(reason="UNPICKLABLE", problem=problem, trace=traceback.format_exc())
    values = []
    try:
        for args, kwargs in calls:
            values.append(function(*args, **kwargs))
    except BaseException as error:
        own_frame = error.__traceback__
        trace = "".join(traceback.format_exception(type(error), error, own_frame and own_frame.tb_next))
        try:
            pickled = _dumps(error, classes)
        except Exception as why:
            problem = f"the call raised {describe(error)}, which cannot be pickled: {describe(why)}"
            return _finish(reason="UNPICKLABLE", problem=problem, trace=trace)
        return _finish(pickled, trace=trace)
    try:
        pickled = _dumps(values, classes)
    except Exception as why:
        return _finish(reason="UNPICKLABLE", problem=f"the call's result cannot be pickled: {describe(why)}")
    return _finish(pickled)


if __name__ == "__main__":
    version = sys.argv.pop()  # The function may parse the command line.
    sys.exit(_main(version, int(os.environ.get("JOB_COMPLETION_INDEX", 0))))
