# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
# Only for a cluster that Karpenter grows. The agent uses it to put the label run.berth/node-id on the nodes
# that a waiting pod must keep off. RBAC cannot narrow the right to that label.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-karpenter
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-agent-karpenter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-karpenter}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
