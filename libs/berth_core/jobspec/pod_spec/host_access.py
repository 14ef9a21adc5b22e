"""Finds what would let a Pod take over its node: all that the Pod Security baseline forbids, except host ports."""

from collections.abc import Iterator

from berth_core.error_text import describe
from berth_core.jobspec.capabilities import Review
from berth_core.jobspec.fields import Fields, child, entries, mapping, text, texts
from berth_core.model import Ability

# A field's path, and what it asks for.
Findings = Iterator[tuple[str, str]]

_HOST_NAMESPACES = {"hostNetwork": "network", "hostPID": "processes", "hostIPC": "shared memory"}
_BASELINE_CAPABILITIES = frozenset(
    {"AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "MKNOD", "NET_BIND_SERVICE"}
    | {"SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT"}
)
_BASELINE_SYSCTLS = frozenset(
    {"kernel.shm_rmid_forced", "net.ipv4.ping_group_range"}
    | {f"net.ipv4.ip_{name}" for name in ("local_port_range", "local_reserved_ports", "unprivileged_port_start")}
    | {f"net.ipv4.tcp_{name}" for name in ("fin_timeout", "rmem", "syncookies", "wmem")}
    | {f"net.ipv4.tcp_keepalive_{name}" for name in ("intvl", "probes", "time")}
)
_BASELINE_SELINUX = {
    "type": ("", "container_t", "container_init_t", "container_kvm_t", "container_engine_t"),
    "user": ("",),
    "role": ("",),
}
_APPARMOR_PREFIX = "container.apparmor.security.beta.kubernetes.io/"


def check_host_access(metadata: Fields, spec: Fields, review: Review) -> None:
    """The annotations and the keys of the spec and its containers must have been checked."""
    if review.has_image and (annotations := metadata.get("annotations")):
        for key, profile in annotations.items():
            confined = not profile or profile == "runtime/default" or profile.startswith("localhost/")
            if key.startswith(_APPARMOR_PREFIX) and not confined:
                review.need_host_access(child("metadata.annotations", key), "running without AppArmor")
            elif key.startswith(_APPARMOR_PREFIX) and profile:
                review.need_pod_features(child("metadata.annotations", key), "an AppArmor profile")
    if Ability.POD_FEATURES in review.needs:  # Each of the other fields is one of those.
        for path, subject in _in_spec(spec):
            review.need_host_access(path, subject)


def _in_spec(spec: Fields) -> Findings:
    for key, shared in _HOST_NAMESPACES.items():
        if spec.get(key):
            yield f"spec.{key}", f"sharing the node's {shared}"
    for path, volume in entries(spec.get("volumes"), "spec.volumes"):
        if volume.get("hostPath") is not None:
            yield f"{path}.hostPath", "mounting the node's files"
    yield from _in_security_context(spec.get("securityContext"), "spec.securityContext")
    for section in ("containers", "initContainers"):
        for path, container in entries(spec.get(section), f"spec.{section}"):
            yield from _in_security_context(container.get("securityContext"), f"{path}.securityContext")
            for probe in ("livenessProbe", "readinessProbe", "startupProbe"):
                yield from _in_handler(container.get(probe), f"{path}.{probe}")
            for hook in ("postStart", "preStop"):
                yield from _in_handler((container.get("lifecycle") or {}).get(hook), f"{path}.lifecycle.{hook}")


def _in_security_context(value: object, path: str) -> Findings:
    context = mapping(value, path)
    if not context:
        return

    def section(key: str) -> Fields:
        return mapping(context.get(key), f"{path}.{key}")

    if context.get("privileged"):
        yield f"{path}.privileged", "a privileged container"
    if section("windowsOptions").get("hostProcess"):
        yield f"{path}.windowsOptions.hostProcess", "a host process"
    if context.get("procMount") not in (None, "", "Default"):
        yield f"{path}.procMount", "an unmasked /proc"
    for index, name in enumerate(texts(section("capabilities").get("add"), f"{path}.capabilities.add")):
        if name not in _BASELINE_CAPABILITIES:
            yield f"{path}.capabilities.add[{index}]", f"the capability {describe(name)}"
    for key, guard in (("seccompProfile", "seccomp"), ("appArmorProfile", "AppArmor")):
        if section(key).get("type") not in (None, "RuntimeDefault", "Localhost"):
            yield f"{path}.{key}.type", f"running without {guard}"
    for key, allowed in _BASELINE_SELINUX.items():
        if text(section("seLinuxOptions").get(key), at := f"{path}.seLinuxOptions.{key}") not in allowed:
            yield at, f"this SELinux {key}"
    for at, sysctl in entries(context.get("sysctls"), f"{path}.sysctls"):
        if (name := text(sysctl.get("name"), f"{at}.name")) not in _BASELINE_SYSCTLS:
            yield f"{at}.name", f"the sysctl {describe(name)}"


def _in_handler(value: object, path: str) -> Findings:
    handler = mapping(value, path)
    for action in ("httpGet", "tcpSocket"):
        if mapping(handler.get(action), f"{path}.{action}").get("host"):
            yield f"{path}.{action}.host", "having the kubelet call another host"
