"""A copy of deploy/compose under podman-compose, and a user outside it."""

import json
import shutil
import sys

import yaml

from tests.deploy.engine import ROOT
from tests.support.mesh import wait_until

COMPOSE = ROOT / "deploy/compose"
SERVICES = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
SERVERS = ("submit", "sampler", "decision", "commit", "rebalancer", "agent")


def container(service):
    return f"berth_{service}_1"


class Stack:
    def __init__(self, engine):
        self.engine = engine
        self.folder = shutil.copytree(COMPOSE, engine.folder / "deploy/compose", dirs_exist_ok=True)
        self._user = {}

    def compose(self, *arguments):
        return self.engine.run("podman-compose", "-p", "berth", "-f", self.folder / "compose.yaml", *arguments)

    def up(self):
        """podman-compose 1.0 waits for no condition, so a service that starts too soon is restarted."""
        started = self.compose("up", "--detach", "--no-build")
        try:
            for service in SERVERS:
                wait_until(lambda service=service: self.is_healthy(service), timeout=180, interval=1)
        except AssertionError:
            logs = (self.engine.run("podman", "logs", "--tail=8", container(each), check=False) for each in SERVICES)
            print(started.stderr, *(f"{log.args[-1]}:\n{log.stdout}{log.stderr}" for log in logs), sep="\n")
            raise

    def log_in(self):
        (self.folder / "ca.crt").write_text(self.exec("submit", "cat", "/credentials/tls/ca.crt"))
        self._user = {
            "BERTH_ADDRESS": "127.0.0.1:7443",
            "BERTH_CA_FILE": str(self.folder / "ca.crt"),
            "BERTH_TOKEN": self.exec("submit", "cat", "/var/lib/berth/token").strip(),
        }

    def is_healthy(self, service):
        return self.engine.run("podman", "healthcheck", "run", container(service), check=False).returncode == 0

    def exec(self, service, *command):
        return self.engine.podman("exec", container(service), *command)

    def berth(self, *arguments):
        return self.engine.run(sys.executable, "-m", "berth", *arguments, env=self._user).stdout

    def report(self, *arguments):
        return json.loads(self.berth(*arguments, "-o", "json"))

    def run_job(self, script, *options):
        wait_until(lambda: self.report("nodes"), interval=1)
        return self.berth("run", *options, "--", "sh", "-c", script)
