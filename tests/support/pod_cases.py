"""Pods that both the parser's tests and a real API server pass judgement on."""

from berth_core.jobspec.known_fields import PREFERRED, REQUIRED
from berth_core.jobspec.pod import Fleet
from berth_core.model import Ability

EVERYTHING = Fleet(["default"], "default", frozenset(Ability))
WEB = {"matchLabels": {"app": "web"}}


def pod(container=None, metadata=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "job", "labels": {"app": "web", "run": "7", "team": "a"}} | (metadata or {}),
        "spec": {"restartPolicy": "Never", "containers": [{"name": "main", "image": "busybox:1"} | (container or {})]}
        | spec,
    }


def term(**fields):
    return {"topologyKey": "zone", "labelSelector": WEB} | fields


def constraint(**fields):
    return term(maxSkew=1, whenUnsatisfiable="DoNotSchedule") | fields


def near(**fields):
    return pod(affinity={"podAffinity": {REQUIRED: [term(**fields)]}})


def spread(**fields):
    return pod(topologySpreadConstraints=[constraint(**fields)])


def expression(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator} | ({"values": list(values)} if values else {})]}


EVERY_RULE = pod(
    {"ports": [{"containerPort": 80, "hostPort": 8080, "protocol": "UDP"}]},
    nodeSelector={"disk": "ssd"},
    tolerations=[{"key": "spot", "operator": "Exists"}],
    affinity={
        "nodeAffinity": {
            REQUIRED: {"nodeSelectorTerms": [expression("cores", "Gt", "4")]},
            PREFERRED: [{"weight": 3, "preference": expression("zone", "In", "b", "a")}],
        },
        "podAffinity": {
            REQUIRED: [term(matchLabelKeys=["run", "absent"], mismatchLabelKeys=["team"], namespaces=["b", "a"])],
            PREFERRED: [{"weight": 5, "podAffinityTerm": term(labelSelector={}, matchLabelKeys=["run"])}],
        },
        "podAntiAffinity": {
            REQUIRED: [term(labelSelector=expression("team", "Exists"), mismatchLabelKeys=["team"])],
            PREFERRED: [{"weight": 9, "podAffinityTerm": term(namespaceSelector={})}],
        },
    },
    topologySpreadConstraints=[
        constraint(matchLabelKeys=["run"], minDomains=3, nodeAffinityPolicy="Ignore", nodeTaintsPolicy="Honor"),
        constraint(maxSkew=2, whenUnsatisfiable="ScheduleAnyway"),
    ],
)

ODD_BUT_VALID_RULES = [
    near(labelSelector=None),
    near(labelSelector={"matchLabels": {"absent": "x"}}, matchLabelKeys=["absent"]),
    near(mismatchLabelKeys=["app"]),
    spread(labelSelector=None),
    spread(topologyKey="not a label"),
]

_TERM = f"spec.affinity.podAffinity.{REQUIRED}[0]"
_SPREAD = "spec.topologySpreadConstraints[0]"
INVALID_RULES = [
    (near(topologyKey=""), f"{_TERM}.topologyKey"),
    (near(topologyKey="not a label"), f"{_TERM}.topologyKey"),
    (near(namespaces=["Prod"]), f"{_TERM}.namespaces[0]"),
    (near(labelSelector=expression("run", "Gt", "1")), f"{_TERM}.labelSelector.matchExpressions[0].operator"),
    (near(labelSelector={"matchLabels": {"a": "b/c"}}), f"{_TERM}.labelSelector.matchLabels.a"),
    (near(namespaceSelector=expression("a", "In")), f"{_TERM}.namespaceSelector.matchExpressions[0]"),
    (near(matchLabelKeys=["app"]), f"{_TERM}.matchLabelKeys[0]"),
    (near(matchLabelKeys=["a b"]), f"{_TERM}.matchLabelKeys[0]"),
    (near(matchLabelKeys=["absent"], mismatchLabelKeys=["absent"]), f"{_TERM}.matchLabelKeys[0]"),
    (near(labelSelector=None, mismatchLabelKeys=["run"]), f"{_TERM}.mismatchLabelKeys"),
    (
        pod(affinity={"podAntiAffinity": {PREFERRED: [{"weight": 101, "podAffinityTerm": term()}]}}),
        f"spec.affinity.podAntiAffinity.{PREFERRED}[0].weight",
    ),
    (spread(maxSkew=0), f"{_SPREAD}.maxSkew"),
    (spread(whenUnsatisfiable=None), f"{_SPREAD}.whenUnsatisfiable"),
    (spread(minDomains=0), f"{_SPREAD}.minDomains"),
    (spread(minDomains=2, whenUnsatisfiable="ScheduleAnyway"), f"{_SPREAD}.minDomains"),
    (spread(nodeTaintsPolicy="Honour"), f"{_SPREAD}.nodeTaintsPolicy"),
    (spread(nodeAffinityPolicy=""), f"{_SPREAD}.nodeAffinityPolicy"),
    (spread(matchLabelKeys=["app"]), f"{_SPREAD}.matchLabelKeys[0]"),
    (spread(labelSelector=None, matchLabelKeys=["run"]), f"{_SPREAD}.matchLabelKeys"),
    (pod(topologySpreadConstraints=[constraint(), constraint(maxSkew=2)]), "spec.topologySpreadConstraints[1]"),
]


