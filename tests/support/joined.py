"""Real agents that dial out to a test's mesh."""

import json
import signal
import subprocess

from tests.support.mesh import wait_until


class JoinedAgent:
    """Invites the cluster and starts its agent at once. The mesh kills it when it closes.

    `cluster` is its entry in `clusters`, with paths relative to the mesh's folder. `invitation` and `options` are
    further words for the two command lines. `address` is another way to Submit, such as a relay. `config` has further
    keys for the agent's file. With `start=False`, run `arguments` in a way of your own, or call `start`.
    """

    def __init__(self, mesh, cluster, *options, invitation=(), address=None, config=None, env=None, start=True):
        self.mesh, self.name = mesh, cluster["name"]
        self.state_dir = mesh.folder / "joined" / self.name
        self.folder = self.state_dir / "clusters" / self.name
        self.config_file, self.token_file, self.log_file = (
            mesh.folder / f"joined-{self.name}.{kind}" for kind in ("yaml", "token", "log")
        )
        self.env = {"BERTH_STATE_DIR": str(self.state_dir)} | (env or {})
        self.config_file.write_text(json.dumps({"clusters": [cluster]} | (config or {}), default=str))
        self.arguments = [
            *("serve", "agent", "--cluster", self.name, "--config", self.config_file, "--state-dir", self.state_dir),
            *("--join", address or mesh.address, "--join-token-file", self.token_file, *options),
        ]
        self.invite(*invitation)
        if start:
            self.start()

    def invite(self, *options):
        draft = self.token_file.with_suffix(".new")
        draft.write_text(self.mesh.cli("clusters", "invite", self.name, *options).stdout)
        draft.replace(self.token_file)

    def start(self):
        with open(self.log_file, "a") as log:
            self.process = self.mesh.spawn(*self.arguments, env=self.env, stdout=log, stderr=subprocess.STDOUT)
        return self

    def ready(self):
        """Wait until its cluster takes jobs."""

        def is_ready():
            assert self.process.poll() is None, self.log()
            return any(each.name == self.name and each.ready for each in client.clusters())

        with self.mesh.client() as client:
            wait_until(is_ready, interval=0.05)
        return self

    def kill(self, number=signal.SIGKILL):
        """End the agent, and none of its jobs."""
        self.process.send_signal(number)
        return self.process.wait(30)

    def log(self):
        return self.log_file.read_text()
