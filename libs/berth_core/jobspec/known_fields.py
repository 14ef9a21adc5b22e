"""The fields of a Kubernetes 1.34 Pod and Job, down to the level at which Berth stops looking."""

from collections.abc import Mapping


class Schema:
    """The keys of one kind of object: those that Berth reads, and those that it passes on, with their types."""

    def __init__(self, read: str, passed_on: Mapping[type, str] | None = None) -> None:
        self.read = frozenset(read.split())
        self.passed_on = {key: kind for kind, keys in (passed_on or {}).items() for key in keys.split()}
        self.known = sorted({*self.read, *self.passed_on})


# For these flags, false is not what leaving them out means.
TRUE_BY_DEFAULT = frozenset({"automountServiceAccountToken", "enableServiceLinks", "hostUsers"})

LIST = Schema("apiVersion kind metadata items")
POD = Schema("apiVersion kind metadata spec status")
POD_TEMPLATE = Schema("metadata spec")
JOB_SPEC = Schema(
    """activeDeadlineSeconds backoffLimit backoffLimitPerIndex completionMode completions maxFailedIndexes parallelism
    podFailurePolicy successPolicy suspend template"""
)
# The server sets these, so they say nothing about the job.
SERVER_METADATA = frozenset(
    {
        "creationTimestamp",
        "deletionGracePeriodSeconds",
        "deletionTimestamp",
        "generation",
        "managedFields",
        "resourceVersion",
        "selfLink",
        "uid",
    }
)
METADATA = Schema(
    "name generateName namespace labels annotations " + " ".join(SERVER_METADATA),
    {list: "finalizers ownerReferences"},
)
SPEC = Schema(
    """activeDeadlineSeconds affinity containers ephemeralContainers nodeName nodeSelector priority restartPolicy
    schedulerName terminationGracePeriodSeconds tolerations topologySpreadConstraints""",
    {
        list: "hostAliases imagePullSecrets initContainers readinessGates resourceClaims schedulingGates volumes",
        dict: "dnsConfig os overhead resources securityContext",
        str: """dnsPolicy hostname hostnameOverride preemptionPolicy priorityClassName runtimeClassName serviceAccount
        serviceAccountName subdomain""",
        bool: """automountServiceAccountToken enableServiceLinks hostIPC hostNetwork hostPID hostUsers
        setHostnameAsFQDN shareProcessNamespace""",
    },
)
CONTAINER = Schema(
    "args command env image name ports resources workingDir",
    {
        list: "envFrom resizePolicy restartPolicyRules volumeDevices volumeMounts",
        dict: "lifecycle livenessProbe readinessProbe securityContext startupProbe",
        str: "imagePullPolicy restartPolicy terminationMessagePath terminationMessagePolicy",
        bool: "stdin stdinOnce tty",
    },
)
ENV = Schema("name value", {dict: "valueFrom"})
PORT = Schema("containerPort hostIP hostPort name protocol")
RESOURCES = Schema("limits requests", {list: "claims"})
TOLERATION = Schema("effect key operator value", {int: "tolerationSeconds"})
AFFINITY = Schema("nodeAffinity podAffinity podAntiAffinity")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
NODE_AFFINITY = Schema(f"{REQUIRED} {PREFERRED}")
NODE_SELECTOR = Schema("nodeSelectorTerms")
PREFERRED_TERM = Schema("preference weight")
TERM = Schema("matchExpressions matchFields")
REQUIREMENT = Schema("key operator values")
POD_AFFINITY = Schema(f"{REQUIRED} {PREFERRED}")
WEIGHTED_POD_TERM = Schema("podAffinityTerm weight")
POD_TERM = Schema("labelSelector matchLabelKeys mismatchLabelKeys namespaceSelector namespaces topologyKey")
LABEL_SELECTOR = Schema("matchExpressions matchLabels")
SPREAD = Schema(
    "labelSelector matchLabelKeys maxSkew minDomains nodeAffinityPolicy nodeTaintsPolicy topologyKey whenUnsatisfiable"
)
