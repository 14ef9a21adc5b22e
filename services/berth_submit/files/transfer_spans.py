"""Shows a traced run's transfers as Submit sees them: from its node's first call for some files to the last."""

import asyncio
import time
from dataclasses import dataclass

from berth_api.v1.store_relay_pb2 import CallStoreRequest
from berth_ledger.jobs.job_files import RunFiles
from berth_runtime.telemetry.tracing import Tracer, fixed_child

_FETCH_PAUSE_SECONDS, _STORE_PAUSE_SECONDS = 5.0, 60.0  # A transfer that makes no call for so long is over.
_STORE = "store files"  # Only its last call says which they are.


@dataclass(slots=True)
class _Transfer:
    name: str
    since: float
    until: float = 0.0
    size: int = 0
    error: str = ""
    timer: asyncio.TimerHandle | None = None


class TransferSpans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._transfers: dict[str, _Transfer] = {}  # By the traceparent of the run.

    def note(self, run: RunFiles, call: CallStoreRequest, since: float, fetched: str, size: int, error: str) -> None:
        """Note a call that has been answered. `fetched` names what it read from, if anything."""
        kind = call.WhichOneof("call")
        if not (self._tracer.enabled and run.traceparent) or kind == "describe" or (run.has_ended and error):
            return
        own = fixed_child(run.traceparent, run.job_id, "run", run.number)
        name = _STORE if kind in ("find", "write", "record") else f"fetch {fetched or 'files'}"
        if own in self._transfers and self._transfers[own].name != name:
            self._end(own)
        transfer = self._transfers.setdefault(own, _Transfer(name, since))
        transfer.until, transfer.error = time.time(), error
        transfer.size += 0 if error else size
        if transfer.timer:
            transfer.timer.cancel()
        if kind == "record" and not error:
            transfer.name = "store results" if call.record.results else "store checkpoint"
            self._end(own)
        else:
            pause = _STORE_PAUSE_SECONDS if name == _STORE else _FETCH_PAUSE_SECONDS
            transfer.timer = asyncio.get_running_loop().call_later(pause, self._end, own)

    def _end(self, own: str) -> None:
        transfer = self._transfers.pop(own)
        if transfer.timer:
            transfer.timer.cancel()
        times = transfer.since, transfer.until
        self._tracer.record(transfer.name, own, times, {"berth.bytes": transfer.size}, transfer.error)
