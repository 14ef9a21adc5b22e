"""A container that runs systemd, with the shipped units installed as docs/operating/deploy-systemd.md says."""

import json

from tests.deploy.engine import ROOT
from tests.support.mesh import wait_until


class Machine:
    def __init__(self, engine):
        self._engine = engine
        engine.build_stand_in("systemd", "berth-machine")
        engine(
            *("run", "--detach", "--name=machine", "--network=none", "--cgroupns=private", "--cap-add=SYS_ADMIN"),
            *("--security-opt=apparmor=unconfined", "--tmpfs=/run", "--tmpfs=/run/lock"),
            *(f"--volume={ROOT}/deploy/systemd:/units:ro", "berth-machine"),
        )
        wait_until(lambda: self("systemctl is-active multi-user.target || true") == "active\n", interval=1)
        self("mkdir /etc/berth; cp /units/*.service /etc/systemd/system; systemctl daemon-reload")

    def __call__(self, script):
        return self._engine("exec", "machine", "sh", "-ec", script)

    def report(self, command):
        return json.loads(self(f"berth {command} -o json"))

    def close(self):
        print(self("journalctl --no-pager --lines=60 --unit='berth-*'"))
        self._engine("rm", "--force", "machine")
