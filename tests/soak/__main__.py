"""Keeps a mesh under a steady mixed load, samples its size, and judges whether that levels off."""

import argparse
import json
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import urllib.parse
import urllib.request
from contextlib import ExitStack, closing
from pathlib import Path

import berth
from berth._sign_in.console_link import make_link
from tests.soak import gauges, judge, mix
from tests.support.joined import JoinedAgent
from tests.support.mesh import Mesh
from tests.support.ports import free_address
from tests.support.postgres import Postgres
from tests.support.simulated import simulated
from tests.support.workers import Worker, hosts_cluster

RETENTION_SECONDS = 45
_SAMPLE_SECONDS = 10
_SAMPLES_PER_LINE = 18


def configuration(folder):
    nodes = [(f"node-{number}", {"cpu": 8, "nvidia.com/gpu": 2}, {"zone": "a"}) for number in range(8)]
    return {
        "clusters": [
            simulated(folder, "main", [*nodes, ("scarce", {"cpu": 4}, {"berth/pool": "contested"})]),
            simulated(folder, "moves", [("left", {"cpu": 4}), ("right", {"cpu": 4})], pool="moves"),
            {"name": "here", "connector": "local", "pool": "here", "capacity": {"cpu": 2}},
            hosts_cluster(pool="metal"),
        ],
        "pools": [
            {"name": "default", "usageHalfLifeSeconds": 2},
            {"name": "contested", "preemption": {"intervalSeconds": 2}},
            *({"name": name} for name in ("moves", "here", "metal", "joined")),
        ],
        "retention": {"jobSeconds": RETENTION_SECONDS, "eventSeconds": RETENTION_SECONDS},
        "services": {"console": [free_address()]},
    }


class Load:
    """A thread for each kind of work. One that falls behind does not catch up, so a slow machine gets less."""

    def __init__(self, mesh):
        self._mesh, self._console = mesh, _sign_in(mesh)
        self.done, self.failed, self.jobs = ({kind.__name__: 0 for kind in mix.KINDS} for _ in range(3))
        self._ended = threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=each, daemon=True) for each in mix.KINDS.items()]
        for thread in self._threads:
            thread.start()

    def close(self):
        self._ended.set()
        deadline = time.monotonic() + 30
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _repeat(self, kind, seconds):
        name, due = kind.__name__, 0
        while not self._ended.wait(max(due - time.monotonic(), 0)):
            due = time.monotonic() + seconds
            with closing(mix.Round(self._mesh, self._console)) as work:
                try:
                    kind(work)
                    self.done[name] += 1
                except Exception:
                    self.failed[name] += 1
                    print(f"A round of {name} failed:\n{traceback.format_exc(limit=3)}", flush=True)
            self.jobs[name] += work.jobs


def _sign_in(mesh):
    link = make_link(mesh.state_dir)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    opener.open(link, timeout=mix.PATIENCE).close()
    return opener, urllib.parse.urljoin(link, "/")[:-1]


def sample(mesh, worker, joined):
    series, pids = gauges.of_processes(mesh.pids() | {"worker": worker.process.pid, "joined": joined.process.pid})
    folders = {f"folder of {each.name}": each for each in (mesh.state_dir / "clusters").iterdir()}
    folders |= {"folder of worker": worker.folder, "folder of joined": joined.state_dir}
    folders |= {"store": mesh.state_dir / "store", "service logs": mesh.state_dir / "logs"}
    for name, folder in folders.items():
        series |= gauges.of_folder(name, folder)
    return {"pids": pids, "series": series | gauges.of_ledger(mesh)}


def soak(folder, minutes, ledger, file):
    env = {"PYTHONPATH": str(Path(__file__).with_name("injected"))}
    with ExitStack() as stack:
        if ledger == "postgres":
            env["BERTH_LEDGER"] = stack.enter_context(Postgres(folder)).new_database()
        mesh = stack.enter_context(Mesh(folder, configuration(folder), env, ledger, console=True))
        worker = Worker(mesh, "worker")
        far = simulated(folder, "joined", [("far", {"cpu": 8})], pool="joined")
        pools = {"pools": mesh.config["pools"]}
        joined = JoinedAgent(mesh, far, invitation=("--pool", "joined"), config=pools).ready()
        worker.joined()
        with berth.Client(state_dir=mesh.state_dir) as admin:
            admin.set_limit("share", "default", amounts={"cpu": 1}, pool="contested", reason="a soak")
        load = stack.enter_context(closing(Load(mesh)))
        stream = stack.enter_context(open(file, "w", buffering=1))
        began, count = time.monotonic(), 0
        while (seconds := time.monotonic() - began) < minutes * 60:
            progress = {"seconds": seconds, "jobs": sum(load.jobs.values()), "done": load.done, "failed": load.failed}
            taken = progress | sample(mesh, worker, joined)
            print(json.dumps(taken), file=stream)
            if count % _SAMPLES_PER_LINE == 0:
                print(_summary(taken), flush=True)
            count += 1
            time.sleep(_SAMPLE_SECONDS - (time.monotonic() - began) % _SAMPLE_SECONDS)


def _summary(taken):
    def total(ending):
        return sum(value for name, value in taken["series"].items() if name.endswith(ending))

    return (
        f"{taken['seconds'] / 60:3.0f} min: {taken['jobs']:,} jobs, {sum(taken['failed'].values())} failed rounds, "
        f"memory {total(' memory') / judge.MIB:.0f} MiB, {total('descriptors')} open files, "
        f"{total('threads')} threads, ledger {total('records bytes') / judge.MIB:.1f} MiB, "
        f"store {total('store bytes') / judge.MIB:.1f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--ledger", choices=("sqlite", "postgres"), default="sqlite")
    options = parser.parse_args()
    if not options.minutes >= 3:
        parser.error("--minutes must be at least 3, or there are too few samples to judge")
    for name in [name for name in os.environ if name.startswith(("BERTH_", "TEST_"))]:
        del os.environ[name]  # They could name another mesh, or start this one warm.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="berth-soak-"))
    file = folder / "samples.jsonl"
    print(f"Soaking for {options.minutes:g} minutes on {options.ledger}, in {folder}", flush=True)
    soak(folder, options.minutes, options.ledger, file)
    return judge.report(file)


if __name__ == "__main__":
    sys.exit(main())
