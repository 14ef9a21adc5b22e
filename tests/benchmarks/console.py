"""The console's pages in Chromium, with a million jobs and 20,000 nodes, and placement beside 50 open tabs"""

import http.client
import json
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import cycle, islice
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import berth
from berth.replay.placement_watch import PlacementWatch
from berth.replay.private_mesh import PrivateMesh
from berth_api.v1.submit_pb2_grpc import SubmitServiceStub
from berth_ledger.db.blocks import BLOCK
from berth_runtime.state_dir import StateDir
from tests.benchmarks import plain_fleet
from tests.benchmarks.figures import Figure, UnavailableError, WrongResultError
from tests.benchmarks.finding import summaries
from tests.benchmarks.job_history import SWEEP, history, write_ledger
from tests.support.browser import chromium, sign_in_link
from tests.support.kubernetes.programs import CannotRunError, require
from tests.support.mesh import Mesh, wait_until
from tests.support.users import bearer, channel_to

RUNS = 1
JOBS, NODES, LOG_LINES, TIMED_JOBS = 1_000_000, 20_000, 1_000_000, 50_000
TABS, LOADS = 50, 5
REST_SECONDS = 3
TARGET_CALLS, TARGET_KIB, TARGET_PERCENT = 2000, 500, 10

# Notes when the page has first been drawn with the text that it is opened for, and with no part still loading.
_STOPWATCH = """window.ready = new Promise((resolve) => {
  const isWhole = ({ textContent }) => textContent.includes(TEXT) && !textContent.includes("Loading the");
  const look = () => document.readyState === "complete" && isWhole(document.querySelector("main"))
    ? setTimeout(() => resolve(performance.now())) : requestAnimationFrame(look);
  requestAnimationFrame(look);
  setTimeout(() => resolve(null), 60000);
})"""