def secured(**context):
    return pod({"securityContext": context})


_MAIN = "spec.containers[0]"
_CONTEXT = f"{_MAIN}.securityContext"
_APPARMOR = "container.apparmor.security.beta.kubernetes.io/main"
_ELSEWHERE = {"host": "127.0.0.1", "port": 80}
TAKEOVERS = [
    (pod(hostNetwork=True), "spec.hostNetwork"),
    (pod(hostPID=True), "spec.hostPID"),
    (pod(hostIPC=True), "spec.hostIPC"),
    (pod(volumes=[{"name": "v", "hostPath": {"path": "/data"}}]), "spec.volumes[0].hostPath"),
    (secured(privileged=True), f"{_CONTEXT}.privileged"),
    (
        pod(initContainers=[{"name": "init", "image": "busybox:1", "securityContext": {"privileged": True}}]),
        "spec.initContainers[0].securityContext.privileged",
    ),
    (secured(capabilities={"add": ["CHOWN", "SYS_ADMIN"]}), f"{_CONTEXT}.capabilities.add[1]"),
    (pod({"securityContext": {"procMount": "Unmasked"}}, hostUsers=False), f"{_CONTEXT}.procMount"),
    (secured(seccompProfile={"type": "Unconfined"}), f"{_CONTEXT}.seccompProfile.type"),
    (secured(appArmorProfile={"type": "Unconfined"}), f"{_CONTEXT}.appArmorProfile.type"),
    (pod(metadata={"annotations": {_APPARMOR: "unconfined"}}), f'metadata.annotations["{_APPARMOR}"]'),
    (secured(seLinuxOptions={"type": "spc_t"}), f"{_CONTEXT}.seLinuxOptions.type"),
    (pod(securityContext={"seLinuxOptions": {"user": "system_u"}}), "spec.securityContext.seLinuxOptions.user"),
    (
        pod(securityContext={"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}),
        "spec.securityContext.sysctls[0].name",
    ),
    (pod({"livenessProbe": {"httpGet": _ELSEWHERE}}), f"{_MAIN}.livenessProbe.httpGet.host"),
    (pod({"lifecycle": {"preStop": {"httpGet": _ELSEWHERE}}}), f"{_MAIN}.lifecycle.preStop.httpGet.host"),
]
CONFINED = [
    pod(hostNetwork=False, volumes=[{"name": "v", "emptyDir": {}}]),
    secured(privileged=False, procMount="Default", runAsUser=0, capabilities={"add": ["CHOWN"], "drop": ["ALL"]}),
    secured(seccompProfile={"type": "RuntimeDefault"}, seLinuxOptions={"type": "container_t", "level": "s0"}),
    pod(securityContext={"sysctls": [{"name": "net.ipv4.tcp_keepalive_time", "value": "60"}]}),
    pod({"readinessProbe": {"tcpSocket": {"port": 80}}}, {"annotations": {_APPARMOR: "runtime/default"}}),
]
