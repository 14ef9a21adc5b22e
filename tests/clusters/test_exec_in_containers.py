"""Commands inside containers, and interactive jobs with an image: on podman, Docker and a real kubelet."""

import os
import tempfile

import pytest

import berth
from tests.support.docker import private_docker
from tests.support.kubernetes_agent import agent_kubeconfig, make_namespace
from tests.support.mesh import Mesh, wait_until
from tests.support.podman import IMAGE, private_podman
from tests.support.terminal import check_interactive_job, check_streams, check_terminal_and_hang_up, running_job
from tests.support.users import client_with, make_token
from tests.support.workers import Worker, hosts_cluster


@pytest.fixture(scope="module")
def mesh(real_cluster, tmp_path_factory):
    kubeconfig = agent_kubeconfig(real_cluster)
    make_namespace(real_cluster, "shells")
    make_namespace(real_cluster, "no-shells", roles=["berth-agent-jobs"])
    lab = {"name": "lab", "connector": "kubernetes", "kubeconfig": kubeconfig, "namespace": "shells"}
    lab |= {"users": {"ann": {"namespace": "no-shells"}}, "filesImage": IMAGE, "labels": {"is": "lab"}}
    with private_podman() as podman, private_docker() as docker, tempfile.TemporaryDirectory() as work:
        os.chmod(work, 0o711)
        here = {"name": "here", "connector": "local", "users": {"*": "61001"}, "workDir": work}
        clusters = [lab, here | {"labels": {"is": "podman"}}, hosts_cluster(labels={"is": "docker"})]
        with Mesh(tmp_path_factory.mktemp("mesh"), {"clusters": clusters}, env=podman.env) as mesh:
            Worker(mesh, "w1", env=docker.env).joined()
            yield mesh


@pytest.mark.parametrize("place", ["podman", "docker", "lab"])
def test_a_command_runs_in_the_jobs_container_with_or_without_a_shell(mesh, place):
    client = mesh.client()
    job_id = running_job(client, image=IMAGE, cluster_selector=f"is={place}", env={"A": "b"}, working_dir="/tmp")
    account = 61001 if place == "podman" else 0
    assert client.exec(job_id, ["sh", "-c", "echo $A $PWD $(id -u)"]).stdout == b"b /tmp %d\n" % account
    check_streams(mesh, client, job_id)
    check_terminal_and_hang_up(mesh, client, job_id)
    if not account:
        client.exec(job_id, ["rm", "/bin/sh"])
        assert client.exec(job_id, ["cat"], input=b"no shell") == berth.ExecResult(0, b"no shell", b"")
    client.cancel(job_id)


@pytest.mark.parametrize("place", ["podman", "docker", "lab"])
def test_an_interactive_job_ends_as_its_command_does(mesh, place):
    check_interactive_job(mesh, mesh.client(), "--image", IMAGE, "--cluster-selector", f"is={place}")


def test_a_missing_kubernetes_right_is_named(mesh):
    with client_with(mesh, make_token(mesh, "ann")) as ann:
        place = {"image": IMAGE, "cluster_selector": "is=lab"}
        with pytest.raises(berth.InvalidRequestError, match='pods/exec in namespace "no-shells"'):
            ann.exec(running_job(ann, **place), ["true"])
        job_id = ann.submit(berth.JobSpec(["sh"], annotations={"berth/interactive": "true"}, **place))
        wait_until(lambda: "pods/exec" in ann.explain(job_id).summary, interval=0.2)
