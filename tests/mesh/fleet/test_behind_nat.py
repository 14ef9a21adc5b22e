"""An agent that nothing can dial, joined over TLS to two Submits behind one address."""

import hashlib
import json
import random
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

import berth
from tests.support.behind_nat import Balancer, site
from tests.support.copies import Copies
from tests.support.mesh import BERTH, wait_until
from tests.support.simulated import reach

TLS = {"ca": "ca.crt", "cert": "service.crt", "key": "service.key", "publicCert": "public.crt"}
TLS = {key: f"certs/{file}" for key, file in (TLS | {"publicKey": "public.key"}).items()}


class SecureCopies(Copies):
    def client(self, submit="submit-0", **options):
        return super().client(submit, ca_file=self.folder / "certs/ca.crt", **options)


@pytest.fixture(scope="module")
def edge(tmp_path_factory):
    with ExitStack() as stack:
        place = stack.enter_context(site())
        mesh = SecureCopies(tmp_path_factory.mktemp("nat"), {"clusters": [], "tls": TLS}, {"submit": 2})
        mesh.cli("certs", "certs")
        mesh.env["BERTH_CA_FILE"] = str(mesh.folder / "certs/ca.crt")
        stack.enter_context(mesh)
        submits = {mesh.addresses[name]: name for name in mesh.copies["submit"]}
        balancer = stack.enter_context(Balancer(place.outside, list(submits)))
        place.allow_only(balancer.port)

        folder = tmp_path_factory.mktemp("edge")
        (folder / "token").write_text(mesh.cli("clusters", "invite", "edge").stdout)
        cluster = {"name": "edge", "connector": "local", "capacity": {"cpu": 4}}
        (folder / "agent.yaml").write_text(json.dumps({"clusters": [cluster]}))
        command = [*BERTH, "serve", "agent", "--cluster", "edge", "--config", "agent.yaml", "--state-dir", "state"]
        command += ["--join", balancer.address, "--join-token-file", "token"]
        env = {name: value for name, value in mesh.env.items() if not name.startswith("BERTH_")}
        env["BERTH_CONTAINER_ENGINE"] = "none"
        log = stack.enter_context(open(folder / "agent.log", "w"))
        agent = subprocess.Popen([*place.enter, *command], cwd=folder, env=env, stdout=log, stderr=log)
        stack.enter_context(agent)
        stack.callback(agent.kill)
        client = berth.Client(",".join(submits), token=mesh.token, ca_file=mesh.env["BERTH_CA_FILE"])
        stack.enter_context(client)
        wait_until(lambda: is_ready(client), interval=0.1)
        stack.callback(mesh.cancel_all)
        yield SimpleNamespace(
            mesh=mesh, site=place, balancer=balancer, submits=submits, log=Path(log.name), client=client
        )


def is_ready(client):
    return [cluster.ready for cluster in client.clusters()] == [True]


def start(edge, folder, name, *, until=None):
    """Submit a job that notes each of its starts in a file, and waits for another file."""
    script = f"echo {name} >> {folder}/starts; until [ -e {folder}/{until or 'starts'} ]; do sleep 0.05; done"
    script += f"; echo {name} is done; touch {folder}/{name}.done"
    return edge.client.submit(berth.JobSpec(command=["sh", "-c", script], requests={"cpu": "100m"}))


def assert_each_ran_once(edge, folder, jobs):
    for name, job in jobs.items():
        ended = edge.client.wait(job, timeout=120)
        assert (ended.state, len(ended.runs)) == ("succeeded", 1)
        assert edge.mesh.cli("logs", job).stdout == f"{name} is done\n"
    assert sorted((folder / "starts").read_text().split()) == sorted(jobs)


def test_the_site_accepts_no_connection_and_its_agent_listens_on_no_port(edge):
    listen = "import socket, sys; s = socket.create_server(('', 7444)); print(flush=True); sys.stdin.read()"
    command = [*edge.site.enter, sys.executable, "-c", listen]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        assert listener.stdout.readline()
        with pytest.raises(TimeoutError):
            socket.create_connection((edge.site.inside, 7444), timeout=0.5)
    sockets = subprocess.check_output([*edge.site.enter, "ss", "-Htan"], text=True).splitlines()
    assert not [line for line in sockets if line.startswith("LISTEN")]
    assert any(line.startswith("ESTAB") and f":{edge.balancer.port}" in line for line in sockets)


def test_a_job_gets_its_upload_and_leaves_its_results(edge, tmp_path):
    data = random.Random(1).randbytes(12 * 2**20)
    (tmp_path / "up").mkdir()
    (tmp_path / "up/data").write_bytes(data)
    command = ["sh", "-c", "sha256sum data | tee sum"]
    job = edge.client.submit(berth.JobSpec(command=command, upload=tmp_path / "up", keep=["sum"]))
    assert edge.client.wait(job, timeout=120).state == "succeeded"
    edge.client.download(job, to=tmp_path / "down")
    assert (tmp_path / "down/sum").read_text() == f"{hashlib.sha256(data).hexdigest()}  data\n"


def test_a_cut_link_loses_no_run_and_doubles_none(edge, tmp_path):
    jobs = {"outlasts": start(edge, tmp_path, "outlasts", until="healed")}
    jobs["ends"] = start(edge, tmp_path, "ends", until="cut")
    for job in jobs.values():
        reach(edge.client, job, "running")
    logs = [edge.log.read_text, lambda: edge.mesh.log("submit-0") + edge.mesh.log("submit-1")]
    closings = [log().count("has closed") for log in logs]
    with edge.site.cut_off():
        (tmp_path / "cut").touch()
        jobs["comes"] = start(edge, tmp_path, "comes")
        wait_until((tmp_path / "ends.done").exists)
        # The cut lasts until both ends have given up both lanes.
        wait_until(
            lambda: all(log().count("has closed") >= n + 2 for log, n in zip(logs, closings, strict=True)), 90, 0.2
        )
        assert edge.client.get(jobs["ends"]).state == "running"
    wait_until(lambda: is_ready(edge.client), interval=0.1)
    (tmp_path / "healed").touch()
    assert_each_ran_once(edge, tmp_path, jobs)


def test_losing_the_submit_that_it_dialled_loses_no_run_and_doubles_none(edge, tmp_path):
    jobs = {"outlasts": start(edge, tmp_path, "outlasts", until="healed")}
    reach(edge.client, jobs["outlasts"], "running")
    # After the first loss both lanes end at the other copy, so the second loss surely takes them.
    for address, name in edge.submits.items():
        jobs[f"before-{name}"] = start(edge, tmp_path, f"before-{name}")
        had_lanes = address in edge.balancer.open.values()
        edge.mesh.kill(name)
        jobs[f"without-{name}"] = job = start(edge, tmp_path, f"without-{name}")
        assert edge.client.wait(job, timeout=120).state == "succeeded"
        edge.mesh.start(name)
    assert had_lanes
    (tmp_path / "healed").touch()
    assert_each_ran_once(edge, tmp_path, jobs)
