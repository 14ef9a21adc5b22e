import subprocess
import sys

import pytest
import typer

from berth.cli import app
from tests.support.mesh import Mesh

# Typer itself imports pydantic, but the configuration's models need not be built.
SLOW = ["berth_runtime.config", "rich", "numpy", "yaml", "tenacity", "cryptography", "opentelemetry", "psutil"]
SLOW += ["berth._sign_in.session", "filelock", "jwt"]  # Only for someone who has signed in.
SHOW_MODULES = "import sys, berth.cli\ntry: berth.cli.main()\nfinally: print(*sys.modules, file=sys.stderr)"


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("start-up")) as mesh:
        yield mesh


def imported_by(mesh, *arguments):
    done = subprocess.run(
        [sys.executable, "-P", "-c", SHOW_MODULES, *arguments], env=mesh.env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return set(done.stderr.split())


def test_everyday_commands_import_nothing_slow(mesh):
    job = mesh.cli("run", "--detach", "--", "true").stdout.strip()
    for arguments in (["list"], ["list", "-o", "json", "--state", "queued"], ["why", job]):
        modules = imported_by(mesh, *arguments)
        assert not modules & {*SLOW, "msgspec"}, arguments
        owners = {path.split(".")[0] for path in app.FUNCTIONS.values()} | set(app.FAMILIES)
        assert {owner for owner in owners if f"berth.cli.{owner}" in modules} == {"jobs"}
        stubs = {name for name in modules if name.endswith("_pb2_grpc")}
        assert stubs == {"berth_api.v1.submit_pb2_grpc"}
    for arguments in (["get", job], ["nodes"], ["pools"], ["cancel", job], ["run", "--detach", "--", "true"]):
        assert not imported_by(mesh, *arguments) & set(SLOW), arguments


def commands(chosen=""):
    return typer.main.get_command(app.build_app(chosen)).commands


def test_each_command_loads_alone_or_with_its_family():
    families = [*([name] for name in app.FUNCTIONS), *app.FAMILIES.values()]
    assert sorted(commands()) == sorted(name for family in families for name in family)
    for family in families:
        assert all(set(commands(name)) == set(family) for name in family)
