"""The examples that call Berth with no Python, each in plain text and over TLS."""

import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.support.mesh import Mesh
from tests.support.programs import run, skip_without

ROOT = Path(__file__).resolve().parents[3]
# Unoptimised code, and a compiler that collects no garbage, take less time.
QUICK_BUILD = "GOGC=off go build '-ldflags=-s -w' " + " ".join(
    f"'-gcflags={each}/...=-N -l -dwarf=false -c=1'" for each in ("...org", "github.com", "berth-client")
)


@pytest.fixture(scope="module", params=["plain", "tls"])
def mesh(request, tmp_path_factory):
    mesh = Mesh(tmp_path_factory.mktemp("mesh"))
    if request.param == "tls":
        mesh.config = yaml.safe_load(mesh.cli("certs", "certs").stdout)
        mesh.config["clusters"] = [{"name": "here", "connector": "local"}]
    with mesh:
        mesh.user = {
            "BERTH_ADDRESS": mesh.address,
            "BERTH_TOKEN": mesh.cli("token", "create", "visitor").stdout.strip(),
            "BERTH_CA_FILE": str(mesh.folder / "certs/ca.crt") if request.param == "tls" else "",
        }
        yield mesh


@pytest.fixture(scope="module")
def node_client(tmp_path_factory):
    skip_without("node", "npm", "buf")
    clone = tmp_path_factory.mktemp("clone")
    for part in ("protos", "examples/node"):
        shutil.copytree(ROOT / part, clone / part, ignore=shutil.ignore_patterns("node_modules", "gen"))
    run("npm", "ci", "--prefer-offline", "--no-audit", "--no-fund", cwd=clone / "examples/node")
    run("npm", "run", "generate", cwd=clone / "examples/node")
    return ("node", clone / "examples/node/client.js")


@pytest.fixture(scope="module")
def go_client(tmp_path_factory):
    """Built by the manual's commands, less the last, which needs a mesh."""
    skip_without("go", "/usr/bin/protoc-gen-go", "/usr/bin/protoc-gen-go-grpc")
    clone = tmp_path_factory.mktemp("clone")
    for part in ("protos", "examples/go"):
        shutil.copytree(ROOT / part, clone / part, ignore=shutil.ignore_patterns("gen", "client", "go.*"))
    blocks = re.findall(r"^```sh\n(.*?)^```", (ROOT / "docs/guide/api.md").read_text(), re.MULTILINE | re.DOTALL)
    ((*build, last),) = [block.splitlines() for block in blocks if "GOPATH" in block]
    run("sh", "-ec", "\n".join(build).replace("go build", QUICK_BUILD), cwd=clone)
    return clone / "examples/go", last


@pytest.fixture(scope="module")
def clients(node_client, go_client):
    return [node_client, (go_client[0] / "client",)]


def test_the_clients_print_a_jobs_output_through_a_restart(clients, mesh, tmp_path):
    script = 'echo première; until [ -e "$0" ]; do sleep 0.05; done; echo second; exit 3'
    command = ["sh", "-c", script, tmp_path / "gate"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "env": mesh.env | mesh.user}
    with ExitStack() as stack:
        started, job_ids = [stack.enter_context(subprocess.Popen([*each, *command], **pipes)) for each in clients], []
        try:
            for client in started:
                assert client.stdout.readline() == "première\n"
                running = next(line for line in client.stderr if line.endswith(": running\n"))
                job_ids.append(re.fullmatch(r"job (\S+): running\n", running)[1])
            mesh.kill("submit")
        finally:
            (tmp_path / "gate").touch()
        for client, job_id in zip(started, job_ids, strict=True):
            job = mesh.client().wait(job_id)
            assert (client.stdout.read(), client.stderr.read()) == ("second\n", f"job {job.id}: failed\n")
            assert (client.wait(), job.exit_code, job.user) == (3, 3, "visitor")


def test_the_clients_exit_with_zero_after_a_success(node_client, go_client, mesh):
    assert run(*node_client, "echo", "hello", env=mesh.user).stdout == "hello\n"
    folder, manuals_command = go_client
    assert run("sh", "-c", manuals_command, cwd=folder, env=mesh.user).stdout == "hello from Go\n"


@pytest.mark.parametrize(("token", "cause"), [("wrong", "its token is unknown here"), ("", "BERTH_TOKEN")])
def test_the_clients_say_what_is_wrong_in_one_line(clients, mesh, token, cause):
    for client in clients:
        (line,) = run(*client, "true", env=mesh.user | {"BERTH_TOKEN": token}, status=1).stderr.splitlines()
        assert cause in line


def test_grpcurl_finds_the_api_by_reflection_and_runs_a_job(mesh):
    skip_without("grpcurl")
    lines = run(ROOT / "examples/grpcurl/calls.sh", env=mesh.user).stdout.splitlines()
    assert {"berth.v1.SubmitService", "hello from grpcurl"} <= set(lines)
    assert {'"status": "SERVING"', '"state": "JOB_STATE_SUCCEEDED",', '"user": "visitor",'} <= set(
        map(str.strip, lines)
    )
    assert any(line.startswith("rpc SubmitJobs (") for line in lines)


def test_the_manuals_grpcurl_calls_work_and_an_unknown_call_is_not_found(mesh):
    skip_without("grpcurl")
    manual = (ROOT / "docs/guide/api.md").read_text()
    (commands,) = re.findall(r"^```sh\n(grpcurl .*?)^```", manual, re.MULTILINE | re.DOTALL)
    transport = '-cacert "$BERTH_CA_FILE"' if mesh.user["BERTH_CA_FILE"] else "-plaintext"
    printed = run("sh", "-ec", commands.replace("-plaintext", transport), env=mesh.user).stdout
    assert mesh.client().wait(re.search(r'"ids": \[\s*"(.*)"', printed)[1]).state == "succeeded"
    for symbol in ("berth.v1.SubmitService.Missing", "missing"):
        describe = f'grpcurl {transport} "$BERTH_ADDRESS" describe {symbol}'
        assert "Symbol not found" in run("sh", "-c", describe, env=mesh.user, status=1).stderr
