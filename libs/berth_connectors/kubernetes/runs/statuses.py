"""What a pod's state means for its run."""

from berth_connectors.kubernetes.client.objects import FILES, GANG, GPU_MAP, NODE, STOPPED, Pod, StateDetails
from berth_connectors.kubernetes.pods.added_containers import FINISHED, added_to, own_containers, own_have_exited
from berth_core.model import EndReason, Phase, RunStatus
from berth_core.scale_up.template_nodes import is_template_node

INERT, PLACED, GONE = RunStatus(Phase.INERT), RunStatus(Phase.PLACED), RunStatus(Phase.GONE)

_REFUSALS = ("OutOf", "NodeAffinity", "NodePorts", "TaintToleration", "UnexpectedAdmissionError", "Evicted")
# Refusals that the job brings on itself. Were these free, it would go round the nodes for ever.
_UNRUNNABLE = ("SysctlForbidden", "AppArmor", "PodOSNotSupported", "PodOSSelectorNodeLabelDoesNotMatch")
_NODE_ENDINGS = ("NodeLost", "NodeShutdown", "Shutdown", "Terminated")
_CONTAINER_ENDINGS = {
    "OOMKilled": EndReason.OUT_OF_MEMORY,
    "StartError": EndReason.START_FAILED,
    "ContainerCannotRun": EndReason.START_FAILED,
    "ContainerStatusUnknown": EndReason.NODE_LOST,
}
_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")

Cause = tuple[EndReason, str]
STOP: Cause = EndReason.CANCELLED, ""
OUT_OF_TIME: Cause = EndReason.TIME_LIMIT, "it ran for longer than its time limit"
_OUT_OF_TIME_MARK = "time-limit"


def stop_mark(cause: Cause) -> str:
    return _OUT_OF_TIME_MARK if cause[0] is EndReason.TIME_LIMIT else "true"


def marked_cause(pod: Pod) -> Cause | None:
    mark = pod.metadata.annotations.get(STOPPED)
    return None if mark is None else OUT_OF_TIME if mark == _OUT_OF_TIME_MARK else STOP


def live_status(pod: Pod, obstacle: str = "") -> RunStatus:
    """Return the status of a pod whose end has not been settled."""
    if pod.is_inert:
        return INERT
    if not pod.spec.node_name:
        return unbound_status(pod)
    trouble, node = _container_trouble(pod, obstacle), _node_found(pod)
    if pod.status.phase == "Running":
        return RunStatus(Phase.RUNNING, message=trouble, started_at=_started_at(pod), node=node)
    return RunStatus(Phase.PLACED, message=trouble, node=node) if trouble or node else PLACED


def unbound_status(pod: Pod) -> RunStatus:
    awaited = "the cluster to add a node" if is_for_growth(pod) else "the cluster's scheduler"
    return RunStatus(Phase.PLACED, message=f"waiting for {awaited}{'' if pod.is_gated else scheduling_obstacle(pod)}")


def is_for_growth(pod: Pod) -> bool:
    return is_template_node(pod.metadata.annotations.get(NODE, ""))


def scheduling_obstacle(pod: Pod) -> str:
    """Return what keeps the cluster's scheduler from binding a pod, to follow a clause, or nothing."""
    if gates := pod.spec.scheduling_gates:
        return f": the pod has the scheduling gate {', '.join(gate['name'] for gate in gates)}"
    condition = pod.condition("PodScheduled", "False")
    return f": {condition.message}" if condition and condition.message and condition.reason != "SchedulingGated" else ""


def final_status(
    pod: Pod, now: float, *, interrupted: bool, node_is_lost: bool, cause: Cause | None, finished: bool = False
) -> RunStatus:
    """Return how a pod that is terminal or deleted ended.

    `interrupted` says that its deletion was seen to begin while it ran, and `cause` is why Berth deleted it, if it did.
    `finished` says that the job's own containers had exited before any of that.
    """
    endings = _endings(pod)
    failure = next(((name, ending) for name, ending in endings if ending.exit_code), None)
    finished_at = max((ending.finished_at.timestamp() for _, ending in endings if ending.finished_at), default=0.0)
    has_run = pod.status.phase in ("Running", "Succeeded") or any(each.has_started for each in pod.container_statuses)
    # What an added container exits with sets the pod's phase, but is not the job's result.
    succeeded = pod.status.phase == "Succeeded" or (bool(added_to(pod)) and not failure and own_have_exited(pod))
    exit_code = failure[1].exit_code if failure and has_run else 0 if succeeded else None
    if (finished or FINISHED in pod.metadata.annotations) and own_have_exited(pod):
        reason, message = _failure(pod, failure) if failure else (EndReason.COMPLETED, "")
    elif interrupted or not pod.is_terminal or finished_at > _deletion_began_at(pod):
        reason, message = cause or _disruption(pod, node_is_lost) or _deletion(pod, node_is_lost)
    elif succeeded and not pod.status.reason and (pod.status.phase == "Succeeded" or not _disruption(pod, False)):
        reason, message = EndReason.COMPLETED, ""
    else:
        reason, message = _kubelet_verdict(pod, has_run) or _disruption(pod, node_is_lost) or _failure(pod, failure)
    started_at = _started_at(pod) if has_run or reason is EndReason.TIME_LIMIT else 0.0
    ended_at = finished_at if finished_at > 0 and pod.is_terminal else now
    times = started_at, max(started_at, ended_at)
    codes = [(name, ending.exit_code) for name, ending in endings if ending.exit_code]
    failed = tuple(sorted(codes)) if exit_code and not _has_one_container(pod) else ()
    return RunStatus(Phase.ENDED, reason, exit_code, message, *times, _node_found(pod), failed_containers=failed)


