"""Metrics as a real Prometheus sees them, the shipped rules and dashboard, and the logs."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest
import yaml

from berth import JobSpec, _cert_set
from berth_runtime.telemetry import metric_names
from tests.support.dashboard import DASHBOARD, PANELS, VARIABLES, choices, read_panels
from tests.support.kubernetes.programs import PROJECT
from tests.support.mesh import Mesh, wait_until
from tests.support.otlp import Receiver
from tests.support.ports import free_address
from tests.support.prometheus import SHIPPED, metrics_address, page, program, prometheus_for, scrape
from tests.support.sharing import set_limit, work
from tests.support.simulated import is_listening, reach, simulated

FILES = {
    "ca": "ca.crt",
    "cert": "service.crt",
    "key": "service.key",
    "publicCert": "public.crt",
    "publicKey": "public.key",
}
SERVICES = ("submit", "sampler", "decision", "commit", "rebalancer", "agent-east")
METRICS = [each for each in vars(metric_names).values() if isinstance(each, metric_names.Metric)]


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """A mesh that traces only its first job, after some work of every kind, and its Prometheus."""
    folder = tmp_path_factory.mktemp("monitoring")
    capacity = {"cpu": 4, "nvidia.com/gpu": 2}
    nodes = [(f"node-{pool}-{n}", capacity, {"berth/pool": pool}) for pool in ("main", "evict") for n in (1, 2)]
    _cert_set.make_set(folder / "certs", [])
    config = {
        "clusters": [simulated(folder, "east", nodes)],
        "pools": [{"name": "main"}, {"name": "evict", "preemption": {"intervalSeconds": 0.1}}],
        "defaultPool": "main",
        "tracedJobsPerSecond": 0.0001,
        "tls": {key: f"certs/{name}" for key, name in FILES.items()},
    }
    with Receiver() as receiver, Mesh(folder, config, receiver.env, metrics=True) as mesh, prometheus_for(mesh) as seen:
        yield mesh, seen, _do_some_work(mesh)


def _do_some_work(mesh):
    admin, ann, bob = mesh.client(), mesh.client(as_user="user-ann"), mesh.client(as_user="user-bob")
    traced = reach(ann, ann.submit(work("main", cpu=1.5)), "running")
    plan_id = admin.plan_moves(drain=[traced.node], force=True).id
    admin.apply_plan(plan_id)
    wait_until(lambda: admin.get_plan(plan_id).state == "succeeded")
    ann.submit_many([work("main", cpu=3)] * 7)

    set_limit(admin, "share", "default", "evict", cpu=4)
    for job_id in ann.submit_many([work("evict", cpu=4)] * 2).ids:
        reach(ann, job_id, "running")
    urgent = reach(bob, bob.submit(work("evict", cpu=4)), "running")
    return traced, urgent


def shows(prometheus, expression, by, expected):
    wait_until(lambda: is_listening(prometheus.address))
    seen = []

    def matches():
        with suppress(OSError):  # It answers 503 while it starts.
            seen.append(prometheus.query(expression, by))
        return seen[-1:] == [expected]

    with suppress(AssertionError):
        wait_until(matches, timeout=40, interval=0.1)
    assert seen[-1] == expected, expression


def test_prometheus_scrapes_every_service_and_shows_the_right_values(watched):
    mesh, prometheus, _ = watched
    for expression, by, expected in (
        ("up", "instance", dict.fromkeys(SERVICES, 1)),
        ("berth_queue_jobs", "pool", {"main": 7, "evict": 1}),
        ("berth_pool_running_jobs", "pool", {"main": 1, "evict": 2}),
        ('berth_pool_used{resource="cpu"}', "pool", {"main": 1.5, "evict": 8}),
        ("berth_runs_placed_total", "pool", {"main": 2, "evict": 3}),
        ("berth_queue_wait_seconds_count", "pool", {"main": 2, "evict": 3}),
        ("berth_preemptions_total", "pool", {"main": 0, "evict": 1}),
        ("berth_moves_started_total", "instance", {"rebalancer": 1}),
        ("berth_moves_ended_total", "outcome", {"done": 1, "skipped": 0, "failed": 0}),
        ("berth_cluster_up * berth_cluster_silence_seconds < bool 30", "cluster", {"east": 1}),
        (
            "min by (certificate) (round((berth_certificate_expiry_timestamp_seconds - time()) / 86400))",
            "certificate",
            {"authority": 3650, "service": 824, "public": 824},
        ),
        ("berth_cluster_ready", "cluster", {"east": 1}),
        ("berth_cluster_cache_age_seconds", "cluster", {"east": 0}),
        ("berth_cluster_nodes", "cluster", {"east": 4}),
        ("berth_cluster_runs", "cluster", {"east": 3}),
        ("berth_cluster_capacity", "resource", {"cpu": 16, "memory": 256 * 2**30, "nvidia.com/gpu": 8}),
        ('berth_cluster_used{resource="cpu"}', "cluster", {"east": 9.5}),
        (
            "berth_phase_seconds_sum > bool 0",
            "phase",
            dict.fromkeys(("submit", "attempt", "sample", "decision", "reserve", "record", "commit"), 1),
        ),
    ):
        shows(prometheus, expression, by, expected)
    assert set(prometheus.get("label/instance/values")) == set(SERVICES)
    for service in SERVICES:
        assert not re.search("user-|node-", page(metrics_address(mesh, service)))


def test_waits_agree_with_the_jobs_histories(watched):
    mesh, _, (traced, _) = watched
    client = mesh.client()
    job = client.get(traced.id)
    lifetime = (job.runs[-1].start_time - job.submit_time).total_seconds()
    first_run = (job.runs[0].end_time - job.runs[0].start_time).total_seconds()
    assert 0 < scrape(metrics_address(mesh, "commit"))["berth_queue_wait_seconds_sum", "main"] <= lifetime - first_run

    since = min(each.submit_time for each in client.list(states=["queued"], pool="main"))
    before = since.now(since.tzinfo) - since
    longest = scrape(metrics_address(mesh, "submit"))["berth_queue_longest_wait_seconds", "main"]
    assert before.total_seconds() - 0.01 <= longest <= (since.now(since.tzinfo) - since).total_seconds() + 0.01


def test_every_metric_that_a_rule_names_is_served(watched):
    mesh, prometheus, _ = watched
    served = {key[0] for service in SERVICES for key in scrape(metrics_address(mesh, service))}
    named = set(re.findall(r"\bberth_\w+", (SHIPPED / "alerts.yml").read_text()))
    assert named
    assert named <= served
    shows(prometheus, "count by (job) (up == 1)", "job", {"berth": len(SERVICES)})
    wait_until(lambda: {rule["health"] for rule in prometheus.get("rules")["groups"][0]["rules"]} == {"ok"})
    assert all(alert["state"] != "firing" for alert in prometheus.get("alerts")["alerts"])


def test_promtool_accepts_the_pages(watched):
    pages = [page(metrics_address(watched[0], service)) for service in SERVICES]
    for text in pages:
        result = subprocess.run([program("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def test_logs_are_json_and_name_only_traced_jobs_on_the_way_to_a_node(watched):
    mesh, _, (traced, urgent) = watched
    lines = [json.loads(line) for service in SERVICES for line in mesh.log(service).splitlines()]
    assert {line["service"] for line in lines} == {name.partition("-")[0] for name in SERVICES}
    about_jobs = [(line["service"], line["job_id"], line.get("trace_id")) for line in lines if "job_id" in line]
    assert about_jobs == [
        ("submit", traced.id, traced.trace_id),
        ("submit", urgent.id, None),  # The preemption.
        *[("commit", traced.id, traced.trace_id)] * 2,
    ]


def test_every_query_of_the_dashboard_gives_the_right_data_even_with_copies_of_each_service(watched):
    mesh, prometheus, _ = watched
    client = mesh.client()
    # A rate needs a scrape before the work, and one after it.
    shows(prometheus, "berth_queue_wait_seconds_count", "pool", {"main": 2, "evict": 3})
    shows(prometheus, 'berth_runs_ended_total{reason="failed"}', "pool", {"main": 0, "evict": 0})
    small = {"cpu": 0.5, "memory": "32Gi"}
    for code in "0001":
        script = {"simulated.berth/duration": "0", "simulated.berth/exit-code": code}
        client.wait(client.submit(JobSpec(["work"], requests=small, annotations=script, retries=0)))
    reach(client, client.submit(work("main", gpu=0.5, **small)), "running")
    ended = {"completed": 3, "failed": 1, "moved": 1, "preempted": 1}
    shows(prometheus, "sum by (reason) (berth_runs_ended_total) > 0", "reason", ended)
    shows(prometheus, "berth_queue_wait_seconds_count", "pool", {"main": 7, "evict": 3})

    healthy = (
        "Services down",
        "Clusters down",
        "Pools with no owner",
        "Pools paused or stopped",
        "Runs on silent nodes",
    )
    expected = {title: {title: 0} for title in healthy} | {
        "CPU requested, by pool": {"main": 2 / 8, "evict": 1},
        "Memory requested, by pool": {"main": 1 / 4 + 2**-17, "evict": 2**-16},
        "GPUs requested, by pool": {"main": 0.5 / 4, "evict": 0},
        "CPU requested, by cluster": {"east": 10 / 16},
        "Memory requested, by cluster": {"east": 1 / 8 + 3 * 2**-18},
        "GPUs requested, by cluster": {"east": 0.5 / 8},
        "Free GPUs, by pool": {"main": 3.5, "evict": 4},
        "Running jobs": {"main": 2, "evict": 2},
        "Nodes": {"east": 4},
        "Waiting jobs": {"main": 7, "evict": 1},
    }

    def check():
        with suppress(AssertionError):
            wait_until(lambda: expected.items() <= read_panels(prometheus).items(), timeout=40, interval=1)
        panels = read_panels(prometheus)
        assert {title: panels[title] for title in expected} == expected
        assert [title for title, shown in panels.items() if not shown] == []
        assert panels["Runs that failed"] == {"main": pytest.approx(1 / 4)}
        assert panels["Runs placed"]["east"] > 0
        assert round(panels["Certificates expire in"]["service"] / 86400) == 824
        return panels

    assert list(check()["Copies of each service"].values()) == [1] * len(SERVICES)
    assert choices(prometheus, "pool") == {"main", "evict"}
    assert "evict" not in str(read_panels(prometheus, "main").values())

    # To Prometheus, a second name for each service is a copy that reports the same.
    copies = mesh.state_dir / "metrics/copies.json"
    targets = [{"targets": [metrics_address(mesh, name)], "labels": {"instance": f"{name}-2"}} for name in SERVICES]
    copies.write_text(json.dumps(targets))
    try:
        shows(prometheus, "count by (job) (berth_service_info)", "job", {"berth": 2 * len(SERVICES)})
        assert list(check()["Copies of each service"].values()) == [2] * len(SERVICES)
    finally:
        copies.unlink()


def test_the_dashboard_needs_no_inputs_makes_up_no_data_and_has_no_panels_that_overlap():
    assert not {"id", "__inputs"} & set(DASHBOARD)
    assert VARIABLES["datasource"]["query"] == "prometheus"
    assert {each["datasource"]["uid"] for each in (*PANELS, VARIABLES["pool"])} == {"${datasource}"}
    assert len({panel["title"] for panel in PANELS}) == len({panel["id"] for panel in PANELS}) == len(PANELS)
    assert not re.search(r"vector\(|absent", json.dumps([panel["targets"] for panel in PANELS]))
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells))
    assert max(cells)[0] == 23


def test_only_the_owner_reports_a_queue_and_the_next_owner_takes_that_over(watched):
    mesh = watched[0]
    config, address = mesh.state_dir / "mesh.yaml", free_address()
    second = mesh.spawn("serve", "submit", "--config", config, "--listen", free_address(), "--metrics-listen", address)
    wait_until(lambda: "serves SubmitService" in second.stderr.readline())
    standby = scrape(address)
    assert standby["berth_pool_owned", "main"] == 0
    assert not [key for key in standby if key[0].startswith("berth_queue")]

    pids = mesh.pids()
    os.kill(pids["supervisor"], signal.SIGSTOP)  # Or it would restart the owner, which could take its lease back.
    try:
        os.kill(pids["submit"], signal.SIGTERM)
        wait_until(lambda: scrape(address).get(("berth_queue_jobs", "main")) == 7, interval=0.1)
    finally:
        os.kill(pids["supervisor"], signal.SIGCONT)


def test_an_address_that_cannot_be_used_is_refused_with_its_cause(watched):
    mesh = watched[0]
    serve = ("serve", "decision", "--config", mesh.state_dir / "mesh.yaml", "--listen", free_address())
    for address, cause in (("7441", "write HOST:PORT"), (metrics_address(mesh, "commit"), "Address already in use")):
        result = mesh.cli(*serve, "--metrics-listen", address, check=False)
        assert result.returncode
        assert cause in result.stderr
        assert "--metrics-listen" in result.stderr


def test_promtool_accepts_the_shipped_files_and_the_rules_pass_their_tests(tmp_path):
    config = yaml.safe_load((SHIPPED / "kubernetes.yml").read_text()) | {"rule_files": []}
    del config["scrape_configs"][0]["kubernetes_sd_configs"]  # Debian builds promtool without it.
    (reduced := tmp_path / "kubernetes.yml").write_text(yaml.safe_dump(config))
    for arguments in (["check", "config", "prometheus.yml", reduced], ["test", "rules", "alerts_test.yml"]):
        result = subprocess.run([program("promtool"), *arguments], cwd=SHIPPED, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_is_tested_and_every_metric_is_documented():
    manual = (PROJECT / "docs/operating/monitoring.md").read_text()
    for alert in re.findall(r"alert: (\w+)", (SHIPPED / "alerts.yml").read_text()):
        assert alert in (SHIPPED / "alerts_test.yml").read_text()
        assert alert in manual
    assert set(re.findall(r"`(berth_\w+)", manual)) == {metric.name for metric in METRICS}
