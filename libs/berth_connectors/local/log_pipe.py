"""Carries a job's output to its log. A job that held the file itself could truncate it, with `> /dev/stderr`."""

import _thread
import os
import select
import signal
import time

from berth_connectors.local import libc

# A log keeps its start and its end. Both are whole numbers of any file system's blocks.
LOG_HEAD_BYTES = 16 * 2**20
LOG_TAIL_BYTES = 48 * 2**20

_PIECE_BYTES = 2**16
_LARGEST_PIPE_BYTES = 2**20  # To which a job may grow it.


class LogPipe:
    """Nothing here waits for the pipe to close, or for the disk to have room."""

    def __init__(self, log: int) -> None:
        self._log = log
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._lock = _thread.allocate_lock()
        self._in_a_line = False
        self._lost_bytes = 0
        self._loss_cause = ""

    def close(self) -> None:
        os.close(self._reader)
        os.close(self.writer)

    def copy_until(self, alarms: list[int], deadline: float) -> list[int]:
        """Return those of the descriptors that are readable as soon as one is, or none at the monotonic deadline."""
        while True:
            ready = select.select([self._reader, *alarms], [], [], max(deadline - time.monotonic(), 0))[0]
            if self._reader in ready:
                ready.remove(self._reader)
                with self._lock:
                    self._copy_piece()
            if ready or time.monotonic() >= deadline:
                return ready

    def start_copying(self) -> None:
        """In a thread that never ends, for a shim that also waits for other things. The pipe must then stay open."""
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are the main thread's.
        try:
            _thread.start_new_thread(self._keep_copying, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def flush(self) -> None:
        """Return once all that was written before the call is in the log."""
        with self._lock:
            for _ in range(_LARGEST_PIPE_BYTES // _PIECE_BYTES):  # Some other process may write on for ever.
                if not self._copy_piece():
                    break
            self._store(b"")

    def say(self, message: str) -> None:
        """Add a line of Berth's own, after what the job has written."""
        self.flush()
        self.write("\n" * self._in_a_line + f"berth: {message}\n")

    def write(self, text: str) -> None:
        with self._lock:
            self._store(text.encode(errors="replace"))

    def trim(self) -> None:
        """Give a long log's middle back to the disk. No byte moves, so a reader's offset stays valid."""
        excess = (os.fstat(self._log).st_size - LOG_HEAD_BYTES - LOG_TAIL_BYTES) // 2**20 * 2**20
        if excess > 0:
            libc.punch_hole(self._log, LOG_HEAD_BYTES, excess)

    def _keep_copying(self) -> None:
        while True:
            select.select([self._reader], [], [])
            with self._lock:
                self._copy_piece()

    def _copy_piece(self) -> bool:
        try:
            self._store(os.read(self._reader, _PIECE_BYTES))
        except BlockingIOError:
            return False
        return True

    def _store(self, data: bytes) -> None:
        """Drop what the disk refuses, and say how much that was once it takes more."""
        try:
            if self._lost_bytes:
                self._note_loss()
            while data:
                written = os.write(self._log, data)
                self._in_a_line, data = not data.endswith(b"\n", 0, written), data[written:]
        except OSError as error:
            self._lost_bytes += len(data)
            self._loss_cause = error.strerror or ""

    def _note_loss(self) -> None:
        note = f"\n[berth: {self._lost_bytes:,} bytes of this log were not kept: {self._loss_cause}]\n".encode()
        while note:
            note = note[os.write(self._log, note) :]
        self._lost_bytes, self._in_a_line = 0, False
