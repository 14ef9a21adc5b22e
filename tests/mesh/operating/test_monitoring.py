"""Metrics as a real Prometheus sees them, the shipped rules, and the logs."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress

import pytest
import yaml

from berth import _cert_set
from berth_runtime.telemetry import metric_names
from tests.support.kubernetes.programs import PROJECT
from tests.support.mesh import Mesh, wait_until
from tests.support.otlp import Receiver
from tests.support.prometheus import SHIPPED, metrics_address, page, program, prometheus_for, scrape
from tests.support.sharing import set_limit, work
from tests.support.simulated import free_address, is_listening, reach, simulated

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
    nodes = [(f"node-{pool}-{n}", {"cpu": 4}, {"berth/pool": pool}) for pool in ("main", "evict") for n in (1, 2)]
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
        ("berth_cluster_capacity", "resource", {"cpu": 16, "memory": 256 * 2**30, "nvidia.com/gpu": 0}),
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
