"""Tells the containers that Berth sent from those that admission added, by marks that outlive the agent."""

from collections.abc import Collection

import msgspec

from berth_connectors.kubernetes.client.objects import MARK_PREFIX, Container, Part, Pod

ADDED = MARK_PREFIX + "added-containers"
# Set where an added container could keep the pod running after the job's own have exited for good.
OUTLASTING = MARK_PREFIX + "outlasting-containers"
FINISHED = MARK_PREFIX + "finished"  # The job's own containers had exited when Berth deleted the pod.


class _Spec(Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    restart_policy: str = ""


class _Sent(Part, frozen=True):
    spec: _Spec


def marks_for(sent: bytes, created: Pod) -> dict[str, str]:
    """Return the annotations that a pod needs, which is none if admission added no container."""
    spec = msgspec.json.decode(sent, type=_Sent).spec
    own = {each.name for each in spec.init_containers + spec.containers}
    added = [each.name for each in created.spec.init_containers + created.spec.containers if each.name not in own]
    beside = [each.name for each in created.spec.containers if each.name not in own]
    if not added or len(beside) == len(created.spec.containers):  # If it replaced the job's, they are the job's.
        return {}
    outlasting = {OUTLASTING: ",".join(beside)} if beside and spec.restart_policy == "Never" else {}
    return {ADDED: ",".join(added)} | outlasting


def added_to(pod: Pod) -> Collection[str]:
    """The containers that are not the job's, whether admission or Berth added them."""
    names = pod.metadata.annotations.get(ADDED)
    return (names.split(",") if names else []) + pod.file_containers


def own_containers(pod: Pod) -> list[str]:
    """Without the init containers."""
    added = added_to(pod)
    return [each.name for each in pod.spec.containers if each.name not in added]


def own_have_exited(pod: Pod) -> bool:
    return {each.name for each in pod.status.container_statuses if each.state.terminated} >= set(own_containers(pod))
