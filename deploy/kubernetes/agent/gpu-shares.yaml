# Generated from deploy/helm/berth-agent by tools/generate_manifests.py.
# Only for a cluster with `gpuShareNamespace`. The namespace is for the pods that hold shared GPUs.
# After removing that key, keep this until the last of them has gone.
apiVersion: v1
kind: Namespace
metadata:
  name: "berth-gpus"
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-agent-gpu-shares
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, delete]
  - apiGroups: [""]
    resources: [pods/binding]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get] # Each pod prints which device it got.
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: berth-agent-gpu-shares
  namespace: "berth-gpus"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-agent-gpu-shares}
subjects:
  - {kind: ServiceAccount, name: berth-agent, namespace: "berth"}
