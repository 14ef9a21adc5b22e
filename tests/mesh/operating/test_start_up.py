import subprocess
import sys

import pytest
import typer

from berth.cli import app
from tests.support.mesh import Mesh

SLOW = ["pydantic", "rich", "numpy", "yaml", "tenacity", "cryptography", "opentelemetry", "psutil"]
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


def parameters(command, context):
    yield from command.get_params(context)
    for subcommand in getattr(command, "commands", {}).values():
        yield from parameters(subcommand, context)


def outcome(parameter, value, context):
    try:
        return repr(parameter.get_runtime_param().coerce(value, param=parameter, ctx=context))
    except Exception as error:
        return repr(error)


def test_skipping_typers_checks_changes_no_value_or_message(monkeypatch, tmp_path):
    quick = typer.main.get_command(app.build_app())
    monkeypatch.setattr(app, "skip_needless_checks", lambda command: None)
    checked = typer.main.get_command(app.build_app())
    context = typer.Context(checked)
    texts = ["", " a ", "json", "JSON", "0", "7", "1.5", "5m", "-", "é", "a\nb", "\udcff", f"{tmp_path}//.", "no/such"]
    for ours, theirs in zip(parameters(quick, context), parameters(checked, context), strict=True):
        for value in (None, ours.default, (), *texts, *([text, "b"] for text in texts)):
            assert outcome(ours, value, context) == outcome(theirs, value, context), (ours.name, value)
