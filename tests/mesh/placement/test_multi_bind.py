"""Candidates, conflicts and their traces, through five real processes and a real OTLP receiver."""

from datetime import UTC, datetime

import grpc
import pytest

from berth import GroupSpec, JobSpec
from berth_api.v1 import job_pb2, submit_pb2, submit_pb2_grpc
from tests.support.mesh import Mesh, wait_until
from tests.support.otlp import Receiver
from tests.support.prometheus import metrics_address, scrape
from tests.support.simulated import journal, reach, simulated
from tests.support.traps import INJECTED


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def module_mesh(tmp_path_factory, receiver):
    folder = tmp_path_factory.mktemp("graded")

    def cluster(name, *grades):
        nodes = [(f"n{grade}", {"cpu": 4}, {"grade": str(grade)}) for grade in grades]
        return simulated(folder, name, nodes, labels={"side": name})

    config = {
        "clusters": [cluster("east", 90, 50), cluster("west", 70, 30)],
        "agentTimeoutSeconds": 600,  # So that a busy machine never makes one cluster's sample late.
        "samplingPlugins": {"score": ["Grade"]},
        "bindingPlugins": {"checkConflicts": ["ResourcesFit", "Contested"]},
        "plugins": {"reserve": ["Diary"]},
        "pluginsConfig": [{"name": "Diary", "config": {"path": str(folder / "diary")}}],
    }
    with Mesh(folder, config, receiver.env | {"PYTHONPATH": INJECTED}, metrics=True) as mesh:
        yield mesh


def submit(mesh, contested=100, **more):
    return mesh.client().submit(JobSpec(["true"], requests={"cpu": 1}, labels={"contested": str(contested)}, **more))


def named(spans, name):
    return [span for span in spans if span.name.split()[0].removesuffix(":") == name]


def steps(receiver, job):
    return [span for span in receiver.trace(job.trace_id) if not span.name.startswith(("queue", "waits"))]


def told(receiver, job, name):
    """Wait for the span with this name, and return the trace."""
    return wait_until(
        lambda: name in {span.name for span in receiver.trace(job.trace_id)} and receiver.trace(job.trace_id)
    )


def test_one_trace_spans_five_services_and_shows_a_conflict_and_then_the_second_candidate(mesh, receiver):
    job = reach(mesh.client(), submit(mesh, contested=90), "running")
    assert (job.cluster, job.node) == ("west", "n70")
    assert job.trace_id in mesh.cli("get", job.id).stdout
    spans = wait_until(lambda: len(found := steps(receiver, job)) >= 13 and found)

    by_id = {span.id: span for span in spans}
    attempt = "attempt: placed in west"
    assert sorted((span.service, span.name, by_id[span.parent].name if span.parent else None) for span in spans) == [
        ("berth-agent", "agent.commit west", "commit west"),
        ("berth-agent", "agent.reserve east", "reserve east: conflict"),
        ("berth-agent", "agent.reserve west", "reserve west"),
        ("berth-agent", "agent.sample east", "sample east"),
        ("berth-agent", "agent.sample west", "sample west"),
        ("berth-commit", "commit west", attempt),
        ("berth-commit", "reserve east: conflict", attempt),
        ("berth-commit", "reserve west", attempt),
        ("berth-decision", "decision: east/n90", attempt),
        ("berth-sampler", "sample east", attempt),
        ("berth-sampler", "sample west", attempt),
        ("berth-submit", attempt, "submit"),
        ("berth-submit", "submit", None),
    ]
    assert {span.name: span.error for span in spans if span.error} == {
        "reserve east: conflict": "the node is contested"
    }
    assert named(spans, "submit")[0].attributes["berth.job.id"] == job.id
    assert {span.attributes["berth.cluster"] for span in named(spans, "sample")} == {"east", "west"}
    assert named(spans, "decision")[0].attributes == {
        "berth.candidates": ["east/n90", "west/n70", "east/n50"],
        "berth.scores": [90, 70, 50],
        "berth.score.Grade": 90,
    }
    first, second = (span.attributes for span in named(spans, "reserve"))
    assert (first["berth.node"], first["berth.result"]) == ("n90", "conflict")
    assert first["berth.reason"] == "the node is contested"
    assert (second["berth.candidate"], second["berth.node"], second["berth.result"]) == (2, "n70", "reserved")


def test_after_two_conflicts_the_job_starts_on_the_third_candidate_and_the_others_are_unreserved(mesh):
    def conflicts():
        page = scrape(metrics_address(mesh, "commit"))
        return [page.get(("berth_conflicts_total", cluster, "default"), 0) for cluster in ("east", "west")]

    before = conflicts()
    job = reach(mesh.client(), submit(mesh, contested=70), "running")
    assert (job.node, len(job.runs)) == ("n50", 1)
    assert conflicts() == [count + 1 for count in before]

    def diary():
        lines = (line.split(" ", 1) for line in (mesh.folder / "diary").read_text().splitlines())
        return [entry for job_id, entry in lines if job_id == job.id]

    wait_until(lambda: len(diary()) == 5)
    assert diary() == ["reserve n90", "reserve n70", "reserve n50", "unreserve n90", "unreserve n70"]


