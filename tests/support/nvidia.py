"""Scripts that stand in for NVIDIA's programs, on a machine with two GPUs of 16,000 MiB."""

import os

_SMI = """#!/bin/sh
case $1 in
  *,name) printf '0, GPU-aa, Box\\n1, GPU-bb, Box\\n';;
  *,memory.total) printf '0, GPU-aa, 16000\\n1, GPU-bb, 16000\\n';;
  *,memory.used) printf '0, GPU-aa, 15000\\n1, GPU-bb, 15000\\n';;
  --query-compute-apps=*) cat '{folder}/programs';;
esac
"""
_CONTROL = """#!/bin/sh
read -r command
[ "$command" = get_default_active_thread_percentage ] && [ -e "$CUDA_MPS_PIPE_DIRECTORY/control" ] && exec echo 100.0
echo "Cannot find MPS control daemon process" >&2
exit 1
"""


class Nvidia:
    """The MPS daemon answers while `daemon` exists. `programs` has a line "PID, GPU, MIB" for each that uses a GPU."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.pipes, self.programs = folder, folder / "pipes", folder / "programs"
        self.daemon = self.pipes / "control"
        self.pipes.mkdir(parents=True)
        self.daemon.touch()
        self.programs.touch()
        self.script("nvidia-smi", _SMI.format(folder=folder))
        self.script("nvidia-cuda-mps-control", _CONTROL)
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def script(self, name, text):
        (self.folder / name).write_text(text)
        (self.folder / name).chmod(0o755)
