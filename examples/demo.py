"""A tour of Berth through its command line, on a mesh of its own that is gone afterwards. Run it with `make demo`."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console

EXAMPLES = Path(__file__).resolve().parent
BERTH = [sys.executable, "-P", "-m", "berth"]
PATIENCE_SECONDS = 120

console = Console(highlight=False, markup=False, soft_wrap=True)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="berth-demo-") as state_dir:
        os.environ["BERTH_STATE_DIR"] = state_dir
        # These would send the demo's jobs to somebody's real mesh.
        os.environ.pop("BERTH_ADDRESS", None)
        os.environ.pop("BERTH_TOKEN", None)
        os.chdir(EXAMPLES.parent)
        heading("Start the services, with two clusters: this machine, and three simulated GPU nodes")
        with mesh():
            tour()
    heading("Everything is stopped. To start a mesh of your own: .venv/bin/berth up")


def tour() -> None:
    berth("clusters")

    heading("Run a real command on this machine")
    berth("run --name hello --cpu 100m --cluster-selector kind=real -- sh -c 'echo Hello from process $$'")

    heading("Fill the 16 simulated GPUs with four jobs of 4")
    running = [train(f"train-{number}") for number in range(1, 5)]
    for job in running:
        await_node(job)
    berth("nodes")

    heading("A fifth finds no room, so it waits and says why")
    waiting = train("train-5")
    berth("list")
    berth(f"why {waiting}")

    heading("Cancel one, and the fifth takes its place")
    berth(f"cancel {running[0]}")
    await_node(waiting)
    berth("list")


@contextlib.contextmanager
def mesh() -> Iterator[None]:
    line = "up --config examples/berth.yaml --listen 127.0.0.1:0"
    show(line)
    with subprocess.Popen([*BERTH, *shlex.split(line)], stdout=subprocess.PIPE, text=True) as supervisor:
        try:
            ready = next((text for text in supervisor.stdout or () if text.startswith("ready")), None)
            if ready is None:
                sys.exit("error: the demo's mesh did not start; the lines above say why.")
            console.print(ready, end="")
            yield
        finally:
            supervisor.terminate()


def train(name: str) -> str:
    line = f"run --detach --name {name} --cpu 8 --gpu 4 --cluster-selector kind=simulated -- python train.py"
    show(line)
    job = output_of(line).strip()
    console.print(job)
    return job


def await_node(job: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while json.loads(output_of(f"get {job} -o json"))["state"] not in ("placed", "running"):
        if time.monotonic() > deadline:
            sys.exit(f"error: job {job} was not placed within {PATIENCE_SECONDS} s. {output_of(f'why {job}')}")
        time.sleep(0.1)


def berth(line: str) -> None:
    show(line)
    subprocess.run([*BERTH, *shlex.split(line)], check=True)


def output_of(line: str) -> str:
    return subprocess.run([*BERTH, *shlex.split(line)], check=True, stdout=subprocess.PIPE, text=True).stdout


def show(line: str) -> None:
    console.print(f"$ berth {line}", style="cyan")


def heading(text: str) -> None:
    console.print(f"\n# {text}", style="bold")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: the demo stopped, because its last command exited with {error.returncode}.")
    except KeyboardInterrupt:
        sys.exit(130)
