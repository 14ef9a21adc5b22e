"""The examples that call Berth with no Python, each in plain text and over TLS."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.support.mesh import Mesh
from tests.support.programs import run, skip_without

ROOT = Path(__file__).resolve().parents[3]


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


def test_the_node_client_prints_a_jobs_output_through_a_restart(node_client, mesh, tmp_path):
    script = 'echo première; until [ -e "$0" ]; do sleep 0.05; done; echo second; exit 3'
    command = [*node_client, "sh", "-c", script, tmp_path / "gate"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, env=mesh.env | mesh.user, **pipes) as client:
        try:
            assert client.stdout.readline() == "première\n"
            running = next(line for line in client.stderr if line.endswith(": running\n"))
            mesh.kill("submit")
        finally:
            (tmp_path / "gate").touch()
        job = mesh.client().wait(re.fullmatch(r"job (\S+): running\n", running)[1])
        assert (client.stdout.read(), client.stderr.read()) == ("second\n", f"job {job.id}: failed\n")
    assert (client.returncode, job.exit_code, job.user) == (3, 3, "visitor")
    assert run(*node_client, "echo", "hello", env=mesh.user).stdout == "hello\n"


@pytest.mark.parametrize(("token", "cause"), [("wrong", "its token is unknown here"), ("", "BERTH_TOKEN")])
def test_the_node_client_says_what_is_wrong_in_one_line(node_client, mesh, token, cause):
    (line,) = run(*node_client, "true", env=mesh.user | {"BERTH_TOKEN": token}, status=1).stderr.splitlines()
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
