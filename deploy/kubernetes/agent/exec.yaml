# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
# Optional. It lets the agent run commands in every pod of a namespace, which uploads, results, checkpoints and
# `berth exec` need.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-exec
rules:
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create] # A WebSocket needs get, and from Kubernetes 1.35 create too.
---
# There must be one for each namespace that users are mapped to.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-exec
  namespace: "default"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-exec}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
