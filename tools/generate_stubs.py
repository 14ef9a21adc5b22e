"""Generates libs/berth_api/v1 from the protos. With --check, fails if what is committed is stale."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "libs" / "berth_api" / "v1"


def generate() -> dict[str, str]:
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
        subprocess.run(command, check=True, env={**os.environ, "PATH": path})
        files = {file.name: file.read_text() for file in Path(folder, "berth", "v1").iterdir()}
    # The proto package is berth.v1, but in Python that name belongs to the client.
    moved = {
        name: re.sub(r"\b(from |')berth\.v1(?= import|\.\w+_pb2')", r"\1berth_api.v1", text)
        for name, text in files.items()
    }
    used = {name: text for name, text in moved.items() if "_grpc" not in name or "Servicer" in text}
    return {"__init__.py": "", **used}


def main() -> None:
    fresh = generate()
    TARGET.mkdir(exist_ok=True)
    present = {file.name: file.read_text() for file in TARGET.iterdir() if file.is_file()}
    if "--check" in sys.argv:
        if fresh != present:
            sys.exit('The stubs in libs/berth_api are stale. Run "make stubs" and commit the result.')
        return
    for name in present.keys() - fresh.keys():
        (TARGET / name).unlink()
    for name, text in fresh.items():
        (TARGET / name).write_text(text)


if __name__ == "__main__":
    main()
