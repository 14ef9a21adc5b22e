"""Gives runs their folders and shims, and takes back those that can serve another run."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from berth_connectors.local.run_folder import Command, RunFolder
from berth_connectors.local.run_records import Run
from berth_connectors.local.shim_pool import ShimPool
from berth_connectors.local.spare_folders import SpareFolders

_MOST_RUNS_ON_THE_LOOP = 256


class RunSetup:
    """`open`, `close`, `launch` and `take_folder` block."""

    def __init__(self, folder: Path) -> None:
        self._shims = ShimPool(folder)
        self._spares = SpareFolders(folder / "spare")

    def open(self) -> None:
        self._spares.clear()
        self._shims.open()

    def close(self) -> None:
        self._shims.close()
        self._spares.clear()

    async def make_folders(self, runs: Sequence[Run]) -> None:
        await asyncio.sleep(0)  # So that the flush of their records is under way meanwhile.
        given = {run.folder.uid for run in runs if self._spares.give(run.folder)}
        _fill_folders([run for run in runs if run.folder.uid in given], RunFolder.write_order)
        if others := [run for run in runs if run.folder.uid not in given]:
            await asyncio.to_thread(_fill_folders, others, RunFolder.create)

    def launch_at_once(self, run: Run) -> bool:
        """Return whether it could be done with no waiting."""
        if self._shims.has_idle and run.has_workplace:
            self.launch([run], may_fork=False)
        return bool(run.shim or run.launch_error)

    def launch(self, runs: Sequence[Run], *, may_fork: bool = True) -> None:
        for run in runs:
            command = run.record.command
            if run.launch_error:
                continue
            try:
                if not run.has_workplace:
                    run.folder.make_workplace(command)
                if run.events is None:
                    run.events = run.folder.open_events()
                run.shim = self._shims.hand_over(run.folder, bool(command.container), may_fork=may_fork)
            except (OSError, ValueError) as error:
                run.launch_error = str(error)

    def take_shim(self, run: Run) -> None:
        if run.shim:
            self._shims.give_back(run.shim)
            run.shim, run.leaves_spare = None, not run.record.command.container

    def take_folder(self, run: Run) -> None:
        if not (run.leaves_spare and not run.record.stopping and self._spares.keep(run.folder)):
            run.folder.remove()


async def make_plain_workplaces(runs: Sequence[Run]) -> None:
    """The launch makes the others in a thread, and reports any failure."""
    await asyncio.sleep(0)  # So that the flush of the commit is under way meanwhile.
    for run in runs[:_MOST_RUNS_ON_THE_LOOP]:
        if not (run.record.command.account or run.record.command.cgroups):
            with contextlib.suppress(OSError, ValueError):
                run.folder.make_workplace(run.record.command)
                run.has_workplace = True


def _fill_folders(runs: Sequence[Run], fill: Callable[[RunFolder, Command], None]) -> None:
    for run in runs:
        try:
            fill(run.folder, run.record.command)
        except ValueError as error:  # Text that this machine cannot encode is no reason to fail the others.
            run.launch_error = str(error)
