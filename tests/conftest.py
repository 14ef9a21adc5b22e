import os
import signal

import pytest

from tests.support.mesh import Mesh

pytest.register_assert_rewrite("tests.support.connector_contract")
# Only the tests of containers use an engine, and they bring their own.
os.environ["BERTH_CONTAINER_ENGINE"] = "none"
# A shell's background job ignores Ctrl-C, and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="module", autouse=True)
def _warm_start(request):
    """Berth's processes are forks, unless the module sets COLD_START or the run has TEST_START=cold."""
    start = "cold" if getattr(request.module, "COLD_START", False) else os.environ.get("TEST_START", "warm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_START", start)
        yield


@pytest.fixture(scope="session", autouse=True)
def _own_configuration_folder(tmp_path_factory):
    """No test may use a sign-in of the person who runs it."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("configuration"))


@pytest.fixture(autouse=True)
def _own_state_folder(monkeypatch, tmp_path_factory):
    """No test may reach the mesh of the person who runs it."""
    monkeypatch.delenv("BERTH_ADDRESS", raising=False)
    monkeypatch.delenv("BERTH_TOKEN", raising=False)
    monkeypatch.setenv("BERTH_STATE_DIR", str(tmp_path_factory.getbasetemp() / "no-mesh"))


@pytest.fixture
def make_mesh(tmp_path):
    """Make meshes that are closed when the test ends. Each is started unless `start` is false."""
    meshes = []

    def make(config=None, *, env=None, start=True):
        meshes.append(Mesh(tmp_path / f"mesh-{len(meshes)}", config, env))
        if start:
            meshes[-1].up()
        return meshes[-1]

    yield make
    for mesh in meshes:
        mesh.close()


@pytest.fixture(scope="module")
def module_mesh(request, tmp_path_factory):
    with Mesh(tmp_path_factory.mktemp("mesh"), getattr(request.module, "MESH_CONFIG", None)) as mesh:
        yield mesh


@pytest.fixture
def mesh(module_mesh):
    """The module's one mesh, configured by its MESH_CONFIG. Jobs that a test leaves are cancelled."""
    yield module_mesh
    module_mesh.cancel_all()


def _fail_skip_in_ci(report):
    """A skip in CI means that something is not installed there, and nobody would notice."""
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"a test may not be skipped in CI: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))