def test_when_all_candidates_conflict_the_job_is_requeued_and_nothing_stays_reserved(mesh, receiver):
    client = mesh.client()
    job = client.get(submit(mesh, contested=50))
    attempts = wait_until(lambda: len(found := named(receiver.trace(job.trace_id), "attempt")) >= 2 and found)
    assert {attempt.attributes["berth.outcome"] for attempt in attempts} == {"conflict"}
    wait_until(lambda: len(named(receiver.trace(job.trace_id), "reserve")) >= 6)
    tried = {span.attributes["berth.node"] for span in named(receiver.trace(job.trace_id), "reserve")}
    assert tried == {"n90", "n70", "n50"}
    assert (client.get(job.id).state, client.get(job.id).runs) == ("queued", ())
    assert [(cluster.reservation_count, cluster.used["cpu"]) for cluster in client.clusters()] == [(0, 0), (0, 0)]
    assert journal(mesh, "east", job.id) == journal(mesh, "west", job.id) == []


def test_a_callers_sampled_traceparent_is_the_parent_of_the_job(mesh, receiver):
    trace_id, span_id = "ab" * 16, "cd" * 8
    request = submit_pb2.SubmitJobsRequest(jobs=[job_pb2.JobSpec(template=job_pb2.JobTemplate(command=["true"]))])
    metadata = [("authorization", f"Bearer {mesh.token}"), ("traceparent", f"00-{trace_id}-{span_id}-01")]
    with grpc.insecure_channel(mesh.address, options=[("grpc.enable_http_proxy", 0)]) as channel:
        (job_id,) = submit_pb2_grpc.SubmitServiceStub(channel).SubmitJobs(request, metadata=metadata).ids
    assert mesh.client().get(job_id).trace_id == trace_id
    assert wait_until(lambda: named(receiver.trace(trace_id), "submit"))[0].parent == span_id


def test_a_cluster_selector_steers_a_job_or_makes_it_wait(mesh):
    client = mesh.client()
    assert reach(client, submit(mesh, cluster_selector="side!=east"), "running").node == "n70"
    assert client.explain(submit(mesh, cluster_selector="side=north")).reason == "no_cluster"


def test_many_fruitless_attempts_are_summed_up_and_the_one_that_succeeds_is_whole(mesh, receiver):
    def fruitless():
        return scrape(metrics_address(mesh, "submit")).get(("berth_attempts_total", "no_room", "default"), 0)

    def on(grade, cpu):
        return client.submit(
            JobSpec(["true"], requests={"cpu": cpu}, node_selector=f"grade={grade}", labels={"contested": "100"})
        )

    client = mesh.client()
    blocker = reach(client, on(90, 4), "running")
    before, job = fruitless(), client.get(on(90, 2))
    while fruitless() < before + 12:  # Each end of a run has it tried again.
        client.cancel(reach(client, on(30, 1), "running").id)
    why = client.explain(job.id).summary.partition(";")[0]
    client.cancel(blocker.id)
    told(receiver, job, "queue")
    whole = {
        "agent.sample east",
        "sample east",
        "decision: east/n90",
        "reserve east",
        "agent.reserve east",
        "commit east",
        "agent.commit east",
    }

    def last_attempt():
        spans = receiver.trace(job.trace_id)
        ids = {span.id for span in spans if span.name == "attempt: placed in east"}
        ids |= {span.id for span in spans if span.parent in ids}
        return {span.name for span in spans if span.parent in ids}

    wait_until(lambda: last_attempt() >= whole)
    spans = receiver.trace(job.trace_id)
    *first, last = named(spans, "attempt")
    assert len(first) == 3
    assert len(named(spans, "decision")) == 4
    assert max(len(named(spans, "sample")), len(named(spans, "agent.sample"))) <= 8
    (rest,) = (span for span in spans if "more attempts: no room" in span.name)
    assert rest.attributes["berth.attempts"] == last.attributes["berth.attempt"] - 4 >= 9
    assert first[0].attributes["berth.reason"] == why
    assert named(spans, "decision")[0].attributes["berth.rejected_nodes"] == 4
    assert named(spans, "queue")[0].attributes["berth.waited_for"] == "room"


def test_a_gang_waits_as_one_and_a_job_that_is_cancelled_while_it_waits_says_what_for(mesh, receiver):
    client = mesh.client()
    gang = reach(client, submit(mesh, group=GroupSpec(2, gang=True)), "running")
    follower = client.get(submit(mesh, after=gang.id))
    told(receiver, gang, "queue")
    wait_until(lambda: (datetime.now(UTC) - follower.submit_time).total_seconds() > 0.1)  # Less gets no span.
    client.cancel(follower.id)
    names = [span.name for span in told(receiver, follower, "queue: cancelled")]
    assert sorted(names) == ["queue: cancelled", "submit", "waits for dependencies"]

    client.cancel(gang.id)
    for rank in (0, 1):
        spans = told(receiver, gang, f"rank {rank}: run 1 in east: cancelled")
    assert len(named(spans, "queue")) == 1
    client.retry(gang.id)
    wait_until(lambda: len(named(receiver.trace(gang.trace_id), "queue")) == 2)
