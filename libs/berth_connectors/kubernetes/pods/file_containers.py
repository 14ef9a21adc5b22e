"""Gives a pod with files its folders, and the containers through which the agent fills and empties them."""

import re
from typing import Any

import msgspec

from berth_connectors.files.transfer import CHECKPOINT_VARIABLE
from berth_connectors.kubernetes.client.objects import FETCHER, FILE_CONTAINERS, WAITER
from berth_core.jobspec.files import FileSettings
from berth_core.model import CPU, MEMORY
from berth_core.syntax.quantities import parse_quantity

ROOT = "/berth"
WORK, CHECKPOINT, CONTROL = "work", "checkpoint", "control"  # The folders within it, each a volume.
# A container gives up when the agent has said nothing to it for so long.
_FETCHER_SECONDS, _WAITER_SECONDS = 3600, 7 * 86400
# The agent enforces a time limit, since the kubelet would end the waiter too. The kubelet's is only a backstop.
_BACKSTOP_SECONDS = 86400
# While no agent runs, a liveness probe that begins so long after the limit, and fails, ends the job's containers alone.
PROBE_DELAY_SECONDS = 5
_FAILING_PROBE = {"tcpSocket": {"port": 1}, "periodSeconds": 2, "failureThreshold": 1}
_MOST_SECONDS = 2**31 - 1
_NOBODY = 65534
_WAITER_LIMITS = {CPU: "1", MEMORY: "128Mi"}
_WAITER_LEAST = {CPU: "100m", MEMORY: "32Mi"}
_LIMIT_RANGE = re.compile(r"minimum (cpu|memory) usage per Container is ([^\s,]+),|max limit to request ratio per Cont")
_WAIT = f"""cd {ROOT}/{CONTROL}; [ -e $0.done ] && exit; [ -p $0 ] || mkfifo $0
trap "$1" TERM
while read -t $2 word; do [ "$word" = done ] && touch $0.done && exit; done <>$0
exit 1"""


class FileMark(msgspec.Struct, rename="camel"):
    """What a later agent must know."""

    time_limit: int
    same_user: bool  # Otherwise only the job's image knows its user.


class FileContainers:
    """Edits the spec that it is given."""

    def __init__(self, spec: dict[str, Any], files: FileSettings, image: str) -> None:
        _remove_earlier(spec)
        main, pod_context = spec["containers"][0], spec.get("securityContext") or {}
        own_context = main.get("securityContext") or {}
        context = pod_context | own_context
        self.mark = FileMark(spec.get("activeDeadlineSeconds") or 0, context.get("runAsUser") is not None)
        if self.mark.time_limit:
            spec["activeDeadlineSeconds"] = min(self.mark.time_limit + _BACKSTOP_SECONDS, _MOST_SECONDS)
            _give_probes(spec, min(self.mark.time_limit + PROBE_DELAY_SECONDS, _MOST_SECONDS))
        if context.get("runAsNonRoot") and not self.mark.same_user:
            own_context = own_context | {"runAsUser": _NOBODY}
        folders = [WORK] * bool(files.upload or files.keep or files.inputs) + [CHECKPOINT] * files.checkpoint
        _give_folders(spec, folders)
        self._common = {"image": image, "securityContext": own_context, "volumeMounts": _mounts([*folders, CONTROL])}
        self._has_waiter = bool(files.keep or files.checkpoint)
        # An init container that is no larger than the job's takes no room, and passes whatever that one passes.
        self._resources = {
            kind: {name: amount for name, amount in (amounts or {}).items() if name in (CPU, MEMORY)}
            for kind, amounts in (main.get("resources") or {}).items()
            if kind in ("requests", "limits")
        }
        # The waiter asks for nothing, and says so, since a quota wants it said. It has a limit where the job has one.
        pod_level = {name for amounts in (spec.get("resources") or {}).values() for name in amounts or ()}
        self.waiter_resources = {
            "requests": {name: "0" for name in (CPU, MEMORY) if name not in pod_level},
            "limits": {
                name: min(str(amount), _WAITER_LIMITS[name], key=lambda each: parse_quantity(name, each))
                for name, amount in self._resources.get("limits", {}).items()
            },
        }

    def added_to(self, spec: dict[str, Any]) -> dict[str, Any]:
        """Return a copy."""
        fetcher = self._container(FETCHER, "exit 143", _FETCHER_SECONDS, self._resources)
        # When the pod is deleted, the waiter stays for the grace period, in which the agent saves what it can.
        waiter = self._container(WAITER, "", _WAITER_SECONDS, self.waiter_resources)
        return spec | {
            "initContainers": [fetcher, *(spec.get("initContainers") or ())],
            "containers": spec["containers"] + [waiter] * self._has_waiter,
        }

    def heed(self, refusal: str) -> None:
        """Give the waiter room of its own, if a LimitRange does not let it ask for nothing."""
        if self._has_waiter and (found := _LIMIT_RANGE.findall(refusal)):
            amounts = _WAITER_LEAST | self.waiter_resources["requests"]
            for name, least in [*_WAITER_LEAST.items(), *(each for each in found if each[0])]:
                if parse_quantity(name, least) > parse_quantity(name, amounts[name]):
                    amounts[name] = least
            self.waiter_resources = {"requests": amounts, "limits": amounts}

    def _container(self, name: str, on_term: str, seconds: int, resources: object) -> dict[str, Any]:
        command = ["sh", "-c", _WAIT, name, on_term, str(seconds)]
        return self._common | {"name": name, "command": command, "resources": resources}


