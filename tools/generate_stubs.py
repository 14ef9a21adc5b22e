"""Generates libs/berth_api/v1 and the API reference from the protos. With --check, fails if either is stale."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import api_reference
from google.protobuf.descriptor_pb2 import FileDescriptorSet

ROOT = Path(__file__).resolve().parent.parent
STUBS = ROOT / "libs" / "berth_api" / "v1"
REFERENCE = ROOT / "docs/reference/api-reference.md"


def generate() -> dict[Path, str]:
    protos = sorted(str(path) for path in (ROOT / "protos").rglob("*.proto"))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        outputs = [f"--{kind}_out={folder}" for kind in ("python", "grpc_python")]
        outputs += [f"--{kind}_out=quiet:{folder}" for kind in ("mypy", "mypy_grpc")]
        outputs += [f"--descriptor_set_out={folder}/descriptors", "--include_source_info"]
        command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'protos'}", *outputs, *protos]
        subprocess.run(command, check=True, env={**os.environ, "PATH": path})
        files = {file.name: file.read_text() for file in Path(folder, "berth", "v1").iterdir()}
        compiled = FileDescriptorSet.FromString(Path(folder, "descriptors").read_bytes())
    # The proto package is berth.v1, but in Python that name belongs to the client.
    moved = {
        name: re.sub(r"\b(from |')berth\.v1(?= import|\.\w+_pb2')", r"\1berth_api.v1", text)
        for name, text in files.items()
    }
    used = {STUBS / name: text for name, text in moved.items() if "_grpc" not in name or "Servicer" in text}
    return {STUBS / "__init__.py": "", **used, REFERENCE: api_reference.render(compiled)}


def main() -> None:
    fresh = generate()
    present = {file: file.read_text() for file in (*STUBS.glob("*"), REFERENCE) if file.is_file()}
    stale = sorted(file for file in fresh | present if fresh.get(file) != present.get(file))
    if stale and "--check" in sys.argv:
        names = ", ".join(str(file.relative_to(ROOT)) for file in stale)
        sys.exit(f'These do not match the protos: {names}. Run "make stubs" and commit the result.')
    for file in stale:
        if file in fresh:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(fresh[file])
        else:
            file.unlink()


if __name__ == "__main__":
    main()
