"""Finds the NVIDIA devices that this process may use: whole GPUs, and the MIG slices of split ones. Blocks."""

import logging
import os
import re
import subprocess
from typing import NamedTuple

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LISTED = re.compile(r"^GPU (\d+):|^\s+MIG (\S+) .*\(UUID: (MIG-[^)]+)\)", re.MULTILINE)
_log = logging.getLogger(__name__)


class _Gpu(NamedTuple):
    number: str
    uuid: str
    model: str
    slices: dict[str, str]  # Models by UUID.

    def devices(self) -> dict[str, str]:
        return self.slices or {self.number: self.model}


def find_gpus(stated: int | None) -> dict[str, str]:
    """Return each device's model, or "", by its name in CUDA_VISIBLE_DEVICES. `stated` is the operator's count."""
    gpus, visible = _list_gpus(), os.environ.get(VISIBLE_VARIABLE)
    if not gpus and stated is None:
        if visible:
            _log.warning("offering no GPUs, though %s is set, since nvidia-smi lists none", VISIBLE_VARIABLE)
        return {}
    if visible is not None:
        devices = _visible_devices(visible, gpus)
    elif gpus:
        devices = {name: model for gpu in gpus for name, model in gpu.devices().items()}
    else:
        devices = dict.fromkeys(map(str, range(stated or 0)), "")
    if stated and stated > len(devices):
        source = "nvidia-smi lists" if visible is None else f"{VISIBLE_VARIABLE} allows"
        _log.warning("the capacity says %d GPUs, but %s %d, so only those are offered", stated, source, len(devices))
    return dict(list(devices.items())[:stated])


def gpu_sizes() -> dict[str, tuple[str, int]]:
    """Return each whole GPU's UUID and bytes of memory, by its number."""
    listing = _nvidia_smi("--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")
    rows = [row for line in listing.splitlines() if len(row := line.strip().split(", ")) == 3]
    return {number: (uuid, int(mib) * 2**20) for number, uuid, mib in rows if mib.isdecimal()}


def _visible_devices(visible: str, gpus: list[_Gpu]) -> dict[str, str]:
    """As in CUDA, the list ends at the first word that names no device."""
    devices: dict[str, str] = {}
    for word in map(str.strip, visible.split(",")):
        if not (named := _named(word, gpus)):
            if word:
                _log.warning('"%s" in %s names no device, so the list ends there', word, VISIBLE_VARIABLE)
            break
        devices |= named
    return devices


def _named(word: str, gpus: list[_Gpu]) -> dict[str, str]:
    """A UUID may be cut short, as long as it fits only one."""
    if word.startswith("MIG-"):
        slices = {uuid: model for gpu in gpus for uuid, model in gpu.slices.items()}
        if not slices or word.startswith("MIG-GPU-"):  # There is no list to check it against, or it has the old form.
            return {word: slices.get(word, "")}
        found = [{uuid: model} for uuid, model in slices.items() if uuid.startswith(word)]
    elif not gpus:
        return {word: ""} if word.isdecimal() or word.startswith("GPU-") else {}
    elif word.startswith("GPU-"):
        found = [gpu.devices() for gpu in gpus if gpu.uuid.startswith(word)]
    else:
        found = [gpu.devices() for gpu in gpus if gpu.number == word]
    return found[0] if len(found) == 1 else {}


def _list_gpus() -> list[_Gpu]:
    listing = _nvidia_smi("--query-gpu=index,uuid,name", "--format=csv,noheader")
    rows = [row for line in listing.splitlines() if len(row := line.strip().split(", ", 2)) == 3]
    gpus = {number: _Gpu(number, uuid, model, {}) for number, uuid, model in rows}
    parent = None
    for number, profile, uuid in _LISTED.findall(_nvidia_smi("-L") if gpus else ""):  # No query gives the slices.
        if number:
            parent = gpus.get(number)
        elif parent:
            parent.slices[uuid] = f"{parent.model} MIG {profile.replace('+', '.')}"
    return list(gpus.values())


def _nvidia_smi(*arguments: str) -> str:
    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, check=True, timeout=20).stdout
    except FileNotFoundError:
        return ""
    except (OSError, subprocess.SubprocessError) as error:
        _log.warning("nvidia-smi failed: %s", error)
        return ""
