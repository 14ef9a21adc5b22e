"""The processes of a chaos run. They reach one another through relays, and each is restarted whenever it ends."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import grpc

from berth_runtime.state_dir import StateDir
from tests.faults.load import host_work, mover
from tests.faults.rig import configuration, links
from tests.faults.rig.member import Member, until
from tests.faults.rig.relay import Relay
from tests.support.mesh import BERTH
from tests.support.ports import free_port
from tests.support.traps import Traps
from tests.support.warm_start import client as warm_start

SCHEDULER = ("submit", "sampler", "decision", "commit")
_NOT_INHERITED = ("BERTH_", "OTEL_", "GRPC_")


class Fleet:
    """`postgres` is a running server, or None for SQLite. `sabotage` names a bug of planted_bugs.py.

    A `whole` fleet also has Rebalancers with a cluster of their own, workers, agents that dial out, and TLS.
    With a `release`, which is its interpreter, it starts on that, and the rest of it waits for upgrade.py.

    Each of `preparations` is awaited with the fleet and its exit stack before any file is written or process started.
    It may change `config`, `env` and any member, and `add` members.
    """

    def __init__(self, folder, postgres=None, *, copies=2, clusters=3, nodes=2, whole=False, release=None, sabotage=""):
        self.folder = folder
        self.postgres = postgres
        self.state_dir = folder / "state"
        self.traps = Traps(folder)
        self.clusters = [f"cluster-{number}" for number in range(clusters)]
        self.joined = [*self.clusters[1:], mover.CLUSTER] if whole else []
        self.members = []
        self.relays = {}  # By the member that calls and the one that is called.
        self.troubles = []
        self.preparations = []
        self.whole = whole
        self.release = release
        self.certs = folder / "certs" if whole else None
        self.host_journal = folder / "hosts.jsonl"
        self.services = (*SCHEDULER, "rebalancer") if whole else SCHEDULER
        self._copies = copies
        self.nodes_per_cluster = nodes
        self.node_count = nodes * clusters
        self.kubernetes = None  # Set by its preparation.
        self.config = None  # What the members' files share.
        self.ledger_url = None  # Of PostgreSQL, past the relays.
        self.upgraded = asyncio.Event()  # Every member runs today's code, so the load may use all that it has.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env = inherited | self.traps.env | {"TEST_SABOTAGE": sabotage}

    async def __aenter__(self):
        async with AsyncExitStack() as self._stack:
            (self.folder / "logs").mkdir(exist_ok=True)
            await self._add_members()
            self.config = configuration.shared(self)
            if self.postgres:
                self.ledger_url = await asyncio.to_thread(self.postgres.new_database, migrated=not self.release)
            for prepare in self.preparations:
                await prepare(self, self._stack)
            await links.connect(self)
            if self.certs:
                await self.berth("certs", self.certs, released=bool(self.release))
            for member in self.members:
                if self.release:
                    member.released = configuration.in_the_release(self, member)
                    if not member.released:
                        member.may_run.clear()
                configuration.write(self, member)
            if self.release and self.postgres:
                await self.migrate()
            keepers = [asyncio.create_task(self._keep_running(member)) for member in self.members]
            self._stack.push_async_callback(_cancel, keepers)
            if not await until(lambda: all(each.serving for each in self.members if each.may_run.is_set()), 120):
                raise RuntimeError(f"the services did not start; see {self.folder / 'logs'}")
            if not self.release:
                self.upgraded.set()
            self._stack = self._stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def token(self):
        return (self.state_dir / "token").read_text().strip()

    @property
    def client_env(self):
        """For the command line and the Python client, which then go through the clients' relays."""
        address = ",".join(member.front.address for member in self.copies_of("submit"))
        trust = {"BERTH_CA_FILE": str(self.certs / "ca.crt")} if self.certs else {}
        return {"BERTH_ADDRESS": address, "BERTH_TOKEN": self.token} | trust

    def channel(self, address, options=()):
        """Return a client's channel to a Submit."""
        if not self.certs:
            return grpc.aio.insecure_channel(address, options)
        trust = grpc.ssl_channel_credentials((self.certs / "ca.crt").read_bytes())
        return grpc.aio.secure_channel(address, trust, options)

    def member(self, name):
        return next(member for member in self.members if member.name == name)

    def copies_of(self, service):
        return [member for member in self.members if member.service == service]

    def log(self, member):
        return (self.folder / "logs" / f"{member.name}.log").read_text()

    def node_file(self, cluster):
        return self.folder / f"{cluster}.csv"

    def route(self, caller, callee):
        """Return the address at which one member finds another."""
        return self.relays[caller, callee].address

    def configure_wrong_ledger(self):
        """Return the name of a configuration that differs from Commit's in its ledger, a new and empty one."""
        folder = Path(tempfile.mkdtemp(prefix="wrong-", dir=self.folder))
        if not self.certs:
            shutil.copy(StateDir(self.state_dir).service_token, StateDir(folder).service_token)
        config = json.loads((self.folder / "commit-0.yaml").read_text()) | {"stateDir": str(folder)}
        config.pop("ledger", None)
        (self.folder / f"{folder.name}.yaml").write_text(json.dumps(config))
        return folder.name

    async def add(self, name, service, port=None):
        """Return a new member. An agent has its cluster's name."""
        member = Member(name, service, port or free_port())
        if self.postgres and service in ("submit", "commit", "rebalancer"):
            # A relay for each, so that one copy can lose the database while the other takes its leases.
            member.to_database = await self.relay(f"{name} to the database", self.postgres.port)
        self.members.append(member)
        return member

    async def relay(self, name, port):
        return await self._stack.enter_async_context(Relay(name, port))

    async def berth(self, *arguments, released=False):
        """Run an operator's command, which reaches a Submit past the relays, and return what it printed."""
        submits = ",".join(f"127.0.0.1:{each.port}" for each in self.copies_of("submit") if each.serving)
        env = self.env | (self.client_env | {"BERTH_ADDRESS": submits} if submits else {})
        command = [*(self.on_the_release(BERTH) if released else BERTH), *map(str, arguments)]
        done = await asyncio.to_thread(warm_start.run, command, env=env, text=True, input="", timeout=120)
        assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done.stdout

    async def migrate(self):
        submit = self.copies_of("submit")[0]
        config = json.loads((self.folder / f"{submit.name}.yaml").read_text()) | {"ledger": self.ledger_url}
        (file := self.folder / "operator.yaml").write_text(json.dumps(config))  # Past the relays, and their faults.
        await self.berth("migrate", "--config", file, released=submit.released)

    def on_the_release(self, command):
        return [self.release if word == BERTH[0] else word for word in command]

    def arguments(self, member):
        if member.service == "worker":
            words = ["worker", "--agent", member.front.address, "--token-file", self._worker_token]
            words += ["--name", member.name, "--worker-dir", self.folder / member.name, "--no-isolation"]
            words += ["--ca-file", self.certs / "ca.crt"]
            return [*words, "--capacity", f"cpu={host_work.CAPACITY['cpu']}m"]
        words = ["serve", member.service, "--config", self.folder / f"{member.config_name}.yaml"]
        if member.name in self.joined:
            words += ["--join", member.front.address, "--join-token-file", self.folder / f"{member.name}.token"]
            return [*words, "--health-listen", f"127.0.0.1:{member.port}"]
        words += ["--listen", f"127.0.0.1:{member.port}"]
        return words + (["--cluster", member.name] if member.service == "agent" else [])

    async def _add_members(self):
        for service in self.services:
            for copy in range(self._copies):
                await self.add(f"{service}-{copy}", service)
        for cluster in [*self.clusters, host_work.CLUSTER, mover.CLUSTER] if self.whole else self.clusters:
            await self.add(cluster, "agent")
        if self.whole:
            self.host_journal.touch()
            port = free_port()
            for name in host_work.WORKERS:
                await self.add(name, "worker", port)

    @property
    def _worker_token(self):
        return self.state_dir / "clusters" / host_work.CLUSTER / "worker-token"

    async def _invite(self, cluster):
        await until(lambda: any(submit.serving for submit in self.copies_of("submit")), 120)
        (self.folder / f"{cluster}.token").write_text(await self.berth("clusters", "invite", cluster))

    async def _keep_running(self, member):
        await member.may_run.wait()
        if member.service == "worker":
            await until(self._worker_token.exists, 120)
        if member.name in self.joined:
            await self._invite(member.name)
        await member.keep_running(self)


async def _cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
