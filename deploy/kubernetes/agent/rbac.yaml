# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
apiVersion: v1
kind: Namespace
metadata:
  name: berth
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
---
# The agent reads the whole cluster, and writes only where one of its other roles is bound.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-agent
  namespace: "berth"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-view
rules:
  # Every pod takes room, whoever placed it. Rules between pods select namespaces by their labels.
  - apiGroups: [""]
    resources: [namespaces, nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [list, watch] # A bound volume says which nodes can reach it.
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list] # Only plans of moves need it.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-jobs
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete, patch] # patch removes Berth's scheduling gate, and adds its annotations.
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create] # Only a job that is moved is evicted.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create] # One tells a gang the address of its rank 0.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-workloads
rules:
  - apiGroups: [""]
    resources: [pods/binding, pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch] # Says why a pod has no node.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-agent-view
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-view}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
---
# There must be one for each namespace that users are mapped to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-jobs
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-jobs}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
---
# There must be one for each namespace whose pods name `schedulerName: berth`.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-workloads
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-workloads}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