def run(folder: Path, yardstick: float) -> list[Figure]:
    try:
        require("chromium")
    except CannotRunError as error:
        raise UnavailableError(str(error)) from None
    mesh = Mesh(folder, _config(folder), ledger="sqlite", console=True)
    mesh.state_dir.mkdir(mode=0o700)
    write_ledger(mesh.state_dir / "ledger.db", history(JOBS))
    with mesh, channel_to(mesh.address) as channel:
        raw = PrivateMesh(StateDir(mesh.state_dir), SubmitServiceStub(channel), tuple(bearer(mesh.token)))
        wait_until(lambda: all(cluster.ready for cluster in raw.clusters()), timeout=120, interval=0.2)
        wait_until(lambda: summaries(mesh) >= JOBS // BLOCK, timeout=120, interval=0.2)
        pages = _pages(mesh.client(), raw)
        figures, link = [], sign_in_link(mesh)
        with chromium() as browser, browser.new_context() as window:
            signing_in = window.new_page()
            signing_in.goto(link)
            signing_in.wait_for_url("**/jobs")
            cookie = "; ".join(f"{cookie['name']}={cookie['value']}" for cookie in window.cookies())
            signing_in.goto("about:blank")  # It keeps the window open.
            for name, (path, text) in pages.items():
                loads = [_load(window, urljoin(link, path), text) for _ in range(LOADS)]
                seconds = statistics.median(seconds for seconds, _ in loads)
                figures += [
                    Figure(f"{name}: ready", seconds * 1000, "ms"),
                    Figure("  against the yardstick", seconds * yardstick, "calls", under=TARGET_CALLS),
                    Figure("  weight", max(size for _, size in loads) / 1024, "KiB", under=TARGET_KIB),
                ]
        live = [urljoin(link, pages[name][0]) for name in ("jobs", "a sweep", "a job", "fleet", "a cluster", "sharing")]
        rates: dict[int, list[float]] = {0: [], TABS: []}
        _placement_rate(mesh.client(), raw)  # Not counted, since only the first follows no cancel.
        for tabs in (0, TABS, TABS, 0) * 2:  # In this order, a steady drift favours neither.
            with _open_tabs(list(islice(cycle(live), tabs)), cookie):
                rates[tabs].append(_placement_rate(mesh.client(), raw))
        mesh.client().cancel(int(pages["a running sweep"][0].rpartition("/")[2]))
    alone, beside = map(statistics.mean, rates.values())
    return [
        *figures,
        Figure("placements, no tab open", alone, "per s"),
        Figure(f"placements, {TABS} tabs open", beside, "per s"),
        Figure("  slower by", 100 * (1 - beside / alone), "%", decimals=1, under=TARGET_PERCENT),
    ]


def _config(folder: Path) -> dict[str, object]:
    capacity = {"cpu": 128, "memory": "512Gi", "nvidia.com/gpu": 8}
    (nodes := folder / "nodes.json").write_text(
        json.dumps([{"name": "node", "count": NODES // 4, "capacity": capacity}])
    )
    clusters = [{"name": f"cluster-{number}", "connector": "simulated", "nodes": nodes} for number in range(4)]
    return {
        "clusters": [*clusters, {"name": "local", "connector": "local", "pool": "real"}],
        "pools": [{"name": "default"}, {"name": "real"}],
    }


def _pages(client: berth.Client, raw: PrivateMesh) -> dict[str, tuple[str, str]]:
    """Give the fleet work, and return each page's path with a text that it must show."""
    with PlacementWatch(raw) as watch:
        busy = client.submit(berth.JobSpec(["work"], name="busy", gpu=4, group=berth.GroupSpec(NODES)))
        plain_fleet.await_placements(watch, NODES)
    script = f"seq {LOG_LINES - 1}; echo the last line | tr a-z A-Z"
    talker = client.submit(berth.JobSpec(["sh", "-c", script], name="talker", pool="real"))
    client.wait(talker)
    return {
        "jobs": ("/jobs", "talker"),
        "the oldest jobs, by their state": ("/jobs?state=failed", "odd"),
        "one user's jobs": ("/jobs?user=user-3", "train-"),
        "the oldest jobs, by their name": ("/jobs?q=odd", "odd"),
        "jobs, asked for in another order": ("/jobs?sort=name", "talker"),
        "a sweep": (f"/jobs/{SWEEP}", "sweep"),
        "a running sweep": (f"/jobs/{busy}", "busy"),
        "a job": (f"/jobs/{talker}", "THE LAST LINE"),
        f"a log of {LOG_LINES:,} lines": (f"/jobs/{talker}/log", "THE LAST LINE"),
        "submit": ("/submit", "Submit"),
        "fleet": ("/fleet", "cluster-3"),
        "a cluster": ("/fleet/cluster-0", "cluster-0"),
        "a node": ("/fleet/cluster-0/node-0", "node-0"),
        "sharing": ("/sharing", "default"),
        **{name: (f"/admin/{name}", name.title()) for name in ("limits", "pools", "cordons", "tokens", "audit")},
    }


def _load(window, address: str, text: str) -> tuple[float, int]:
    """Return the seconds and the uncompressed bytes, with streams, that it takes to show a text from an empty cache."""
    with window.new_page() as page:
        sizes = []
        page.goto(urljoin(address, "/static/icon.svg"))  # Starting the tab's process is not what is timed.
        page.add_init_script(_STOPWATCH.replace("TEXT", json.dumps(text)))
        network = window.new_cdp_session(page)
        network.on("Network.dataReceived", lambda event: sizes.append(event["dataLength"]))
        network.send("Network.enable")
        network.send("Network.clearBrowserCache")
        if not page.goto(address, wait_until="commit").ok or not (milliseconds := page.evaluate("window.ready")):
            raise WrongResultError(f'{address} did not show "{text}"')
        return milliseconds / 1000, sum(sizes)


@contextmanager
def _open_tabs(addresses: list[str], cookie: str) -> Iterator[None]:
    """Read the streams that tabs would. Each has an address of its own, so that none shares another's drawing."""
    closing, updated, sockets = threading.Event(), set(), []

    def follow(number: int, address: str) -> None:
        url = urlsplit(address)
        connection = http.client.HTTPConnection(url.netloc, timeout=120)
        connection.request("GET", f"{url.path}?tab={number}", headers={"Accept": "text/event-stream", "Cookie": cookie})
        sockets.append(connection.sock)
        with suppress(http.client.IncompleteRead), connection.getresponse() as stream:
            for line in stream:
                if line == b"event: update\n":
                    updated.add(number)
                elif line.startswith(b"event:"):
                    break
        if not closing.is_set():
            raise WrongResultError(f"{address} did not stay live")

    with ThreadPoolExecutor(TABS) as threads:
        tabs = [threads.submit(follow, *tab) for tab in enumerate(addresses)]
        try:
            wait_until(lambda: len(updated) == len(tabs) or any(tab.done() for tab in tabs), timeout=120)
            yield
        finally:
            closing.set()
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)
    for tab in tabs:
        tab.result()


def _placement_rate(client: berth.Client, raw: PrivateMesh) -> float:
    requests = plain_fleet.mixed_jobs(TIMED_JOBS)
    time.sleep(REST_SECONDS)
    with PlacementWatch(raw) as watch:
        started_at = time.perf_counter()
        ids = plain_fleet.submit(raw, requests, "timed")
        seconds = plain_fleet.await_placements(watch, TIMED_JOBS) - started_at
    client.cancel(ids)
    wait_until(lambda: sum(cluster.run_count for cluster in raw.clusters()) <= NODES, timeout=300, interval=0.2)
    return TIMED_JOBS / seconds
