"""Commands inside a worker's runs, when the node is in trouble."""

import os
import resource
from contextlib import ExitStack

import pytest

from berth_connectors.exec.session import unattended
from berth_connectors.local.runner import ProcessRunner
from berth_core.errors import UnavailableError
from tests.support.connector_contract import with_open_driver
from tests.support.hosts_driver import HostsDriver, running


@pytest.fixture
def driver(tmp_path):
    return HostsDriver(tmp_path)


@pytest.fixture
def many_open_files():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limits[1] < 2048:
        pytest.skip("the hard limit on open files is under 2,048")
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2048), limits[1]))
        for _ in range(1024):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


@pytest.mark.usefixtures("many_open_files")
@with_open_driver
async def test_a_command_runs_though_its_worker_has_over_1024_open_files(driver):
    assert await driver.connector.exec(await running(driver), unattended("sleep 0.1; exit 3")) == 3


@with_open_driver
async def test_a_command_that_broke_off_is_not_reported_as_refused(driver, monkeypatch):
    async def break_off(*_):
        raise UnavailableError("it lost the end of its output")

    monkeypatch.setattr(ProcessRunner, "exec", break_off)
    with pytest.raises(UnavailableError, match="lost the end"):
        await driver.connector.exec(await running(driver), unattended("true"))
