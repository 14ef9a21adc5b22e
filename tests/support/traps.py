"""Stops or kills a real service at a named point.

A point is "before-" or "after-" and then a ledger write (submit, record, apply_reports) or a call to the simulated
cluster (create, start, abort).
"""

from contextlib import contextmanager
from pathlib import Path

from tests.support.mesh import wait_until

INJECTED = str(Path(__file__).parent / "injected")


class Traps:
    def __init__(self, folder):
        self._folder = Path(folder) / "traps"
        self._folder.mkdir(parents=True)
        self.env = {"PYTHONPATH": INJECTED, "TEST_TRAPS": str(self._folder)}

    def kill_at(self, point):
        self._set(point, "kill")

    @contextmanager
    def holding(self, point):
        self._set(point, "hold")
        try:
            yield
        finally:
            (self._folder / point).unlink()

    def disarm(self, point):
        """Take back a kill, and return whether that came in time."""
        try:
            (self._folder / point).unlink()
        except FileNotFoundError:
            return False
        return True

    def reached(self, point):
        marks = self._folder / f"{point}.reached"
        return marks.stat().st_size if marks.exists() else 0

    def wait_for(self, point, times=1):
        wait_until(lambda: self.reached(point) >= times)

    def _set(self, point, action):
        (self._folder / f"{point}.reached").unlink(missing_ok=True)
        draft = self._folder / "draft"
        draft.write_text(action)
        draft.rename(self._folder / point)
