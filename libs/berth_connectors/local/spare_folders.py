"""The folders of forgotten runs, kept for later ones: moving a folder costs far less than making and deleting it."""

import contextlib
import os
import shutil
from collections import deque
from pathlib import Path

from berth_connectors.local import shim
from berth_connectors.local.run_folder import RunFolder

_MOST_SPARES = 256


class SpareFolders:
    """A spare has the two pipes and the one file of a run, and nothing else. `keep` and `give` may overlap."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: deque[str] = deque()

    def clear(self) -> None:
        self._paths.clear()
        shutil.rmtree(self._folder, ignore_errors=True)

    def keep(self, run: RunFolder) -> bool:
        """Take away the folder of a run that a shim has ended, and return whether that was done."""
        if len(self._paths) >= _MOST_SPARES:
            return False
        path = f"{self._folder}/{run.uid}"
        try:
            if not self._paths:
                self._folder.mkdir(mode=0o700, exist_ok=True)
            os.rename(f"{run.path}/{shim.RESULT}", f"{run.path}/{shim.PENDING}")
            os.rename(run.path, path)
        except OSError:
            return False
        self._paths.append(path)
        return True

    def give(self, run: RunFolder) -> bool:
        """Return whether the run has been given a folder, which still needs its order."""
        with contextlib.suppress(IndexError, OSError):
            os.rename(self._paths.pop(), run.path)
            return True
        return False
