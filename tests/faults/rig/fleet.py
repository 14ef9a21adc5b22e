"""The processes of a chaos run, each behind a relay and restarted whenever it ends."""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

from berth_runtime.state_dir import StateDir
from tests.faults.load import host_work, mover
from tests.faults.rig.relay import Relay
from tests.support.mesh import BERTH
from tests.support.traps import Traps
from tests.support.warm_start import client as warm_start

SCHEDULER = ("submit", "sampler", "decision", "commit")
NODE = {"cpu": 16_000, "memory": 32 * 2**30, "nvidia.com/gpu": 4, "pods": 14}
_HEADER = "name,cpu_milli,memory_mib,gpu,pods\n"
_NOT_INHERITED = ("BERTH_", "OTEL_", "GRPC_")


async def until(condition, seconds):
    """Return whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.03)
    return True


class Member:
    def __init__(self, name, service, port, front):
        self.name = name
        self.service = service
        self.port = port
        self.front = front
        self.to_database = None
        self.process = None
        self.listening = False
        self.draining = False
        self.config_name = name

    @property
    def serving(self):
        return self.listening and self.process.poll() is None


class Fleet:
    """`postgres` is a running server, or None for SQLite. `sabotage` names a patch in sitecustomize.py.

    A `whole` fleet also has Rebalancers with a cluster of their own, workers, and agents that dial out.
    """

    def __init__(self, folder, postgres=None, *, copies=2, clusters=3, nodes=2, whole=False, sabotage=""):
        self.folder = folder
        self.postgres = postgres
        self.state_dir = folder / "state"
        self.traps = Traps(folder)
        self.clusters = [f"cluster-{number}" for number in range(clusters)]
        self.joined = [*self.clusters[1:], mover.CLUSTER] if whole else []
        self.members = []
        self.troubles = []
        self.whole = whole
        self.host_journal = folder / "hosts.jsonl"
        self._services = (*SCHEDULER, "rebalancer") if whole else SCHEDULER
        self._copies = copies
        self._nodes = nodes
        self.node_count = nodes * clusters
        self.ledger_url = None  # Of PostgreSQL, past the relays.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self._env = inherited | self.traps.env | {"TEST_SABOTAGE": sabotage}

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            (self.folder / "logs").mkdir(exist_ok=True)
            names = [(f"{service}-{copy}", service) for service in self._services for copy in range(self._copies)]
            clusters = [*self.clusters, host_work.CLUSTER, mover.CLUSTER] if self.whole else self.clusters
            for name, service in names + [(cluster, "agent") for cluster in clusters]:
                port = stack.enter_context(_keep_a_port()).getsockname()[1]
                # The relay of an agent that dials out leads to the Submits, as a balancer does.
                targets = [each.port for each in self.copies_of("submit")] if name in self.joined else [port]
                self.members.append(Member(name, service, port, await stack.enter_async_context(Relay(name, *targets))))
            if self.whole:  # They dial out, so a worker's relay leads to its agent.
                self.host_journal.touch()
                port = stack.enter_context(_keep_a_port()).getsockname()[1]
                for name in host_work.WORKERS:
                    self.members.append(
                        Member(name, "worker", port, await stack.enter_async_context(Relay(name, port)))
                    )
            await self._configure(stack)
            keepers = [asyncio.create_task(self._keep_running(member)) for member in self.members]
            stack.push_async_callback(_cancel, keepers)
            if not await until(lambda: all(member.serving for member in self.members), 120):
                raise RuntimeError(f"the services did not start; see {self.folder / 'logs'}")
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def token(self):
        return (self.state_dir / "token").read_text().strip()

    def copies_of(self, service):
        return [member for member in self.members if member.service == service]

    def log(self, member):
        return (self.folder / "logs" / f"{member.name}.log").read_text()

    def configure_wrong_ledger(self):
        """Return the name of a configuration that differs from Commit's in its ledger, a new and empty one."""
        folder = Path(tempfile.mkdtemp(prefix="wrong-", dir=self.folder))
        shutil.copy(StateDir(self.state_dir).service_token, StateDir(folder).service_token)
        config = json.loads((self.folder / "commit-0.yaml").read_text()) | {"stateDir": str(folder)}
        config.pop("ledger", None)
        (self.folder / f"{folder.name}.yaml").write_text(json.dumps(config))
        return folder.name

    def node_file(self, cluster):
        return self.folder / f"{cluster}.csv"

    async def _configure(self, stack):
        row = f"{NODE['cpu']},{NODE['memory'] // 2**20},{NODE['nvidia.com/gpu']},{NODE['pods']}"
        for cluster in self.clusters:
            rows = [f"node-{number},{row}\n" for number in range(self._nodes)]
            self.node_file(cluster).write_text(_HEADER + "".join(rows))
        services = {service: [member.front.address for member in self.copies_of(service)] for service in self._services}
        direct = [agent for agent in self.copies_of("agent") if agent.name not in self.joined]
        config = {
            "clusters": [
                {"name": name, "connector": "simulated", "nodes": str(self.node_file(name))} for name in self.clusters
            ],
            "services": services | {"agents": {agent.name: agent.front.address for agent in direct}},
            "stateDir": str(self.state_dir),
            # Shorter than many faults, so that calls time out and reservations expire.
            "agentTimeoutSeconds": 1.5,
            "reservationSeconds": 2,
            "pools": [{"name": "default", "keepRoomAfterSeconds": 1, "preemption": {"intervalSeconds": 0.5}}],
        }
        if self.whole:
            listen = f"127.0.0.1:{self.copies_of('worker')[0].port}"
            hosts = {"name": host_work.CLUSTER, "connector": "hosts", "pool": host_work.POOL, "workerListen": listen}
            config["clusters"].append(hosts | {"leaseOfferExpirySecs": 5})
            rows = [f"node-{number},{1000 * mover.JOBS_PER_NODE},4096,1,9\n" for number in range(mover.NODES)]
            (nodes := self.node_file(mover.CLUSTER)).write_text(_HEADER + "".join(rows))
            moves = {"name": mover.CLUSTER, "connector": "simulated", "nodes": str(nodes), "pool": mover.POOL}
            config["clusters"].append(moves)
            config["pools"] += [{"name": host_work.POOL}, {"name": mover.POOL}]
        if self.postgres:
            self.ledger_url = await asyncio.to_thread(self.postgres.new_database)
        url = urlsplit(self.ledger_url) if self.postgres else None
        entries = {entry["name"]: entry for entry in config["clusters"]}
        config["clusters"] = [entry for name, entry in entries.items() if name not in self.joined]
        for member in self.members:
            if member.name in self.joined:
                own = {key: config[key] for key in ("stateDir", "reservationSeconds")}
                (self.folder / f"{member.name}.yaml").write_text(json.dumps(own | {"clusters": [entries[member.name]]}))
                continue
            own = {}
            if url and member.service in ("submit", "commit", "rebalancer"):
                # A relay for each, so that one copy can lose the database while the other takes its leases.
                relay = await stack.enter_async_context(Relay(f"{member.name} to the database", self.postgres.port))
                member.to_database = relay
                user, at, _ = url.netloc.rpartition("@")
                own["ledger"] = url._replace(netloc=user + at + relay.address).geturl()
            (self.folder / f"{member.name}.yaml").write_text(json.dumps(config | own))

    def _command(self, member):
        if member.service == "worker":
            command = [*BERTH, "worker", "--agent", member.front.address, "--token-file", self._worker_token]
            command += ["--name", member.name, "--worker-dir", self.folder / member.name, "--no-isolation"]
            return [*command, "--capacity", f"cpu={host_work.CAPACITY['cpu']}m"]
        command = [*BERTH, "serve", member.service, "--config", self.folder / f"{member.config_name}.yaml"]
        if member.name in self.joined:
            command += ["--join", member.front.address, "--join-token-file", self.folder / f"{member.name}.token"]
            return [*command, "--health-listen", f"127.0.0.1:{member.port}"]
        command += ["--listen", f"127.0.0.1:{member.port}"]
        return command + (["--cluster", member.name] if member.service == "agent" else [])

    @property
    def _worker_token(self):
        return self.state_dir / "clusters" / host_work.CLUSTER / "worker-token"

    async def _invite(self, cluster):
        submit = self.copies_of("submit")[0]
        await until(lambda: submit.serving, 120)
        env = self._env | {"BERTH_ADDRESS": f"127.0.0.1:{submit.port}", "BERTH_TOKEN": self.token}
        command = [*BERTH, "clusters", "invite", cluster]
        invited = await asyncio.to_thread(warm_start.run, command, env=env, text=True, input="", timeout=90)
        assert invited.returncode == 0, invited.stderr
        (self.folder / f"{cluster}.token").write_text(invited.stdout)

    async def _keep_running(self, member):
        is_worker = member.service == "worker"
        env = self._env | {"LOGNAME": member.name, "BERTH_CONTAINER_ENGINE": "none"}
        if is_worker:
            await until(self._worker_token.exists, 120)
        if member.name in self.joined:
            await self._invite(member.name)
        while True:
            member.listening = member.draining = False
            old_links, command = set(member.front.links), self._command(member)
            with open(self.folder / "logs" / f"{member.name}.log", "a") as log:
                process = warm_start.popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            member.process = process
            try:
                while process.poll() is None:
                    member.listening = member.listening or (
                        bool(member.front.links - old_links) if is_worker else _accepts(member.port)
                    )
                    await asyncio.sleep(0.05)
            finally:
                process.kill()
                process.wait()
            # Refusing to start while the database is away is fair. Ending later, unasked, is not.
            expected = (-signal.SIGKILL, 0) if member.draining else (-signal.SIGKILL,)
            if member.listening and process.returncode not in expected:
                self.troubles.append(f"{member.name} ended with status {process.returncode}")


def _keep_a_port():
    """A bound socket that does not listen keeps others off the port while its service is down."""
    keeper = socket.socket()
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", 0))
    return keeper


def _accepts(port):
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def _cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
