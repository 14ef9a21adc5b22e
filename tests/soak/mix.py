"""The kinds of work. Each function is one round, and fails unless the work was really done."""

import itertools
import os
import tempfile
import time
import urllib.request
from contextlib import closing
from pathlib import Path

import berth
from berth import GroupSpec, JobSpec
from tests.support.mesh import wait_until

PATIENCE = 120
KINDS = {}  # With the seconds from one round to the next.
_USER_SECONDS = 5
_serial = itertools.count()


def every(seconds):
    def add(kind):
        KINDS[kind] = seconds
        return kind

    return add


class Round:
    """Has connections of its own, and a user who is soon never seen again."""

    def __init__(self, mesh, console):
        self.mesh, self.console = mesh, console
        self.admin = berth.Client(state_dir=mesh.state_dir)
        self.user = berth.Client(state_dir=mesh.state_dir, as_user=f"user-{int(time.monotonic() / _USER_SECONDS)}")
        self.jobs = 0

    def close(self):
        self.admin.close()
        self.user.close()

    def submit(self, *jobs, client=None):
        ids = (client or self.user).submit_many(jobs).ids
        self.jobs += sum(job.group.completions if job.group else 1 for job in jobs)
        return ids

    def ends(self, ids, state="succeeded"):
        jobs = self.admin.wait_many(ids, timeout=PATIENCE)
        assert all(job.state == state for job in jobs), {(job.state, job.message) for job in jobs}
        return jobs

    def running(self, job_id):
        return wait_until(lambda: (job := self.admin.get(job_id)).state == "running" and job, PATIENCE, 0.5)

    def cancel(self, ids):
        self.admin.cancel(ids)
        return self.ends(ids, "cancelled")


def simulated(seconds=1, exit_code=0, cpu="100m", **fields):
    """No two have the same shape or labels."""
    number = next(_serial)
    script = {"simulated.berth/duration": seconds, "simulated.berth/exit-code": exit_code}
    labels = {"trial": f"t{number}", f"key-{number}": "set"}
    requests = {"cpu": cpu, "memory": f"{1024 + number}Ki"}
    return JobSpec(["work"], annotations=script, labels=labels, requests=requests, **fields)


def _real(pool, script, **fields):
    return JobSpec(["sh", "-c", script], pool=pool, requests={"cpu": "100m"}, **fields)


@every(4)
def plain(work):
    choosy = simulated(node_selector=f"zone!=z{next(_serial)}")
    work.ends(work.submit(*[simulated()] * 12, *[choosy] * 12))


@every(6)
def sweeps(work):
    work.ends(work.submit(simulated(group=GroupSpec(40, parallelism=20))))


@every(10)
def gangs(work):
    work.ends(work.submit(simulated(cpu=3, group=GroupSpec(4, gang=True))))


@every(12)
def pipelines(work):
    first = simulated(name="first", group=GroupSpec(4))
    second = simulated(name="second", group=GroupSpec(4), after_each="first")
    *ids, unneeded = work.submit(first, second, simulated(after="second"), simulated(after_failure="first"))
    work.ends(ids)
    work.ends([unneeded], "cancelled")


@every(10)
def gpu_shares(work):
    work.ends(work.submit(*[simulated(gpu=(100 + next(_serial) % 400) / 1000)] * 6, simulated(gpu=1)))


@every(12)
def time_limits(work):
    jobs = work.ends(work.submit(*[simulated(60, time_limit_seconds=1)] * 3), "failed")
    assert {job.runs[-1].end_reason for job in jobs} == {"time_limit"}


@every(15)
def retries(work):
    ids = work.submit(simulated(0.2, exit_code=1, retries=1))
    work.ends(ids, "failed")
    work.user.retry(ids[0])
    assert len(work.ends(ids, "failed")[0].runs) > 2


@every(10)
def cancels(work):
    ids = work.submit(simulated(PATIENCE), simulated(PATIENCE, group=GroupSpec(8, parallelism=2)), simulated(hold=True))
    work.user.update(ids[2], priority=5)
    work.running(ids[0])
    work.cancel(ids)


@every(15)
def preemption(work):
    hogs = work.submit(*[simulated(PATIENCE, cpu=1, pool="contested")] * 4)
    for job_id in hogs:
        work.running(job_id)
    work.ends(work.submit(simulated(cpu=1, pool="contested"), client=work.admin))
    assert any(run.end_reason == "preempted" for job in work.cancel(hogs) for run in job.runs)


@every(15)
def moves(work):
    ids = work.submit(simulated(PATIENCE, pool="moves", movable=True))
    source = work.running(ids[0]).node
    target = "left" if source == "right" else "right"
    plan = work.admin.plan_moves(moves=[(ids[0], source, target)], cluster="moves")
    work.admin.apply_plan(plan.id)
    *_, plan = work.admin.watch_plan(plan.id)
    assert (plan.state, work.running(ids[0]).node) == ("succeeded", target)
    work.cancel(ids)


@every(6)
def joined_cluster(work):
    assert {job.cluster for job in work.ends(work.submit(*[simulated(pool="joined")] * 12))} == {"joined"}


def _with_files(work, pool):
    content, word = os.urandom(2**16), os.urandom(8).hex()
    with tempfile.TemporaryDirectory(dir=work.mesh.folder) as upload:
        Path(upload, "in").write_bytes(content)
        ids = work.submit(_real(pool, f"echo {word}; cat in in > out", upload=upload, keep=["out"]))
        assert word.encode() in b"".join(chunk.data for chunk in work.user.logs(ids[0], follow=True))
        work.ends(ids)
        work.user.download(ids[0], to=upload)
        assert Path(upload, "out").read_bytes() == content * 2


@every(5)
def local_files(work):
    _with_files(work, "here")


@every(5)
def worker_files(work):
    _with_files(work, "metal")


@every(10)
def why(work):
    ids = work.submit(simulated(node_selector=f"zone=z{next(_serial)}"))
    wait_until(lambda: work.user.explain(ids[0]).reason in ("no_room", "no_cluster"), PATIENCE, 0.5)
    work.admin.explain_pool()
    work.cancel(ids)


@every(5)
def abandoned_watches(work):
    with closing(work.user.watch()) as events:
        work.submit(simulated())
        assert next(events)


@every(15)
def abandoned_logs_and_pages(work):
    (job_id,) = work.submit(_real(("here", "metal")[next(_serial) % 2], f"echo begun; sleep {PATIENCE}"))
    with closing(work.user.logs(job_id, follow=True)) as chunks:
        assert b"begun" in next(chunks).data
    opener, origin = work.console
    page = ("/jobs", "/fleet", "/fleet/main", "/sharing", "/admin/plans")[next(_serial) % 5]
    live = {"Accept": "text/event-stream"}
    for path, headers in ((page, {}), (page, live), (f"/jobs/{job_id}", live), (f"/jobs/{job_id}/log/stream", live)):
        with opener.open(urllib.request.Request(origin + path, headers=headers), timeout=PATIENCE) as reply:
            assert reply.url == origin + path
            assert reply.read(1), path
    work.cancel([job_id])
