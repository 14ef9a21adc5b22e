"""Runs a worker as this process."""

import asyncio
import contextlib
import gc
import logging
import signal
from collections.abc import AsyncIterator

import grpc
import uvloop

from berth_api.v1 import offers_pb2 as pb
from berth_api.v1.offers_pb2_grpc import OfferServiceStub
from berth_connectors.files.carrier import StoreAccess
from berth_connectors.hosts.resources import Room, write_room
from berth_connectors.hosts.wire import read_hello
from berth_connectors.local.launcher import Launcher
from berth_connectors.local.machine import inspect_machine
from berth_core.errors import InputError, UnavailableError
from berth_core.model import GPU, PORTS, Ability
from berth_core.syntax.node_files import HOSTNAME_LABEL
from berth_runtime.errors import describe
from berth_runtime.tasks import Background, keep_running
from berth_runtime.telemetry.logs import start_logging
from berth_worker.credential import OwnCredential
from berth_worker.dialling import Dialler
from berth_worker.folder import Folder, own_folder
from berth_worker.runs import Runs
from berth_worker.session import Session
from berth_worker.settings import WorkerSettings
from berth_worker.store_calls import StoreCalls

log = logging.getLogger(__name__)

_REFUSED_PAUSE_SECONDS = 1.0
# Before a worker has ever joined, these are mistakes on its command line. Later it outwaits them, for its runs' sake.
_MISTAKES = {
    grpc.StatusCode.UNAUTHENTICATED: "",
    grpc.StatusCode.PERMISSION_DENIED: "",
    grpc.StatusCode.UNIMPLEMENTED: "that address takes no workers. Give --agent the cluster's workerListen address.",
    grpc.StatusCode.ALREADY_EXISTS: "",
    grpc.StatusCode.INVALID_ARGUMENT: "",
}


def run_worker(settings: WorkerSettings) -> None:
    """Work until SIGTERM or SIGINT, which leave the runs going. Raises InputError for what keeps it from starting."""
    start_logging("worker")

    async def main() -> None:
        task = asyncio.create_task(work(settings))
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    gc.freeze()  # What the imports made stays, so no collection need go through it.
    uvloop.run(main())


async def work(settings: WorkerSettings) -> None:
    with own_folder(settings.folder, settings.name) as folder:
        token = settings.contact.join_token
        dialler = Dialler(settings.contact, OwnCredential(settings.folder, token) if token else None)
        worker = _Worker(settings, dialler, folder)
        await worker.runs.open()
        background = Background()
        try:
            if mps := worker.runs.mps:
                await mps.probe()
                background.start(mps.keep_probing())
            await worker.stay_joined()
        finally:
            await background.finish(0)
            await worker.runs.runner.close()
            await worker.store.close()


class _Worker:
    def __init__(self, settings: WorkerSettings, dialler: Dialler, folder: Folder) -> None:
        node, gpu_ids = inspect_machine(settings.capacity, settings.attributes, settings.folder)
        if PORTS in node.capacity:
            raise InputError(f"--capacity cannot set {PORTS}; give a range with --ports")
        launcher = Launcher(settings.runner, settings.folder, settings.name, gpu_ids, settings.secrets)
        amounts = {name: amount for name, amount in node.capacity.items() if name != GPU and amount}
        self.store = StoreCalls(dialler)
        access = StoreAccess(self.store.call, f'the host "{settings.name}"', self.store.meet)
        self.runs = Runs(settings.folder, settings.name, launcher, access)
        self._settings = settings
        self._dialler = dialler
        self._folder = folder
        self._total = Room(amounts, ((settings.ports[0], settings.ports[-1]),), tuple(gpu_ids))
        self._hello = pb.HostHello(
            name=settings.name,
            store_id=folder.store_id,
            vm_id=settings.vm_id,
            address=settings.address or "localhost",
            attributes={key: value for key, value in node.labels.items() if key != HOSTNAME_LABEL},
            total=write_room(self._total),
            runs_processes=Ability.PROCESSES in launcher.abilities,
            runs_containers=Ability.CONTAINERS in launcher.abilities,
            carries_files=True,
            takes_execs=True,
            shares_gpus=True,
            measures=True,
            users=sorted(launcher.users or ()),
        )
        read_hello(self._hello)  # Says what the agent would, without waiting for it.
        self._has_joined = False

    async def stay_joined(self) -> None:
        mistake: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        async def attempt() -> None:
            try:
                await self._join()
            except InputError as error:
                raise UnavailableError(str(error)) from None
            except grpc.aio.AioRpcError as error:
                problem = _MISTAKES.get(error.code()) or describe(error) + self._dialler.advice(error)
                if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                    problem = self._dialler.refusal()
                if error.code() in _MISTAKES and not (self._has_joined or self.runs.statuses or mistake.done()):
                    mistake.set_result(problem)
                if error.code() is not grpc.StatusCode.UNAVAILABLE:
                    await asyncio.sleep(_REFUSED_PAUSE_SECONDS)
                raise UnavailableError(problem.rstrip(".")) from None

        joining = asyncio.create_task(keep_running(f"the agent at {self._dialler.address()}", attempt))
        try:
            raise InputError(await mistake)
        finally:
            joining.cancel()
            await asyncio.wait([joining])

    async def _join(self) -> None:
        self._hello.address = self._settings.address or await asyncio.to_thread(self._dialler.own_address)
        self._hello.cluster_store_id = self._folder.cluster_store_id if self.runs.statuses else ""
        outgoing: asyncio.Queue[pb.JoinRequest] = asyncio.Queue(1)

        async def requests() -> AsyncIterator[pb.JoinRequest]:
            yield pb.JoinRequest(hello=self._hello)
            while True:
                yield await outgoing.get()

        async with self._dialler.channel() as channel:
            await self._dialler.redeem(channel)
            # With an iterator, a failure always comes from the read, where it has the agent's own words.
            orders = aiter(OfferServiceStub(channel).Join(requests(), metadata=self._dialler.metadata()))
            if (first := await anext(orders, None)) is None:
                return
            await asyncio.to_thread(self._folder.join, first.welcome.cluster_store_id)
            self._has_joined = True
            log.info('connected to cluster "%s" as "%s"', first.welcome.cluster, self._hello.name)
            await Session(self.runs, self._total, outgoing.put, self._dialler).run(orders)
