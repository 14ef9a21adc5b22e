import pytest

from tests.support.connector_contract import ConnectorContract, ProcessContract, SharedGpuContract
from tests.support.connector_drivers import LocalDriver, SimulatedDriver


class TestSimulated(ConnectorContract, SharedGpuContract):
    @pytest.fixture
    def driver(self, tmp_path):
        return SimulatedDriver(tmp_path)


class TestLocal(ProcessContract, SharedGpuContract):
    @pytest.fixture
    def driver(self, tmp_path):
        return LocalDriver(tmp_path)
