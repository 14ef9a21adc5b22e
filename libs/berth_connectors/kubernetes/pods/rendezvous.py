"""Lets a gang's containers start, by publishing rank 0's address once every member's node has set up its pod."""

import asyncio
import contextlib
import zlib
from collections.abc import Callable

import msgspec

from berth_connectors.gangs import ADDRESS, GANG_PORTS, shared_variables
from berth_connectors.kubernetes.client import objects
from berth_connectors.kubernetes.client.api import Api
from berth_connectors.kubernetes.client.objects import Pod
from berth_connectors.kubernetes.pods.added_containers import added_to
from berth_connectors.kubernetes.pods.pod_writes import create_config_map, mark_pod
from berth_connectors.kubernetes.runs.run import Run
from berth_core.errors import UnavailableError
from berth_runtime.tasks import Background

_OWN_NETWORK_PORT = 29_500  # PyTorch's default. A fixed one can be named in a NetworkPolicy.
_RETRY_SECONDS = 2.0


class _Gang:
    def __init__(self) -> None:
        self.ready: dict[str, Run] = {}  # By rank.
        self.publishing: asyncio.Task[None] | None = None

    @property
    def is_whole(self) -> bool:
        first = self.ready.get("0")
        return first is not None and first.pod.metadata.annotations.get(objects.GANG_SIZE) == str(len(self.ready))


class Rendezvous:
    """It goes by the pods alone, so an agent that restarts carries on."""

    def __init__(self, api: Api, background: Background, on_obstacle: Callable[[Run], None]) -> None:
        self._api = api
        self._background = background
        self._on_obstacle = on_obstacle
        self._gangs: dict[tuple[str, str], _Gang] = {}  # By the namespace and name of the ConfigMap.

    def see(self, run: Run) -> None:
        """Take in a run that has changed or ended."""
        metadata = run.pod.metadata
        if objects.GANG not in metadata.annotations:
            return
        key = metadata.namespace, metadata.annotations[objects.GANG]
        gang, rank = self._gangs.setdefault(key, _Gang()), metadata.annotations.get(objects.GANG_RANK, "")
        if _is_ready(run):
            gang.ready[rank] = run
        else:
            gang.ready.pop(rank, None)
        if not gang.ready:
            del self._gangs[key]
        elif gang.is_whole and gang.publishing is None:
            gang.publishing = self._background.start(self._publish(gang))

    async def _publish(self, gang: _Gang) -> None:
        while gang.is_whole:
            members, first = list(gang.ready.values()), gang.ready["0"].pod
            variables = shared_variables(len(members), first.status.pod_ip, _port(first))
            obstacle = await self._create_map(first, variables, members)
            for run in members:
                run.obstacle = obstacle
                self._on_obstacle(run)
            if not obstacle:
                await asyncio.gather(*(self._wake_kubelet(run, variables[ADDRESS]) for run in members))
                return
            await asyncio.sleep(_RETRY_SECONDS)
        gang.publishing = None

    async def _create_map(self, first: Pod, variables: dict[str, str], members: list[Run]) -> str:
        """Return what stands in the way, or nothing once the ConfigMap exists."""
        name = first.metadata.annotations[objects.GANG]
        # The cluster removes the map with the last of its owners.
        owners = [{"apiVersion": "v1", "kind": "Pod", "name": run.pod.metadata.name, "uid": run.uid} for run in members]
        body = {"metadata": {"name": name, "ownerReferences": owners}, "immutable": True, "data": variables}
        problem = await create_config_map(self._api, first.metadata.namespace, msgspec.json.encode(body))
        return problem and f"the cluster has not taken the gang's ConfigMap: {problem}"

    async def _wake_kubelet(self, run: Run, address: str) -> None:
        """A change to its pod makes a kubelet try again at once. Without one, it does so in about 10 s."""
        with contextlib.suppress(UnavailableError):
            await mark_pod(self._api, run.pod, objects.GANG_ADDRESS, address)


def _is_ready(run: Run) -> bool:
    """Say whether its node has admitted the pod and given it an address, and wants only the ConfigMap to go on."""
    if run.ending is not None or run.interrupted or run.stop_asked or not run.pod.status.pod_ip:
        return False
    marks = run.pod.metadata.annotations
    if objects.GPU_MAP in marks and objects.GPU_DEVICE not in marks:
        return False
    added, gang_map = added_to(run.pod), marks[objects.GANG]
    waits = {
        each.state.waiting.reason if each.state.waiting else ""
        for each in run.pod.container_statuses
        # An added container counts only if it waits for the map too, as one does that copies the job's variables.
        if each.name not in added or (each.state.waiting and f'"{gang_map}"' in each.state.waiting.message)
    }
    return waits - {"PodInitializing"} == {"CreateContainerConfigError"}  # A kubelet gets that far after the pull.


def _port(first: Pod) -> int:
    if not first.spec.host_network:
        return _OWN_NETWORK_PORT
    return GANG_PORTS[zlib.crc32(first.metadata.uid.encode()) % len(GANG_PORTS)]  # Other gangs may share its node.
