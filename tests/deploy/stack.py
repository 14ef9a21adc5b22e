"""A copy of deploy/compose under an engine, and a user outside it."""

import json
import shutil
import sys

import yaml

from tests.deploy.engine import ROOT
from tests.support.mesh import wait_until

COMPOSE = ROOT / "deploy/compose"
SERVICES = yaml.safe_load((COMPOSE / "compose.yaml").read_text())["services"]
SERVERS = ("submit", "sampler", "decision", "commit", "rebalancer", "console", "agent")


class Stack:
    def __init__(self, engine):
        self.engine = engine
        self.folder = shutil.copytree(COMPOSE, engine.folder / "deploy/compose", dirs_exist_ok=True)
        self._user = {}

    def compose(self, *arguments):
        return self.engine.compose(self.folder, *arguments)

    def up(self):
        containers = {service: self.engine.container(service) for service in SERVICES}
        try:
            self.engine.up(self.folder)
            for service in (*SERVERS, "worker"):
                wait_until(lambda name=containers[service]: self.engine.health(name) == "healthy", 180, interval=1)
        except AssertionError:
            for name in containers.values():
                log = self.engine.run(self.engine.program, "logs", "--tail=8", name, check=False)
                print(f"{name}:\n{log.stdout}{log.stderr}")
            raise

    def inspect(self, service):
        return json.loads(self.engine("inspect", self.engine.container(service)))[0]

    def log_in(self):
        (self.folder / "ca.crt").write_text(self.exec("submit", "cat", "/credentials/tls/ca.crt"))
        self._user = {
            "BERTH_ADDRESS": "127.0.0.1:7443",
            "BERTH_CA_FILE": str(self.folder / "ca.crt"),
            "BERTH_TOKEN": self.exec("submit", "cat", "/var/lib/berth/token").strip(),
        }

    def exec(self, service, *command):
        return self.engine("exec", self.engine.container(service), *command)

    def berth(self, *arguments):
        return self.engine.run(sys.executable, "-m", "berth", *arguments, env=self._user).stdout

    def report(self, *arguments):
        return json.loads(self.berth(*arguments, "-o", "json"))

    def run_job(self, script, *options):
        wait_until(lambda: self.report("nodes"), interval=1)
        return self.berth("run", *options, "--", "sh", "-c", script)
