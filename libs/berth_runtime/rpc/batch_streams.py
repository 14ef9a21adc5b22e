"""The long-lived streams that carry batches forward and their outcomes back."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import grpc

from berth_api.v1 import attempt_pb2
from berth_api.v1.attempt_pb2 import OUTCOME_KIND_BACK_OFF, AttemptBatch, Outcome, Setback
from berth_runtime.rpc.channels import Channels
from berth_runtime.rpc.discovery import Members
from berth_runtime.tasks import Pace, keep_running, until_first_ends

_CONNECT_SECONDS = 2.0
_COMPANY_SECONDS = 0.05
# Each service's step, and the seconds after which it is late. A later step is late sooner, and so is named first.
_STEPS = {
    "Sampler": (attempt_pb2.STEP_SAMPLER, 6.0),
    "Decision": (attempt_pb2.STEP_DECISION, 4.0),
    "Commit": (attempt_pb2.STEP_COMMIT, 3.0),
}


class _HasOutcomes(Protocol):
    @property
    def outcomes(self) -> Sequence[Outcome]: ...


Message = TypeVar("Message")
Request = TypeVar("Request")
Response = TypeVar("Response", bound=_HasOutcomes)


def late(batch_id: int, setback: Setback) -> Outcome:
    """Return word of what a batch waits for. Send it only while some of the batch's jobs are owed an outcome."""
    return Outcome(batch_id=batch_id, kind=OUTCOME_KIND_BACK_OFF, setback=setback)


class Outbox(Generic[Message]):
    """Gathers updates into one message while the one before is written, since a stream takes one write at a time."""

    def __init__(self, empty: Callable[[], Message]) -> None:
        self._empty = empty
        self._message = empty()
        self._filled = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    def next(self) -> Message:
        """Return the message that goes out next, to add to."""
        self._filled.set()
        return self._message

    def soon(self) -> Message:
        """Like `next`, for news that can wait a moment for other news to go with."""
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_COMPANY_SECONDS, self._filled.set)
        return self._message

    async def drain(self, write: Callable[[Message], Awaitable[None]], pace: Pace | None = None) -> None:
        while True:
            await self._filled.wait()
            if pace:
                await pace.wait()
            if self._timer:
                self._timer.cancel()
                self._timer = None
            self._filled.clear()
            message, self._message = self._message, self._empty()
            await write(message)


class _Link(Generic[Request]):
    def __init__(self) -> None:
        self.requests: asyncio.Queue[Request] = asyncio.Queue()  # Bounded by the queue owner's window.
        self.owed: dict[int, set[int]] = {}  # By batch, the jobs that have no outcome yet.
        self.load = 0


class Fanout(Generic[Request, Response]):
    """Streams to every copy of the next service. Each job that is sent gets exactly one outcome, whatever breaks.

    `on_response` is also given the copy's address. `on_late` is given an outcome with no jobs for each batch that has
    been waiting long.
    """

    def __init__(
        self,
        name: str,
        channels: Channels,
        addresses: Members[str],
        method: Callable[[grpc.aio.Channel], grpc.aio.StreamStreamMultiCallable[Request, Response]],
        on_response: Callable[[Response, str], None],
        on_lost: Callable[[Outcome], None],
        on_late: Callable[[Outcome], None],
        greeting: Request | None = None,
    ) -> None:
        self._name = name
        self._channels = channels
        self._addresses = addresses
        self._method = method
        self._on_response = on_response
        self._on_lost = on_lost
        self._on_late = on_late
        self._step, self._late_seconds = _STEPS[name]
        self._greeting = greeting
        self._links: dict[str, _Link[Request]] = {}
        self._connected = asyncio.Event()

    async def run(self) -> None:
        await self._addresses.for_each(
            lambda address: keep_running(f"the stream to {self._name} at {address}", lambda: self._keep_link(address))
        )

    def reaches(self, address: str) -> bool:
        return address in self._links

    async def connected(self) -> None:
        await self._connected.wait()

    async def send(self, batch: AttemptBatch, request: Request) -> None:
        """Send to the least busy copy. One that has stalled keeps its load, and so gets no more."""
        if not self._links:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), _CONNECT_SECONDS)
        if not self._links:
            self._lose(batch.id, batch.job_ids)
            return
        links = [link for _, link in sorted(self._links.items())]
        turn = batch.sequence % len(links)
        link = min(links[turn:] + links[:turn], key=lambda link: link.load)
        owed = link.owed[batch.id] = set(batch.job_ids)
        link.load += len(owed)
        asyncio.get_running_loop().call_later(self._late_seconds, self._tell_if_owed, link, batch.id)
        link.requests.put_nowait(request)

    def broadcast(self, request: Request) -> None:
        """Send every copy a request that is owed no outcome."""
        for link in self._links.values():
            link.requests.put_nowait(request)

    async def _keep_link(self, address: str) -> None:
        call = self._method(self._channels.to(address))(wait_for_ready=True)
        link: _Link[Request] = _Link()
        try:
            await call.wait_for_connection()
            if self._greeting is not None:
                link.requests.put_nowait(self._greeting)
            self._links[address] = link
            self._connected.set()
            await until_first_ends(self._write(call, link), self._read(call, link, address))
        finally:
            call.cancel()
            self._links.pop(address, None)
            if not self._links:
                self._connected.clear()
            for batch_id, job_ids in link.owed.items():
                self._lose(batch_id, job_ids)
            link.owed.clear()

    async def _write(self, call: Any, link: _Link[Request]) -> None:
        while True:
            await call.write(await link.requests.get())

    async def _read(self, call: Any, link: _Link[Request], address: str) -> None:
        async for response in call:
            for outcome in response.outcomes:
                owed = link.owed[outcome.batch_id]
                owed.difference_update(outcome.job_ids)
                link.load -= len(outcome.job_ids)
                if not owed:
                    del link.owed[outcome.batch_id]
            self._on_response(response, address)

    def _lose(self, batch_id: int, job_ids: Iterable[int]) -> None:
        setback = Setback(step=self._step, message=f"the {self._name} service is out of contact")
        self._on_lost(Outcome(batch_id=batch_id, kind=OUTCOME_KIND_BACK_OFF, job_ids=job_ids, setback=setback))

    def _tell_if_owed(self, link: _Link[Request], batch_id: int) -> None:
        if batch_id in link.owed:
            self._on_late(late(batch_id, Setback(step=self._step, message=f"the {self._name} service does not answer")))
