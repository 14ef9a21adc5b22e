"""The connector contract on a real kubelet, with no more rights than Berth's own manifest grants."""

import pytest

from tests.support.connector_contract import ProcessContract
from tests.support.kubernetes_agent import KubernetesDriver, agent_kubeconfig


@pytest.fixture(scope="module")
def kubeconfig(real_cluster):
    return agent_kubeconfig(real_cluster)


@pytest.fixture
def driver(real_cluster, kubeconfig, tmp_path):
    driver = KubernetesDriver(real_cluster, kubeconfig, tmp_path)
    yield driver
    driver.remove_pods()


class TestKubernetes(ProcessContract):
    pass
