"""What the ledger needs of a database. The other modules are plain functions of a transaction."""

import asyncio
import contextlib
import contextvars
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

from berth_core.errors import UnavailableError
from berth_runtime.turns import Turns, finish, served_user

P = ParamSpec("P")
T = TypeVar("T")
Row = tuple[Any, ...]
# New events, something new to tell an agent, or a change to the invited clusters.
Topic = Literal["events", "orders", "routes"]
_MAX_WRITES_TOGETHER = 64
_USERS_AT_ONCE = 3
_LONGEST_REST = 1.0
BRIEF_ROWS = 256  # The most jobs that `read_briefly` is for.
JOBS_PER_PIECE = 1000  # What one transaction of a long change may take on, since all other writes wait for it.


class LedgerFullError(UnavailableError):
    """The ledger's disk is full. Nothing of the write was stored."""

    def __init__(self, ledger: object) -> None:
        super().__init__(f"the disk that holds the ledger {ledger} is full")


class LeaseLostError(UnavailableError):
    """One write came under a lease that has passed to another process. The database itself is sound."""


class CallerLeftError(Exception):
    """Ends a read whose answer nobody waits for."""


class Transaction(ABC):
    """Writing transactions run one at a time across all processes, so what one reads stays true until it commits.

    Statements mark parameters with `?`, and `IN ?` takes a list.
    """

    now: float  # Seconds since 1970, when the transaction began.
    topics: frozenset[Topic] = frozenset()
    left: threading.Event | None = None

    def stop_when(self, left: threading.Event) -> None:
        """Once this is set, a long statement and every later one raise CallerLeftError."""
        self.left = left

    def require_caller(self) -> None:
        if self.left and self.left.is_set():
            raise CallerLeftError

    def announce(self, topic: Topic) -> None:
        """Wake those who listen for this, in any process, once the transaction has committed."""
        self.topics |= {topic}

    @abstractmethod
    def query(self, sql: str, *parameters: object) -> list[Row]: ...

    @abstractmethod
    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Row], on_conflict: str = "") -> None: ...

    def execute(self, sql: str, *parameters: object) -> None:
        self.query(sql, *parameters)

    def value(self, sql: str, *parameters: object) -> Any:
        """Return the first column of the first row, or None if there is no row."""
        rows = self.query(sql, *parameters)
        return rows[0][0] if rows else None

    def last_number(self, counter: str) -> int:
        return int(self.value("SELECT value FROM counters WHERE name = ?", counter))

    def take_numbers(self, counter: str, count: int) -> range:
        """Return numbers that were never used, and that follow the order of commits."""
        last = self.value("UPDATE counters SET value = value + ? WHERE name = ? RETURNING value", count, counter)
        return range(last - count + 1, last + 1)


_Write = tuple[Callable[[Transaction], Any], "asyncio.Future[Any]"]


class Ledger(ABC):
    """Runs transactions off the event loop. Writes that wait together share one commit, and so one flush to disk."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._readers = ThreadPoolExecutor(2, "ledger-reader")
        self._users = Turns("user-reader", _USERS_AT_ONCE)
        self._pieces = Turns("pieces", 1)
        self._rest_until = 0.0
        self._writes: queue.SimpleQueue[_Write | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._serve_writes, name="ledger-writer", daemon=True)
        self._writer.start()

    @abstractmethod
    def transaction(self, *, writing: bool) -> AbstractContextManager[Transaction]:
        """Begin one on this thread's connection. Raises UnavailableError for the database's own failures."""

    @abstractmethod
    def listen(self, topic: Topic, wake: Callable[[], None]) -> AbstractContextManager[None]:
        """Call `wake` on the event loop after any process's announcement. One may be missed, so also poll."""

    async def read(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run `work` on one consistent snapshot.

        In a user's call it waits for that user's turn, on threads that Berth's own reads never need.
        """
        if not served_user.get():
            return await self.read_at_once(work, *args, **kwargs)
        left = threading.Event()

        def run() -> T:
            with self.transaction(writing=False) as transaction:
                transaction.stop_when(left)
                return work(transaction, *args, **kwargs)

        return await self.in_turn(run, left)

    async def in_turn(self, work: Callable[[], T], left: threading.Event | None = None) -> T:
        """Run a costly step of a user's call off the event loop, in the same turns as their reads."""
        context = contextvars.copy_context()
        return await self._users.in_thread(lambda: context.run(work), (left or threading.Event()).set)

    async def read_at_once(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Read with no turn. In a user's call, only for work that is small whatever they ask."""

        def run() -> T:
            with self.transaction(writing=False) as transaction:
                return work(transaction, *args, **kwargs)

        return await self._loop.run_in_executor(self._readers, run)

    async def read_briefly(
        self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For Berth's own reads of a few rows by key, which may cost less than the way to a thread and back."""
        return await self.read_at_once(work, *args, **kwargs)

    async def write(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Return once the work is on disk. It may be run more than once, but takes effect at most once."""
        done: asyncio.Future[T] = self._loop.create_future()
        self._writes.put((lambda transaction: work(transaction, *args, **kwargs), done))
        return await done

    async def write_piece(self, work: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """For a write of many jobs. Users take turns, and a rest as long as the write leaves the lock to others."""
        async with self._pieces.take():
            if (rest := self._rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            began = time.monotonic()
            done = asyncio.ensure_future(self.write(work, *args, **kwargs))
            try:
                return await asyncio.shield(done)
            finally:
                await finish(done)  # The write goes on when its caller leaves, and so does the turn.
                self._rest_until = time.monotonic() + min(time.monotonic() - began, _LONGEST_REST)

    async def close(self) -> None:
        self._writes.put(None)
        await asyncio.to_thread(self._writer.join, 5)
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._users.close()

    def _serve_writes(self) -> None:
        while (first := self._writes.get()) is not None:
            writes = [first]
            while len(writes) < _MAX_WRITES_TOGETHER and not self._writes.empty():
                if (write := self._writes.get()) is None:
                    self._writes.put(None)
                    break
                writes.append(write)
            self._commit(writes)

    def _commit(self, writes: list[_Write]) -> None:
        try:
            with self.transaction(writing=True) as transaction:
                results = [work(transaction) for work, _ in writes]
        except Exception as error:
            if len(writes) > 1 and (isinstance(error, LeaseLostError) or not isinstance(error, UnavailableError)):
                for write in writes:  # One bad write must not fail the others.
                    self._commit([write])
                return
            results = [error] * len(writes)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(_deliver, writes, results)


def _deliver(writes: list[_Write], results: list[Any]) -> None:
    for (_, done), result in zip(writes, results, strict=True):
        if done.cancelled():
            continue
        if isinstance(result, Exception):
            done.set_exception(result)
        else:
            done.set_result(result)
