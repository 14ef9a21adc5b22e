"""A real mesh in a folder of its own, started as a user would start it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

import berth
from tests.support.warm_start import client as warm_start

BERTH = [sys.executable, "-P", "-m", "berth"]


def wait_until(condition, timeout=60, interval=0.02):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else condition
            raise AssertionError(f"the condition at {where} was still {value!r} after {timeout} s")
        time.sleep(interval)
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Mesh:
    """As a context manager it starts the mesh, and at the end cancels its jobs and stops it.

    `config` is the configuration as a dict, with paths relative to `folder`. `env` is added for every process.
    `ledger` is "sqlite" or "postgres"; the variable TEST_LEDGER sets the default for a whole run.
    TEST_STORE=s3 gives a bucket to every mesh whose `config` names no place for its store.
    It has a console only with `console`, or if `config` gives one an address.
    """

    def __init__(self, folder, config=None, env=None, ledger=None, metrics=False, console=False):
        self.console = console
        self.metrics = metrics
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.state_dir = self.folder / "state"
        self.config = config
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("BERTH_", "OTEL_"))}
        self.env = inherited | {"BERTH_STATE_DIR": str(self.state_dir), "BERTH_CONTAINER_ENGINE": "none"} | (env or {})
        named = "BERTH_LEDGER" in self.env or "ledger" in (config or {})
        if (ledger or os.environ.get("TEST_LEDGER")) == "postgres" and not named:
            from tests.support.postgres import shared_postgres

            self.env["BERTH_LEDGER"] = shared_postgres().new_database()
        self.bucket = None
        if os.environ.get("TEST_STORE") == "s3":
            from tests.support.s3 import shared_s3

            self.bucket = shared_s3().new_store()
        self._clients = []
        self._processes = []

    def __enter__(self):
        self.up()
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def address(self):
        return (self.state_dir / "address").read_text().strip()

    @property
    def token(self):
        return (self.state_dir / "token").read_text().strip()

    def up_arguments(self):
        arguments = ["up", "--listen", "127.0.0.1:0"]
        if self.metrics:
            arguments.append("--metrics")
        if self.config is not None or self.bucket or not self.console:
            self.write_config()
            arguments += ["--config", "berth.yaml"]
        return arguments

    def write_config(self):
        """In one step, since processes may be reading it."""
        config = self.config or {}
        if not self.console:
            config = config | {"services": {"console": []} | config.get("services", {})}
        if self.bucket and not {"folder", "bucket"} & (store := config.get("store", {})).keys():
            config = config | {"store": store | self.bucket}
        draft = self.folder / "berth.new"
        draft.write_text(json.dumps(config, default=str))
        draft.replace(self.folder / "berth.yaml")

    def up(self, check=True):
        return self.cli(*self.up_arguments(), "--detach", check=check, timeout=150)

    def down(self):
        return self.cli("down")

    def cli(self, *arguments, check=True, input="", env=None, cwd=None, timeout=90):
        """Run a command to its end, and return its CompletedProcess with text output."""
        result = warm_start.run(
            [*BERTH, *map(str, arguments)],
            input=input,
            text=True,
            env=self.env | (env or {}),
            cwd=cwd or self.folder,
            timeout=timeout,
        )
        assert "Traceback" not in result.stderr, result.stderr
        assert not check or result.returncode == 0, f"berth {arguments} exited {result.returncode}: {result.stderr}"
        return result

    def json(self, command, *arguments):
        return json.loads(self.cli(command, "-o", "json", *arguments).stdout)

    def spawn(self, *arguments, env=None, **options):
        """Start a command and return its Popen, with text pipes."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = [*BERTH, *map(str, arguments)]
        process = warm_start.popen(command, text=True, env=self.env | (env or {}), cwd=self.folder, **pipes | options)
        self._processes.append(process)
        return process

    def client(self, **options):
        self._clients.append(berth.Client(state_dir=self.state_dir, **options))
        return self._clients[-1]

    def pids(self):
        return json.loads((self.state_dir / "pids.json").read_text())

    def log(self, service):
        return (self.state_dir / "logs" / f"{service}.log").read_text()

    def kill(self, service):
        """Kill one service, and wait until the supervisor has started another."""
        pid = self.pids()[service]
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: self.pids().get(service, pid) != pid)

    def kill_all(self):
        """Kill the supervisor and every service, but no job."""
        pids = self.pids().values()
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, pids)))

    def cancel_all(self):
        client = self.client(retry_seconds=20)
        ids = [job.id for job in client.list(states=["queued", "committing", "placed", "running"])]
        client.cancel(ids)
        client.wait_many(ids, timeout=45)

    def close(self):
        try:
            # Real processes outlive a mesh. Simulated ones need no ending.
            if any(cluster["connector"] in ("local", "hosts") for cluster in self._clusters()):
                with suppress(berth.BerthError):
                    self.cancel_all()
        finally:
            for client in self._clients:
                client.close()
            for process in self._processes:
                with process:
                    process.kill()
            self.down()

    def _clusters(self):
        resolved = self.state_dir / "mesh.yaml"
        return json.loads(resolved.read_text()).get("clusters", []) if resolved.exists() else []
