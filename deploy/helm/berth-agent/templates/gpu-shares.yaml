{{- if .Values.rights.gpuShareNamespace }}
# Only for a cluster with `gpuShareNamespace`. The namespace is for the pods that hold shared GPUs.
# After removing that key, keep this until the last of them has gone.
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote .Values.rights.gpuShareNamespace }}
  annotations: {helm.sh/resource-policy: keep} # Running jobs need its pods.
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
{{ include "berth.binding" (dict "root" . "role" "gpu-shares" "namespace" .Values.rights.gpuShareNamespace) }}
{{- end }}
