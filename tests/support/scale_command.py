"""An operator's autoscaling command: `scale_command.py FOLDER STATE_DIR`. It notes each action in FOLDER/actions.

The group "real" gets real workers, requests for "broken" fail, and any other group's hosts never come.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

BERTH = [sys.executable, "-P", "-m", "berth"]


def start_worker(folder, state, name):
    cluster = state / "clusters" / "metal"
    command = [
        *(*BERTH, "worker", "--agent", (cluster / "worker-address").read_text().strip()),
        *("--token-file", cluster / "worker-token", "--name", name, "--worker-dir", folder / name),
        *("--capacity", "cpu=2", "--attribute", "group=real", "--no-isolation"),
    ]
    with open(folder / f"{name}.log", "w") as log:
        worker = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
    (folder / f"{name}.pid").write_text(str(worker.pid))


def main(folder, state):
    action = json.load(sys.stdin)
    if action["hosts"]:
        listed = json.loads(subprocess.check_output([*BERTH, "hosts", "-o", "json"]))
        action["states"] = [host for host in listed if host["name"] in action["hosts"]]
    with open(folder / "actions", "a") as actions:
        actions.write(json.dumps(action) + "\n")
    if action["group"] == "broken":
        sys.exit("the provider has no machines")
    if action["group"] == "real" and action["action"] == "up":
        for number in range(action["count"]):
            start_worker(folder, state, f"w-{action['id']}-{number}")
    for name in action["hosts"]:
        os.kill(int((folder / f"{name}.pid").read_text()), signal.SIGTERM)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
