from contextlib import ExitStack

import pytest

from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.programs import CannotRunError
from tests.support.kubernetes.real_cluster import RealCluster
from tests.support.kubernetes_agent import delete_pods


@pytest.fixture(scope="package")  # Even idle it takes CPU, so it ends with this folder's tests.
def shared_cluster(tmp_path_factory):
    yield from _run_or_skip(RealCluster(tmp_path_factory.mktemp("cluster")))


@pytest.fixture(scope="module")
def real_cluster(shared_cluster):
    """One node, `node1`, that runs containers of the image `localhost/box:1`, and has no pod of an earlier module."""
    yield shared_cluster
    # A mesh may end before its pods are deleted, and the next one would refuse a cluster with another ledger's runs.
    delete_pods(shared_cluster, shared_cluster.api.get("/api/v1/pods")["items"])


@pytest.fixture(scope="module")
def control_plane(tmp_path_factory):
    """An API server with no nodes, no scheduler and no controllers."""
    yield from _run_or_skip(ControlPlane(tmp_path_factory.mktemp("control-plane")))


def _run_or_skip(cluster):
    with ExitStack() as stack:
        try:
            stack.enter_context(cluster)
        except CannotRunError as reason:
            pytest.skip(str(reason))
        yield cluster
