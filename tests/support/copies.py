"""A mesh of `berth serve` processes, with any number of copies of each service and nothing that restarts them."""

import signal
import subprocess

import grpc

import berth
from berth_api.v1.status_pb2 import GetStatusRequest
from berth_api.v1.status_pb2_grpc import StatusServiceStub
from berth_runtime.state_dir import StateDir
from tests.support.mesh import BERTH, Mesh, wait_until
from tests.support.ports import free_addresses
from tests.support.simulated import is_listening
from tests.support.warm_start import client as warm_start

SCHEDULER = ("submit", "sampler", "decision", "commit")


class Copies(Mesh):
    """Processes are named as in `decision-0` and `agent-east`. Services in `by_name` are listed under localhost.

    `copies` is a number for every service, or a dict for those that have more than one.
    """

    def __init__(self, folder, config, copies=1, *, by_name=(), env=None, metrics=False):
        super().__init__(folder, config, env, metrics=metrics)
        state = StateDir(self.state_dir)
        state.prepare()
        counts = copies if isinstance(copies, dict) else dict.fromkeys(SCHEDULER, copies)
        self.copies = {each: [f"{each}-{number}" for number in range(counts.get(each, 1))] for each in SCHEDULER}
        clusters = [cluster["name"] for cluster in config["clusters"]]
        names = [*(name for names in self.copies.values() for name in names), *(f"agent-{name}" for name in clusters)]
        free = free_addresses(2 * len(names))
        self.addresses = dict(zip(names, free[::2], strict=True))
        self.metrics_addresses = dict(zip(names, free[1::2], strict=True))
        services = {"agents": {cluster: self.addresses[f"agent-{cluster}"] for cluster in clusters}}
        for service, members in self.copies.items():
            host = "localhost" if service in by_name else "127.0.0.1"
            services[service] = [self.addresses[name].replace("127.0.0.1", host) for name in members]
        self.config = config | {"stateDir": str(self.state_dir), "services": services}
        self.env |= {"BERTH_ADDRESS": self.address, "BERTH_TOKEN": self.token}
        self.running = {}
        self.configure()

    @property
    def address(self):
        return self.addresses["submit-0"]

    def configure(self, **changes):
        """Change the file, in one step, under the processes that read it."""
        self.config |= changes
        self.write_config()

    def up(self):
        try:
            self.restore()
        except BaseException:
            self.close()
            raise

    def restore(self):
        """Start whatever is not running, and wait until every cluster takes jobs."""
        for name in self.addresses:
            if name in self.running and self.running[name].poll() is None:
                self.resume(name)
            else:
                self.launch(name)
        for name in self.addresses:
            self.await_serving(name)
        client = self.client()
        wait_until(lambda: all(cluster.ready for cluster in client.clusters()), interval=0.1)

    def launch(self, name, *options, listen=None, config="berth.yaml"):
        service, _, rest = name.partition("-")
        role = [service, "--cluster", rest] if service == "agent" else [service]
        command = [*BERTH, "serve", *role, "--config", config, "--listen", listen or self.addresses[name], *options]
        if self.metrics:
            command += ["--metrics-listen", self.metrics_addresses[name]]
        with open(self.folder / f"{name}.log", "ab") as log:
            process = warm_start.popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=self.env, cwd=self.folder
            )
        self._processes.append(process)
        self.running[name] = process
        return process

    def await_serving(self, name, address=None):
        def serving():
            assert self.running[name].poll() is None, f"{name} has exited: {self.log(name)}"
            return is_listening(address or self.addresses[name])

        wait_until(serving, timeout=180, interval=0.1)

    def start(self, name, *options):
        self.launch(name, *options)
        self.await_serving(name)

    def kill(self, name):
        self.running[name].kill()
        self.running[name].wait()

    def drain(self, name):
        """Return the exit status."""
        self.running[name].terminate()
        return self.running[name].wait(60)

    def pause(self, name):
        self.running[name].send_signal(signal.SIGSTOP)

    def resume(self, name):
        self.running[name].send_signal(signal.SIGCONT)

    def client(self, submit="submit-0", **options):
        self._clients.append(berth.Client(self.addresses[submit], token=self.token, **options))
        return self._clients[-1]

    def status(self, name):
        token = self.token if name.startswith("submit") else StateDir(self.state_dir).service_token.read_text().strip()
        with grpc.insecure_channel(self.addresses[name]) as channel:
            metadata = (("authorization", f"Bearer {token}"),)
            ask = StatusServiceStub(channel).GetStatus
            return ask(GetStatusRequest(), metadata=metadata, timeout=30, wait_for_ready=True).status

    def counts(self, service, counter):
        """Return a counter of each copy."""
        return [self.status(name).counters.get(counter, 0) for name in self.copies[service]]

    def pids(self):
        return {name: process.pid for name, process in self.running.items() if process.poll() is None}

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def down(self):
        for name in self.running:
            self.kill(name)
