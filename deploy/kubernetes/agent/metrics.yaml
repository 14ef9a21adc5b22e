# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
# Optional. It lets the agent read what pods use from metrics-server, for `berth top` and for runs' peak memory.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-metrics
rules:
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
---
# There must be one for each namespace that users are mapped to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-metrics
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-metrics}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
