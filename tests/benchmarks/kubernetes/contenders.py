"""The three ways to give pods a node. Each makes all ready before the clock starts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import cycle
from typing import NamedTuple

from berth import JobSpec
from berth.replay.workload import JOBS_PER_REQUEST
from tests.benchmarks.figures import WrongResultError
from tests.benchmarks.kubernetes import manifests
from tests.benchmarks.kubernetes.bare_client import connected, encode_post
from tests.support.kubernetes.control_plane import ControlPlane
from tests.support.kubernetes.objects import PODS
from tests.support.mesh import Mesh, wait_until

Named = Mapping[str, manifests.Amounts]


class Contender(NamedTuple):
    submit: Callable[[], object]
    pids: Mapping[str, int]  # Its processes, other than the control plane's.


def start_scheduler(plane: ControlPlane, **settings: object) -> None:
    plane.start_scheduler(**settings)
    # It binds nothing until it has read every node, and that is not to be timed.
    plane.api.post(PODS, manifests.pod("probe", (1, 1, 0, 1)))
    wait_until(lambda: plane.api.get(f"{PODS}/probe")["spec"].get("nodeName"), interval=0.2)
    plane.api.delete(f"{PODS}/probe", gracePeriodSeconds=0)


@contextmanager
def kube_scheduler(plane: ControlPlane, nodes: Named, jobs: Named) -> Iterator[Contender]:
    start_scheduler(plane)
    chains = [[encode_post(plane.api, PODS, manifests.pod(name, needs))] for name, needs in jobs.items()]
    with connected(plane.api) as send:
        yield Contender(lambda: send(chains), {})


@contextmanager
def berth(plane: ControlPlane, nodes: Named, jobs: Named) -> Iterator[Contender]:
    cluster = {"name": "lab", "connector": "kubernetes", "kubeconfig": plane.kubeconfig, "namespace": "default"}
    specs = [
        JobSpec(manifests.COMMAND, name=name, image=manifests.IMAGE, requests=manifests.resources(needs))
        for name, needs in jobs.items()
    ]
    with Mesh(plane.folder / "mesh", {"clusters": [cluster]}) as mesh:
        client, pids = mesh.client(), mesh.pids()
        wait_until(lambda: [(each.ready, each.node_count) for each in client.clusters()] == [(True, len(nodes))])

        def submit() -> None:
            for start in range(0, len(specs), JOBS_PER_REQUEST):
                client.submit_many(specs[start : start + JOBS_PER_REQUEST])

        yield Contender(submit, pids)
        if mesh.pids() != pids:
            raise WrongResultError("a service died and was restarted")


@contextmanager
def ceiling(plane: ControlPlane, nodes: Named, jobs: Named) -> Iterator[Contender]:
    chains = [
        [
            encode_post(plane.api, PODS, manifests.pod(name, needs)),
            encode_post(plane.api, f"{PODS}/{name}/binding", manifests.binding(name, node)),
        ]
        for (name, needs), node in zip(jobs.items(), cycle(nodes))
    ]
    with connected(plane.api) as send:
        yield Contender(lambda: send(chains), {})
