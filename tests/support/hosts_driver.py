"""Puts the hosts connector through the contract, with a worker on the same event loop and a real stream between."""

import asyncio
import contextlib
import random

from berth_connectors.factory import make_connector
from berth_connectors.hosts.worker_server import admitting_workers
from berth_core.model import Phase
from berth_runtime.config.runner import RunnerSettings
from berth_runtime.config.schema import HostsCluster
from berth_worker.main import work
from berth_worker.settings import Contact, WorkerSettings
from tests.support.connector_contract import until
from tests.support.connector_drivers import LocalDriver


class HostsDriver(LocalDriver):
    """A restart is one of both the agent and the worker."""

    def __init__(self, folder):
        super().__init__(folder)
        self.capacity = {}
        self.workers = []
        first = random.randrange(5_000, 9_980)  # Below those of meshes, and apart from other tests'.
        self._ports = range(first, first + 20)
        self._worker_server = contextlib.AsyncExitStack()

    def make_connector(self):
        return make_connector(HostsCluster(name="metal", connector="hosts", **self.settings), self.state_dir)

    @property
    def address(self):
        return (self.state_dir / "worker-address").read_text().strip()

    async def open(self):
        await self.open_agent()
        self.start_worker()
        await self.connected()

    async def give_gpus(self, count):
        self.capacity = {"gpu": str(count)}
        await self.restart()

    async def open_agent(self, tls=None):
        await super().open()
        await self._worker_server.enter_async_context(admitting_workers(self.connector, tls))

    async def close(self):
        await self.stop_workers()
        await self._worker_server.aclose()
        await super().close()

    def start_worker(self, folder="worker", name="one", address=None, ca_file=None, join_token=None):
        contact = Contact(
            address=address or self.address,
            address_file=None,
            token_file=self.state_dir / "worker-token",
            ca_file=ca_file,
            allow_unencrypted=False,
            join_token=join_token,
        )
        settings = WorkerSettings(
            contact=contact,
            name=name,
            folder=self.folder / folder,
            runner=RunnerSettings(**self.runner_settings),
            secrets=(),
            vm_id="",
            address="",
            attributes={},
            capacity=self.capacity,
            ports=self._ports,
        )
        self.workers.append(asyncio.create_task(work(settings)))
        return self.workers[-1]

    async def stop_workers(self):
        for worker in self.workers:
            worker.cancel()
        await asyncio.gather(*self.workers, return_exceptions=True)
        self.workers = []

    async def connected(self, name="one"):
        await until(
            lambda: (
                name in self.connector.registry.book.hosts or (self.workers[-1].done() and self.workers[-1].result())
            )
        )

    async def silent(self, name="one"):
        await until(lambda: self.nodes[name].trouble == "are out of contact")


async def running(driver):
    uid = await driver.run(driver.pod())
    await driver.reach(uid, Phase.RUNNING)
    await until(lambda: driver.times_started(uid))
    return uid