def _mounts(folders: list[str]) -> list[dict[str, str]]:
    return [{"name": f"berth-{folder}", "mountPath": f"{ROOT}/{folder}"} for folder in folders]


def _give_folders(spec: dict[str, Any], folders: list[str]) -> None:
    """The top of an emptyDir can be written by any user."""
    control = {"name": f"berth-{CONTROL}", "emptyDir": {"medium": "Memory", "sizeLimit": "4Mi"}}
    volumes = [*({"name": f"berth-{folder}", "emptyDir": {}} for folder in folders), control]
    spec["volumes"] = _with(spec.get("volumes"), volumes)
    for container in (*spec["containers"], *(spec.get("initContainers") or ())):
        container["volumeMounts"] = _with(container.get("volumeMounts"), _mounts(folders))
        if CHECKPOINT in folders:
            variable = {"name": CHECKPOINT_VARIABLE, "value": f"{ROOT}/{CHECKPOINT}"}
            others = [each for each in container.get("env") or () if each.get("name") != CHECKPOINT_VARIABLE]
            container["env"] = [variable, *others]
    if WORK in folders:
        spec["containers"][0]["workingDir"] = f"{ROOT}/{WORK}"


def _give_probes(spec: dict[str, Any], seconds: int) -> None:
    """A container that may restart would only begin again."""
    for container in spec["containers"]:
        policy = container.get("restartPolicy") or spec.get("restartPolicy") or "Never"
        if policy == "Never" and not container.get("livenessProbe"):
            container["livenessProbe"] = _FAILING_PROBE | {"initialDelaySeconds": seconds}


def _with(items: list[Any] | None, more: list[Any]) -> list[Any]:
    return [*(each for each in items or () if each not in more), *more]


def _remove_earlier(spec: dict[str, Any]) -> None:
    """An export of an earlier run still has them."""
    for container in spec["containers"]:
        if _FAILING_PROBE.items() <= (container.get("livenessProbe") or {}).items():
            del container["livenessProbe"]
    for kind in ("initContainers", "containers"):
        if spec.get(kind):
            own = [each for each in spec[kind] if each.get("name") not in FILE_CONTAINERS]
            spec[kind] = own or (spec[kind] if kind == "containers" else [])
