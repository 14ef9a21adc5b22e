"""One process of a chaos run, and the keeper that starts it again whenever it ends."""

import asyncio
import signal
import socket
import subprocess
import time

from tests.faults.rig.links import Front
from tests.support.mesh import BERTH
from tests.support.warm_start import client as warm_start


async def until(condition, seconds):
    """Return whether the condition came true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(0.03)
    return True


class Member:
    def __init__(self, name, service, port):
        self.name = name
        self.service = service
        self.port = port
        self.front = Front(name)
        self.to_database = self.to_api_server = None
        self.settings = {}  # Keys of its configuration file that differ from the fleet's, such as stateDir.
        # These are read at each start.
        self.berth = BERTH  # The command, before its arguments.
        self.env = {}  # Added to the fleet's.
        self.config_name = name
        self.released = False  # It runs the release, and not today's code.
        self.may_run = asyncio.Event()
        self.may_run.set()

        self.process = None
        self.listening = False
        self.draining = False

    @property
    def serving(self):
        return self.listening and self.process.poll() is None

    async def keep_running(self, fleet):
        # Jobs tell workers apart by account. The token is one user only if all copies of Submit have the same.
        names = {"TEST_MEMBER": self.name, "LOGNAME": self.name if self.service == "worker" else "berth"}
        while True:
            self.listening = self.draining = False
            await self.may_run.wait()
            old_links, command = set(self.front.links), [*self.berth, *fleet.arguments(self)]
            env = fleet.env | names | {"BERTH_CONTAINER_ENGINE": "none"} | self.env
            if self.released:
                command = fleet.on_the_release(command)
                del env["TEST_TRAPS"]  # They are laid in today's modules.
            with open(fleet.folder / "logs" / f"{self.name}.log", "a") as log:
                process = warm_start.popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self.process = process
            try:
                while process.poll() is None:
                    self.listening = self.listening or (
                        bool(self.front.links - old_links) if self.service == "worker" else _accepts(self.port)
                    )
                    await asyncio.sleep(0.05)
            finally:
                process.kill()
                process.wait()
            # Refusing to start while the database is away is fair. Ending later, unasked, is not.
            expected = (-signal.SIGKILL, 0) if self.draining else (-signal.SIGKILL,)
            if self.listening and process.returncode not in expected:
                fleet.troubles.append(f"{self.name} ended with status {process.returncode}")


def _accepts(port):
    with socket.socket() as probe:
        probe.settimeout(0.2)
        return probe.connect_ex(("127.0.0.1", port)) == 0