def _has_one_container(pod: Pod) -> bool:
    return len(pod.spec.containers) + len(pod.spec.init_containers) - len(added_to(pod)) == 1


def _node_found(pod: Pod) -> str:
    return pod.spec.node_name if is_for_growth(pod) else ""


def _started_at(pod: Pod) -> float:
    return pod.status.start_time.timestamp() if pod.status.start_time else 0.0


def _deletion_began_at(pod: Pod) -> float:
    deadline = pod.metadata.deletion_timestamp
    return deadline.timestamp() - (pod.metadata.deletion_grace_period_seconds or 0) if deadline else float("inf")


def _container_trouble(pod: Pod, obstacle: str) -> str:
    gang_map, gpu_map = map(pod.metadata.annotations.get, (GANG, GPU_MAP))
    if FILES in pod.metadata.annotations and STOPPED in pod.metadata.annotations:
        return ""  # Berth has taken its images away.
    for container in pod.status.init_container_statuses + pod.status.container_statuses:
        if (waiting := container.state.waiting) and waiting.reason not in _ORDINARY_WAITS:
            if gang_map and f'"{gang_map}" not found' in waiting.message:
                return obstacle or "waiting until all the pods of its gang are set up"
            if gpu_map and f'"{gpu_map}" not found' in waiting.message:
                return obstacle or "waiting for its GPU"
            problem = "cannot pull its image" if "Image" in waiting.reason else "cannot start"
            return f'container "{container.name}" {problem} ({waiting.reason}): {waiting.message}'.removesuffix(": ")
    return ""


def _endings(pod: Pod) -> list[tuple[str, StateDetails]]:
    """In the spec's order. Sidecars and added containers are left out, since they are killed when the work is done.

    An added init container stays in: if it fails, the job's own never start.
    """
    ended = {each.name: each.state.terminated for each in pod.container_statuses if each.state.terminated}
    steps = [each for each in pod.spec.init_containers if each.restart_policy != "Always"]
    names = [each.name for each in steps] + own_containers(pod)
    return [(name, ended[name]) for name in names if name in ended]


def _kubelet_verdict(pod: Pod, has_run: bool) -> Cause | None:
    reason = pod.status.reason
    message = f"{reason}: {pod.status.message}".removesuffix(": ")
    if reason == "DeadlineExceeded":
        return EndReason.TIME_LIMIT, pod.status.message
    if reason in _UNRUNNABLE:
        return EndReason.START_FAILED, message
    if reason.startswith(_REFUSALS) or pod.status.message.startswith("Pod was rejected"):
        # A kubelet that restarts judges its running pods again.
        return EndReason.EVICTED if has_run else EndReason.REFUSED, message
    if reason in _NODE_ENDINGS:
        return EndReason.NODE_LOST, message
    return (EndReason.EVICTED, message) if reason == "Preempting" else None


def _disruption(pod: Pod, node_is_lost: bool) -> Cause | None:
    condition = pod.condition("DisruptionTarget", "True")
    if condition is None:
        return None
    lost = condition.reason == "DeletionByPodGC" or (condition.reason == "DeletionByTaintManager" and node_is_lost)
    return EndReason.NODE_LOST if lost else EndReason.EVICTED, condition.message or condition.reason


def _deletion(pod: Pod, node_is_lost: bool) -> Cause:
    if node_is_lost and pod.spec.node_name:
        return EndReason.NODE_LOST, f"its pod was deleted while the node {pod.spec.node_name} was lost"
    return EndReason.DELETED, f"someone deleted its pod {pod.metadata.namespace}/{pod.metadata.name}"


def _failure(pod: Pod, failure: tuple[str, StateDetails] | None) -> Cause:
    if failure is None:
        return EndReason.FAILED, pod.status.message
    name, ending = failure
    if ending.reason in _CONTAINER_ENDINGS:
        return _CONTAINER_ENDINGS[ending.reason], f'container "{name}": {ending.message or ending.reason}'
    is_alone = name not in added_to(pod) and _has_one_container(pod)
    return EndReason.FAILED, ending.message or ("" if is_alone else f'container "{name}" failed')
