"""One connection to the agent, from the inventory on. Its offers end with it."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine

from msgspec.structs import replace

from berth_api.v1 import offers_pb2 as pb
from berth_connectors.hosts.resources import Room, add_up, read_room, write_room
from berth_connectors.hosts.wire import write_status
from berth_connectors.local.ports import free_ports
from berth_core.errors import UnavailableError
from berth_core.model import RunStatus
from berth_core.offers.port_ranges import MAX_PORT, join_ranges, lowest_ports
from berth_runtime.proto_codec import write_live_uses
from berth_runtime.tasks import Background, until_first_ends, wait_for_event
from berth_worker.dialling import Dialler
from berth_worker.execs import take_exec
from berth_worker.runs import Runs

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
_LOOK_AGAIN_SECONDS = 5.0  # At ports that another program had.
_LOG_PIECES_AT_ONCE = 8


class Session:
    def __init__(
        self, runs: Runs, total: Room, write: Callable[[pb.JoinRequest], Awaitable[None]], dialler: Dialler
    ) -> None:
        self._runs = runs
        self._dialler = dialler
        self._total = total
        self._write = write
        self._offered = Room()  # What the agent holds, or soon will.
        self._busy = Room()  # Ports that other programs have.
        self._look_again_at = 0.0
        self._paused = False
        self._holds_files = False  # As the agent was last told.
        self._mps_problem: str | None = None  # Likewise.
        self._owes_measurement = False
        self._changes: dict[str, RunStatus] = {}
        self._failures: list[pb.PrepareFailure] = []
        self._pieces: list[pb.LogPiece] = []
        self._news = asyncio.Event()
        self._unwanted: list[str] = []  # Ended runs to forget. The agent names any that are missed again.
        self._unstopped: list[str] = []  # Their stops could not be recorded.
        self._has_chores = asyncio.Event()
        self._logs: dict[int, AsyncIterator[bytes]] = {}
        self._reading: dict[int, asyncio.Task[None]] = {}
        self._readers = Background()

    async def run(self, orders: AsyncIterator[pb.JoinResponse]) -> None:
        self._changes = dict(self._runs.statuses)
        self._runs.listener = self._note
        if self._runs.mps:
            self._runs.mps.on_change = self._news.set
        try:
            await self._write(self._gather())  # The inventory goes even if it is empty.
            await until_first_ends(self._obey(orders), self._report(), self._do_chores())
        finally:
            self._runs.listener = None
            await self._readers.finish(0)

    def _note(self, uid: str, status: RunStatus) -> None:
        self._changes[uid] = status
        self._news.set()

    async def _report(self) -> None:
        while True:
            await wait_for_event(self._news, _LOOK_AGAIN_SECONDS)
            if (update := self._gather()).ListFields():
                await self._write(update)
            if self._pieces:
                self._news.set()

    def _gather(self) -> pb.JoinRequest:
        update = pb.JoinRequest(
            runs=[write_status(uid, status) for uid, status in self._changes.items()],
            failures=self._failures,
            logs=self._pieces[:_LOG_PIECES_AT_ONCE],
        )
        self._changes, self._failures, self._pieces = {}, [], self._pieces[_LOG_PIECES_AT_ONCE:]
        if self._holds_files != self._runs.runner.holds_files():
            update.holds_files = self._holds_files = not self._holds_files
        if (mps := self._runs.mps) and mps.problem != self._mps_problem:
            update.mps_problem = self._mps_problem = mps.problem
        if self._owes_measurement:
            self._owes_measurement = False
            update.measurement.CopyFrom(pb.HostMeasurement(uses=write_live_uses(self._runs.runner.meter.live())))
        if not self._paused and (free := self._free()):
            self._offered += free
            update.offers.add(id=secrets.token_hex(8), resources=write_room(free))
        return update

    def _free(self) -> Room:
        if (now := time.monotonic()) >= self._look_again_at:
            self._busy, self._look_again_at = Room(), now + _LOOK_AGAIN_SECONDS
        free = self._total - add_up((self._runs.used(), self._offered, self._busy))
        if not free.ports:
            return free
        ports = lowest_ports(free.ports, MAX_PORT)
        usable = replace(free, ports=join_ranges((port, port) for port in free_ports(ports, len(ports), ())))
        self._busy += free - usable
        return usable

    async def _obey(self, orders: AsyncIterator[pb.JoinResponse]) -> None:
        async for order in orders:
            await _to_the_end(self._carry_out(order))

    async def _do_chores(self) -> None:
        """Beside the other orders, so that no start waits for the files of ended runs to go.

        What a full disk holds up is tried again here, since a new connection would only bring the same orders.
        """
        is_failing = False
        while True:
            await wait_for_event(self._has_chores, None)
            unstopped, unwanted, self._unstopped, self._unwanted = self._unstopped, self._unwanted, [], []
            try:
                if unstopped:
                    await _to_the_end(self._runs.stop(unstopped))
                await _to_the_end(self._runs.forget(unwanted))
                is_failing = False
            except (OSError, UnavailableError) as error:
                if not is_failing:
                    log.warning("could not drop the records of runs, and will keep trying: %s", error)
                is_failing = True
                self._unstopped += unstopped
                self._unwanted += unwanted
                self._has_chores.set()
                await asyncio.sleep(_RETRY_SECONDS)

    async def _carry_out(self, order: pb.JoinResponse) -> None:
        if order.HasField("offers_paused"):
            self._paused = order.offers_paused
            self._news.set()
        if self._runs.mps and any(each.gpu_share.thousandths for each in order.prepare):
            await self._runs.mps.probe()
        rooms = [read_room(each.resources) for each in order.prepare]
        if rooms or order.rejected_offers:
            pairs = zip(order.prepare, rooms, strict=True)
            taken = [replace(room, gpus=()) if each.gpu_share.joins else room for each, room in pairs]
            self._offered -= add_up([*taken, *(read_room(each.resources) for each in order.rejected_offers)])
            if rooms:
                failures = await self._runs.prepare(order.prepare, rooms)
                self._failures += failures
            self._news.set()
        if order.start_uids:
            await self._runs.start(order.start_uids[:])
        if order.stop_uids:
            try:
                await self._runs.stop(order.stop_uids[:])
            except (OSError, UnavailableError):
                self._unstopped += order.stop_uids
                self._has_chores.set()
        if order.forget_uids:
            self._unwanted += order.forget_uids
            self._has_chores.set()
        for exec_id in order.exec_ids:
            self._readers.start(take_exec(self._dialler, self._runs.runner, exec_id))
        if order.HasField("measure"):
            self._owes_measurement = True
            self._news.set()
        for read in order.read_logs:
            self._read_log(read)

    def _read_log(self, read: pb.ReadLog) -> None:
        if read.close:
            self._logs.pop(read.read_id, None)
            if task := self._reading.pop(read.read_id, None):
                task.cancel()
            return
        if read.HasField("query"):
            self._reading[read.read_id] = self._readers.start(self._answer(read))
            return
        if read.read_id not in self._logs:
            self._logs[read.read_id] = self._runs.runner.read_log(read.uid, read.offset, read.follow)
        self._reading[read.read_id] = self._readers.start(self._send_piece(read.read_id, self._logs[read.read_id]))

    async def _answer(self, read: pb.ReadLog) -> None:
        answers = await self._runs.runner.collect_logs(read.query)
        self._pieces.append(pb.LogPiece(read_id=read.read_id, answers=answers))
        self._news.set()

    async def _send_piece(self, read_id: int, pieces: AsyncIterator[bytes]) -> None:
        try:
            piece = pb.LogPiece(read_id=read_id, data=await anext(pieces, b""))
        except OSError as error:
            note = f"\n[berth: the host cannot read this log: {error}]\n".encode()
            piece = pb.LogPiece(read_id=read_id, data=note, error=str(error))
        self._pieces.append(piece)
        self._news.set()


async def _to_the_end(work: Coroutine[None, None, None]) -> None:
    """The next inventory must show all that an order has done, so a lost connection does not cut it short."""
    doing = asyncio.create_task(work)
    try:
        await asyncio.shield(doing)
    finally:
        if not doing.done():
            await asyncio.wait([doing])
