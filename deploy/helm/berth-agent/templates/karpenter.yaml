{{- if .Values.rights.karpenter }}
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
{{ include "berth.binding" (dict "root" . "role" "karpenter") }}
{{- end }}
