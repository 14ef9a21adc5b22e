# Optional. It lets the agent read what pods use from metrics-server, for `berth top` and for runs' peak memory.
# To withhold it, take this file out of kustomization.yaml.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-metrics
rules:
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
---
# Repeat this for each namespace that users are mapped to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-metrics
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-metrics}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: berth}
